"""Bilinear pooling: Lin, RoyChowdhury and Maji, ICCV 2015."""

from torch import Tensor, nn

import fgblocks

from .common import SecondOrderPool, root_and_norm


class BilinearPool(SecondOrderPool):
    """The mean of x xᵀ, flattened, under a signed square root and L2: width D²."""

    def pool(self, x: Tensor, shares: Tensor) -> Tensor:
        return root_and_norm(((x * shares).transpose(1, 2) @ x).flatten(1))


@fgblocks.block(takes="set", gives="vector")
def bilinear(ctx: fgblocks.Context) -> nn.Module:
    """The mean outer product of the descriptors."""
    return BilinearPool(ctx.dim**2)
