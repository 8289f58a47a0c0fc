"""NetVLAD: Arandjelović et al., CVPR 2016."""

from typing import Literal

from torch import Tensor, nn

from ..ops.fitting import CalibrationData
from . import _vlad


class NetVLADPool(nn.Module):
    """Sum each descriptor's residuals to K centres, weighted by a learned soft assignment.

    A map (B, D, H, W) or a set (B, N, D), with an optional mask (B, N) -> (B, K·D).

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
        super().__init__()
        if order not in ("kd", "dk"):
            raise ValueError(f"order must be 'kd' or 'dk', got {order!r}")
        self.order = order
        self.centroids, self.assign = _vlad.create(dim, clusters, 0, bias, eps)
        self.normalize_input, self.normalize_clusters = normalize_input, normalize_clusters
        self.normalize_output, self.eps = normalize_output, eps

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.finish(self.accumulate(x, mask))

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `assignment`, (B, N, K)."""
        return self(x, mask), {"assignment": _vlad.assignment(self, x, mask)}

    def accumulate(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The raw sums (B, K, D), which add across chunks of a set."""
        return _vlad.accumulate(self, x, mask)

    def finish(self, sums: Tensor) -> Tensor:
        """Raw sums (B, K, D) -> (B, K·D)."""
        flat = _vlad.finish(self, sums)
        return flat if self.order == "kd" else flat.view_as(sums).transpose(1, 2).flatten(1)

    def calibrate(self, data: CalibrationData) -> None:
        """Set the centres by k-means, and the assignment from them."""
        _vlad.calibrate(self, data)
