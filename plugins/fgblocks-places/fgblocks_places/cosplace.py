"""The head of CosPlace (Berton, Masone and Caputo, CVPR 2022), and of EigenPlaces."""

import math

import torch
from torch import Tensor, nn

import fgblocks
from fgblocks.ops import as_set, l2_normalize, masked_mean, narrow_like, widen

from .common import EPS, Head, check_counts, check_parameters

GEM_FLOOR = 1e-6


class CosPlacePool(Head):
    """L2(W · GeM(L2(x_i)) + b): a map, or a set (B, N, D) and its mask -> (B, width)."""

    def __init__(self, dim: int, *, width: int = 512, p: float = 3.0, eps: float = EPS) -> None:
        super().__init__(eps)
        check_counts(width=width)
        check_parameters(dim * width, "ask for a smaller width")
        if not 0 < p < math.inf:
            raise ValueError(f"p must be positive and finite, got {p}")
        self.p = nn.Parameter(torch.tensor([float(p)]))
        self.project = nn.Linear(dim, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        members, mask = as_set(x, mask, "CosPlace", self.project.in_features)
        p = widen(self.p)
        # Unit vectors cannot overflow a power, so it needs none of the rescaling that `gem` does.
        powers = l2_normalize(members, eps=self.eps).clamp_min(GEM_FLOOR).pow(p)
        # A mean's backward pass fills a whole tensor, and a sum's does not.
        mean = powers.sum(1) / powers.shape[1] if mask is None else masked_mean(powers, mask)
        # The root has no finite slope at zero, which an empty set or an underflow gives.
        pooled = mean.clamp_min(torch.finfo(mean.dtype).tiny).pow(1 / p)
        return self.descriptor(self.project(narrow_like(pooled, x)), x)


@fgblocks.block(takes="set", gives="vector")
def cosplace(
    ctx: fgblocks.Context, *, width: int = 512, p: float = 3.0, eps: float = EPS
) -> nn.Module:
    """The generalised mean of unit descriptors, then a linear layer."""
    return CosPlacePool(ctx.dim, width=width, p=p, eps=eps)
