"""BoQ, a bag of learned queries: Ali-bey, Chaib-draa and Giguère, CVPR 2024."""

import torch
from torch import Tensor, nn

import fgblocks

from .common import EPS, MAX_REPEATS, Head, check_counts, check_map, check_parameters

HEAD_WIDTH = 64


class QueryBlock(nn.Module):
    """Refine the positions, (N, B, d), and let M learned queries read them, (M, B, d).

    The batch comes second: torch's attention then always takes its ordinary, exportable path.
    """

    def __init__(self, width: int, heads: int, queries: int) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0)
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.self_attention = nn.MultiheadAttention(width, heads)
        self.query_norm = nn.LayerNorm(width)
        self.cross_attention = nn.MultiheadAttention(width, heads)
        self.output_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, need_weights: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The refined positions, the answers, and if asked for the weights, (B, M, N)."""
        x = self.encoder(x)
        # No image reaches the queries here, so one copy serves the whole batch.
        q = self.queries[:, None]
        q = self.query_norm(q + self.self_attention(q, q, q, need_weights=False)[0])
        q = q.expand(-1, x.shape[1], -1)
        answers, weights = self.cross_attention(q, x, x, need_weights=need_weights)
        return x, self.output_norm(answers), weights


class BoQPool(Head):
    """A map (B, D, H, W) -> (B, width · rows). By default each attention head is 64 wide."""

    def __init__(
        self,
        dim: int,
        *,
        width: int = 512,
        queries: int = 64,
        blocks: int = 2,
        rows: int = 32,
        heads: int | None = None,
        eps: float = EPS,
    ) -> None:
        super().__init__(eps)
        heads = max(1, width // HEAD_WIDTH) if heads is None else heads
        check_counts(4096, width=width, queries=queries, rows=rows, heads=heads)
        check_counts(MAX_REPEATS, blocks=blocks)
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
        check_parameters(
            9 * dim * width + blocks * (20 * width**2 + queries * (width + rows)),
            "ask for a smaller width or fewer blocks",
        )
        self.project, self.norm = nn.Conv2d(dim, width, 3, padding=1), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(QueryBlock(width, heads, queries) for _ in range(blocks))
        self.rows = nn.Linear(blocks * queries, rows)

    def forward(self, x: Tensor) -> Tensor:
        return self._pool(x, need_weights=False)[0]

    def forward_aux(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `attention`, (B, N): the mean over all blocks, heads and queries."""
        y, weights = self._pool(x, need_weights=True)
        return y, {"attention": torch.cat(weights, 1).mean(1)}

    def _pool(self, x: Tensor, need_weights: bool) -> tuple[Tensor, list[Tensor]]:
        check_map(x, self.project.in_channels, "BoQ")
        positions = self.norm(self.project(x).flatten(2).permute(2, 0, 1))
        answers, weights = [], []
        for block in self.blocks:
            positions, answer, weight = block(positions, need_weights)
            answers.append(answer)
            weights.append(weight)
        return self.descriptor(self.rows(torch.cat(answers).permute(1, 2, 0)), x), weights


@fgblocks.block(takes="map", gives="vector")
def boq(
    ctx: fgblocks.Context,
    *,
    width: int = 512,
    queries: int = 64,
    blocks: int = 2,
    rows: int = 32,
    heads: int | None = None,
    eps: float = EPS,
) -> nn.Module:
    """Learned queries that attend to the map, through transformer layers."""
    return BoQPool(
        ctx.dim, width=width, queries=queries, blocks=blocks, rows=rows, heads=heads, eps=eps
    )
