"""A project's own layer, model and data. From this folder: trainer --config-dir conf +experiment=spirals"""

import keras
import numpy as np


@keras.saving.register_keras_serializable("spirals")
class Waves(keras.layers.Layer):
    """Sines and cosines of learnt projections, which bend a boundary sooner than ReLUs do."""

    def __init__(self, count: int, **options) -> None:
        super().__init__(**options)
        self.projection = keras.layers.Dense(count, kernel_initializer=keras.initializers.RandomNormal(stddev=3))

    def build(self, shape: tuple) -> None:
        self.projection.build(shape)

    def call(self, points):
        angles = self.projection(points)
        return keras.ops.concatenate([keras.ops.sin(angles), keras.ops.cos(angles)], -1)


def model(input_shape: tuple, outputs: int, waves: int) -> keras.Model:
    """`input_shape` and `outputs` come from the data, and `waves` from the config."""
    hidden = [Waves(waves), keras.layers.Dense(64, activation="relu")]
    return keras.Sequential([keras.Input(input_shape), *hidden, keras.layers.Dense(outputs)])


def points(count: int, arms: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    arm, radius = random.integers(arms, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * (arm / arms + radius) + random.normal(0, 0.15, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), arm
