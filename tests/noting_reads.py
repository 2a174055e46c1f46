"""On PYTHONPATH as `sitecustomize`, it has a process note each file that TensorFlow reads for it."""

import os

import tensorflow as tf

read = tf.io.read_file


def note(name):
    with open(f"reads-{os.getpid()}", "a") as file:
        print(name.decode(), file=file)
    return name


tf.io.read_file = lambda name: read(tf.reshape(tf.numpy_function(note, [name], tf.string), []))
