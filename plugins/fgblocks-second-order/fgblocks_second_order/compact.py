"""Compact bilinear pooling by Tensor Sketch: Gao, Beijbom, Zhang and Darrell, CVPR 2016."""

import torch
from torch import Tensor, nn

import fgblocks

from .common import SecondOrderPool, root_and_norm

# Up to this width, the D×D matrix takes less time and memory than two FFTs for each descriptor.
WIDEST_DIRECT = 1024


class CompactBilinearPool(SecondOrderPool):
    """A count sketch of the mean of x xᵀ, under a signed square root and L2: width `features`.

    The sketch of an outer product is the circular convolution of its factors' sketches, so for
    wide descriptors the D×D matrix is never formed.
    """

    buckets: Tensor
    signs: Tensor

    def __init__(self, dim: int, *, features: int) -> None:
        super().__init__(features)
        self.features = features
        self.register_buffer("buckets", torch.randint(features, (2, dim)))
        self.register_buffer("signs", 2.0 * torch.randint(2, (2, dim)) - 1)

    def pool(self, x: Tensor, shares: Tensor) -> Tensor:
        pairs = (self.buckets[0, :, None] + self.buckets[1]).flatten() % self.features
        if self.buckets.shape[1] <= WIDEST_DIRECT:
            outer = ((x * shares * self.signs[0]).mT @ (x * self.signs[1])).flatten(1)
            empty = x.new_zeros(x.shape[0], self.features)
            return root_and_norm(empty.scatter_add(1, pairs.expand_as(outer), outer))
        empty = x.new_zeros(*x.shape[:2], self.features)
        first, second = (
            torch.fft.rfft(empty.index_add(2, self.buckets[i], x * self.signs[i])) for i in (0, 1)
        )
        sketch = torch.fft.irfft((first * second * shares).sum(1), self.features)
        # The FFT leaves rounding noise in buckets that no pair reaches; a root would magnify it.
        return root_and_norm(sketch * x.new_zeros(self.features).index_fill(0, pairs, 1))


@fgblocks.block(takes="set", gives="vector")
def compact_bilinear(ctx: fgblocks.Context, *, features: int = 8192) -> nn.Module:
    """Bilinear pooling, sketched to a fixed width."""
    return CompactBilinearPool(ctx.dim, features=features)
