"""What the heads share: limits, checks and last step, and pooling over bins."""

import math

import torch
from torch import Tensor, nn

from fgblocks.ops import l2_normalize, narrow_like

# The floor of every norm. Its inverse is the largest gradient, which must fit in float16.
EPS = 1e-4
MAX_SIZE = 65_536
MAX_REPEATS = 64
MAX_PARAMETERS = 1_000_000_000


class Head(nn.Module):
    """A module that starts as a random projection, and whose output has unit length."""

    needs_training = True

    def __init__(self, eps: float) -> None:
        super().__init__()
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, got {eps}")
        self.eps = eps

    def descriptor(self, y: Tensor, x: Tensor) -> Tensor:
        """(B, ...) -> (B, width) of unit length, in the precision that suits the input `x`."""
        return narrow_like(l2_normalize(y.flatten(1), eps=self.eps), x)


def bins(length: int, count: int, like: Tensor) -> Tensor:
    """Adaptive average pooling as a matrix, (count, length). This form exports at any length."""
    place = torch.arange(length, device=like.device)
    cell = torch.arange(count, device=like.device)[:, None]
    inside = ((place + 1) * count > cell * length) & (place * count < (cell + 1) * length)
    weights = inside.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


def check_counts(most: int = MAX_SIZE, **counts: int) -> None:
    for name, count in counts.items():
        if not 1 <= count <= most:
            raise ValueError(f"{name} must be from 1 to {most:,}, got {count:,}")


def check_parameters(count: int, way_out: str) -> None:
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"a head is limited to {MAX_PARAMETERS:,} parameters, and this one needs about "
            f"{count:,}; {way_out}"
        )


def check_map(x: Tensor, dim: int, owner: str) -> None:
    if x.ndim != 4 or x.shape[1] != dim:
        raise ValueError(f"{owner} expects a map (B, {dim}, H, W), got shape {tuple(x.shape)}")
