"""A model's answer for every example of a split, to set beside the right ones."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Batch
from trainer.data.batches import Arrays, Batches, leaves_of, map_present, some_inputs, without_autotuning
from trainer.data.examples import Description
from trainer.devices import Devices, cudnn, on_host
from trainer.models.hooks import has_own_objective
from trainer.models.outputs import gives_logits, probabilities
from trainer.reports.scores import Scores

BATCH_VALUES = 2**17  # per call: many rows of a table, or a few images


def assess(model: keras.Model, data: Batches, description: Description, devices: Devices) -> Scores | None:
    """None unless the model gives one answer per example, and this process can read all of them."""
    if description.task == "next_token" or data.user_sharded:
        return None
    if not isinstance(data, Arrays) and (data.endless or not data.restarts or (data.sharded and devices.workers > 1)):
        return None
    with devices.on_first(), cudnn.where_it_runs(model, devices.names[0]):
        sample = model.predict_step((some_inputs(data),))
        if keras.tree.is_nested(sample) or len(sample.shape) != 2:
            return None
        if has_own_objective(model) and sample.shape[1] != description.outputs:
            return None
        regresses = description.task == "regression"
        logits = not regresses and gives_logits(sample)
        traced, parts = tf.function(model.predict_step, reduce_retracing=True), list[tuple]()
        for batch in _batches(data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            # Tracing takes longer than one call.
            outputs = np.asarray((traced if parts else model.predict_step)((x,)), "float32")
            y = np.asarray(y).reshape(len(outputs), -1)
            weights = np.ones(len(y)) if weights is None else np.reshape(weights, (len(y), -1)).mean(1)
            if regresses:
                parts.append((y, outputs, weights))
                continue
            y = y.argmax(1) if description.one_hot else y[:, 0].astype(int)
            chances = probabilities(outputs, logits)
            if y.max() >= chances.shape[1] or y.min() < 0:
                return None
            parts.append((y, chances.argmax(1), weights, -np.log(np.maximum(chances[np.arange(len(y)), y], 1e-7))))
    if not parts or not sum(part[2].sum() for part in parts):
        return None
    targets, predictions, weights, *log_loss = map(np.concatenate, zip(*parts, strict=True))
    if regresses:
        return Scores(targets, predictions, weights)
    names = description.class_names or []
    return Scores(targets, predictions, weights, [*names, *map(str, range(len(names), chances.shape[1]))], *log_loss)


def _batches(data: Batches) -> Iterator[Batch]:
    if not isinstance(data, Arrays):
        with on_host():
            batches = iter(without_autotuning(data.open_pass(0)))
        yield from batches
        return
    rows = max(BATCH_VALUES // leaves_of(data.tensors)[0].shape[1:].num_elements(), data.batch_size)
    for part in (slice(start, start + rows) for start in range(0, data.rows, rows)):
        with on_host():
            batch = map_present(lambda leaf, part=part: leaf[part], data.tensors)
        yield batch
