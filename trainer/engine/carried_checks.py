"""The checks that XLA or a GPU would drop, carried as a number that the host reads once a block."""

import tensorflow as tf

from trainer.compilation import blockers, hazards, preconditions
from trainer.compilation.compiler import Compiler
from trainer.compilation.preconditions import FailedCheck
from trainer.engine.replicas import OneReplica


class CarriedChecks:
    """Adds a flag for each op of a step that has a precondition, and raises for the first that failed."""

    def __init__(self, compiler: Compiler, replicas: OneReplica) -> None:
        self._replicas, self._state = replicas, replicas.state
        self._in_xla, self._on_gpu = compiler.plan.model_meets_xla, compiler.target.device == "GPU"
        self._any = False

    def mark(self) -> int | None:
        """Where the graph that is being traced ends now."""
        if tf.executing_eagerly() or not (self._in_xla or self._on_gpu):
            return None
        return len(tf.compat.v1.get_default_graph().get_operations())

    def since(self, mark: int | None) -> tf.Tensor | None:
        """Notes the first check that fails among the ops made since then, and returns whether all hold."""
        if mark is None:
            return None
        messages, names = self._state.check_messages, blockers.layer_names(self._state.model)
        flags = []
        for op in tf.compat.v1.get_default_graph().get_operations()[mark:]:
            needed = None if hazards.is_gradient(op.name) else preconditions.of(op)
            if needed and needed.holds and (self._in_xla or not needed.on_gpu):
                layer = blockers.layer_of(op.name, names)
                message = f"In {f'layer {layer}' if layer else 'the loss, a metric or the step'}, {needed.fault}."
                flags.append((messages.setdefault(message, len(messages) + 1), needed.holds()))
        if not flags:
            return None
        self._any, failed, noted = True, tf.zeros([], tf.int64), self._state.failed_check
        for number, holds in reversed(flags):
            failed = tf.where(holds, failed, tf.constant(number, tf.int64))
        noted.assign(tf.where(noted.value > 0, noted.value, failed))
        return tf.equal(failed, 0)

    def raise_if_failed(self, training: bool) -> None:
        if not self._any:
            return
        copies = self._replicas.copies(self._state.failed_check)
        if number := int(self._replicas.devices.all_reduce_max(max(int(copy.numpy()) for copy in copies))):
            for copy in copies:
                copy.assign(0)
            raise FailedCheck(
                f"{list(self._state.check_messages)[number - 1]} Look for the cause in the "
                f"{'training' if training else 'validation'} data. On a CPU, compile=graph shows the values."
            )
