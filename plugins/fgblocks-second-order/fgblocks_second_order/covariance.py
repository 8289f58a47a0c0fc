"""Iterative matrix square-root covariance pooling: Li, Xie, Wang and Gao, CVPR 2018."""

import torch
from torch import Tensor, nn

import fgblocks

from .common import SecondOrderPool

# Beyond this, float32 rounding makes the iteration diverge on singular covariances.
MAX_ITERATIONS = 12
SAMPLES = 20_000


class SqrtCovariancePool(SecondOrderPool):
    """The upper triangle of the covariance's square root, by Newton-Schulz: width d(d + 1) / 2.

    Descriptors wider than `reduce` first pass through a trained linear map to that width.
    """

    needs_calibration = False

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
        x = (x - (x * shares).sum(1, keepdim=True)) * shares.sqrt()  # The covariance is xᵀx.
        # The iteration converges only for eigenvalues up to 1, so divide by the trace and undo it.
        size = x.square().sum((1, 2), keepdim=True).clamp_min(1e-8).sqrt()
        x, (members, width) = x / size, x.shape[1:]
        if not torch.compiler.is_compiling() and members < width:
            # The same polynomial of xᵀx, from the smaller matrix xxᵀ.
            _, inverse_root, step = _newton_schulz(x @ x.mT, self.iterations)
            root = x.mT @ (step @ inverse_root @ x)
        else:
            root, _, step = _newton_schulz(x.mT @ x, self.iterations)
            root = root @ step
        rows, columns = torch.triu_indices(width, width, device=x.device)
        return root.flatten(1).index_select(1, rows * width + columns) * size[:, 0]

    @torch.no_grad()
    def calibrate(self, data: fgblocks.CalibrationData) -> bool:
        """Start the reduction from the descriptors' principal directions; False if it has none."""
        if self.weight is None:
            return False
        points = data.sample(SAMPLES)
        points = points - points.mean(0)
        directions = torch.linalg.eigh((points.T @ points).double()).eigenvectors.flip(1).T
        self.weight.copy_(directions[: len(self.weight)])
        return True


def _newton_schulz(matrix: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    """The root and its inverse before the last step, and that step, by which either is finished."""
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    root, inverse_root, step = matrix, identity, 1.5 * identity - 0.5 * matrix
    for done in range(iterations - 1):
        root, inverse_root = root @ step, step @ inverse_root if done else step
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
    return root, inverse_root, step


@fgblocks.block(takes="set", gives="vector")
def isqrt_cov(ctx: fgblocks.Context, *, reduce: int | None = 128, iterations: int = 5) -> nn.Module:
    """The square root of the descriptors' covariance."""
    return SqrtCovariancePool(ctx.dim, reduce=reduce, iterations=iterations)
