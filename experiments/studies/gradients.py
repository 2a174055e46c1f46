"""Gradients of x^3 and of a branch on a tensor, against values worked out by hand, in all modes."""

import math

from timing import modes, show


def cube(x):
    return x**3


def branch(x):
    if x > 0:
        return x * x
    return -3 * x


CASES = [(cube, 2.0, 12.0), (cube, -0.5, 0.75), (branch, 3.0, 6.0), (branch, -1.0, -3.0)]


def main() -> None:
    import tensorflow as tf

    rows = []
    for function, at, by_hand in CASES:

        def gradient(x, function=function):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            return tape.gradient(y, x)

        found = [float(way(tf.constant(at))) for way in modes(gradient).values()]
        agree = all(math.isclose(value, by_hand, rel_tol=1e-6) for value in found)
        rows.append([function.__name__, at, by_hand, *found, "yes" if agree else "NO"])
    show("Gradients", ["function", "x", "by hand", "eager", "tf.function", "XLA", "agree"], rows)


if __name__ == "__main__":
    main()
