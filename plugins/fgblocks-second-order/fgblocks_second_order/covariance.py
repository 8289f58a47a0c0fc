"""Iterative matrix square-root covariance pooling: Li, Xie, Wang and Gao, CVPR 2018."""

import torch
from torch import Tensor, nn

import fgblocks

from .common import SecondOrderPool

# Beyond this, float32 rounding makes the iteration diverge on singular covariances.
MAX_ITERATIONS = 12


class SqrtCovariancePool(SecondOrderPool):
    """The upper triangle of the covariance's square root, by Newton-Schulz: width d(d + 1) / 2.

    Descriptors wider than `reduce` first pass through a trained linear map to that width.
    """

    def __init__(self, dim: int, *, reduce: int | None, iterations: int) -> None:
        if reduce is not None and reduce < 1:
            raise ValueError(f"reduce must be at least 1, got {reduce}")
        if not 1 <= iterations <= MAX_ITERATIONS:
            raise ValueError(f"iterations must be from 1 to {MAX_ITERATIONS}, got {iterations}")
        width = min(dim, reduce or dim)
        super().__init__(width * (width + 1) // 2)
        self.iterations = iterations
        self.weight = nn.Parameter(torch.randn(width, dim) / dim**0.5) if width < dim else None

    def pool(self, x: Tensor, shares: Tensor) -> Tensor:
        if self.weight is not None:
            x = x @ self.weight.to(x.dtype).T
        x = x - (x * shares).sum(1, keepdim=True)
        covariance = (x * shares).transpose(1, 2) @ x
        # The iteration converges only for eigenvalues up to 1, so divide by the trace and undo it.
        trace = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp_min(1e-8)[:, None, None]
        identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
        root, inverse_root = covariance / trace, identity
        for _ in range(self.iterations):
            step = 1.5 * identity - 0.5 * inverse_root @ root
            root, inverse_root = root @ step, step @ inverse_root
        rows, columns = torch.triu_indices(x.shape[2], x.shape[2], device=x.device)
        return (root * trace.sqrt())[:, rows, columns]


@fgblocks.block(takes="set", gives="vector")
def isqrt_cov(ctx: fgblocks.Context, *, reduce: int | None = 128, iterations: int = 5) -> nn.Module:
    """The square root of the descriptors' covariance."""
    return SqrtCovariancePool(ctx.dim, reduce=reduce, iterations=iterations)
