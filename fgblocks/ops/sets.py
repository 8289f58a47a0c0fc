"""Sets of descriptors and their masks."""

import torch
from torch import Tensor


def map_to_set(x: Tensor) -> Tensor:
    """View a map as the set of its positions: (B, C, H, W) -> (B, H·W, C)."""
    return x.flatten(2).transpose(1, 2)


def members_of(x: Tensor) -> Tensor:
    """View a map as the set of its positions. Anything else stays as it is."""
    return map_to_set(x) if x.ndim == 4 else x


def frames_to_set(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Flatten frames, (B, T, C, H, W) with a mask (B, T), to a set (B, T·H·W, C) and its mask."""
    if mask is not None:
        check_mask(mask, x)
        mask = mask[:, :, None].expand(-1, -1, x.shape[3] * x.shape[4]).flatten(1)
    return map_to_set(x.transpose(1, 2)), mask


def check_mask(mask: Tensor, x: Tensor) -> None:
    """Refuse a mask that is not boolean with one entry per member of `x`, (B, N, ...)."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must be a boolean tensor where True means valid, got {found}")
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"mask must have shape {tuple(x.shape[:2])}, one entry per member of the input "
            f"{tuple(x.shape)}, got {tuple(mask.shape)}"
        )


def as_set(
    x: Tensor, mask: Tensor | None, owner: str, dim: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """Check a map or a set, and return it as (B, N ≥ 1, D), with zeros for padding, and its mask.

    Errors name the block `owner`. If `dim` is given, D must equal it.
    """
    given = x.shape
    if x.ndim == 4:
        x = map_to_set(x)
    if x.ndim != 3 or (dim is not None and x.shape[2] != dim):
        d = dim or "D"
        raise ValueError(
            f"{owner} expects a map (B, {d}, H, W) or a set (B, N, {d}), got shape {tuple(given)}"
        )
    if not x.is_floating_point():
        raise ValueError(f"{owner} expects floating-point features, got {x.dtype}")
    if mask is not None:
        check_mask(mask, x)
        # Selection, not multiplication: padding may hold NaN.
        x = torch.where(mask[..., None], x, 0.0)
    if x.shape[1] == 0:
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))
        mask = x.new_zeros(x.shape[:2], dtype=torch.bool)
    return x, mask


def mean_weights(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return (B, N) weights that average the valid members of `x`; zeros for an empty set."""
    valid = x.new_ones(x.shape[:2]) if mask is None else mask.to(x.dtype)
    return valid / valid.sum(1, keepdim=True).clamp_min(1)


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Average the valid members: (B, N, D) -> (B, D). Padding must be finite."""
    return x.mean(1) if mask is None else (x * mean_weights(x, mask)[..., None]).sum(1)
