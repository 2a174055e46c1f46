"""The one place where plain functions and a plan become compiled functions."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation import blockers, control_flow, precision, rewrites
from trainer.compilation.plan import Plan
from trainer.patching import patched

CUDNN_LAYERS = (keras.layers.LSTM, keras.layers.GRU)


class Compiler:
    def __init__(self, model: keras.Model, plan: Plan, setting: rewrites.Setting) -> None:
        self.model, self.plan, self.setting = model, plan, setting
        self.autograph = False

    def region(self, function: Callable, *reaches: str) -> Callable:
        """`function` as one XLA program if the plan has one of these reaches, and otherwise as it is."""
        return _tf_function(function, jit_compile=True) if self.plan.xla_reach in reaches else function

    def clustering(self) -> Any:
        """Under the reach `clusters`, offers the ops made inside to XLA. It does not reach into loops and branches."""
        return tf.xla.experimental.jit_scope() if self.plan.xla_reach == "clusters" else nullcontext()

    def entry(self, function: Callable, *reaches: str) -> "Entry":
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
            for layer in private.layers_of(model) if plan.model_in_xla else ():
                if isinstance(layer, CUDNN_LAYERS):
                    # XLA cannot compile cuDNN's op, so these take Keras's generic loop.
                    stack.enter_context(patched(layer, use_cudnn=False))
                if isinstance(layer, keras.layers.Embedding):
                    stack.enter_context(patched(layer, call=functools.partial(_checked_lookup, layer, layer.call)))
            stack.enter_context(rewrites.applied(model, plan.rewrites, self.setting, exact))
            stack.callback(private.forget_losses, model)
            yield

    def running(self) -> Any:
        """Grappler reads its options when a function is called."""
        return private.grappler_passes(dict(self.plan.grappler)) if self.plan.grappler else nullcontext()


class Entry:
    """A compiled function that counts its traces and explains why XLA refused it."""

    def __init__(self, compiler: Compiler, function: Callable, jit_compile: bool) -> None:
        self.compiler = compiler
        self.traces = 0

        def traced(*arguments: Any) -> Any:
            with compiler.tracing():
                result = function(*arguments)
            self.traces += not tf.executing_eagerly()
            return result

        self._make = lambda: traced if compiler.plan.run_eagerly else _tf_function(traced, jit_compile)
        self.function: Any = self._make()

    def __call__(self, *arguments: Any) -> Any:
        try:
            with self.compiler.running():
                return self._with_autograph_if_needed(lambda: self.function(*arguments))
        except tf.errors.OpError as error:
            if self.compiler.plan.jit_compile and (refusal := blockers.from_error(error, self.compiler.model)):
                raise refusal from None
            raise

    def trace(self, *arguments: Any) -> Any:
        """The concrete function, without running it."""
        return self._with_autograph_if_needed(lambda: self.function.get_concrete_function(*arguments))

    def _with_autograph_if_needed(self, attempt: Callable) -> Any:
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


def variable_outside_trace(value: Any, **options: Any) -> tf.Variable:
    """Call it inside `tf.init_scope`. A `tf.function` that sees a variable being made traces a second time."""
    return tf.Variable(value, trainable=False, experimental_enable_variable_lifting=False, **options)


def _checked_lookup(layer: keras.layers.Embedding, call: Callable, inputs: Any, *more: Any, **named: Any) -> Any:
    """XLA reads the nearest row for an id that is out of range. A NaN stops the run instead."""
    outputs = call(inputs, *more, **named)
    if more or named.get("reverse") or not isinstance(inputs, tf.Tensor):
        return outputs
    ids = tf.cast(inputs, tf.int64)
    known = tf.reduce_all((ids < layer.input_dim) & (ids >= -layer.input_dim))
    return outputs + tf.cast(tf.where(known, 0.0, float("nan")), outputs.dtype)


def _tf_function(function: Callable, jit_compile: bool) -> Any:
    # TensorFlow warns of retracing per code object, which all plans and replicas share. A partial has none.
    named = functools.update_wrapper(functools.partial(function), function, ("__name__",), ())
    del named.__wrapped__
    return tf.function(named, jit_compile=jit_compile or None, autograph=False)
