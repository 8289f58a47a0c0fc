"""GhostVLAD: Zhong, Arandjelović and Zisserman, ACCV 2018."""

from torch import Tensor, nn

from ..ops.fitting import CalibrationData
from . import _vlad


class GhostVLADPool(nn.Module):
    """NetVLAD with ghost clusters, which compete for descriptors but add nothing to the output.

    A map (B, D, H, W) or a set (B, N, D), with an optional mask (B, N) -> (B, K·D).

    Args:
        dim: Width D of a descriptor.
        clusters: Number K of real centres.
        ghosts: Number G of ghost clusters.
        normalize_input: L2-normalise each descriptor.
        normalize_clusters: L2-normalise each cluster's sum.
        normalize_output: L2-normalise the result.
        eps: Floor of the per-cluster norm.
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
        super().__init__()
        self.centroids, self.assign = _vlad.create(dim, clusters, ghosts, True, eps)
        self.normalize_input, self.normalize_clusters = normalize_input, normalize_clusters
        self.normalize_output, self.eps = normalize_output, eps

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.finish(self.accumulate(x, mask))

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `assignment`, (B, N, K), and each member's non-ghost `weight`, (B, N)."""
        assignment = _vlad.assignment(self, x, mask)
        return self(x, mask), {"assignment": assignment, "weight": assignment.sum(2)}

    def accumulate(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The raw sums (B, K, D), which add across chunks of a set."""
        return _vlad.accumulate(self, x, mask)

    def finish(self, sums: Tensor) -> Tensor:
        """Raw sums (B, K, D) -> (B, K·D)."""
        return _vlad.finish(self, sums)

    def calibrate(self, data: CalibrationData) -> None:
        """Set the real centres by k-means, and give the ghosts a tenth of the mass."""
        _vlad.calibrate(self, data)
