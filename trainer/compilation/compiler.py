"""The one place where plain functions and a plan become compiled functions."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation import blockers, control_flow, precision, rewrites
from trainer.compilation.plan import Plan, Reach
from trainer.devices import HOST, Devices, cudnn
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched


class Compiler:
    """Turns plain functions into compiled ones, inside which the model follows a plan."""

    def __init__(self, model: keras.Model, plan: Plan, target: rewrites.Target, devices: Devices = HOST) -> None:
        self.model, self.plan, self.target = model, plan, target
        self.uses_cudnn = not plan.model_in_xla and cudnn.runs(model, devices.names[0])
        self.autograph = False
        self.rewritten: rewrites.Replaced = defaultdict(set)

    def region(self, function: Callable, *reaches: Reach) -> Callable:
        """`function` as one XLA program if the plan has one of these reaches, and otherwise as it is."""
        return _tf_function(function, jit_compile=True) if self.plan.xla_reach in reaches else function

    def clustering(self) -> AbstractContextManager:
        """Under the reach `clusters`, offers the ops made inside to XLA. It does not reach into loops and branches."""
        return tf.xla.experimental.jit_scope() if self.plan.xla_reach is Reach.CLUSTERS else nullcontext()

    def entry(self, function: Callable, *reaches: Reach) -> "Entry":
        """`function` as something to call from Python. Only inside it do the model's layers follow the plan."""
        return Entry(self, function, jit_compile=self.plan.xla_reach in reaches)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        model, plan = self.model, self.plan
        with ExitStack() as stack:
            exact = precision.float32_layers(model, plan.keep_float32) if plan.precision else []
            if plan.precision:
                stack.enter_context(precision.applied(model, plan.precision, exact))
            if self.autograph:
                stack.enter_context(control_flow.converted(model, plan.loop_limit if plan.model_in_xla else None))
            if not self.uses_cudnn and (plan.model_in_xla or cudnn.layers_of(model)):
                stack.enter_context(cudnn.generic_loops(model))
            for layer in keras_private.layers_of(model) if plan.model_in_xla or self.target.device == "GPU" else ():
                if isinstance(layer, keras.layers.Embedding):
                    stack.enter_context(patched(layer, call=functools.partial(self._lookup, layer, layer.call)))
            stack.enter_context(rewrites.applied(model, plan.rewrites, self.target, exact, self.rewritten))
            stack.callback(keras_private.forget_losses, model)
            yield

    def _lookup(
        self, layer: keras.layers.Embedding, call: Callable, inputs: tf.Tensor, *more: object, **named: object
    ) -> tf.Tensor:
        if more or named.get("reverse") or not isinstance(inputs, tf.Tensor):
            return call(inputs, *more, **named)
        ids = tf.cast(inputs, tf.int64)
        # Beside a GPU, TensorFlow does its int32 arithmetic on the host. A subclass may do more than look ids up.
        wide = self.target.device == "GPU" and type(layer).call is keras.layers.Embedding.call
        outputs = call(ids if wide else inputs, **named)
        # For an id that is out of range, XLA reads the nearest row and a GPU gives zeros. A NaN stops the run instead.
        known = tf.reduce_all((ids < layer.input_dim) & (ids >= -layer.input_dim))
        return outputs + tf.cast(tf.where(known, 0.0, float("nan")), outputs.dtype)

    def running(self) -> AbstractContextManager:
        """Grappler reads its options when a function is called."""
        return tf_private.grappler_passes(dict(self.plan.grappler)) if self.plan.grappler else nullcontext()


class Entry:
    """A compiled function that counts its traces and explains why XLA refused it."""

    def __init__(self, compiler: Compiler, function: Callable, jit_compile: bool) -> None:
        self.compiler = compiler
        self.traces = 0

        def traced(*arguments: Nest) -> Nest:
            with compiler.tracing():
                result = function(*arguments)
            self.traces += not tf.executing_eagerly()
            return result

        self._make = lambda: traced if compiler.plan.run_eagerly else _tf_function(traced, jit_compile)
        self.function: Any = self._make()

    def __call__(self, *arguments: Nest) -> Nest:
        try:
            with self.compiler.running():
                return self._with_autograph_if_needed(lambda: self.function(*arguments))
        except tf.errors.OpError as error:
            if refusal := blockers.from_error(error, self.compiler.model, self.compiler.plan):
                raise refusal from None
            raise

    def trace(self, *arguments: Nest) -> tf.types.experimental.ConcreteFunction:
        """The concrete function, without running it."""
        return self._with_autograph_if_needed(lambda: self.function.get_concrete_function(*arguments))

    def _with_autograph_if_needed(self, attempt: Callable) -> Nest:
        """Converting is slow and most models do without, so it waits for a trace to fail. That ran no op yet."""
        try:
            return attempt()
        except BaseException as error:
            if not self.traces:
                # After a first trace that made variables and failed, a `tf.function` silently does nothing.
                self.function = self._make()
            retry = isinstance(error, control_flow.SYMPTOMS) and not self.compiler.autograph
            if not retry or self.compiler.plan.run_eagerly:
                raise
        self.compiler.autograph = True
        return self._with_autograph_if_needed(attempt)


def variable_outside_trace(value: tf.Tensor | float, **options: object) -> tf.Variable:
    """Call it inside `tf.init_scope`. A `tf.function` that sees a variable being made traces a second time."""
    return tf.Variable(value, trainable=False, experimental_enable_variable_lifting=False, **options)


def _tf_function(function: Callable, jit_compile: bool) -> Callable:
    # TensorFlow warns of retracing per code object, which all plans and replicas share. A partial has none.
    named = functools.update_wrapper(functools.partial(function), function, ("__name__",), ())
    del named.__wrapped__
    return tf.function(named, jit_compile=jit_compile or None, autograph=False)
