"""What the three pools share: masking, precision and the final normalisation."""

import torch
from torch import Tensor, nn

MAX_OUTPUT = 1 << 24


class SecondOrderPool(nn.Module):
    """A set (B, N, D), with an optional mask (B, N) -> a vector. Subclasses give `pool`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        if not 1 <= width <= MAX_OUTPUT:
            raise ValueError(f"the output width must be from 1 to {MAX_OUTPUT:,}, got {width:,}")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        # Products of features overflow float16 and lose their small terms in bfloat16.
        with torch.autocast(x.device.type, enabled=False):
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            valid = torch.ones_like(wide[..., :1])
            if mask is not None:
                wide, valid = torch.where(mask[..., None], wide, 0.0), valid * mask[..., None]
            y = self.pool(wide, valid / valid.sum(1, keepdim=True).clamp_min(1))
        return y if torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)

    def pool(self, x: Tensor, shares: Tensor) -> Tensor:
        """`shares`, (B, N, 1), average the valid members; padding is zero in both."""
        raise NotImplementedError


def root_and_norm(v: Tensor) -> Tensor:
    """Signed square root, then L2. Floors keep both gradients bounded at zero."""
    v = v * v.abs().clamp_min(1e-6).rsqrt()
    return nn.functional.normalize(v, dim=1, eps=1e-3)
