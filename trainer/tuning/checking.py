"""Whether a plan computes the same loss and gradients as the model run eagerly, as it is written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation import precision
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan, Reach
from trainer.compilation.rewrites import Target
from trainer.data.batches import first_rows, rows_of
from trainer.devices import Devices, cudnn
from trainer.engine.own_step import losses_in
from trainer.engine.prepared import Prepared
from trainer.engine.replicas import OneReplica
from trainer.engine.step import Step
from trainer.engine.variables import preserved
from trainer.internals import keras_private
from trainer.internals.patching import patched

# Of the relative error. Rounding flips some ReLUs and maxima, so gradients differ by far more than one rounding does.
TOLERANCES = {"float32": 0.02, "tf32": 0.1, "16 bits": 0.5}
# A gradient this much smaller than all of them together may be nothing but rounding.
NEGLIGIBLE = 0.02
ROUNDING = 4 * float(np.finfo(np.float32).eps)
REFERENCE = Plan(run_eagerly=True)
# An eager step keeps far more than a compiled one, so a whole batch may not fit where the plan does.
MAX_ROWS_ON_AN_ACCELERATOR = 8
LOSS_SCALE = 256.0  # low enough not to overflow on the first try


def tolerance(policy: str, device: str) -> float:
    if policy not in ("float32", "float64"):
        return TOLERANCES["16 bits"]
    tf32 = device == "GPU" and tf.config.experimental.tensor_float_32_execution_enabled()
    return TOLERANCES["tf32" if tf32 else "float32"]


@contextmanager
def no_randomness(model: keras.Model) -> Iterator[None]:
    """XLA draws other numbers from the same seed, so every draw gives its distribution's middle instead."""

    def uniform(
        shape: tf.Tensor, minval: Nest = 0, maxval: Nest = None, dtype: tf.DType = tf.float32, **_: object
    ) -> tf.Tensor:
        middle = (tf.cast(minval, tf.float32) + tf.cast(1 if maxval is None else maxval, tf.float32)) / 2
        return tf.cast(tf.broadcast_to(middle, shape), dtype)

    def normal(
        shape: tf.Tensor, mean: Nest = 0.0, stddev: Nest = 1.0, dtype: tf.DType = tf.float32, **_: object
    ) -> tf.Tensor:
        return tf.broadcast_to(tf.cast(mean, dtype), shape)

    def seedless(draw: Callable) -> Callable:
        return lambda shape, seed=None, *rest, **named: draw(shape, *rest, **named)

    draws: dict[str, Callable] = {"uniform": uniform, "normal": normal, "truncated_normal": normal}
    with ExitStack() as stack:
        stack.enter_context(patched(tf.random, **draws, **{f"stateless_{k}": seedless(v) for k, v in draws.items()}))
        stack.enter_context(patched(tf.nn.experimental, stateless_dropout=lambda x, **_: x))
        for layer in keras_private.layers_of(model):
            if isinstance(layer, keras.layers.Dropout):
                stack.enter_context(patched(layer, rate=0.0))
        yield


class Checker:
    """Measures how far a plan's loss and gradients are from the reference's, on the first batch."""

    def __init__(self, ready: Prepared) -> None:
        self._session, self._feed, self._situation = ready.session, ready.feed, ready.situation
        self._can_shrink = self._session.state.built.takes_any_rows
        # One replica's rows, so that the rewrites take the forms that they train in.
        rows = -(-self._feed.batch_rows // self._session.devices.replicas)
        few = self._can_shrink and self._situation.device != "CPU"
        self._batch = first_rows(self._feed.sample, min(rows, MAX_ROWS_ON_AN_ACCELERATOR) if few else rows)

    def allows(self, plan: Plan, deviation: float) -> bool:
        allowed = tolerance(plan.precision or precision.own_precision(self._session.model), self._situation.device)
        return deviation <= allowed or (deviation <= TOLERANCES["16 bits"] and deviation <= 3 * self._sensitivity())

    def deviation(self, plan: Plan) -> float:
        # The reference is taken anew each time, since rehearsals in between move the weights.
        return self._difference(self._reference(), self._results(plan))

    def _reference(self) -> list[np.ndarray]:
        while True:
            try:
                with cudnn.generic_loops(self._session.model):
                    return self._results(REFERENCE)
            except tf.errors.ResourceExhaustedError:
                if not self._can_shrink or rows_of(self._batch) == 1:
                    raise
            self._batch = first_rows(self._batch, -(-rows_of(self._batch) // 4))

    def _sensitivity(self) -> float:
        """How far the reference itself moves when each weight is off by a rounding. In a very deep net that is far."""
        exact, weights = self._reference(), self._session.model.trainable_weights
        random = np.random.default_rng(0)
        with self._session.replicas.on(0), preserved(weights):
            for weight in weights:
                weight.assign(weight.numpy() * (1 + ROUNDING * random.standard_normal(weight.shape)))
            return self._difference(exact, self._reference())

    def _difference(self, reference: list[np.ndarray], other: list[np.ndarray]) -> float:
        """The largest relative error, among the loss and each weight's gradient."""
        (loss, *gradients), (own_loss, *own_gradients) = reference, other
        floor = NEGLIGIBLE * np.linalg.norm([np.linalg.norm(gradient) for gradient in gradients]) + 1e-12
        errors = [abs(own_loss - loss) / (abs(loss) + 1e-6)] + [
            np.linalg.norm(own - gradient) / (np.linalg.norm(gradient) + floor)
            for own, gradient in zip(own_gradients, gradients, strict=True)
        ]
        return self._session.devices.all_reduce_max(float(np.nan_to_num(np.max(errors), nan=1e9, posinf=1e9)))

    def _results(self, plan: Plan) -> list[np.ndarray]:
        state = self._session.state
        first = Devices(self._session.devices.names[:1])
        compiler = Compiler(state.model, plan, Target.of(plan, first.kind, self._situation.steady_shapes), first)
        step = Step(compiler, OneReplica(first, state), True, 1, self._feed)

        def ours(batch: Batch) -> list[tf.Tensor]:
            part = step.forward_and_backward(batch)
            gradients = [tf.convert_to_tensor(one) for one in part.gradients[0].total if one is not None]
            return [tf.reduce_mean(part.losses[0].total), *(one / step.update.scale() for one in gradients)]

        def its_own(batch: Batch) -> list[tf.Tensor]:
            applied: list[Any] = []
            with ExitStack() as stack:
                for optimizer in state.optimizers:
                    stack.enter_context(patched(optimizer, apply=lambda gradients, *_, **__: applied.extend(gradients)))
                logs = state.model.train_step(batch) or {}
            return [tf.reduce_sum(losses_in(logs)), *(tf.convert_to_tensor(one) for one in applied if one is not None)]

        with self._session.replicas.on(0), state.preserved(updates=state.own_step), no_randomness(state.model):
            state.loss_scale.assign(LOSS_SCALE)
            results = compiler.entry(its_own if state.own_step else ours, Reach.STEP, Reach.BLOCK)(self._batch)
        return [np.asarray(result, np.float32) for result in results]
