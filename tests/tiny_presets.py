"""Presets with a few random weights, and files to train them on."""

import string
from pathlib import Path

import keras
import keras_hub
import numpy as np

WORDS = ["good", "fine", "bad", "poor", "the", "film", "is", "very"]
POSITIONS = 32


def language_model(folder, seed=0):
    keras.utils.set_random_seed(seed)
    # Ġ and Ċ are how byte-pair vocabularies write a space and a line end.
    tokens = ["!", *string.ascii_lowercase, "Ġ", "Ċ", "=", "th", "<|endoftext|>"]
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer({token: n for n, token in enumerate(tokens)}, ["t h"])
    backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 16, 32, dropout=0.0, max_sequence_length=POSITIONS)
    backbone.set_weights([weight * 10 if weight.ndim > 1 else weight for weight in backbone.get_weights()])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer)
    keras_hub.models.GPT2CausalLM(backbone, preprocessor).save_to_preset(str(folder))


def text_classifier(folder):
    keras.utils.set_random_seed(0)
    tokenizer = keras_hub.tokenizers.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    backbone = keras_hub.models.BertBackbone(len(WORDS) + 5, 1, 2, 16, 32, max_sequence_length=POSITIONS)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, POSITIONS)
    keras_hub.models.BertTextClassifier(backbone, 5, preprocessor).save_to_preset(str(folder))


def image_classifier(folder):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 128, offset=-1.0)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    keras_hub.models.ResNetImageClassifier(backbone, 5, preprocessor).save_to_preset(str(folder))


def sentences(count, most_words):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(1, most_words + 1))) for _ in range(count)]


def image_folder(count=6):
    """The images are oblong, so that cropping and squeezing them differ."""
    random = np.random.default_rng(0)
    for name, brightest in (("dark", 90), ("light", 256)):
        Path("images", name).mkdir(parents=True)
        for number in range(count):
            keras.utils.save_img(
                f"images/{name}/{number}.png", random.integers(brightest, size=(20, 30, 3)), scale=False
            )
    return sorted(Path("images").glob("*/*.png"))
