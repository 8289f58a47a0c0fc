"""Average, max, generalised-mean and attention pooling.

Each takes a map (B, D, H, W) or a set (B, N, D), with an optional mask (B, N), and gives (B, D).
An empty set gives zeros.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.numerics import full_precision, narrow_like, widen
from ..ops.sets import as_set, masked_mean
from ._checks import at_least, positive, within_budget


class AveragePool(nn.Module):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = as_set(x, mask, "AveragePool")
        return narrow_like(masked_mean(widen(x), mask), x)


class MaxPool(nn.Module):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = as_set(x, mask, "MaxPool")
        if mask is None:
            return x.amax(1)
        return _zero_if_empty(torch.where(mask[..., None], x, -torch.inf).amax(1), mask)


class GeMPool(nn.Module):
    """The generalised mean, whose power can be trained.

    GeM: Radenović, Tolias and Chum, TPAMI 2019. (mean of max(x, eps)^p)^(1/p): a map (B, D, H, W)
    or a set (B, N, D), with an optional mask (B, N) -> (B, D).

    Args:
        dim: Width D of a descriptor, and so `out_features`. None takes any width.
        p: The power at the start: 1 is the mean, and a large one nears the maximum.
        eps: Smaller values, and so all negative ones, count as this.
    """

    def __init__(self, dim: int | None = None, *, p: float = 3.0, eps: float = 1e-6) -> None:
        super().__init__()
        if dim is not None:
            at_least(1, dim=dim)
        positive(p=p, eps=eps)
        self.p = nn.Parameter(torch.tensor([float(p)]))
        self.eps, self.out_features = eps, dim

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = as_set(x, mask, "GeMPool", self.out_features)
        values, p = widen(x).clamp_min(self.eps), widen(self.p)
        # The mean is homogeneous, so dividing by the peak is exact, and keeps powers in range.
        peak = values.detach().amax(1)
        mean = masked_mean((values / peak[:, None]).pow(p), mask)
        pooled = peak * mean.clamp_min(1e-12).pow(1 / p)
        return narrow_like(pooled if mask is None else _zero_if_empty(pooled, mask), x)


class AttentionPool(nn.Module):
    """Means weighted by learned queries: efficient probing.

    Psomas et al., ICLR 2026: concat_m W_m Σ_i a_m[i] x_i, where a_m = softmax_i(q_m·x_i / √D). The
    W_m are slices of one D×D matrix; where M does not divide D, the first ones have a row more.

    Args:
        dim: Width D of a descriptor.
        queries: Number M of learned queries. Each needs a row, so at most D are made.
    """

    needs_training = True

    def __init__(self, dim: int, *, queries: int = 32) -> None:
        super().__init__()
        at_least(1, dim=dim, queries=queries)
        queries = min(queries, dim)
        within_budget((dim + queries) * dim, "cut the backbone at a narrower stage")
        self.out_features = dim
        self.queries = nn.Parameter(0.02 * torch.randn(queries, dim))
        self.project = nn.Linear(dim, dim, bias=False)
        rows, longer = divmod(dim, queries)
        self.slice_rows = [rows + 1] * longer + [rows] * (queries - longer)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.forward_aux(x, mask)[0]

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `attention`, (B, N): each member's weight, averaged over the queries."""
        members, mask = as_set(x, mask, "AttentionPool", self.out_features)
        with full_precision(x):
            members = widen(members)
            queries = self.queries.to(members.dtype) / math.sqrt(self.out_features)
            logits = F.linear(members, queries).transpose(1, 2)
            if mask is None:
                attention = logits.softmax(2)
            else:
                # Finite, so that an empty set gives zeros instead of NaN.
                logits = logits.masked_fill(~mask[:, None], torch.finfo(logits.dtype).min)
                attention = logits.softmax(2) * mask[:, None]
            means = (attention @ members).unbind(1)
            slices = self.project.weight.to(members.dtype).split(self.slice_rows)
            pooled = torch.cat([F.linear(m, w) for m, w in zip(means, slices, strict=True)], 1)
        return narrow_like(pooled, x), {"attention": attention.mean(1)}


def _zero_if_empty(pooled: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask.any(1, keepdim=True), pooled, 0.0)
