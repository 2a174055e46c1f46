"""Small random KerasHub tasks, one of each family, with batches that they take."""

import keras
import keras_hub
import numpy as np

VOCABULARY, LENGTH, ROWS = 53, 21, 10
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24}
GROUPED = SIZES | {"num_query_heads": 4, "num_key_value_heads": 2}
hub = keras_hub.models


def _gemma():
    window = {"use_sliding_window_attention": True, "sliding_window_size": 7}
    return hub.GemmaBackbone(**GROUPED, **window, head_dim=6, dropout=0.1, final_logit_soft_cap=3.0)


def _vit():
    sizes = {"num_layers": 2, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 24}
    return hub.ViTBackbone((8, 8, 3), 2, **sizes, dropout_rate=0.1, attention_dropout=0.1)


FAMILIES = {
    "gpt2": lambda: hub.GPT2CausalLM(hub.GPT2Backbone(**SIZES, num_heads=2, max_sequence_length=32)),
    "llama": lambda: hub.LlamaCausalLM(hub.LlamaBackbone(**GROUPED)),
    "gemma": lambda: hub.GemmaCausalLM(_gemma()),
    "qwen": lambda: hub.QwenCausalLM(
        hub.QwenBackbone(**GROUPED, use_sliding_window_attention=True, sliding_window_size=7)
    ),
    "bert": lambda: hub.BertTextClassifier(hub.BertBackbone(**SIZES, num_heads=2, max_sequence_length=32), 3),
    "vit": lambda: hub.ViTImageClassifier(_vit(), 3),
}


def task(family, lora=False, dropout=True):
    """Without dropout, two replicas must give what one does."""
    model = FAMILIES[family]()
    if lora:
        model.backbone.enable_lora(2, ["query", "value", "query_dense", "value_dense", "attention_output", "dense_1"])
    random = np.random.default_rng(0)
    for weight in model.weights:
        # First values such as 0.02, or LoRA's zeros, would leave much of the step without effect.
        weight.assign(weight + random.normal(0, 0.2, weight.shape))
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout) and not dropout:
            layer.rate = 0.0
    model.compile(optimizer=keras.optimizers.SGD(0.1, momentum=0.5), jit_compile=False)
    return model


def data(family):
    """Rows of several lengths, and a short last batch at a batch size of 4."""
    random = np.random.default_rng(0)
    if family == "vit":
        return {"x": random.normal(size=(ROWS, 8, 8, 3)).astype("float32"), "y": random.integers(3, size=ROWS)}
    ids = random.integers(1, VOCABULARY, (ROWS, LENGTH + 1)).astype("int32")
    real = (np.arange(LENGTH) < random.integers(3, LENGTH + 1, (ROWS, 1))).astype("int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": real}
    if family == "bert":
        return {"x": x | {"segment_ids": 0 * real}, "y": random.integers(3, size=ROWS)}
    return {"x": x, "y": ids[:, 1:], "sample_weight": real.astype("float32")}


def wide():
    """For the command line. Most of its memory goes to logits."""
    return hub.GPT2CausalLM(hub.GPT2Backbone(8192, 2, 2, 32, 64, max_sequence_length=128))


def tokens(rows=16):
    ids = np.random.default_rng(0).integers(1, 8192, (rows, 129)).astype("int32")
    return {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]
