"""The core of Keras's and KerasHub's attention layers, which lies between their projections."""

import inspect
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites import attention_forms, dropout
from trainer.compilation.rewrites.base import Rewrite, Target
from trainer.compilation.rewrites.on_kernels.attention import Weighting
from trainer.internals import hub_private, keras_private

hub_kind = hub_private.kind_among(*hub_private.ATTENTIONS)


def declines(layer: keras.Layer, target: Target) -> str | None:
    if target.in_xla and not target.blockwise_attention:
        return "XLA fuses it by itself"
    if hub_kind(layer):
        return None
    _, softmax, drops = keras_private.attention_parts(layer)
    is_stock = type(softmax) is keras.layers.Softmax and type(drops) is keras.layers.Dropout
    return None if is_stock and drops.noise_shape is None and drops.rate < 1 else "its softmax or dropout is its own"


def core(layer: keras.Layer, target: Target, original: Callable, *given: Nest, **named: Nest) -> Nest:
    call = inspect.signature(original).bind(*given, **named).arguments
    inputs, is_hub = list(call.values())[:3], bool(hub_kind(layer))
    if not attention_forms.fits(*inputs) or (not is_hub and keras_private.wants_attention_scores(layer, call)):
        return NotImplemented
    if is_hub:
        # Of these, only Gemma's drops weights out. The others drop their output.
        scale, drops = hub_private.attention_scale(layer), getattr(layer, "dropout_layer", None)
        mask, by_softmax_layer = hub_private.attention_mask(layer, call), True
    else:
        scale, _, drops = keras_private.attention_parts(layer)
        mask, by_softmax_layer = call.get("attention_mask"), bool(layer.dropout)
    if mask is not None and mask.dtype != tf.bool:
        # Keras's Softmax layer reads a mask in another way than its op does, and also clears the weights by it.
        mask = tf.cast(mask, tf.float32) > 0.5 if by_softmax_layer else tf.cast(mask, tf.bool)
    mask = mask[:, None] if mask is not None and mask.shape.rank == 3 else mask
    cap = hub_private.attention_cap(layer) if is_hub else None
    weighting = Weighting(float(scale), mask, call.get("use_causal_mask", False), by_softmax_layer, cap=cap)
    if drops and drops.rate and call.get("training"):
        query, key, _ = inputs = attention_forms.with_the_same_rows(*inputs)
        rows, queries, heads, _ = keras.ops.shape(query)
        weighting = weighting._replace(
            dropped=dropout.draw(drops, [rows, heads, queries, keras.ops.shape(key)[1]], target)
        )
    result = attention_forms.attention(target, weighting, *inputs)
    return result if is_hub else (result, None)


KINDS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
REWRITE = Rewrite(
    "fused_attention",
    KINDS,
    declines,
    core,
    keras_private.ATTENTION_CORE,
    kernels=("attention", "dropout"),
    other_kind=hub_kind,
)
