"""Models that choose their own optimizer. Each is y = w * x from w = 0, and the data has x = 1 and y = 0.5."""

import keras
import tensorflow as tf

OWN_RATE = 0.125


def halves():
    return tf.data.Dataset.from_tensors((tf.ones((4, 1)), tf.fill((4, 1), 0.5)))


class Line(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self(tf.ones((1, 1)))

    def call(self, x):
        return self.dense(x)

    def update(self, optimizer, loss_of, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(data[1], self(data[0])))
        optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Task(Line):
    def __init__(self):
        super().__init__()
        self.compile()

    def compile(self):
        super().compile(keras.optimizers.SGD(OWN_RATE), "mse")


class Distiller(Line):
    def __init__(self):
        super().__init__()
        self.compile(keras.optimizers.SGD(OWN_RATE), keras.losses.mean_squared_error)

    def compile(self, optimizer, student_loss):
        super().compile(optimizer)
        self.student_loss = student_loss

    def train_step(self, data):
        return self.update(self.optimizer, self.student_loss, data)


class Uncompiled(Line):
    def __init__(self):
        super().__init__()
        self.for_maker = keras.optimizers.SGD(OWN_RATE)

    def train_step(self, data):
        return self.update(self.for_maker, keras.losses.mean_squared_error, data)


class Gan(Uncompiled):
    def __init__(self):
        super().__init__()
        self.compile()

    def compile(self):
        super().compile()
