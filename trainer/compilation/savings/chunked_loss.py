"""A model's last projection and its sparse cross-entropy, over chunks of rows, so that the logits never exist whole.

The model and the loss are traced as they are written. But the logits remember what they were projected from, and the
cross-entropy and the accuracy's argmax start from that. Logits that nothing else reads are then pruned from the graph.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Target, changed_by_subclass, is_plain, made_by
from trainer.compilation.rewrites.on_kernels.shortcuts import replace
from trainer.compilation.savings.projection import Projection
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched

HEADS = (keras.layers.Dense, keras.layers.ReversibleEmbedding)


@contextmanager
def applied(heads: list[keras.Layer], targets: list[Target], chunked: list[tf.Tensor]) -> Iterator[None]:
    """The logits that a loss has done without are added to `chunked`."""
    seen: dict[int, Projection] = {}

    def remembering(
        layer: keras.Layer, target: Target, call: Callable, inputs: Nest, *given: Nest, **named: Nest
    ) -> Nest:
        outputs = call(inputs, *given, **named)
        projects = isinstance(layer, keras.layers.Dense) or named.get("reverse") or any(given)
        if projects and tf.is_symbolic_tensor(inputs) and tf.is_symbolic_tensor(outputs):
            seen[id(outputs)] = Projection(layer, target, inputs, outputs)
        return outputs

    def origin(logits: Nest) -> Projection | None:
        if not tf.is_symbolic_tensor(logits) or logits.graph is not tf.compat.v1.get_default_graph():
            return None
        if made_by(logits, "Identity") or (made_by(logits, "Cast") and logits.dtype == tf.float32):
            return seen.get(id(logits)) or origin(logits.op.inputs[0])
        return seen.get(id(logits))

    def cross_entropy(stock: Callable, labels: tf.Tensor, logits: tf.Tensor, name: str | None = None) -> tf.Tensor:
        kept, source = _without_blanked_rows(logits)
        head = origin(source)
        if not (head and logits.dtype == tf.float32 and labels.shape.is_compatible_with(logits.shape[:-1])):
            return stock(labels, logits, name)
        chunked.append(head.logits)
        _spare_from_giving_its_shape(source, head)
        losses = head.losses(labels)
        return losses if kept is None else tf.where(kept, losses, math.log(logits.shape[-1]))

    def argmax(stock: Callable, x: Nest, axis: int | None = None, keepdims: bool = False) -> Nest:
        head = origin(x)
        is_known = head and head.best is not None and axis in (-1, x.shape.rank - 1) and not keepdims
        return tf.cast(head.best, tf.int32) if head and is_known else stock(x, axis=axis, keepdims=keepdims)

    with ExitStack() as stack:
        for layer, target in zip(heads, targets, strict=True):
            stack.enter_context(patched(layer, call=functools.partial(remembering, layer, target, layer.call)))
        ours = functools.partial(cross_entropy, tf.nn.sparse_softmax_cross_entropy_with_logits)
        stack.enter_context(patched(tf.nn, sparse_softmax_cross_entropy_with_logits=ours))
        numpy = keras_private.backend_numpy
        stack.enter_context(patched(numpy, argmax=functools.partial(argmax, numpy.argmax)))
        yield


def possible_heads(model: keras.Model) -> list[keras.Layer]:
    return list(filter(_may_be_the_head, keras_private.layers_of(model)))


def _may_be_the_head(layer: keras.Layer) -> bool:
    kind = next((kind for kind in HEADS if isinstance(layer, kind)), None)
    is_linear = getattr(layer, "activation", None) in (None, keras.activations.linear)
    return bool(kind and is_linear and is_plain(layer) and not changed_by_subclass(layer, kind, "call"))


def _without_blanked_rows(logits: tf.Tensor) -> tuple[tf.Tensor | None, tf.Tensor]:
    """For `ignore_class`, Keras sets whole rows of logits to zero. Gives which rows it kept, and the logits before."""
    if not made_by(logits, "SelectV2"):
        return None, logits
    kept, source, blank = logits.op.inputs
    is_by_row = kept.shape.rank == source.shape.rank and kept.shape[-1] == 1 and blank.shape.rank == 0
    return (kept[..., 0], source) if is_by_row and tf_private.folded(blank) == 0 else (None, logits)


def _spare_from_giving_its_shape(logits: tf.Tensor, head: Projection) -> None:
    for op in [op for one in (logits, head.logits) for op in one.consumers() if op.type == "Shape"]:
        shape = tf.stack([*keras.ops.shape(head.x)[:-1], logits.shape[-1]])
        replace(op.outputs[0], tf.cast(shape, op.outputs[0].dtype))
