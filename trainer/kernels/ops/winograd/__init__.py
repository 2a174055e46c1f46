"""A 3 by 3 convolution with no stride, by Winograd's F(2x2, 3x3) as in Lavin and Gray (2016).

A tile of 2 by 2 outputs reads 4 by 4 inputs. Once those and the filter are transformed, it takes 16 products of
channels in place of 36. The transforms only add and halve, so they round about as much as the plain sum does.
Each of the 16 has a plane: a matrix with a row for each tile.
"""

from trainer.kernels.ops.winograd import filter_gradient, forward

__all__ = ["filter_gradient", "forward"]
