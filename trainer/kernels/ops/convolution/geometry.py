"""Where a convolution's window reads, along each axis of an image."""

from typing import NamedTuple

from trainer.kernels.base.native import Arguments, Pointer, ceil_div, inline, jit

WINDOW = "stride_h stride_w dilation_h dilation_w top left groups pairs"


class Axis(NamedTuple):
    """A tap is one position of the window. In a transposed convolution, the stride spreads the input out."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int  # before the first input; after the last there is as much as the outputs need
    transposed: int


@inline
def source(axis: Axis, output: int, tap: int) -> int:
    """The input that a tap of an output reads, or -1 for padding."""
    if not axis.transposed:
        place = output * axis.stride + tap * axis.dilation - axis.padding
    else:
        place = output + axis.padding - tap * axis.dilation
        if axis.stride > 1:
            place = -1 if place % axis.stride else place // axis.stride
    return place if 0 <= place < axis.inputs else -1


@inline
def output_step(axis: Axis) -> int:
    """From one output of a span to the next."""
    return axis.stride if axis.transposed else 1


@inline
def input_step(axis: Axis) -> int:
    return 1 if axis.transposed else axis.stride


@inline
def most_spans(axis: Axis) -> int:
    return min(axis.outputs, output_step(axis) * (2 * axis.taps + 1))


@jit
def find_spans(axis: Axis, spans: Pointer) -> int:
    """In a span of outputs, the same taps meet the input. Writes the start and length of each, and counts them."""
    count, step = 0, output_step(axis)
    for phase in range(min(step, axis.outputs)):
        output = phase
        while output < axis.outputs:
            is_new = output == phase
            for tap in range(axis.taps):
                is_new = is_new or (source(axis, output, tap) < 0) != (source(axis, output - step, tap) < 0)
            if is_new:
                spans[2 * count], spans[2 * count + 1] = output, 0
                count += 1
            spans[2 * count - 1] += 1
            output += step
    return count


@inline
def within(start: int, step: int, count: int, low: int, high: int) -> tuple[int, int]:
    """The range of `i` below `count` for which `low <= start + i * step < high`."""
    if step == 1:
        return max(low - start, 0), min(high - start, count)
    return max(ceil_div(low - start, step), 0), min(ceil_div(high - start, step), count)


@inline
def outputs_reading(axis: Axis, tap: int) -> tuple[int, int]:
    """The range of outputs for which this tap is no padding, where the axis is not transposed."""
    return within(tap * axis.dilation - axis.padding, axis.stride, axis.outputs, 0, axis.inputs)


@inline
def axes(a: Arguments, transposed: int) -> tuple[Axis, Axis]:
    return (
        Axis(a.h, a.out_h, a.taps_h, a.stride_h, a.dilation_h, a.top, transposed),
        Axis(a.w, a.out_w, a.taps_w, a.stride_w, a.dilation_w, a.left, transposed),
    )


@inline
def window_fits(a: Arguments) -> bool:
    least = min(a.stride_h, a.stride_w, a.dilation_h, a.dilation_w, a.taps_h, a.taps_w, a.groups, a.c, a.k)
    return least > 0 and a.c % a.groups == 0 and a.k % a.groups == 0 and a.pairs <= (a.groups == 1)


@inline
def is_depthwise(a: Arguments) -> bool:
    return 1 < a.groups == a.c == a.k
