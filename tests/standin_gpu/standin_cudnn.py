"""cuDNN's LSTM in plain ops, from its documented layout of weights, for the op that the stand-in GPU lacks."""

import tensorflow as tf


class Cudnn:
    """Takes the place of `tf.raw_ops.CudnnRNNV3`, and counts how often a graph was given it."""

    def __init__(self):
        self.traced = 0

    def __call__(self, input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major, is_training):
        assert rnn_mode == "lstm" and not time_major
        self.traced += not tf.executing_eagerly()
        h, c = input_h[:, 0], input_c[:, 0]
        width, units = input.shape[-1], h.shape[-1]
        kernel, recurrent, *biases = tf.split(params, [4 * units * width, 4 * units * units, 4 * units, 4 * units])
        kernel, recurrent = tf.reshape(kernel, [-1, width]), tf.reshape(recurrent, [-1, units])
        outputs = []
        for time, x in enumerate(tf.unstack(input, axis=1)):
            gates = tf.matmul(x, kernel, transpose_b=True) + tf.matmul(h, recurrent, transpose_b=True) + sum(biases)
            i, f, g, o = tf.split(gates, 4, 1)
            real = (time < sequence_lengths)[:, None]
            c = tf.where(real, tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g), c)
            h = tf.where(real, tf.sigmoid(o) * tf.tanh(c), h)
            outputs.append(tf.where(real, h, tf.zeros_like(h)))
        return tf.stack(outputs, 1), h[:, None], c[:, None], None, None
