"""What a user's own module might hold. Configs in the tests name it by `_target_`."""

import os
import signal
import time

import keras
import numpy as np
import psutil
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


def annotated(input_shape, outputs) -> Unimported:  # noqa: F821
    return own_layer(input_shape, outputs)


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


def sentences(empty=False):
    random = np.random.default_rng(0)
    x = [random.integers(1, 6, random.integers(1, 40)).tolist() for _ in range(300)]
    return x + [[]] * empty, [row[-1] % 2 for row in x] + [0] * empty


def share(worker, workers, batch_size, form):
    """Worker 0 has 24 rows, and worker 1 has 9, without the last class. Alone, a worker has their batches joined."""
    x, y = arrays(33)
    y[24:] = np.minimum(y[24:], 1)
    shares = [np.arange(24), np.arange(24, 33)]
    half = batch_size // 2
    batches = [[rows[start : start + half] for rows in shares] for start in range(0, 24, half)]
    own = [np.concatenate(batch) if workers == 1 else batch[worker] for batch in batches]
    if form == "arrays":
        rows = shares[worker] if workers > 1 else np.arange(33)
        return ((x[rows], np.array(list("cab"))[y[rows]]),) * 2
    picked = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([rows.tolist() for rows in own if len(rows)]))
    dataset = picked.map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows)))
    dataset = dataset if form == "counted" else dataset.filter(lambda *_: True)
    return dataset, dataset.take(0) if form == "empty" and worker else dataset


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


def two_poolings(input_shape, outputs):
    stack = [layers.Reshape((-1, 1))]
    for activation in ("relu", "tanh"):
        stack += [layers.Conv1D(2, 1, activation=activation), layers.MaxPool1D(name=f"after_{activation}")]
    return keras.Sequential([keras.Input(input_shape), *stack, layers.Flatten(), layers.Dense(outputs)])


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


class Hang(keras.callbacks.Callback):
    def __init__(self, worker):
        self.worker = worker

    def on_epoch_end(self, epoch, logs=None):
        if f'"index": {self.worker}' in os.environ["TF_CONFIG"]:
            time.sleep(1000)


class Threads(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        with open(f"threads-{os.getpid()}", "a") as file:
            print(psutil.Process().num_threads(), file=file)


def first_release_script(run, order=1, crash_at=None):
    import trainer

    def crash(epoch, logs):
        if epoch == crash_at:
            raise RuntimeError("crash")

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    x = np.random.default_rng(0).normal(size=(40, 2))
    steering = [
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=2),
    ]
    callbacks = [*steering, keras.callbacks.LambdaCallback(on_epoch_begin=crash)][::order]
    overrides = ["compile=graph", f"run_dir={run}", "checkpoint.every_steps=7", "checkpoint.keep=1"]
    trainer.fit(model, x, x[:, 0], 8, 30, 0, callbacks, validation_data=(x, -x[:, 0]), overrides=overrides)
    return model


def scheduled_script(run, crash_at=None, scale=2.0):
    import trainer

    def crash(epoch, logs):
        if epoch == crash_at:
            raise RuntimeError("crash")

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile("adam", lambda y, out: (y - out[:, 0]) ** 2)
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices(x).batch(8).map(lambda rows: (rows, rows[:, 0] * scale))
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch)),
        keras.callbacks.LambdaCallback(on_epoch_begin=crash),
    ]
    overrides = ["compile=graph", f"run_dir={run}", "checkpoint.every_steps=7", "checkpoint.keep=1"]
    trainer.fit(model, data, epochs=6, verbose=0, callbacks=callbacks, shuffle=False, overrides=overrides)
    return model


def two_heads():
    given = keras.Input((3,))
    return keras.Model(given, {"price": layers.Dense(1)(given), "weight": layers.Dense(1)(given)})


def two_targets():
    x = np.random.default_rng(0).random((16, 3), "float32")
    return (x, {"price": x[:, :1], "weight": x[:, 1:2]}), None
