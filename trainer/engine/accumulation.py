"""Summing the micro-batches of an update, and counting them. Updates are counted from each epoch's start."""

import tensorflow as tf

from trainer.compilation.compiler import variable_outside_trace
from trainer.devices import Devices, on_host
from trainer.engine.packing import Packed, Packer


class Accumulation:
    """Knows when an update is due, inside the step and outside it, and holds each replica's sum until then."""

    def __init__(self, steps: int, packer: Packer, devices: Devices) -> None:
        self.steps = steps  # per update
        self._packer, self._devices = packer, devices
        self._sums: dict[int, Accumulator] = {}
        with on_host():
            self._pending = tf.Variable(0, dtype=tf.int64, trainable=False)

    def add(self, replica: int, part: Packed) -> None:
        if replica not in self._sums:
            self._sums[replica] = Accumulator(self._packer, self._devices.names[replica])
        self._sums[replica].add(part)

    def count_and_is_due(self) -> tf.Tensor:
        with on_host():
            return self._pending.assign_add(1) >= self.steps

    def take(self, replica: int) -> Packed:
        with on_host():
            self._pending.assign(0)
        return self._sums[replica].take()

    def start_at(self, step_in_epoch: int) -> None:
        """Forget what was accumulated before, also by a rehearsal."""
        if self.steps > 1 and int(self._pending.numpy()) + step_in_epoch % self.steps:
            self._pending.assign(step_in_epoch % self.steps)
            for accumulator in self._sums.values():
                accumulator.take()

    def is_between_updates(self, step_in_epoch: int) -> bool:
        return step_in_epoch % self.steps > 0

    def ending_on_an_update(self, steps: int, done: int) -> int:
        """As many of `steps` after `done` as end where a checkpoint can be taken, if any do."""
        return steps - (done + steps) % self.steps if steps > self.steps else steps

    def steps_since(self, updates: int) -> int:
        """Since the update that came this many before the last."""
        return updates * self.steps + int(self._pending.numpy())


class Accumulator:
    """One replica's sum over the micro-batches of an update."""

    def __init__(self, packer: Packer, device: str) -> None:
        def growing(tensor: tf.Tensor) -> tf.Variable:
            return variable_outside_trace(tensor, shape=[None, *tensor.shape[1:]])

        self._packer = packer
        with tf.init_scope(), tf.device(device):
            zeros = packer.zeros(rows=0)
            self._vector = variable_outside_trace(zeros.vector)
            self._slices = [(growing(one.values), growing(one.indices)) for one in zeros.slices]

    def add(self, packed: Packed) -> None:
        self._vector.assign_add(packed.vector)
        for (values, indices), more in zip(self._slices, packed.slices, strict=True):
            values.assign(tf.concat([values, more.values], 0))
            indices.assign(tf.concat([indices, more.indices], 0))

    def take(self) -> Packed:
        slices = self._packer.as_slices(
            [(values.read_value(), indices.read_value()) for values, indices in self._slices]
        )
        total = Packed(self._vector.read_value(), slices)
        zeros = self._packer.zeros(rows=0)
        self._vector.assign(zeros.vector)
        for (values, indices), none in zip(self._slices, zeros.slices, strict=True):
            values.assign(none.values)
            indices.assign(none.indices)
        return total
