"""What we need of KerasHub that it does not make public. Its classes go by name, so that it is never imported here."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

ROTATION = "_apply_rotary_pos_emb"  # the method of `RotaryEmbedding` that is given the cosines and sines
# Classes go by their module too, since other families use the same names for other arithmetic.
ROTARY = "layers.modeling.rotary_embedding.RotaryEmbedding"
ATTENTIONS = (
    "models.llama.llama_attention.LlamaAttention",
    "models.qwen.qwen_attention.QwenAttention",
    "models.gemma.gemma_attention.CachedGemmaAttention",
)
RMS_NORMS = {  # each with what it adds to its scale
    "models.llama.llama_layernorm.LlamaLayerNorm": 0.0,
    "models.qwen.qwen_layernorm.QwenLayerNorm": 0.0,
    "models.gemma.rms_normalization.RMSNormalization": 1.0,
}


def name_of(kind: type) -> str | None:
    package, _, module = kind.__module__.partition(".src.")
    return f"{module}.{kind.__name__}" if package == "keras_hub" else None


def kind_among(*names: str) -> Callable[[keras.Layer], type | None]:
    """A function that gives the class of such a name which a layer is or derives from."""
    return lambda layer: next((kind for kind in type(layer).__mro__ if name_of(kind) in names), None)


def scale_offset(layer: keras.Layer) -> float:
    return sum(RMS_NORMS.get(name_of(kind) or "", 0.0) for kind in type(layer).__mro__)


def is_gelu_by_tanh(function: object) -> bool:
    names = (getattr(function, "__module__", None), getattr(function, "__name__", None))
    return names == ("keras_hub.src.utils.keras_utils", "gelu_approximate")


def attention_scale(attention: keras.Layer) -> float:
    if not hasattr(attention, "query_head_dim_normalize"):
        return attention._inv_norm_factor
    is_by_head = attention.query_head_dim_normalize
    return (attention.head_dim if is_by_head else attention.hidden_dim // attention.num_query_heads) ** -0.5


def attention_cap(attention: keras.Layer) -> float | None:
    """The soft cap on its scores, which only Gemma's may have."""
    cap = getattr(attention, "logit_soft_cap", None)
    return None if cap is None else float(cap)


def attention_mask(attention: keras.Layer, arguments: dict[str, Any]) -> tf.Tensor | None:
    """That of a call of its core, with its sliding window."""
    mask = arguments.get("attention_mask")
    if mask is None or not getattr(attention, "use_sliding_window_attention", False):
        return mask
    start = arguments.get("cache_update_index")
    return attention._mask_sliding_window(mask, cache_update_index=0 if start is None else start)
