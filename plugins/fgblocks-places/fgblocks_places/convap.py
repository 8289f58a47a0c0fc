"""Conv-AP, a convolution and adaptive pooling: Ali-bey, Chaib-draa and Giguère, 2022."""

from torch import Tensor, nn

import fgblocks

from .common import EPS, Head, bins, check_counts, check_map, check_parameters


class ConvAPPool(Head):
    """A map (B, D, H, W) -> (B, channels · rows · columns), flattened channel first."""

    def __init__(
        self, dim: int, *, channels: int = 512, rows: int = 2, columns: int = 2, eps: float = EPS
    ) -> None:
        super().__init__(eps)
        check_counts(channels=channels)
        check_counts(16, rows=rows, columns=columns)
        check_parameters(dim * channels, "ask for fewer channels")
        self.rows, self.columns = rows, columns
        self.project = nn.Linear(dim, channels)

    def forward(self, x: Tensor) -> Tensor:
        check_map(x, self.project.in_features, "Conv-AP")
        down, across = bins(x.shape[2], self.rows, x), bins(x.shape[3], self.columns, x)
        cells = (down[:, None, :, None] * across[None, :, None, :]).flatten(2).flatten(0, 1)
        # Averages commute with a 1×1 convolution, which then runs once a cell and not N times.
        means = (x.flatten(2) @ cells.T).transpose(1, 2).contiguous()
        return self.descriptor(self.project(means).transpose(1, 2), x)


@fgblocks.block(takes="map", gives="vector")
def convap(
    ctx: fgblocks.Context, *, channels: int = 512, rows: int = 2, columns: int = 2, eps: float = EPS
) -> nn.Module:
    """A 1×1 convolution, averaged over each cell of a coarse grid."""
    return ConvAPPool(ctx.dim, channels=channels, rows=rows, columns=columns, eps=eps)
