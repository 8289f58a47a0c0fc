"""The parts that the three VLAD pools have in common."""

import math
from typing import Protocol

import torch
from torch import Tensor, nn

from ..ops.fitting import CalibrationData, kmeans, sharpness
from ..ops.numerics import NORM_FLOOR, inverse_root, l2_normalize, narrow_like, widen
from ..ops.sets import as_set
from ..ops.vlad import vlad_assignment, vlad_sum
from ._checks import at_least, positive, within_budget

SAMPLES = 50_000
DESCRIPTOR_FLOOR = 1e-6
GHOST_SHARE = 0.1
SMALLEST_EPS = 1e-15  # its inverse square must fit in float32


class Pool(Protocol):
    centroids: nn.Parameter
    assign: nn.Linear
    normalize_input: bool
    normalize_clusters: bool
    normalize_output: bool
    eps: float


def create(
    dim: int, clusters: int, ghosts: int, bias: bool, eps: float
) -> tuple[nn.Parameter, nn.Linear]:
    """Random unit centres, and an assignment that follows them."""
    at_least(1, dim=dim, clusters=clusters)
    at_least(0, ghosts=ghosts)
    positive(eps=eps)
    if eps < SMALLEST_EPS:
        raise ValueError(f"eps must be at least {SMALLEST_EPS}, got {eps}")
    within_budget((2 * clusters + ghosts) * dim, "ask for fewer clusters")
    directions = l2_normalize(torch.randn(clusters + ghosts, dim))
    assign = nn.Linear(dim, clusters + ghosts, bias=bias)
    with torch.no_grad():
        # A unit descriptor meets a random direction at about 1/√D.
        assign.weight.copy_(2 * math.sqrt(dim) * directions)
        if bias:
            assign.bias.zero_()
    return nn.Parameter(directions[:clusters].clone()), assign


def accumulate(pool: Pool, x: Tensor, mask: Tensor | None) -> Tensor:
    x, mask = as_set(x, mask, type(pool).__name__, pool.assign.in_features)
    return vlad_sum(x, mask, pool.assign.weight, pool.assign.bias, pool.centroids, _floor(pool))


def finish(pool: Pool, sums: Tensor) -> Tensor:
    # Both norms follow from the clusters' lengths, so the sums are scaled only once.
    sums = widen(sums)
    lengths = torch.linalg.vector_norm(sums, dim=2, keepdim=True)
    factors = 1 / lengths.clamp_min(pool.eps) if pool.normalize_clusters else sums.new_ones(())
    if pool.normalize_output:
        whole = torch.linalg.vector_norm(lengths * factors, dim=1, keepdim=True)
        factors = factors / whole.clamp_min(min(pool.eps, NORM_FLOOR))
    return narrow_like((sums * factors).flatten(1), pool.centroids)


def assignment(pool: Pool, x: Tensor, mask: Tensor | None) -> Tensor:
    """(B, N, K): each descriptor's share in the real clusters."""
    members, valid = as_set(x, mask, type(pool).__name__, pool.assign.in_features)
    shares = vlad_assignment(members, valid, pool.assign.weight, pool.assign.bias, _floor(pool))
    # `as_set` pads a set of no members with one.
    count = x.shape[1] if x.ndim == 3 else members.shape[1]
    return shares[:, :count, : pool.centroids.shape[0]]


@torch.no_grad()
def calibrate(pool: Pool, data: CalibrationData, alpha: float | None = None) -> None:
    points = data.sample(SAMPLES)
    if (floor := _floor(pool)) is not None:
        points = points * inverse_root(points.square().sum(1, keepdim=True), floor)
    centres = kmeans(points, len(pool.centroids), data.generator)
    if pool.assign.bias is None:
        weight, bias = l2_normalize(centres), centres.new_zeros(len(centres))
    else:
        weight, bias = 2 * centres, -centres.square().sum(1)
    alpha = alpha or sharpness(points @ weight.T + bias)
    weight, bias = alpha * weight, alpha * bias
    if ghosts := pool.assign.out_features - len(centres):
        ghost_weight, ghost_bias = _fit_ghosts(points, weight, bias, ghosts, data.generator)
        weight, bias = torch.cat([weight, ghost_weight]), torch.cat([bias, ghost_bias])
    pool.centroids.copy_(centres)
    pool.assign.weight.copy_(weight)
    if pool.assign.bias is not None:
        pool.assign.bias.copy_(bias)


def _fit_ghosts(
    points: Tensor, weight: Tensor, bias: Tensor, ghosts: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Ghosts at the middle of the real clusters, biased to take `GHOST_SHARE` of the mass."""
    jitter = torch.randn(ghosts, weight.shape[1], generator=generator).to(weight)
    # Identical ghosts would get identical gradients for ever.
    ghost_weight = weight.mean(0) + 0.1 * jitter / points.norm(dim=1).mean().clamp_min(1e-12)
    lead = (points @ ghost_weight.T).logsumexp(1) - (points @ weight.T + bias).logsumexp(1)
    low, high = -float(lead.max()) - 10, -float(lead.min()) + 10
    for _ in range(50):
        middle = (low + high) / 2
        too_much = (lead + middle).sigmoid().mean() > GHOST_SHARE
        low, high = (low, middle) if too_much else (middle, high)
    return ghost_weight, bias.new_full((ghosts,), low)


def _floor(pool: Pool) -> float | None:
    return min(pool.eps, DESCRIPTOR_FLOOR) if pool.normalize_input else None
