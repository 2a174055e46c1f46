"""Whether each rewritten layer gives its original's outputs, gradients and statistics, on the inputs that it gets.

The check runs eagerly, a layer at a time. No error builds up from one layer to the next, so rounding is all it allows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation import rewrites
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import Substitute
from trainer.compilation.rewrites.base import AsWritten
from trainer.data.batches import first_rows, rows_of
from trainer.engine.prepared import Prepared
from trainer.engine.variables import preserved
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched
from trainer.tuning.checking import arithmetic

TOLERANCES = {"float32": 2e-4, "tf32": 5e-3, "16 bits": 0.1}  # of the relative error
# A gradient this much smaller than the layer's largest, or a change than its largest statistic, is rounding.
NEGLIGIBLE = 0.01
MOST_BYTES = 2**30  # of all results in the forward pass that is checked


def check_layers(ready: Prepared, plan: Plan) -> list[str]:
    """Notes in the session which layers must stay as they are, and returns why, for those that were wrong."""
    session, devices = ready.session, ready.session.devices
    compiler = Compiler(session.model, plan, devices, ready.situation.steady_shapes)
    every = compiler.substitutes()
    if pending := [one for one in every if one.key not in session.checked]:
        # One replica's rows, so that the rewrites take the forms that they train in.
        rows = -(-ready.feed.batch_rows // devices.replicas)
        # An eager pass keeps more than a step does, so a large one is cut down.
        share = min(MOST_BYTES / max(ready.situation.forward_bytes, 1), 1) / plan.savings.micro_batches
        batch = first_rows(ready.feed.sample, math.ceil(rows * share))
        found = _errors(ready, compiler, {one.key for one in pending}, batch)
        by_worker = devices.all_gather([found.get(one.key) for one in pending])
        for one, errors in zip(pending, zip(*by_worker, strict=True), strict=True):
            session.checked.add(one.key)
            if None in errors:
                session.unfit[one.key] = None  # the batch does not reach it, or it falls back
            elif (excess := max(errors)) > 1:
                wrong = f"{excess:.2g} times as far as rounding explains" if math.isfinite(excess) else "altogether"
                session.unfit[one.key] = f"{one.rewrite.name} is off in layer {one.layer.name}, {wrong}"
    return [reason for one in every if (reason := session.unfit.get(one.key))]


def _errors(ready: Prepared, compiler: Compiler, pending: set[rewrites.Key], batch: Batch) -> dict[rewrites.Key, float]:
    """In units of the tolerance."""
    session, model = ready.session, ready.session.model
    errors: dict[rewrites.Key, float] = {}
    seen = set()
    inside: list[Substitute] = []

    def checked(substitute: Substitute, /, *arguments: Nest, **named: Nest) -> Nest:
        # A layer that is used many times is checked once for each way in which it is called.
        way = (substitute.key, repr(tf.nest.map_structure(lambda one: getattr(one, "shape", one), (arguments, named))))
        if substitute.key in pending and way not in seen and not inside and tf.executing_eagerly():
            seen.add(way)
            inside.append(substitute)
            try:
                error = _error(substitute, arguments, named)
            finally:
                inside.pop()
            if error is not None:
                errors[substitute.key] = max(error, errors.get(substitute.key, 0.0))
        return substitute.original(*arguments, **named)

    try:
        # Inside a model's own step its tape is recording, which a rewrite would take for a gradient of its gradient.
        no_outer_tape = patched(tf_private, tape_is_recording=lambda: False)
        with session.aside(), session.replicas.on(0), compiler.tracing(checked), no_outer_tape:
            if session.state.own_step:
                model.train_step(batch)
            else:
                keras_private.call_model(model, keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)
    except tf.errors.ResourceExhaustedError:
        if rows_of(batch) == 1:
            raise
        return _errors(ready, compiler, pending, first_rows(batch, -(-rows_of(batch) // 4)))
    return errors


class Pass(NamedTuple):
    """One form's forward pass."""

    tape: tf.GradientTape
    outputs: list[Nest]
    statistics: list[tf.Tensor]


def _error(substitute: Substitute, arguments: tuple, named: dict[str, Nest]) -> float | None:
    layer, target = substitute.layer, substitute.target
    inputs = [one for one in tf.nest.flatten((arguments, named)) if _is_float(one)]
    statistics = [one for one in layer.non_trainable_weights if keras.backend.is_float_dtype(one.dtype)]
    before = [one.value.read_value() for one in statistics]

    def run(method: Callable) -> Pass | None:
        if upstream := substitute.rewrite.upstream:
            method = tf.function(lambda x, form=method: form(upstream(x)), autograph=False).get_concrete_function(
                inputs[0]
            )
        with preserved([*layer.non_trainable_variables, keras_private.global_seed_state()]), tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = method(inputs[0]) if upstream else method(*arguments, **named)
            after = [one.value.read_value() for one in statistics]
        is_ours = outputs is not NotImplemented and not isinstance(outputs, AsWritten)
        return Pass(tape, tf.nest.flatten(outputs), after) if is_ours else None

    if not (ours := run(substitute)) or not (theirs := run(substitute.original)):
        return None
    pairs = [pair for pair in zip(ours.outputs, theirs.outputs, strict=True) if all(map(_is_float, pair))]
    if not pairs:
        return None
    if any(own.shape != other.shape for own, other in pairs):
        return math.inf
    # Where rounding has put an output on the other side of a ReLU's kink, the two gradients rightly differ.
    seeds = [
        tf.random.stateless_uniform(other.shape, (place, 0), -1, 1)
        * tf.cast(tf.equal(_sign(own), _sign(other)), "float32")
        for place, (own, other) in enumerate(pairs)
    ]
    sources = [*inputs, *(weight.value for weight in layer.trainable_weights)]
    own_gradients, gradients = (
        one.tape.gradient(
            outputs, sources, [tf.cast(*pair) for pair in zip(seeds, (x.dtype for x in outputs), strict=True)], "zero"
        )
        for one, outputs in zip((ours, theirs), map(list, zip(*pairs, strict=True)), strict=True)
    )
    floor = NEGLIGIBLE * max(map(_norm, gradients), default=0.0)
    errors = [_relative(own, other, 0.0) for own, other in pairs]
    errors += [_relative(own, other, floor) for own, other in zip(own_gradients, gradients, strict=True)]
    # A mean that starts at zero and stays there changes by rounding alone.
    floor = NEGLIGIBLE * max(map(_norm, before), default=0.0)
    errors += [
        _relative(own - start, other - start, floor)
        for own, other, start in zip(ours.statistics, theirs.statistics, before, strict=True)
    ]
    if None in errors:
        return None
    policy = "bfloat16" if target.bfloat16_products else layer.dtype_policy.name
    return max(one for one in errors if one is not None) / TOLERANCES[arithmetic(policy, target.device)]


def _is_float(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(tensor), tf.float32)


def _sign(tensor: tf.Tensor) -> tf.Tensor:
    return tf.sign(_wide(tensor))


def _norm(tensor: tf.Tensor) -> float:
    return math.sqrt(2 * float(tf.nn.l2_loss(_wide(tensor))))


def _relative(own: tf.Tensor, other: tf.Tensor, floor: float) -> float | None:
    """None if the original itself is not finite, which leaves nothing to compare with."""
    size, difference = _norm(other) + floor, _norm(_wide(own) - _wide(other))
    if not math.isfinite(size):
        return None
    return difference / (size + 1e-30) if math.isfinite(difference) else math.inf
