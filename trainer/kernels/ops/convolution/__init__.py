"""Convolution with the channels last: dense, grouped, depthwise and transposed. A dense layer is a case of it.

Pixels are counted through all images at once, and a task takes a range of them. Padding is skipped, not stored.
"""

from trainer.kernels.ops.convolution import filter_gradient, forward, pairs

__all__ = ["filter_gradient", "forward", "pairs"]
