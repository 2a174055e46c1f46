"""TensorBoard's event file, written directly: `tf.summary` would run several eager ops for every number."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.text.summary_v2 import text_pb

from trainer.aliases import Record


class EventFile:
    """One process's events for one run."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a run's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._writer = tf.io.TFRecordWriter(str(folder / name))
        self._write(file_version="brain.Event:2")

    def _write(self, step: int = 0, **content: object) -> None:
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def restart(self, step: int) -> None:
        """TensorBoard forgets what an earlier process wrote from this step on."""
        self._write(step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Record) -> None:
        numbers = {tag: value for tag, value in values.items() if isinstance(value, int | float)}
        self.summary(Summary(value=[Summary.Value(tag=tag, simple_value=one) for tag, one in numbers.items()]), step)

    def histogram(self, step: int, tag: str, values: list[float]) -> None:
        self.summary(histogram_pb(tag, np.array(values)), step)

    def text(self, tag: str, markdown: str, step: int = 0) -> None:
        self.summary(text_pb(tag, markdown), step)

    def summary(self, summary: Summary, step: int = 0) -> None:
        self._write(step, summary=Summary.FromString(summary.SerializeToString()))

    def graph(self, graph: tf.Graph) -> None:
        self._write(graph_def=graph.as_graph_def().SerializeToString())

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def close_quietly(self) -> None:
        """Everything was flushed after its block, and a failure here would hide the one that ended the run."""
        with suppress(tf.errors.OpError):
            self.close()
