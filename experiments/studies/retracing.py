"""A graph is reused for inputs of the same signature, and a retrace costs hundreds of calls."""

import time

from timing import show


def main() -> None:
    import tensorflow as tf

    def layers(x):
        for _ in range(20):
            x = tf.tanh(x * 1.1 + 0.1)
        return tf.reduce_sum(x)

    ways = [tf.function(layers), tf.function(layers, input_signature=[tf.TensorSpec([None, 8])])]
    rows = []
    for count in (4, 4, 5, 5, 6, 4):
        row = [f"({count}, 8)"]
        for way in ways:
            x, start = tf.ones([count, 8]), time.perf_counter()
            way(x).numpy()
            row += [(time.perf_counter() - start) * 1e3, way.experimental_get_tracing_count()]
        rows.append(row)
    show("Calls in order", ["input", "ms", "traces", "ms with a signature", "traces"], rows)


if __name__ == "__main__":
    main()
