"""The VLAD pools: V_k = Σ_i a_k(x_i) (x_i − c_k), where a_k(x) = softmax_k(w_k·x + b_k)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from ..ops.clustering import kmeans, sharpness
from ..ops.numerics import (
    NORM_FLOOR,
    full_precision,
    inverse_root,
    l2_normalize,
    narrow_like,
    widen,
)
from ..ops.sets import as_set, frames_to_set
from ..ops.vlad import vlad_sum
from ..spec.protocols import CalibrationData
from ._checks import at_least, positive, within_budget

SAMPLES = 50_000
DESCRIPTOR_FLOOR = 1e-6
GHOST_SHARE = 0.1
SMALLEST_EPS = 1e-15  # its inverse square must fit in float32


class VLADPool(nn.Module):
    """What the three pools share. `NetVLADPool` documents the options."""

    order = "kd"

    def __init__(
        self,
        dim: int,
        clusters: int,
        normalize_input: bool,
        normalize_clusters: bool,
        normalize_output: bool,
        eps: float,
        *,
        ghosts: int = 0,
        bias: bool = True,
        alpha: float | None = None,
    ) -> None:
        super().__init__()
        at_least(1, dim=dim, clusters=clusters)
        at_least(0, ghosts=ghosts)
        positive(eps=eps, alpha=alpha)
        if eps < SMALLEST_EPS:
            raise ValueError(f"eps must be at least {SMALLEST_EPS}, got {eps}")
        within_budget((2 * clusters + ghosts) * dim, "ask for fewer clusters")
        self.normalize_input, self.normalize_clusters = normalize_input, normalize_clusters
        self.normalize_output, self.eps, self.alpha = normalize_output, eps, alpha
        self.out_features = clusters * dim
        # Random unit centres, and an assignment that follows them.
        directions = l2_normalize(torch.randn(clusters + ghosts, dim))
        self.centroids = nn.Parameter(directions[:clusters].clone())
        self.assign = nn.Linear(dim, clusters + ghosts, bias=bias)
        with torch.no_grad():
            # A unit descriptor meets a random direction at about 1/√D.
            self.assign.weight.copy_(2 * math.sqrt(dim) * directions)
            if bias:
                self.assign.bias.zero_()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.finish(self.accumulate(x, mask))

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `assignment`, (B, N, K): each descriptor's share in the real clusters."""
        members, valid = self._descriptors(x, mask)
        with full_precision(x):
            members, bias = self._normalized(widen(members)), self.assign.bias
            logits = members @ self.assign.weight.to(members).T + (0 if bias is None else bias)
        shares = logits.softmax(2)[..., : len(self.centroids)]
        assignment = shares if valid is None else shares * valid[..., None]
        return self.forward(x, mask), {"assignment": assignment}

    def accumulate(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the raw sums (B, K, D), which add across chunks of a set."""
        x, mask = self._descriptors(x, mask)
        return vlad_sum(x, mask, self.assign.weight, self.assign.bias, self.centroids, self._floor)

    def finish(self, sums: Tensor) -> Tensor:
        """Normalise and flatten the raw sums: (B, K, D) -> (B, K·D)."""
        # Both norms follow from the clusters' lengths, so the sums are scaled only once.
        sums = widen(sums)
        lengths = torch.linalg.vector_norm(sums, dim=2, keepdim=True)
        factors = 1 / lengths.clamp_min(self.eps) if self.normalize_clusters else sums.new_ones(())
        if self.normalize_output:
            whole = torch.linalg.vector_norm(lengths * factors, dim=1, keepdim=True)
            factors = factors / whole.clamp_min(min(self.eps, NORM_FLOOR))
        scaled = sums * factors if self.order == "kd" else (sums * factors).transpose(1, 2)
        return narrow_like(scaled.flatten(1), self.centroids)

    @torch.no_grad()
    def calibrate(self, data: CalibrationData) -> None:
        """Set the centres c by k-means, and assign by the distance to them: w = 2αc, b = −α‖c‖².

        Without a bias, w = αc/‖c‖. At α, a typical descriptor favours its nearest centre over the
        next by 100 to 1. Ghosts start with a tenth of the assignment's mass.
        """
        points = self._normalized(data.sample(SAMPLES))
        centres = kmeans(points, len(self.centroids), data.generator)
        if self.assign.bias is None:
            weight, bias = l2_normalize(centres), centres.new_zeros(len(centres))
        else:
            weight, bias = 2 * centres, -centres.square().sum(1)
        alpha = self.alpha or sharpness(points @ weight.T + bias)
        weight, bias = alpha * weight, alpha * bias
        if ghosts := self.assign.out_features - len(centres):
            ghost_weight, ghost_bias = _fit_ghosts(points, weight, bias, ghosts, data.generator)
            weight, bias = torch.cat([weight, ghost_weight]), torch.cat([bias, ghost_bias])
        self.centroids.copy_(centres)
        self.assign.weight.copy_(weight)
        if self.assign.bias is not None:
            self.assign.bias.copy_(bias)

    def _descriptors(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return as_set(x, mask, type(self).__name__, self.assign.in_features)

    def _normalized(self, x: Tensor) -> Tensor:
        if self._floor is None:
            return x
        return x * inverse_root(x.square().sum(-1, keepdim=True), self._floor)

    @property
    def _floor(self) -> float | None:
        """The length under which a descriptor counts as zero; None if they are not normalised."""
        return min(self.eps, DESCRIPTOR_FLOOR) if self.normalize_input else None


class NetVLADPool(VLADPool):
    """Soft-assigned residuals to learned centres.

    NetVLAD: Arandjelović et al., CVPR 2016. A map (B, D, H, W) or a set (B, N, D), with an optional
    mask (B, N) -> (B, K·D).

    Args:
        dim: Width D of a descriptor.
        clusters: Number K of centres.
        bias: Whether the assignment has a bias.
        normalize_input: L2-normalise each descriptor.
        normalize_clusters: L2-normalise each cluster's sum.
        normalize_output: L2-normalise the result.
        eps: Floor of the per-cluster norm.
        order: Flat index of the output: "kd" is k·D + d, and "dk" is d·K + k.
    """

    def __init__(
        self,
        dim: int,
        *,
        clusters: int = 64,
        bias: bool = True,
        normalize_input: bool = True,
        normalize_clusters: bool = True,
        normalize_output: bool = True,
        eps: float = 1e-3,
        order: Literal["kd", "dk"] = "kd",
    ) -> None:
        if order not in ("kd", "dk"):
            raise ValueError(f"order must be 'kd' or 'dk', got {order!r}")
        super().__init__(
            dim, clusters, normalize_input, normalize_clusters, normalize_output, eps, bias=bias
        )
        self.order = order


class GhostVLADPool(VLADPool):
    """NetVLAD with ghost clusters that absorb poor members.

    GhostVLAD: Zhong, Arandjelović and Zisserman, ACCV 2018. A map (B, D, H, W) or a set (B, N, D),
    with an optional mask (B, N) -> (B, K·D).

    The `ghosts` compete for descriptors but add nothing to the output. The other options are
    those of `NetVLADPool`.
    """

    def __init__(
        self,
        dim: int,
        *,
        clusters: int = 8,
        ghosts: int = 1,
        normalize_input: bool = True,
        normalize_clusters: bool = False,
        normalize_output: bool = True,
        eps: float = 1e-3,
    ) -> None:
        super().__init__(
            dim, clusters, normalize_input, normalize_clusters, normalize_output, eps, ghosts=ghosts
        )

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `assignment`, (B, N, K), and each member's non-ghost `weight`, (B, N)."""
        pooled, aux = super().forward_aux(x, mask)
        return pooled, {**aux, "weight": aux["assignment"].sum(2)}


class ActionVLADPool(VLADPool):
    """NetVLAD over all frames and positions of a clip.

    ActionVLAD: Girdhar et al., CVPR 2017. Frames (B, T, D, H, W) with an optional mask (B, T); or
    one map (B, D, H, W) or a set (B, N, D) with an optional mask (B, N) -> (B, K·D).

    `alpha` is the sharpness that calibration gives the assignment; None fits it to the data. The
    other options are those of `NetVLADPool`.
    """

    def __init__(
        self,
        dim: int,
        *,
        clusters: int = 64,
        alpha: float | None = None,
        normalize_input: bool = True,
        normalize_clusters: bool = True,
        normalize_output: bool = True,
        eps: float = 1e-3,
    ) -> None:
        super().__init__(
            dim, clusters, normalize_input, normalize_clusters, normalize_output, eps, alpha=alpha
        )

    def _descriptors(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        dim = self.assign.in_features
        if x.ndim == 5 and x.shape[2] == dim:
            x, mask = frames_to_set(x, mask)
        if x.ndim not in (3, 4):
            raise ValueError(
                f"ActionVLADPool expects frames (B, T, {dim}, H, W), a map (B, {dim}, H, W) "
                f"or a set (B, N, {dim}), got shape {tuple(x.shape)}"
            )
        return super()._descriptors(x, mask)


def _fit_ghosts(
    points: Tensor, weight: Tensor, bias: Tensor, ghosts: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return weights and biases for ghosts that lie amid the clusters and take `GHOST_SHARE`."""
    from scipy.optimize import brentq

    jitter = torch.randn(ghosts, weight.shape[1], generator=generator, device="cpu").to(weight)
    # Identical ghosts would get identical gradients for ever.
    ghost_weight = weight.mean(0) + 0.1 * jitter / points.norm(dim=1).mean().clamp_min(1e-12)
    lead = (points @ ghost_weight.T).logsumexp(1) - (points @ weight.T + bias).logsumexp(1)
    bounds = -float(lead.max()) - 10, -float(lead.min()) + 10
    offset = brentq(lambda b: float((lead.double() + b).sigmoid().mean()) - GHOST_SHARE, *bounds)
    return ghost_weight, bias.new_full((ghosts,), offset)
