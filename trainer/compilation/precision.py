"""Running a model in another precision than it was built in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras

from trainer.compilation.plan import Precision
from trainer.errors import BadInput, suggest
from trainer.internals import keras_private

POLICIES = {precision.policy for precision in Precision}
# These read raw features, which 16 bits would round before they are centred or binned.
READS_RAW_VALUES = (keras.layers.Normalization, keras.layers.Discretization, keras.layers.InputLayer)
# A projection to so many classes can be half of a step's arithmetic.
LEAST_VOCABULARY = 4096


def own_precision(model: keras.Model) -> str:
    """The model's policy, taking a mixed layer anywhere to make it mixed."""
    names = [layer.dtype_policy.name for layer in keras_private.layers_of(model) if layer.weights]
    return next((name for name in names if name.startswith("mixed")), names[-1] if names else "float32")


def float32_layers(model: keras.Model, precision: Precision, names: tuple[str, ...]) -> list[keras.Layer]:
    layers = keras_private.layers_of(model)
    known = [layer.name for layer in layers]
    for name in names:
        if name not in known:
            raise BadInput(f"compile.keep_float32: the model has no layer {name}. {suggest(name, known)}")
    kept = [layer for layer in layers if layer.name in names or isinstance(layer, READS_RAW_VALUES)]
    outputs = [layer for layer in keras_private.output_layers(model) if isinstance(layer, keras.Layer)]
    if precision is Precision.BFLOAT16_PRODUCTS:  # under which logits are float32 sums anyway
        outputs = [layer for layer in outputs if _classes(layer) < LEAST_VOCABULARY]
    return [inner for layer in kept + outputs for inner in keras_private.layers_of(layer)]


def _classes(layer: keras.Layer) -> int:
    if isinstance(layer, keras.layers.ReversibleEmbedding):
        return layer.input_dim
    return layer.units if isinstance(layer, keras.layers.Dense) else 0


@contextmanager
def applied(model: keras.Model, precision: Precision, exact: list[keras.Layer]) -> Iterator[None]:
    kept = set(map(id, exact))
    with ExitStack() as stack:
        for layer in keras_private.layers_of(model):
            # float64, integer and quantised layers have their reasons.
            if layer.dtype_policy.name in POLICIES:
                stack.enter_context(
                    keras_private.with_policy(layer, "float32" if id(layer) in kept else precision.policy)
                )
        yield
