"""A replica's batch in several passes, each of which holds the activations of its own rows alone."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation import blockers, draws, hazards
from trainer.compilation.chunks import at_least_one, ceil_div
from trainer.compilation.operations import walk
from trainer.compilation.rewrites import dropout
from trainer.data.batches import map_present, rows_of
from trainer.engine.state import State
from trainer.internals import keras_private


def obstacle(state: State, dense: bool) -> str | None:
    """Why micro-batches would give another result, as far as the traced step shows."""
    layers = keras_private.layers_of(state.model)
    if not dense:
        return "the batch is not all dense numbers"
    if state.own_step:
        return "the model has its own train_step"
    if effect := state.probe.hazards.side_effect:
        return f"each would repeat {effect}"
    if state.statistics or any(getattr(layer, "stateful", False) for layer in layers):
        return "a layer keeps statistics or a state of the batch"
    dropouts, names = {layer.name for layer in filter(dropout.is_by_unit, layers)}, {layer.name for layer in layers}
    for found in walk(state.probe.graph) if state.probe.graph else ():
        is_draw = hazards.SEEDED_DRAW.fullmatch(found.op.type)
        if is_draw and (layer := blockers.layer_of(found.name, names)) not in dropouts:
            return f"{f'layer {layer}' if layer else 'the step'} draws random numbers for the whole batch"
    return None


def summed(work: Callable[[Batch], Nest], batch: Batch, count: int, model: keras.Model) -> Nest:
    """The sum of `work` over at most `count` parts. The first is traced apart, since it may be shorter."""
    rows = rows_of(batch)
    size = at_least_one(ceil_div(rows, count))
    turns = at_least_one(ceil_div(rows, size)) - 1
    first_rows = rows - turns * size
    seeds = list(filter(keras_private.is_seed, model.variables))
    seeds_before = [seed.value.read_value() for seed in seeds]

    def part(start: tf.Tensor | int, offsets: tf.Tensor) -> Nest:
        for seed, value in zip(seeds, seeds_before, strict=True):
            seed.assign(value)
        own = map_present(lambda leaf: tf.gather(leaf, offsets + start), batch)
        with draws.micro_batch.set(draws.Window(start, keras.ops.shape(offsets)[0])):
            # An embedding's slices would pile up, in a length that XLA cannot follow.
            return map_present(tf.convert_to_tensor, work(own))

    first, offsets = part(0, tf.range(first_rows, dtype=tf.int64)), tf.range(size, dtype=tf.int64)
    start = [leaf for leaf in tf.nest.flatten(first) if leaf is not None]

    def body(turn: tf.Tensor, sums: list[tf.Tensor]) -> tuple:
        terms = tf.nest.flatten(part(tf.cast(first_rows + turn * size, tf.int64), offsets))
        pairs = zip(sums, (term for term in terms if term is not None), strict=True)
        return turn + 1, [tf.ensure_shape(total + term, total.shape) for total, term in pairs]

    sums = iter(tf.while_loop(lambda turn, _: turn < turns, body, (0, start), parallel_iterations=1)[1])
    return map_present(lambda _: next(sums), first)
