"""MixVPR, feature mixing: Ali-bey, Chaib-draa and Giguère, WACV 2023."""

from torch import Tensor, nn

import fgblocks
from fgblocks.ops import l2_normalize

from .common import EPS, MAX_REPEATS, Head, bins, check_counts, check_map, check_parameters


class Mixer(nn.Module):
    """A residual perceptron across each channel's positions: (B·D, N) -> (B·D, N)."""

    def __init__(self, positions: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(positions)
        self.hidden, self.out = nn.Linear(positions, hidden), nn.Linear(hidden, positions)
        # Small weights start it near the identity, so that the backbone's features get through.
        for layer in (self.hidden, self.out):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.hidden(self.norm(x)).relu_())


class MixVPRPool(Head):
    """A map (B, D, H, W) on exactly the `grid` (H, W) -> (B, channels · rows).

    By default the mixers have H · W hidden values.
    """

    def __init__(
        self,
        dim: int,
        *,
        grid: tuple[int, int],
        channels: int = 1024,
        rows: int = 4,
        blocks: int = 4,
        hidden: int | None = None,
        eps: float = EPS,
    ) -> None:
        super().__init__(eps)
        height, width = grid
        positions = height * width
        hidden = positions if hidden is None else hidden
        check_counts(4096, height=height, width=width, rows=rows)
        check_counts(channels=channels, hidden=hidden)
        check_counts(MAX_REPEATS, blocks=blocks)
        check_parameters(
            positions * (2 * blocks * hidden + rows) + dim * channels,
            "use a later stage, smaller images or a smaller hidden",
        )
        self.grid = height, width
        self.mixers = nn.Sequential(*(Mixer(positions, hidden) for _ in range(blocks)))
        self.channels, self.rows = nn.Linear(dim, channels), nn.Linear(positions, rows)
        # The rows start as horizontal bands. Random signs would cancel what neighbours share.
        self.rows.weight = nn.Parameter(l2_normalize(bins(positions, rows, self.rows.weight)))

    def forward(self, x: Tensor) -> Tensor:
        check_map(x, self.channels.in_features, "MixVPR")
        if tuple(x.shape[2:]) != self.grid:
            raise ValueError(
                f"MixVPR is bound to its grid of {self.grid[0]}×{self.grid[1]} positions, but is "
                f"fed {x.shape[2]}×{x.shape[3]}. Resize the images to the input_size that it was "
                "built for, or build it anew."
            )
        # The two linear maps commute. With rows first, the channel map runs r times and not N.
        y = self.mixers(x.flatten(2).flatten(0, 1)) @ self.rows.weight.T
        y = (y.unflatten(0, x.shape[:2]).transpose(1, 2) @ self.channels.weight.T).transpose(1, 2)
        bias = self.channels.bias[:, None] * self.rows.weight.sum(1) + self.rows.bias
        return self.descriptor(y + bias, x)


@fgblocks.block(takes="map", gives="vector")
def mixvpr(
    ctx: fgblocks.Context,
    *,
    channels: int = 1024,
    rows: int = 4,
    blocks: int = 4,
    hidden: int | None = None,
    eps: float = EPS,
) -> nn.Module:
    """Perceptrons across each channel's positions. It is bound to its grid."""
    grid = ctx.shape[1], ctx.shape[2]
    return MixVPRPool(
        ctx.dim, grid=grid, channels=channels, rows=rows, blocks=blocks, hidden=hidden, eps=eps
    )
