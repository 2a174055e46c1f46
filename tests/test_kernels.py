"""Each kernel against the same arithmetic in float64, between guard pages.

With KERNEL_FUZZ=20 in the environment, each test draws 20 times as many cases.
"""

import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from guard_pages import guard_every_op, replay
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from trainer.compilation.rewrites.on_kernels.activation import KINDS, Dropped, activate, gelu_by_tanh
from trainer.compilation.rewrites.on_kernels.attention import Weighting, attend
from trainer.compilation.rewrites.on_kernels.batch_norm import batch_norm, group_norm
from trainer.compilation.rewrites.on_kernels.convolution import Window, convolve
from trainer.compilation.rewrites.on_kernels.dropout import dropout
from trainer.compilation.rewrites.on_kernels.layer_norm import layer_norm
from trainer.compilation.rewrites.on_kernels.loss import cross_entropy
from trainer.compilation.rewrites.on_kernels.pooling import max_pool
from trainer.compilation.rewrites.on_kernels.recurrent import recurrence
from trainer.compilation.rewrites.on_kernels.resampling import average, interpolate, spread
from trainer.kernels import bridge

yes_no, thread_counts = st.booleans(), st.sampled_from([1, 2, 7])
channels = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 17, 33, 70, 130])


def cases(count):
    return settings(max_examples=count * int(os.environ.get("KERNEL_FUZZ", 1)))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.fixture(autouse=True)
def between_guard_pages(monkeypatch):
    bridge.op("activation", "activation")(
        tf.zeros(1), None, None, 1.0, activation=0
    )  # starts the workers for the real cores
    guard_every_op(monkeypatch)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def results(function, arrays, dtype):
    tensors = [tf.constant(one, dtype) for one in arrays]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        outputs = tf.nest.flatten(function(*tensors))
    seeds = [tf.constant(one, dtype) for one in normal(*(output.shape for output in outputs))]
    return [one.numpy() for one in (*outputs, *tape.gradient(outputs, tensors, seeds, "zero"))]


def assert_agree(kernel, reference, arrays, threads=2, tolerance=4e-6):
    """In the outputs and every gradient."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bridge, "threads", lambda: threads)
        found = results(kernel, arrays, tf.float32)
    for ours, exact in zip(found, results(reference, arrays, tf.float64), strict=True):
        assert ours.shape == exact.shape
        np.testing.assert_allclose(ours, exact, rtol=0, atol=tolerance * np.abs(exact).max(initial=1))


def taps_of(x, size, strides, dilations, padding, fill=0.0):
    """For each tap, the inputs that it meets. The padding is worked out here, apart from the product's code."""
    pads, outputs = [], []
    for length, taps, stride, dilation in zip(x.shape[1:3], size, strides, dilations, strict=True):
        reach = (taps - 1) * dilation + 1
        outputs.append(len(range(0, length - reach + 1 if padding == "valid" else length, stride)))
        assume(outputs[-1])
        more = max((outputs[-1] - 1) * stride + reach - length, 0)
        pads.append((reach - 1, 0) if padding == "causal" else (more // 2, more - more // 2))
    x = tf.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    return {
        (i, j): x[:, i * dilations[0] :: strides[0], j * dilations[1] :: strides[1]][:, : outputs[0], : outputs[1]]
        for i, j in itertools.product(*map(range, size))
    }


def convolved(x, filter, window):
    groups, y = x.shape[-1] // filter.shape[2], 0
    for tap, met in taps_of(x, filter.shape[:2], *window[:3]).items():
        met = tf.reshape(met, [np.prod(met.shape[:3]), groups, filter.shape[2]]), met.shape[:3]
        weights = tf.reshape(filter[tap], [filter.shape[2], groups, -1])
        y += tf.reshape(tf.einsum("pgc,cgk->pgk", met[0], weights), [*met[1], filter.shape[3]])
    return y


windows = st.builds(
    Window, pairs(1, 3), pairs(1, 2), st.sampled_from(["valid", "same", "causal"]), *[st.just(False)] * 2
)


@cases(40)
@given(
    st.integers(0, 5), pairs(1, 14), channels, channels, pairs(1, 4), windows, st.integers(1, 3), yes_no, thread_counts
)
@example(3, (40, 33), 20, 18, (3, 3), Window(padding="same"), 1, True, 7)
@example(2, (30, 30), 1, 40, (5, 5), Window(), 1, True, 2)
@example(1, (1, 700), 200, 300, (1, 1), Window(), 1, True, 2)
@example(2, (2, 2), 5, 3, (7, 7), Window((2, 2), padding="same"), 1, False, 2)
def test_convolution(rows, image, depth, width, size, window, groups, biased, threads):
    arrays = normal((rows, *image, depth * groups), (*size, depth, width * groups), *[width * groups] * biased)
    taps_of(arrays[0], size, *window[:3])
    assert_agree(
        lambda x, filter, bias=None: convolve(x, filter, bias, window),
        lambda x, filter, bias=0: convolved(x, filter, window) + bias,
        arrays,
        threads,
    )


@cases(25)
@given(st.integers(0, 9), pairs(1, 14), channels, channels, st.sampled_from(["valid", "same"]), yes_no, thread_counts)
@example(3, (40, 33), 128, 18, "same", False, 7)
def test_winograd_s_convolution(rows, image, depth, width, padding, relu, threads):
    class Winograd(Window):
        def _gains_by_winograd(self, *_):
            return True

    arrays, window = normal((rows, *image, depth), (3, 3, depth, width), width), Winograd(padding=padding)
    arrays = [np.round(4 * one) / 4 for one in arrays] if relu else arrays  # exact sums
    taps_of(arrays[0], (3, 3), *window[:3])
    assert_agree(
        lambda x, filter, bias: convolve(x, filter, bias, window, relu),
        lambda x, filter, bias: (tf.nn.relu if relu else tf.identity)(convolved(x, filter, window) + bias),
        arrays,
        threads,
    )


def by_winograd(x):
    settings = {"out_h": 6, "out_w": 6, "k": 2, "top": 1, "left": 1, "transposed": 0, "relu": 0}
    return bridge.op("winograd", "winograd")(x, tf.ones([3, 3, 9, 2]), None, **settings)


def in_bfloat16(x):
    return tf.cast(tf.cast(tf.cast(x, tf.float32), tf.bfloat16), x.dtype)


@cases(20)
@given(st.integers(0, 5), pairs(1, 9), pairs(16, 70), pairs(1, 3), windows, thread_counts)
@example(1, (1, 701), (200, 301), (1, 1), Window(), 2)
def test_convolution_in_bfloat16_rounds_each_factor_and_sums_in_float32(rows, image, widths, size, window, threads):
    straight_through = tf.custom_gradient(lambda x: (in_bfloat16(x), tf.identity))
    rounding_the_gradient = tf.custom_gradient(lambda y: (y, in_bfloat16))
    arrays = normal((rows, *image, widths[0]), (*size, *widths), widths[1])
    taps_of(arrays[0], size, *window[:3])
    assert_agree(
        lambda x, filter, bias: convolve(x, filter, bias, window._replace(bfloat16=True)),
        lambda x, filter, bias: rounding_the_gradient(
            convolved(straight_through(x), straight_through(filter), window) + bias
        ),
        arrays,
        threads,
    )


def test_pairs_round_as_tensorflow_does():
    x = np.array(
        [[1.00390625, 1.01171875, -1.0039063, 3.4e38, np.inf, 0.0, np.nan, np.uint32(2**32 - 1).view("f")]], "f"
    )
    halves = bridge.op("convolution", "pair")(x, half=4).numpy().view(tf.bfloat16.as_numpy_dtype).reshape(4, 2)
    np.testing.assert_array_equal(halves.T.astype("f").reshape(1, 8), in_bfloat16(x))


@cases(20)
@given(st.integers(0, 4), pairs(1, 20), channels, pairs(1, 5), windows, yes_no, thread_counts)
@example(2, (16, 16), 300, (3, 3), Window(padding="same"), True, 7)
def test_depthwise_convolution(rows, image, depth, size, window, relu, threads):
    arrays = [np.round(4 * one) / 4 for one in normal((rows, *image, depth), (*size, 1, depth), depth)]  # exact sums
    taps_of(arrays[0], size, *window[:3])
    assert_agree(
        lambda x, filter, bias: convolve(x, filter, bias, window, relu),
        lambda x, filter, bias: (tf.nn.relu if relu else tf.identity)(convolved(x, filter, window) + bias),
        arrays,
        threads,
    )


@cases(15)
@given(st.integers(1, 3), pairs(1, 9), channels, channels, pairs(1, 4), pairs(1, 3), yes_no, thread_counts)
def test_transposed_convolution(rows, image, depth, width, size, strides, same, threads):
    padding = "same" if same else "valid"
    assert_agree(
        lambda x, filter, bias: convolve(x, filter, bias, Window(strides, (1, 1), padding, transposed=True)),
        lambda x, filter, bias: keras.ops.conv_transpose(x, filter, strides, padding) + bias,
        normal((rows, *image, depth), (*size, width, depth), width),
        threads,
    )


@cases(15)
@given(st.integers(0, 4), pairs(1, 12), channels, pairs(1, 3), pairs(1, 4), st.sampled_from(["valid", "same"]))
@example(9, (30, 30), 19, (3, 3), (2, 2), "same")
def test_max_pooling_gives_a_tie_to_the_first(rows, image, depth, size, strides, padding):
    def reference(x):
        met = tf.stack(list(taps_of(x, size, strides, (1, 1), padding, -np.inf).values()), -1)
        return tf.gather(met, np.argmax(met, -1), batch_dims=4)

    arrays = [np.round(one) for one in normal((rows, *image, depth))]
    taps_of(arrays[0], size, strides, (1, 1), padding)
    assert_agree(lambda x: max_pool(x, size, strides, padding), reference, arrays)


@cases(20)
@given(st.sampled_from([1, 2, 7, 100, 3001]), channels, st.sampled_from([0, 1000]), yes_no, thread_counts)
@example(70_000, 3, 1000, True, 1)
def test_batch_norm(rows, depth, level, from_batch, threads):
    x, gamma, beta, mean, deviation = normal((rows, depth), *[depth] * 4)

    def normalized(function):
        def apply(x, gamma, beta):
            moving = None if from_batch else [tf.constant(one, x.dtype) for one in (mean + level, deviation**2 + 0.1)]
            y, *moments = function(x, gamma, beta, 0.25, moving)
            return y, *map(tf.stop_gradient, moments)

        return apply

    def reference(x, gamma, beta, epsilon, moving):
        mean, variance = moving or tf.nn.moments(x, [0])
        return (x - mean) / tf.sqrt(variance + epsilon) * gamma + beta, mean, variance

    # A mean of 1000 is itself rounded by 3e-5 in float32.
    assert_agree(normalized(batch_norm), normalized(reference), [x + level, gamma, beta], threads, 4e-6 + level * 5e-7)


@cases(15)
@given(st.integers(0, 3), pairs(1, 40), channels, st.integers(1, 4), st.sampled_from([0, 1000]), thread_counts)
def test_group_norm(rows, image, size, groups, level, threads):
    def reference(x, gamma, beta):
        grouped = tf.reshape(x, [rows, np.prod(image), groups, size])
        mean, variance = tf.nn.moments(grouped, [1, 3], keepdims=True)
        return tf.reshape((grouped - mean) / tf.sqrt(variance + 0.25), x.shape) * gamma + beta

    x, *weights = normal((rows, *image, groups * size), *[groups * size] * 2)
    assert_agree(
        lambda *inputs: group_norm(*inputs, 0.25, groups),
        reference,
        [x + level, *weights],
        threads,
        1e-5 + level * 2e-6,
    )


@cases(15)
@given(st.integers(0, 4), pairs(1, 25), channels, pairs(1, 3), pairs(0, 3), pairs(0, 3), thread_counts)
def test_padding_upsampling_and_averaging(rows, image, depth, block, vertical, horizontal, threads):
    def enlarged(x):
        for axis, (size, times) in enumerate(zip(image, block, strict=True), 1):
            x = tf.gather(x, np.arange(size * times) // times, axis=axis)
        return tf.pad(x, [(0, 0), vertical, horizontal, (0, 0)])

    def averaged(x):
        return sum(taps_of(x, block, block, (1, 1), "valid").values()) / float(np.prod(block))

    [x] = arrays = normal((rows, *image, depth))
    assert_agree(
        lambda x: spread(x, block, (vertical, horizontal), None),
        lambda x: tf.convert_to_tensor(enlarged(x)),
        arrays,
        threads,
    )
    taps_of(x, block, block, (1, 1), "valid")
    assert_agree(lambda x: average(x, block, None), averaged, arrays, threads)


@cases(12)
@given(st.integers(0, 3), pairs(1, 20), channels, pairs(1, 5), thread_counts)
def test_bilinear_upsampling(rows, image, depth, block, threads):
    def weights(size, factor):
        centres = (np.arange(size * factor) + 0.5) / factor - 0.5
        return np.stack([np.interp(centres, np.arange(size), row) for row in np.eye(size)])

    down, across = map(weights, image, block, strict=True)
    assert_agree(
        lambda x: interpolate(x, block, None),
        lambda x: tf.einsum("niwc,wj->nijc", tf.einsum("nhwc,hi->niwc", x, down), across),
        normal((rows, *image, depth)),
        threads,
    )


@cases(8)
@given(st.integers(0, 4), pairs(1, 12), channels)
def test_global_max_pooling_shares_a_tie(rows, image, depth):
    assert_agree(
        lambda x: max_pool(x, image, (1, 1), "valid", is_global=True),
        lambda x: tf.reduce_max(x, [1, 2], keepdims=True),
        [np.round(one) for one in normal((rows, *image, depth))],
    )


@cases(10)
@given(st.sampled_from([0, 1, 9, 3000]), channels, st.integers(1, 50), thread_counts)
def test_slices_are_summed_by_their_ids(count, depth, rows, threads):
    [slices], ids = normal((count, depth)), np.random.default_rng(0).integers(-1, rows, count)
    expected = (ids == np.arange(rows)[:, None]) @ slices.astype("float64")
    found = bridge.op("update", "sum_slices")(slices, ids, rows=rows, threads=threads)
    np.testing.assert_allclose(found, expected, atol=4e-6 * np.abs(expected).max(initial=1))
    total = bridge.op("update", "sum_all")(slices.ravel() ** 2, threads=threads)
    assert float(total) == pytest.approx(np.sum(slices.astype("float64") ** 2), rel=1e-5)


@cases(8)
@given(st.sampled_from([0, 1, 9, 40_003]), yes_no, thread_counts)
def test_add(size, has_third, threads):
    first, second, third = normal(*[size] * 3)
    found = bridge.op("activation", "add")(first, second, third if has_third else None, threads=threads)
    np.testing.assert_array_equal(found, first + second + third * has_third)


@cases(12)
@given(st.integers(0, 5), st.sampled_from([0, 1, 3, 301]), channels, thread_counts)
def test_multiply(sets, rows, width, threads):
    x, factors = normal((sets, rows, width), (sets, width))
    np.testing.assert_array_equal(
        bridge.op("activation", "multiply")(x, factors, threads=threads), x * factors[:, None]
    )


def test_an_id_beyond_the_table_is_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="TrainerSumSlices"):
        bridge.op("update", "sum_slices")(tf.ones([2, 3]), [0, 5], rows=5)


def adam_step(*variables, grad, **settings):
    op = bridge.op("update", "adam")
    tf.function(lambda: op(*(one.handle for one in variables), grad, [0.01, 0.1, 0.001, 1e-7, 0.05], **settings))()


@cases(8)
@given(st.sampled_from([0, 1, 7, 1001, 40_003]), thread_counts)
def test_adam_changes_its_variables_and_not_what_was_read_from_them(size, threads):
    weight, mean, root, grad = normal(*[size] * 4)
    variables = [tf.Variable(one.reshape(1, size)) for one in (weight, mean, root**2)]
    read = variables[0].read_value()
    adam_step(*variables, grad=grad, threads=threads)
    new_mean, square = 0.9 * mean.astype("float64") + 0.1 * grad, 0.999 * root.astype("float64") ** 2 + 0.001 * grad**2
    expected = (0.95 * weight - 0.01 * new_mean / (np.sqrt(square) + 1e-7), new_mean, square)
    for variable, exact in zip(variables, expected, strict=True):
        np.testing.assert_allclose(variable[0], exact, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(read[0], weight)
    inputs = [weight, mean, root**2, grad, np.ones(5, "float32")]
    for at_end in (False, True):
        replay(bridge.op("update", "adam").signature, inputs, [threads], [], at_end)


@cases(12)
@given(st.sampled_from(["rmsprop", "momentum", "nesterov"]), st.sampled_from([0, 1, 7, 1001, 40_003]), thread_counts)
def test_optimizers_with_one_moment(name, size, threads):
    weight, root, grad = normal(*[size] * 3)
    if name == "rmsprop":
        scalars, moment = [0.01, 0.9, 0.1, 0.5, 0.05], 0.9 * root.astype(float) ** 2 + 0.1 * grad**2
        change = -0.01 * grad / np.sqrt(moment + 0.5)
    else:
        scalars, moment = [0.01, 0.9, float(name == "nesterov"), 0.05], 0.9 * root.astype(float) ** 2 - 0.01 * grad
        change = 0.9 * moment - 0.01 * grad if name == "nesterov" else moment
    op = bridge.op("update", name.replace("nesterov", "momentum"))
    variables = [tf.Variable(weight), tf.Variable(root**2)]
    tf.function(lambda: op(*(one.handle for one in variables), grad, scalars, threads=threads))()
    np.testing.assert_allclose(variables, [0.95 * weight + change, moment], rtol=1e-6, atol=1e-6)
    for at_end in (False, True):
        replay(op.signature, [weight, root**2, grad, np.float32(scalars)], [threads], [], at_end)


@pytest.mark.parametrize("other", [np.zeros(4, "float32"), np.zeros(3, "float16")], ids=["size", "type"])
def test_a_variable_that_does_not_fit_is_an_error(other):
    with pytest.raises(tf.errors.InvalidArgumentError, match="TrainerAdam takes"):
        adam_step(*map(tf.Variable, (tf.zeros(3), other, tf.zeros(3))), grad=tf.ones(3))


@cases(15)
@given(st.sampled_from([0, 1, 9, 700]), channels, st.sampled_from([0, 1000]), yes_no, thread_counts)
def test_layer_and_rms_norm(rows, depth, level, centred, threads):
    def reference(x, gamma, beta=0):
        x -= tf.reduce_mean(x, -1, keepdims=True) * centred
        return x / tf.sqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 0.25) * gamma + beta

    x, *weights = normal((rows, depth), *[depth] * (1 + centred))
    tolerance = 4e-6 + level * 5e-7
    assert_agree(
        lambda x, gamma, beta=None: layer_norm(x, gamma, beta, 0.25),
        reference,
        [x + level, *weights],
        threads,
        tolerance,
    )


@pytest.mark.parametrize("function", KINDS, ids=lambda function: function.__name__)
def test_activations_are_accurate_far_from_zero_too(function):
    x = np.r_[np.linspace(-12, 12, 40_001), 0, 6, -100, 100, -1e30, 1e30, 1e-20].astype("float32")
    plain = (lambda x: keras.activations.gelu(x, approximate=True)) if function is gelu_by_tanh else function
    found, exact = results(lambda x: activate(x, function), [x], tf.float32), results(plain, [x], tf.float64)
    for ours, theirs in zip(found, exact, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=3e-6)


@cases(12)
@given(
    st.sampled_from([0, 1, 5, 1024, 1025, 70_001]),
    st.sampled_from([0.1, 0.5, 0.999]),
    pairs(0, 2**31 - 1),
    thread_counts,
)
def test_dropout_has_tensorflow_s_mask(size, rate, seed, threads):
    def reference(x):
        return x * tf.cast(tf.nn.experimental.stateless_dropout(tf.ones(size), rate, seed), x.dtype)

    assert_agree(lambda x: dropout(x, rate, tf.constant(seed)), reference, normal(size), threads)


def test_dropout_s_counter_carries_into_its_high_word():
    key, counter = tf.constant([7], tf.uint64), tf.constant([2**64 - 300, 5], tf.uint64)
    drawn = tf.raw_ops.StatelessRandomUniformV2(shape=[4000], key=key, counter=counter, alg=1)
    np.testing.assert_array_equal(bridge.op("dropout", "dropout_mask")(key, counter, 0.5, size=4000), drawn >= 0.5)


def recurred(x, kernel, bias, h, c, mask):
    gates, outputs = kernel.shape[1] // kernel.shape[0], []
    for step in range(x.shape[1]):
        own, recurrent = tf.split(x[:, step], gates, -1), tf.split(h @ kernel + bias * (gates == 3), gates, -1)
        sums, new_c = [a + b for a, b in zip(own, recurrent, strict=True)], c
        if gates == 4:
            new_c = tf.sigmoid(sums[1]) * c + tf.sigmoid(sums[0]) * tf.tanh(sums[2])
            new_h = tf.sigmoid(sums[3]) * tf.tanh(new_c)
        elif gates == 3:
            new_h = tf.sigmoid(sums[0]) * h + tf.sigmoid(-sums[0]) * tf.tanh(
                own[2] + tf.sigmoid(sums[1]) * recurrent[2]
            )
        else:
            new_h = tf.tanh(sums[0])
        h, c = (tf.where(mask[:, step, None], *pair) for pair in ((new_h, h), (new_c, c)))
        outputs.append(h)
    return h, c, tf.stack(outputs, 1)


@cases(20)
@given(
    st.sampled_from([0, 1, 3, 9, 101]), st.integers(1, 6), channels, st.sampled_from([1, 3, 4]), yes_no, thread_counts
)
def test_recurrence(rows, steps, units, gates, masked, threads):
    x, kernel, h, c, marks = normal(
        (rows, steps, gates * units), (units, gates * units), *[(rows, units)] * 2, (rows, steps)
    )
    mask, bias, count = marks > (-0.5 if masked else -np.inf), kernel[0], 1 + (gates == 4)

    def ours(x, kernel, *states):
        return recurrence(x, kernel, tf.constant(bias), mask if masked else None, list(states), True, None)

    def reference(x, kernel, *states):
        *last, outputs = recurred(x, kernel, bias.astype("float64"), states[0], states[-1], mask)
        return *last[:count], outputs

    # The gradient of a single weight is a sum of hundreds of terms, which may all but cancel.
    assert_agree(ours, reference, [x, kernel / np.float32(units**0.5), *[h, c][:count]], threads, 2e-5)


@cases(25)
@given(
    st.integers(0, 3),
    pairs(1, 60),
    pairs(1, 3),
    channels,
    channels,
    st.none() | st.tuples(*[yes_no] * 3),
    yes_no,
    yes_no,
    thread_counts,
)
def test_attention(rows, lengths, heads, depth, width, mask_axes, causal, drops, threads):
    (queries, keys), (key_heads, sharing), mask = lengths, heads, None
    if mask_axes:
        whole = (rows, key_heads * sharing, queries)
        shape = [size if is_whole else 1 for size, is_whole in zip(whole, mask_axes, strict=True)]
        mask = tf.constant(normal((*shape, keys))[0] > 0.5)
    kept = np.random.default_rng(1).random((rows, key_heads * sharing, queries, keys)) > 0.25
    weighting = Weighting(depth**-0.5, mask, causal, drops, Dropped(tf.constant(kept), 0.25) if drops else None)

    def reference(query, key, value):
        key, value = (tf.gather(one, np.arange(key_heads * sharing) // sharing, axis=2) for one in (key, value))
        allowed = (True if mask is None else mask.numpy()) & (np.tri(queries, keys, dtype=bool) | (not causal))
        scores = tf.where(allowed, tf.einsum("nqhd,nkhd->nhqk", query, key) * depth**-0.5, -1e30)
        return tf.einsum("nhqk,nkhd->nqhd", tf.nn.softmax(scores) * ((kept & allowed) / 0.75 if drops else 1), value)

    arrays = normal(
        (rows, queries, key_heads * sharing, depth), (rows, keys, key_heads, depth), (rows, keys, key_heads, width)
    )
    assert_agree(lambda *inputs: attend(*inputs, weighting, None), reference, arrays, threads)


@cases(6)
@given(st.sampled_from([0, 3, 101]), st.sampled_from([16, 17, 70]), st.sampled_from([1, 3, 4]), thread_counts)
def test_recurrence_in_bfloat16(rows, units, gates, threads):
    x, kernel, h = normal((rows, 3, gates * units), (units, gates * units), (rows, units))
    bias, count = np.zeros(gates * units, "float32"), 1 + (gates == 4)
    assert_agree(
        lambda x, kernel, h: recurrence(x, kernel, tf.constant(bias), None, [h] * count, True, None, True)[-1],
        lambda x, kernel, h: recurred(x, kernel, 0.0, h, h, np.ones((rows, 3), bool))[-1],
        [x, kernel / np.float32(units**0.5), h],
        threads,
        0.02,
    )


@cases(12)
@given(st.sampled_from([0, 1, 40]), channels | st.just(20_001), st.sampled_from([0, 1000]), thread_counts)
def test_cross_entropy(rows, classes, level, threads):
    [logits], labels = normal((rows, 2, classes)), np.random.default_rng(0).integers(classes, size=(rows, 2))

    def reference(logits):
        return tf.reduce_logsumexp(logits, -1) - tf.gather(logits, labels, batch_dims=2)

    assert_agree(lambda logits: cross_entropy(tf.constant(labels), logits), reference, [5 * logits + level], threads)


@cases(20)
@given(st.sampled_from([0, 1, 17, 70]), channels, channels | st.just(403), st.integers(1, 40), yes_no, thread_counts)
def test_head(rows, depth, classes, most_rows, capped, threads):
    x, kernel, bias, grad = normal((rows, depth), (classes, depth), classes, rows)
    labels, exact = np.arange(rows) * 7 % classes, [tf.constant(one, tf.float64) for one in (x, kernel, bias)]
    with tf.GradientTape() as tape:
        tape.watch(exact)
        logits = exact[0] @ tf.transpose(exact[1]) + exact[2]
        logits = 30 * tf.tanh(logits / 30) if capped else logits
        loss = tf.reduce_logsumexp(logits, -1) - tf.gather(logits, labels, batch_dims=1)
    expected = [loss, tf.argmax(logits, -1), *tape.gradient(loss, exact, tf.constant(grad, tf.float64))]
    sizes = {"most_rows": most_rows, "grad_rows": rows, "grad_c": classes, "threads": threads, "pairs": 0}
    found = bridge.op("head", "head")(x, kernel, bias, 30.0 if capped else None, labels, grad, **sizes)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max(initial=1))


@cases(20)
@given(st.sampled_from([0, 1, 17, 130]), channels, channels | st.just(403), st.integers(1, 140), thread_counts)
def test_the_head_in_bfloat16_rounds_each_factor_and_sums_in_float32(rows, depth, classes, most_rows, threads):
    x, kernel, grad = normal((rows, depth), (classes, depth), rows)
    kernel, labels = kernel / np.float32(depth**0.5), np.arange(rows) * 7 % classes
    left, right = (in_bfloat16(one).numpy().astype(float) for one in (tf.constant(x), tf.constant(kernel)))
    logits = left @ right.T
    surprise, chosen = np.log(np.exp(logits).sum(1, keepdims=True)) - logits, np.eye(classes)[labels]
    logits_grad = (np.exp(-surprise) - chosen) * grad[:, None]
    sizes = {"most_rows": most_rows, "grad_rows": rows, "grad_c": classes, "threads": threads, "pairs": 1}
    loss, _, x_grad, kernel_grad, _ = bridge.op("head", "head")(x, kernel, None, None, labels, grad, **sizes)
    np.testing.assert_allclose(loss, (surprise * chosen).sum(1), atol=1e-5)
    # The gradient of each logit is rounded too, by half of bfloat16's last place at most.
    for ours, first, second in ((x_grad, logits_grad, right), (kernel_grad, logits_grad.T, left)):
        assert ours.shape == (first @ second).shape
        assert (np.abs(ours - first @ second) <= 2**-8 * np.abs(first) @ np.abs(second) + 1e-5).all()


def test_the_head_refuses_a_label_that_is_no_class():
    with pytest.raises(tf.errors.InvalidArgumentError, match="TrainerHead takes"):
        bridge.op("head", "head")(
            tf.ones([1, 2]), tf.ones([3, 2]), None, None, [3], None, most_rows=1, grad_rows=0, grad_c=0, pairs=0
        )


@cases(10)
@given(st.integers(0, 3), pairs(1, 9), channels, yes_no, thread_counts)
def test_rotation(rows, sizes, half, shared, threads):
    tables = [(1 if shared else rows, sizes[0], 2 * half)] * 2
    x, grad, cos, sin = normal(*[(rows, *sizes, 2 * half)] * 2, *tables)
    with tf.GradientTape() as tape:
        tape.watch(given := tf.constant(x))
        y = given * cos[:, :, None] + tf.concat([-given[..., half:], given[..., :half]], -1) * sin[:, :, None]
    for source, transposed, expected in ((x, False, y), (grad, True, tape.gradient(y, given, tf.constant(grad)))):
        found = bridge.op("rotary", "rotate")(source, cos, sin, transposed=transposed, threads=threads)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_an_error(label):
    with pytest.raises(tf.errors.InvalidArgumentError, match="TrainerCrossEntropy takes"):
        bridge.op("loss", "cross_entropy")(tf.ones([2, 3]), [0, label])


ONES = np.ones(9, "float32")
SPREADING = {
    "convolution": (
        lambda x: convolve(x, tf.ones([3, 3, 9, 2]), None, Window(padding="same"), relu=True),
        np.s_[1, 1:4, 2:5],
    ),
    "winograd": (by_winograd, np.s_[1, 1:4, 2:5]),
    "batch norm": (lambda x: batch_norm(x, ONES, ONES, 0.1, None)[0], np.s_[..., 4]),
    "group norm": (lambda x: group_norm(x, ONES, ONES, 0.1, 3), np.s_[1, ..., 3:6]),
    "averaging": (lambda x: average(x, (2, 2), None), np.s_[1, 1, 1, 4]),
    "loss": (lambda x: cross_entropy(tf.zeros([2, 6, 6], tf.int32), x), np.s_[1, 2, 3]),
    "layer norm": (lambda x: layer_norm(x, ONES, ONES, 0.1), np.s_[1, 2, 3]),
    "pooling": (lambda x: max_pool(x, (2, 2), (2, 2), "valid"), np.s_[1, 1, 1, 4]),
    "gelu": (lambda x: activate(x, keras.activations.gelu), np.s_[1, 2, 3, 4]),
    "attention": (lambda x: attend(x, tf.ones_like(x), tf.ones_like(x), Weighting(1.0), None), np.s_[1, 2, 3]),
}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", SPREADING)
def test_a_number_that_is_not_finite_reaches_the_outputs_that_depend_on_it_and_no_others(name, bad):
    (function, reached), [x] = SPREADING[name], normal((2, 6, 6, 9))
    x[1, 2, 3, 4] = bad
    y = function(tf.constant(x)).numpy()
    expected = np.ones(y.shape, bool)
    expected[reached] = False
    np.testing.assert_array_equal(np.isfinite(y), expected)


WINDOW = Window().settings(tf.zeros([2, 5, 5, 3]), tf.zeros([2, 2, 3, 4])) | {"relu": 0}


@pytest.mark.parametrize(
    ("shapes", "changed"),
    [
        ([(2, 5, 5, 2), (2, 2, 3, 4), (4,)], {}),
        ([(2, 5, 5, 3), (2, 2, 3, 4), (5,)], {}),
        ([(2, 5, 15), (2, 2, 3, 4), (4,)], {}),
        ([(2, 5, 5, 3), (0, 2, 3, 4), (4,)], {}),
        *(([(2, 5, 5, 3), (2, 2, 3, 4), (4,)], {name: 0}) for name in ("stride_h", "groups", "threads")),
        ([(2, 5, 5, 3), (2, 2, 3, 4), (4,)], {"top": -1}),
        ([(2, 5, 5, 3), (2, 2, 3, 4), (4,)], {"out_h": 2**30, "out_w": 2**30}),
    ],
)
def test_shapes_and_settings_that_do_not_fit_are_an_error_of_tensorflow_s(shapes, changed):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"TrainerConvolve takes x\[n h w c\]"):
        bridge.op("convolution", "convolve")(*map(tf.zeros, shapes), **WINDOW | changed)


def test_an_op_with_known_sizes_reads_past_reshapes_and_still_counts_the_elements():
    def activated(x):
        x.set_shape([2, 3])  # which nothing checks
        return bridge.op("activation", "activation")(tf.reshape(x, [-1]), None, None, 1.0, activation=1)

    traced = tf.function(activated).get_concrete_function(tf.TensorSpec(None))
    [op] = [one for one in traced.graph.get_operations() if one.type == "TrainerActivation"]
    assert op.inputs[0].op.type == "Placeholder"
    assert traced(tf.range(-3.0, 3.0)).numpy().tolist() == [0, 0, 0, 0, 1, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="TrainerActivation takes"):
        op = bridge.op("activation", "activation")
        op.raw(tf.ones([5]), tf.zeros([0]), tf.zeros([0], tf.bool), tf.ones([]), tf.constant([1, 1, 6], tf.int64))


@cases(45)
@given(st.data())
def test_a_window_that_no_layer_would_ask_for_stays_inside_the_tensors(data):
    family, name = data.draw(
        st.sampled_from(
            [
                ("convolution", "convolve"),
                ("convolution", "filter_gradient"),
                ("winograd", "winograd"),
                ("winograd", "winograd_filter_gradient"),
                ("resampling", "interpolate"),
                ("pooling", "max_pool"),
                ("pooling", "max_pool_gradient"),
            ]
        )
    )
    op = bridge.op(family, name)
    sizes = {
        one: data.draw(st.integers(0 if one in ("n", "h", "out_h", "top") else 1, 9))
        for one in op.signature.given_sizes
    }
    sizes |= {"groups": 1, "ties_share": 0, "pairs": 0, "three": 3, "transposed": sizes.get("transposed", 0) % 2}
    if name in ("convolve", "winograd"):
        sizes["filter_in"], sizes["filter_out"] = (sizes["k"], sizes["c"])[:: 1 if sizes["transposed"] else -1]
    inputs = normal(*([sizes[axis] for axis in one.axes] for one in op.signature.inputs))
    assert all(np.isfinite(one).all() for one in tf.nest.flatten(op(*inputs, **sizes)))
