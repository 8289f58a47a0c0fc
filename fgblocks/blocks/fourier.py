"""Trainable random Fourier features, after AKEN: Hu et al., TCSVT 2021."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.numerics import full_precision, inverse_root, is_traced, l2_normalize, narrow_like, widen
from ..ops.sets import as_set, mean_weights
from ..ops.whitening import principal_directions
from ..spec.protocols import CalibrationData
from ._checks import at_least, expect_map, positive, within_budget

FEATURES, TRANSVERSE_FEATURES = 2048, 256
# In units of the vectors' root-mean-square norm.
SIGMA = 4.0
# For reduced vectors, which have unit length: so one width suits every backbone. In folds of
# Stanford Cars, 0.67 to 1 scored alike, and 0.5 lost over two points.
REDUCED_SIGMA = 0.8
RMS_FLOOR = 1e-6
SAMPLES = 10_000
# Up to this many B·N·L phases (16 MiB), keeping them costs less than computing them twice.
KEPT_PHASES = 1 << 22
CHUNK_PHASES = 1 << 21


class FourierKernelEncoder(nn.Module):
    """Average z(x) = √(2/L) cos(Wx/σ + b), whose dot products start as a Gaussian kernel.

    Longitudinal, over positions: a map (B, C, H, W) or a set (B, N, C), with an optional mask
    (B, N) -> (B, L). Transverse, over channel maps, with learned shares: (B, C, H, W) -> (B, L).

    Args:
        dim: Number C of channels.
        features: Number L of features; by default 2048 longitudinal and 256 transverse.
        direction: Which vectors to embed.
        grid: The (H, W) of the transverse weights. Other grids are pooled to it.
        sigma: Width of the kernel. None is 4 root-mean-square norms, which the longitudinal
            direction must learn by calibration if `normalize` is off. With `reduce` it is 0.8.
        normalize: Divide an image's vectors by their root-mean-square norm.
        share: What the transverse shares sum to at the start; 1 is a plain mean.
        reduce: Encode L2(P(x − μ)) in place of x, where calibration sets μ to the mean and P to
            this many principal axes, or to all C if there are fewer. Longitudinal only.
    """

    sigma: Tensor
    mean: Tensor | None
    axes: Tensor | None

    def __init__(
        self,
        dim: int,
        *,
        features: int | None = None,
        direction: Literal["longitudinal", "transverse"] = "longitudinal",
        grid: tuple[int, int] | None = None,
        sigma: float | None = None,
        normalize: bool = True,
        share: float = 0.1,
        reduce: int | None = None,
    ) -> None:
        super().__init__()
        if direction not in ("longitudinal", "transverse"):
            raise ValueError(f"direction must be 'longitudinal' or 'transverse', got {direction!r}")
        if (direction == "transverse") != (grid is not None):
            raise ValueError("grid=(H, W) goes with direction='transverse': pass both or neither")
        if features is None:
            features = TRANSVERSE_FEATURES if grid else FEATURES
        length = math.prod(grid) if grid else dim
        at_least(1, dim=dim, features=features, grid=length)
        if reduce is not None:
            at_least(1, reduce=reduce)
            if grid or not normalize:
                raise ValueError("reduce needs the longitudinal direction, and normalize=true")
            length, sigma = min(reduce, dim), REDUCED_SIGMA if sigma is None else sigma
        positive(sigma=sigma, share=share)
        within_budget(features * length, "ask for fewer features")
        self.dim, self.grid, self.normalize = dim, grid, normalize
        self.out_features = features
        self.needs_calibration = bool(reduce) or (sigma is None and not grid and not normalize)
        # W and the shares are stored near unit size, so that one learning rate suits them all.
        draw = orthogonal_normal if reduce else torch.randn
        self.weight = nn.Parameter(draw(features, length))
        self.bias = nn.Parameter(2 * math.pi * torch.rand(features))
        self.shares = nn.Parameter(torch.full((dim,), float(share))) if grid else None
        self.register_buffer("sigma", torch.tensor(float(sigma or SIGMA)))
        self.register_buffer("mean", torch.zeros(dim) if reduce else None)
        self.register_buffer("axes", torch.randn(length, dim) / math.sqrt(dim) if reduce else None)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        with full_precision(x):
            vectors, mask = self._vectors(x, mask)
            shares = mean_weights(vectors, mask)
            scale = 1 / self.sigma.to(vectors.dtype)
            if self.axes is not None and self.mean is not None:
                vectors = l2_normalize((vectors - self.mean) @ self.axes.to(vectors.dtype).T)
            elif self.normalize:
                mean_square = (vectors.square().sum(2) * shares).sum(1)
                scale = scale * inverse_root(mean_square, RMS_FLOOR)[:, None, None]
            if self.shares is not None:
                shares = shares * self.shares
            weight, bias = self.weight.to(vectors.dtype), self.bias.to(vectors.dtype)
            at_once = is_traced() or shares.numel() * len(weight) <= KEPT_PHASES
            total = (_cosine_sum if at_once else _by_chunks)(vectors * scale, shares, weight, bias)
        return narrow_like(total * math.sqrt(2 / self.out_features), self.weight)

    @torch.no_grad()
    def calibrate(self, data: CalibrationData) -> None:
        """Fit the reduction if there is one, or else σ to descriptors that are not normalised."""
        if self.axes is not None and self.mean is not None:
            axes, _, mean = principal_directions(data.sample(SAMPLES), len(self.axes))
            # Few descriptors span fewer axes, and the others are then left out.
            self.axes.zero_()[: len(axes)].copy_(axes)
            self.mean.copy_(mean)
        elif self.needs_calibration:
            size = data.sample(SAMPLES).square().sum(1).mean().sqrt()
            if size == 0:
                raise ValueError("sigma cannot be fitted to descriptors that are all zero")
            self.sigma.copy_(SIGMA * size)

    def _vectors(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.grid is None:
            x, mask = as_set(x, mask, "FourierKernelEncoder", self.dim)
            return widen(x), mask
        expect_map(x, self.dim, "A transverse FourierKernelEncoder")
        if mask is not None:
            raise ValueError("A transverse FourierKernelEncoder reads whole maps and takes no mask")
        return _pool_to_grid(widen(x), self.grid).flatten(2), None


def _cosine_sum(x: Tensor, shares: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Σ_i shares_i cos(W x_i + b): (B, N, D) and (B, N) -> (B, L)."""
    phases = nn.functional.linear(x.contiguous(), weight, bias)
    cosines = phases.cos() if phases.requires_grad or is_traced() else phases.cos_()
    return torch.bmm(shares[:, None], cosines)[:, 0]


def _by_chunks(x: Tensor, shares: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`_cosine_sum`, with no B×N×L tensor: backward computes each chunk's phases again."""
    # An accelerator needs larger chunks to stay busy.
    budget = CHUNK_PHASES if x.device.type == "cpu" else 16 * CHUNK_PHASES
    rows = max(1, budget // weight.shape[0])
    samples = max(1, rows // x.shape[1])
    totals = []
    for group, group_shares in zip(x.split(samples), shares.split(samples), strict=True):
        parts = [
            checkpoint(
                _cosine_sum, *chunk, weight, bias, use_reentrant=False, preserve_rng_state=False
            )
            for chunk in zip(group.split(rows, 1), group_shares.split(rows, 1), strict=True)
        ]
        totals.append(torch.stack(parts).sum(0))
    return torch.cat(totals)


def orthogonal_normal(rows: int, width: int) -> Tensor:
    """Draw standard normal rows that are orthogonal within each run of `width`.

    They estimate the same kernel as independent rows, with less noise (Yu et al., NeurIPS 2016).
    """
    q, r = torch.linalg.qr(torch.randn(math.ceil(rows / width), width, min(rows, width)))
    directions = (q * r.diagonal(0, 1, 2).sign()[:, None]).mT.flatten(0, 1)[:rows]
    return directions * torch.randn(rows, width).norm(dim=1, keepdim=True)


def _pool_to_grid(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """`adaptive_avg_pool2d` as two matrix products: (B, C, h, w) -> (B, C, *grid).

    ONNX has no adaptive pooling, so the built-in would fix the image size at export.
    """
    if not is_traced() and x.shape[2:] == tuple(grid):
        return x
    return _bins(grid[0], x.shape[2], x) @ x @ _bins(grid[1], x.shape[3], x).T


def _bins(count: int, length: int, like: Tensor) -> Tensor:
    """Return the (count, length) matrix whose row i averages the cells in the i-th equal bin."""
    bins = torch.arange(count, device=like.device)[:, None]
    cells = torch.arange(length, device=like.device)
    overlap = ((cells + 1) * count > bins * length) & (cells * count < (bins + 1) * length)
    weights = overlap.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)
