"""A matrix product and its mean: eager against tf.function against XLA, over sizes."""

from timing import best_ms, modes, show


def main() -> None:
    import tensorflow as tf

    def mean_product(a, b):
        return tf.reduce_mean(a @ b)

    rows = []
    for size in (8, 64, 256, 1024):
        a, b = tf.random.normal([2, size, size])
        calls = [lambda way=way, a=a, b=b: way(a, b).numpy() for way in modes(mean_product).values()]
        rows.append([size, *best_ms(calls)])
    show("Milliseconds for mean(a @ b)", ["size", "eager", "tf.function", "XLA"], rows)


if __name__ == "__main__":
    main()
