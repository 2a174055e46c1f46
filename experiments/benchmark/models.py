"""The benchmark's models in plain Keras, and data that they can learn.

The rewrites and the tuner were developed on the `core` suite; only the dropout rewrite also on `other`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

TOKENS = 96


@dataclass(frozen=True)
class Workload:
    body: Callable  # from `keras.layers` and an input to the features that a float32 head classifies
    shape: tuple[int, ...]
    batch_size: int
    steps: int  # in an epoch
    suite: str
    tokens: bool = False
    label_per_token: bool = False
    convolutional: bool = False

    @property
    def classes(self) -> int:
        return TOKENS if self.label_per_token else 10

    def compiled(self, **flags):
        import keras

        keras.utils.set_random_seed(0)
        inputs = keras.Input(self.shape, dtype="int32" if self.tokens else "float32")
        model = keras.Model(inputs, keras.layers.Dense(self.classes, dtype="float32")(self.body(keras.layers, inputs)))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"], **flags)
        return model

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random, rows = np.random.default_rng(0), self.steps * self.batch_size
        if self.tokens:
            x = random.integers(TOKENS, size=(rows, *self.shape), dtype="int32")
            y = x if self.label_per_token else x[:, -1] % self.classes
        else:
            y = random.integers(self.classes, size=rows)
            x = random.random((rows, *self.shape), "float32") + random.random((self.classes, *self.shape), "float32")[y]
        # Some labels are wrong, so that the loss never reaches 0.
        return x, np.where(random.random(y.shape) < 0.2, 0, y).astype("int32")


class Dcgan:
    """A small DCGAN, with a train step of its own and an optimizer for each half."""

    batch_size, steps, noise = 32, 24, 32

    def compiled(self):
        import keras
        import tensorflow as tf

        keras.utils.set_random_seed(0)
        nn, noise = keras.layers, self.noise

        def stages(kind, *filters):
            return [layer for count in filters for layer in (kind(count, 4, 2, "same"), nn.LeakyReLU(0.2))]

        class Gan(keras.Model):
            def __init__(self):
                super().__init__()
                start = [keras.Input((noise,)), nn.Dense(7 * 7 * 32), nn.Reshape((7, 7, 32)), nn.BatchNormalization()]
                self.maker = keras.Sequential([*start, *stages(nn.Conv2DTranspose, 32, 16), nn.Conv2D(1, 3, 1, "same")])
                self.judge = keras.Sequential(
                    [keras.Input((28, 28, 1)), *stages(nn.Conv2D, 16, 32), nn.Flatten(), nn.Dense(1)]
                )
                self.optimizers = [keras.optimizers.Adam(2e-4), keras.optimizers.Adam(2e-4)]
                self.seeds, self.built = keras.random.SeedGenerator(0), True

            def train_step(self, real):
                with tf.GradientTape(persistent=True) as tape:
                    made = self.maker(keras.random.normal((tf.shape(real)[0], noise), seed=self.seeds), training=True)
                    of_made, of_real = self.judge(made), self.judge(real)
                    surprise = [tf.reduce_mean(tf.nn.softplus(logits)) for logits in (-of_made, of_made, -of_real)]
                    losses = {"maker_loss": surprise[0], "judge_loss": surprise[1] + surprise[2]}
                for half, optimizer, loss in zip(
                    (self.maker, self.judge), self.optimizers, losses.values(), strict=True
                ):
                    optimizer.apply(tape.gradient(loss, half.trainable_weights), half.trainable_weights)
                return losses

        model = Gan()
        model.compile()
        return model

    def data(self) -> tuple[np.ndarray]:
        return (np.random.default_rng(0).random((self.steps * self.batch_size, 28, 28, 1), "float32"),)


def chain(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def mlp(nn, x):
    return chain(x, nn.Dense(256, "relu"), nn.Dense(128, "relu"))


def convnet(nn, x):
    stages = [layer for filters in (32, 64) for layer in (nn.Conv2D(filters, 3, activation="relu"), nn.MaxPool2D())]
    return chain(x, *stages, nn.Flatten(), nn.Dropout(0.5))


def resnet20(nn, x):
    def unit(filters, size=3, stride=1):
        return [nn.Conv2D(filters, size, stride, "same", use_bias=False), nn.BatchNormalization()]

    x = chain(x, *unit(16), nn.ReLU())
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        stride = filters // x.shape[-1]
        shortcut = chain(x, *unit(filters, 1, stride)) if stride > 1 else x
        x = nn.ReLU()(shortcut + chain(x, *unit(filters, 3, stride), nn.ReLU(), *unit(filters)))
    return nn.GlobalAveragePooling2D()(x)


def attend(nn, x, depth, heads, causal, dropout=0.0):
    width = x.shape[-1]

    class Position(nn.Layer):
        def build(self, shape):
            self.offsets = self.add_weight(shape=shape[1:], initializer="random_normal")

        def call(self, x):
            return x + self.offsets

    x = Position()(x)
    for _ in range(depth):
        normal = nn.LayerNormalization()(x)
        x += nn.MultiHeadAttention(heads, width // heads)(normal, normal, use_causal_mask=causal)
        x += chain(x, nn.LayerNormalization(), nn.Dense(4 * width, "gelu"), nn.Dropout(dropout), nn.Dense(width))
    return nn.LayerNormalization()(x)


def transformer(nn, x, width=128, depth=4, heads=4):
    return attend(nn, nn.Embedding(TOKENS, width)(x), depth, heads, causal=True)


def lstm(nn, x):
    return chain(x, nn.Embedding(TOKENS, 64), nn.LSTM(128))


def bidirectional_gru(nn, x):
    both_ways = nn.Bidirectional(nn.GRU(64, return_sequences=True))
    return chain(x, nn.Embedding(TOKENS, 48, mask_zero=True), both_ways, nn.GRU(64))


def text_convnet(nn, x):
    embedded = nn.Embedding(TOKENS, 64)(x)
    sizes = [chain(embedded, nn.Conv1D(96, size, activation="relu"), nn.GlobalMaxPool1D()) for size in (3, 5)]
    return chain(sizes, nn.Concatenate(), nn.Dropout(0.3))


def separable_convnet(nn, x):
    x = nn.Conv2D(24, 3, 2, "same")(x)
    for filters in (48, 48, 96):
        x = chain(x, nn.DepthwiseConv2D(3, padding="same"), nn.BatchNormalization(), nn.ReLU(6.0))
        x = chain(x, nn.Conv2D(filters, 1), nn.BatchNormalization(), nn.ReLU(6.0))
    return nn.GlobalAveragePooling2D()(x)


def patch_transformer(nn, x):
    patches = chain(x, nn.Reshape((64, 48)), nn.Dense(96))
    return nn.GlobalAveragePooling1D()(attend(nn, patches, 3, 3, causal=False, dropout=0.1))


def tabular_net(nn, x):
    for _ in range(4):
        x = chain(x, nn.Dense(192), nn.BatchNormalization(), nn.Activation("silu"), nn.Dropout(0.2))
    return x


def resnet50(nn, x):
    import keras

    return keras.applications.ResNet50(False, None, input_shape=x.shape[1:], pooling="avg")(x)


def resnet50_at_128(nn, x):
    return resnet50(nn, x)


def mobilenet_v2(nn, x):
    import keras

    return keras.applications.MobileNetV2(x.shape[1:], include_top=False, weights=None, pooling="avg")(x)


def efficientnet_b0(nn, x):
    import keras

    return keras.applications.EfficientNetB0(False, None, input_shape=x.shape[1:], pooling="avg")(x)


def convnext_tiny(nn, x):
    import keras

    return keras.applications.ConvNeXtTiny(False, weights=None, input_shape=x.shape[1:], pooling="avg")(x)


def transformer_25m(nn, x):
    return transformer(nn, x, 512, 8, 8)


WORKLOADS = {
    workload.body.__name__: workload
    for workload in (
        Workload(mlp, (784,), 64, 960, "core"),
        Workload(convnet, (28, 28, 1), 128, 96, "core", convolutional=True),
        Workload(resnet20, (32, 32, 3), 64, 16, "core", convolutional=True),
        Workload(transformer, (64,), 16, 32, "core", tokens=True, label_per_token=True),
        Workload(lstm, (64,), 32, 96, "core", tokens=True),
        Workload(bidirectional_gru, (40,), 48, 32, "other", tokens=True),
        Workload(text_convnet, (100,), 64, 64, "other", tokens=True, convolutional=True),
        Workload(separable_convnet, (32, 32, 3), 32, 32, "other", convolutional=True),
        Workload(patch_transformer, (32, 32, 3), 32, 32, "other"),
        Workload(tabular_net, (50,), 256, 192, "other"),
        Workload(resnet50, (96, 96, 3), 16, 4, "large", convolutional=True),
        Workload(resnet50_at_128, (128, 128, 3), 16, 4, "large", convolutional=True),
        Workload(mobilenet_v2, (128, 128, 3), 16, 4, "large", convolutional=True),
        Workload(efficientnet_b0, (128, 128, 3), 16, 4, "large", convolutional=True),
        Workload(convnext_tiny, (128, 128, 3), 16, 4, "large", convolutional=True),
        Workload(transformer_25m, (128,), 8, 4, "large", tokens=True, label_per_token=True),
    )
}
