"""The built-in models. They size themselves to the data, and use only Keras's own layers, so plain Keras opens them."""

import math

import keras
import numpy as np
from keras import layers

from trainer.data.examples import Description
from trainer.errors import BadInput
from trainer.models.outputs import TARGET_UNITS

# Positions are learnt, so sequences of varying length need a limit.
MAX_POSITIONS = 4096


def mlp(data: Description, widths: list[int], dropout: float) -> keras.Model:
    inputs, x = numbers(data)
    x = layers.Flatten()(x) if len(x.shape) > 2 else x
    for width in widths:
        x = _dropped(layers.Dense(width, activation="relu")(x), dropout)
    return finish("mlp", inputs, x, data)


def convnet(data: Description, filters: list[int], hidden: int, dropout: float) -> keras.Model:
    inputs, x = _image(data)
    for count in filters:
        # A small image has no border to spare, and at last nothing left to pool.
        x = layers.Conv2D(count, 3, padding="valid" if min(x.shape[1:3]) > 10 else "same", activation="relu")(x)
        x = layers.MaxPool2D()(x) if min(x.shape[1:3]) > 1 else x
    x = _dropped(layers.Flatten()(x), dropout)
    if hidden:
        x = _dropped(layers.Dense(hidden, activation="relu")(x), dropout)
    return finish("convnet", inputs, x, data)


def resnet(data: Description, filters: list[int], blocks: int) -> keras.Model:
    def normalised(x: keras.KerasTensor, count: int, size: int = 3, stride: int = 1) -> keras.KerasTensor:
        convolved = layers.Conv2D(count, size, stride, padding="same", use_bias=False)(x)
        # Keras's momentum of 0.99 takes hundreds of steps to forget its start, which spoils a short run's validation.
        return layers.BatchNormalization(momentum=0.9)(convolved)

    inputs, x = _image(data)
    x = layers.ReLU()(normalised(x, filters[0]))
    for stage, count in enumerate(filters):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            shortcut = normalised(x, count, 1, stride) if stride > 1 else x
            x = normalised(layers.ReLU()(normalised(x, count, 3, stride)), count)
            x = layers.ReLU()(layers.Add()([x, shortcut]))
    return finish("resnet", inputs, layers.GlobalAveragePooling2D()(x), data)


def transformer(data: Description, width: int, depth: int, heads: int, dropout: float) -> keras.Model:
    if width % heads:
        raise BadInput(f"model.width={width} must be a multiple of model.heads={heads}.")
    inputs, x = _sequence(data, width)
    x = x if data.vocabulary else layers.Dense(width)(x)
    ones = keras.ops.ones_like(inputs if data.vocabulary else x[:, :, 0], "int32")
    positions = keras.ops.minimum(keras.ops.cumsum(ones, axis=1) - 1, MAX_POSITIONS - 1)
    x = layers.Add()([x, layers.Embedding(min(x.shape[1] or MAX_POSITIONS, MAX_POSITIONS), width)(positions)])
    causal = data.task == "next_token"
    real = keras.ops.not_equal(inputs, 0) if data.padded else None
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(heads, width // heads)
        h = attention(h, h, use_causal_mask=causal, attention_mask=None if real is None else real[:, None, :])
        x = layers.Add()([x, _dropped(h, dropout)])
        h = layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, _dropped(layers.Dense(width)(h), dropout)])
    x = layers.LayerNormalization()(x)
    return finish("transformer", inputs, x if causal else layers.GlobalAveragePooling1D()(x, mask=real), data, True)


def lstm(data: Description, units: int, embedding: int) -> keras.Model:
    inputs, x = _sequence(data, embedding, mask_zero=data.padded)
    return finish("lstm", inputs, layers.LSTM(units, return_sequences=data.task == "next_token")(x), data, True)


def numbers(data: Description) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The model's input, and that standardised. Scaling is part of the model, so that it takes the data as stored."""
    if None in data.input_shape:
        raise BadInput("This model needs examples of one size. Use model=lstm or model=transformer.")
    inputs = keras.Input(data.input_shape)
    if data.mean is None:
        return inputs, inputs
    axis = -1 if np.ndim(data.mean) else None
    return inputs, layers.Normalization(axis=axis, mean=data.mean, variance=data.variance)(inputs)


def _image(data: Description) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    inputs, x = numbers(data)
    shape = list(x.shape[1:])
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        shape = [side, side] if side**2 == shape[0] else [1, *shape]
    if len(shape) > 3:
        raise BadInput(f"This model takes images, and the examples are shaped {tuple(shape)}. Use model=mlp.")
    return inputs, x if len(x.shape) == 4 else layers.Reshape((*shape, 1))(x)


def _sequence(data: Description, width: int, mask_zero: bool = False) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """Tokens are embedded, an image is a sequence of rows, and a vector a sequence of numbers."""
    if data.vocabulary:
        inputs = keras.Input(data.input_shape, dtype="int32")
        return inputs, layers.Embedding(data.vocabulary, width, mask_zero=mask_zero)(inputs)
    inputs, x = numbers(data)
    return inputs, x if len(x.shape) == 3 else layers.Reshape((x.shape[1], -1))(x)


def _dropped(x: keras.KerasTensor, rate: float) -> keras.KerasTensor:
    return layers.Dropout(rate)(x) if rate else x


def finish(
    name: str, inputs: keras.KerasTensor, features: keras.KerasTensor, data: Description, sequential: bool = False
) -> keras.Model:
    """Classifiers give logits, and regressions the target in its own units."""
    if data.task == "next_token" and not sequential:
        raise BadInput(f"The data has a label per position, and {name} gives one per example. Use model=transformer.")
    head = layers.Dense(data.outputs, name="head")
    outputs = head(features)
    if data.has_table_defaults:
        # It starts near the constant guess, which a small or noisy table may give no reason to leave.
        head.kernel.assign(head.kernel * 0.1)
        if data.task == "classification" and not data.class_weights:
            head.bias.assign(np.log(np.array(data.target_mean, "float32")))
    if data.task == "regression" and data.target_scale:
        outputs = layers.Rescaling(data.target_scale, data.target_mean, name=TARGET_UNITS)(outputs)
    return keras.Model(inputs, outputs, name=name)
