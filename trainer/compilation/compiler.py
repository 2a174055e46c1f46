"""The one place where plain functions and a plan become compiled functions."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation import blockers, control_flow, draws, executor, operations, precision, rewrites
from trainer.compilation.plan import Plan, Reach, Savings
from trainer.compilation.rewrites import attention_forms
from trainer.compilation.rewrites.base import AsWritten, targets_of
from trainer.compilation.rewrites.on_kernels import arithmetic, loss, shortcuts
from trainer.compilation.savings import chunked_loss, recompute
from trainer.devices import HOST, Devices, cudnn
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched
from trainer.kernels import bridge


class Compiler:
    """Turns plain functions into compiled ones, inside which the model follows a plan.

    `unfit` are the rewrites that failed their check in one layer, which then stays as it is.
    """

    def __init__(
        self,
        model: keras.Model,
        plan: Plan,
        devices: Devices = HOST,
        steady_shapes: bool = True,
        unfit: Container[rewrites.Key] = (),
    ) -> None:
        self.model, self.plan, self._unfit = model, plan, unfit
        lowers = plan.precision is not None and precision.own_precision(model) == "float32"
        self.target = replace(rewrites.Target.of(plan, devices.kind, steady_shapes), float32_draws=lowers)
        self.uses_cudnn = not plan.model_in_xla and cudnn.runs(model, devices.names[0])
        self.may_run_on_one_thread = (
            plan.update_on_kernels and not (plan.grappler or plan.savings.chosen()) and devices.replicas == 1
        )
        self.autograph = False
        self.rewritten: dict[str, set[str]] = defaultdict(set)  # the layers that each rewrite really replaced
        self.kernels: set[str] = set()  # the families that they really used
        self.recomputed: set[str] = set()  # the blocks that were
        self.chunked_logits: list[tf.Tensor] = []  # that a loss has done without
        self._blockwise_forms: set[str] = set()

    def region(self, function: Callable, *reaches: Reach) -> Callable:
        """`function` as one XLA program if the plan has one of these reaches, and otherwise as it is."""
        return _tf_function(function, jit_compile=True) if self.plan.xla_reach in reaches else function

    def clustering(self) -> AbstractContextManager:
        """Under the reach `clusters`, offers the ops made inside to XLA. It does not reach into loops and branches."""
        return tf.xla.experimental.jit_scope() if self.plan.xla_reach is Reach.CLUSTERS else nullcontext()

    def entry(self, function: Callable, *reaches: Reach) -> Entry:
        """`function` as something to call from Python. Only inside it do the model's layers follow the plan."""
        return Entry(self, function, jit_compile=self.plan.xla_reach in reaches)

    @contextmanager
    def tracing(self, rewritten: Callable[..., object] | None = None) -> Iterator[None]:
        """`rewritten(substitute, ...)` is called in place of each method that the plan rewrites."""
        model, plan, target = self.model, self.plan, self.target
        with ExitStack() as stack:
            if plan.precision:
                stack.enter_context(precision.applied(model, plan.precision, self._float32_layers()))
            if self.autograph:
                stack.enter_context(control_flow.converted(model, plan.loop_limit if plan.model_in_xla else None))
            if not self.uses_cudnn and (plan.model_in_xla or cudnn.layers_of(model)):
                stack.enter_context(cudnn.generic_loops(model))
            in_xla = plan.model_in_xla and not tf.executing_eagerly()
            if in_xla or target.float32_draws:
                stack.enter_context(draws.like_a_graph(target.device, in_xla, target.float32_draws))
            for layer in keras_private.layers_of(model) if target.device == "GPU" else ():
                # A subclass may do more than look ids up.
                if type(layer).call is keras.layers.Embedding.call:
                    stack.enter_context(patched(layer, call=functools.partial(_with_wide_ids, layer.call)))
            # Both look for layers that are as Keras made them, which a patched one no longer is.
            checked = [one for one in self.substitutes() if one.key not in self._unfit]
            heads = chunked_loss.possible_heads(model) if plan.savings.chunked_loss else []
            stack.enter_context(rewrites.applied(checked, rewritten or self._rewritten))
            if plan.kernels:
                stack.enter_context(loss.applied())
            if not tf.executing_eagerly():
                self._enter_savings(stack, heads)
            stack.enter_context(bridge.families_used.recording(self.kernels))
            stack.callback(keras_private.forget_losses, model)
            yield

    def _enter_savings(self, stack: ExitStack, heads: list[keras.Layer]) -> None:
        savings, target = self.plan.savings, self.target
        if heads:
            targets = targets_of(heads, target, self._float32_layers())
            stack.enter_context(chunked_loss.applied(heads, targets, self.chunked_logits))
        if savings.blockwise_attention:
            stack.enter_context(attention_forms.scoreless_forms.recording(self._blockwise_forms))
        if savings.micro_batches > 1:
            for layer in filter(rewrites.dropout.is_by_unit, keras_private.layers_of(self.model)):
                stack.enter_context(
                    patched(layer, call=functools.partial(rewrites.dropout.in_a_micro_batch, layer, target))
                )
        if savings.recompute:
            blocks = recompute.blocks_of(self.model, savings.recompute)
            stack.enter_context(recompute.applied(blocks, target.in_xla, self.recomputed))

    def savings_that_ran(self) -> Savings:
        """Of the plan's, those that the traces so far really make."""
        # Logits that anything else reads are computed whole after all.
        needs_all_logits = any(one.op in operations.running(one.graph) for one in self.chunked_logits)
        return replace(
            self.plan.savings,
            chunked_loss=bool(self.chunked_logits) and not needs_all_logits,
            blockwise_attention=bool(self._blockwise_forms),
            recompute=tuple(sorted(self.recomputed)) or False,
        )

    def _suits_one_thread_so_far(self) -> bool:
        return self.may_run_on_one_thread and executor.suits_one_thread(tf.compat.v1.get_default_graph())

    def either(self, condition: tf.Tensor, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """A `tf.cond` for its effects alone, in a form that keeps the step on one thread if it may yet run there."""
        (executor.either if self._suits_one_thread_so_far() else tf.cond)(condition, then, otherwise)

    def after_step(self) -> None:
        """Tidies the graph that a whole step has just been traced into."""
        if self.plan.kernels and not tf.executing_eagerly():
            shortcuts.skip_fused_results(graph := tf.compat.v1.get_default_graph())
            if "activation" in rewrites.kernel_families(self.plan.rewrites):
                arithmetic.move_to_kernels(graph)
            if self._suits_one_thread_so_far():
                shortcuts.skip_reshaping(graph)

    def substitutes(self) -> list[rewrites.Substitute]:
        """One for each rewrite of the plan and each layer that it fits, checked or not."""
        return rewrites.substitutes(self.model, self.plan.rewrites, self.target, self._float32_layers())

    def _float32_layers(self) -> list[keras.Layer]:
        plan = self.plan
        return precision.float32_layers(self.model, plan.precision, plan.keep_float32) if plan.precision else []

    def _rewritten(self, substitute: rewrites.Substitute, /, *arguments: object, **named: object) -> object:
        result = substitute(*arguments, **named)
        if isinstance(result, AsWritten):
            return result.result
        if result is NotImplemented:
            return substitute.original(*arguments, **named)
        self.rewritten[substitute.rewrite.name].add(substitute.layer.name)
        return result

    def running(self) -> AbstractContextManager:
        """Grappler reads its options when a function is called."""
        return tf_private.grappler_passes(dict(self.plan.grappler)) if self.plan.grappler else nullcontext()


class Entry:
    """A compiled function that counts its traces and explains why XLA refused it."""

    def __init__(self, compiler: Compiler, function: Callable, jit_compile: bool) -> None:
        self.compiler = compiler
        self.traces = 0
        self._on_one_thread: bool | None = None  # until a trace has shown

        def traced(*arguments: Nest) -> Nest:
            with compiler.tracing():
                result = function(*arguments)
            self.traces += not tf.executing_eagerly()
            return result

        self._traced = traced
        self._make = lambda: traced if compiler.plan.run_eagerly else _tf_function(traced, jit_compile)
        self.function: Any = self._make()

    def __call__(self, *arguments: Nest) -> Nest:
        try:
            with self._running():
                return self._with_autograph_if_needed(lambda: self.function(*arguments))
        except tf.errors.OpError as error:
            if refusal := blockers.from_error(error, self.compiler.model, self.compiler.plan):
                raise refusal from None
            raise

    def trace(self, *arguments: Nest) -> tf.types.experimental.ConcreteFunction:
        """The concrete function, without running it."""
        with _collecting_no_garbage():
            traced = self._with_autograph_if_needed(lambda: self.function.get_concrete_function(*arguments))
        if self.compiler.may_run_on_one_thread and self._on_one_thread is not False:
            self._on_one_thread = executor.suits_one_thread(traced.graph)
        return traced

    def _running(self) -> AbstractContextManager:
        if self._on_one_thread and not tf_private.is_profiling():
            return tf_private.single_threaded_executor()
        return self.compiler.running()

    def graph(self, *specs: Nest) -> tf.Graph:
        """One trace that is only looked at."""
        with _collecting_no_garbage():
            return self._with_autograph_if_needed(lambda: tf_private.graph_of(self._traced, *specs))

    def _with_autograph_if_needed(self, attempt: Callable) -> Nest:
        """Converting is slow and most models do without, so it waits for a trace to fail. That ran no op yet."""
        model = self.compiler.model
        converted = len(control_flow.user_code(model)) if self.compiler.autograph and not self.traces else None
        try:
            return attempt()
        except BaseException as error:
            if not self.traces:
                # After a first trace that made variables and failed, a `tf.function` silently does nothing.
                self.function = self._make()
            # A first trace builds losses, metrics and layers as it goes, so each try may show more code to convert.
            is_new = not self.compiler.autograph or converted not in (None, len(control_flow.user_code(model)))
            if not (isinstance(error, control_flow.SYMPTOMS) and is_new) or self.compiler.plan.run_eagerly:
                raise
        self.compiler.autograph = True
        return self._with_autograph_if_needed(attempt)


@contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """A trace makes so many lasting objects that Python would walk all of TensorFlow's, and free next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_wide_ids(call: Callable, inputs: tf.Tensor, *more: object, **named: object) -> tf.Tensor:
    """Beside a GPU, TensorFlow does its int32 arithmetic on the host."""
    return call(tf.cast(inputs, tf.int64) if isinstance(inputs, tf.Tensor) else inputs, *more, **named)


def variable_outside_trace(value: tf.Tensor | float, **options: object) -> tf.Variable:
    """Call it inside `tf.init_scope`. A `tf.function` that sees a variable being made traces a second time."""
    return tf.Variable(value, trainable=False, experimental_enable_variable_lifting=False, **options)


def _tf_function(function: Callable, jit_compile: bool) -> Callable:
    # TensorFlow warns of retracing per code object, which all plans and replicas share. A partial has none.
    named = functools.update_wrapper(functools.partial(function), function, ("__name__",), ())
    del named.__wrapped__
    return tf.function(named, jit_compile=jit_compile or None, autograph=False)
