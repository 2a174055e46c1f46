"""What a user's own module might hold. Configs in the tests name it by `_target_`."""

import os
import signal
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class Unregistered(layers.Layer):
    def call(self, x):
        return tf.tanh(x)


def own_layer(input_shape, outputs, activation="softmax"):
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), layers.Dense(8), Unregistered(), layers.Dense(outputs, activation)]
    )


def fixed(width=64, outputs=10):
    return keras.Sequential([keras.Input((width,)), layers.Dense(outputs)])


def broken():
    raise ZeroDivisionError("the user's own mistake")


def busy(input_shape, outputs):
    """Has every kind of state that a resumed run must get back."""
    stack = [layers.Dense(16), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3), layers.Dense(outputs)]
    return keras.Sequential([keras.Input(input_shape), *stack])


def tokens(input_shape, outputs):
    return keras.Sequential([keras.Input(input_shape), layers.Embedding(9, 4), layers.Flatten(), layers.Dense(outputs)])


def arrays(rows=203):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 6)).astype("float32")
    return x, (x[:, 0] > 0).astype(int) + (x[:, 1] > 0)


def protected(token):
    if token != "hunter2":
        raise PermissionError(f"{token} is wrong")
    return arrays()


def token_arrays():
    x = np.random.default_rng(0).integers(9, size=(82, 4))
    return x, x[:, 0] % 3


def stream(batch_size, delay=0.0, fails_at=None):
    dataset = tf.data.Dataset.from_tensor_slices(arrays()).shuffle(203, seed=1).batch(batch_size)

    def hook(number):
        time.sleep(delay)
        if fails_at == number and os.path.exists("armed"):
            raise OSError("the data is gone")
        return np.float32(0)

    def hooked(number, batch):
        return batch[0] + tf.reshape(tf.numpy_function(hook, [number], tf.float32), []), batch[1]

    return dataset.enumerate().map(hooked) if delay or fails_at else dataset


def growing():
    x, y = arrays(12)
    spec = (tf.TensorSpec([None, 6]), tf.TensorSpec([None], tf.int64))
    return tf.data.Dataset.from_generator(lambda: ((x[:n], y[:n]) for n in (4, 4, 4, 4, 7, 4)), output_signature=spec)


def sentences():
    random = np.random.default_rng(0)
    x = [random.integers(1, 6, random.integers(1, 40)).tolist() for _ in range(300)]
    return x, [row[-1] % 2 for row in x]


class Planted(layers.Layer):
    def call(self, x):
        folded = tf.math.erf(tf.constant(0.5))
        tf.math.lgamma(x)
        return tf.math.asinh(x) * tf.math.asinh(x) * folded


class Stringy(layers.Layer):
    def call(self, x):
        return x + tf.stop_gradient(tf.strings.to_number(tf.as_string(x)))


class Branch(layers.Layer):
    def call(self, x):
        return x if tf.reduce_sum(x) > 0 else -x

    def compute_output_shape(self, shape):
        return shape


class Greedy(layers.Layer):
    """Asks for 4 TB once the file `armed` exists."""

    def call(self, x):
        size = tf.numpy_function(lambda: np.int64(10**12 if os.path.exists("armed") else 1), [], tf.int64)
        return x + 0 * tf.reduce_sum(tf.random.normal(tf.reshape(size, [1])))


def with_layer(input_shape, outputs, kind):
    middle = globals()[kind](name=kind.lower())
    return keras.Sequential(
        [keras.Input(input_shape), layers.Dense(12, "relu", name="first"), middle, layers.Dense(outputs)]
    )


class AtEpoch(keras.callbacks.Callback):
    """Does something once, when this epoch begins. A file marks that it has."""

    def __init__(self, epoch, signal_name=None, worker=None):
        self.at, self.signal_name, self.worker = epoch, signal_name, worker

    def on_epoch_begin(self, epoch, logs=None):
        chosen = self.worker is None or f'"index": {self.worker}' in os.environ["TF_CONFIG"]
        if epoch == self.at and chosen and not os.path.exists("fired"):
            for name in ("fired", "armed"):
                open(name, "w").close()
            for name in (self.signal_name or "").split("+"):
                if name:
                    os.kill(os.getpid(), getattr(signal, name))
                    time.sleep(0.05)
