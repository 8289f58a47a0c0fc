"""Argument and shape checks with one wording."""

import math

from torch import Tensor

MAX_PARAMETERS = 1_000_000_000


def at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, got {value!r}")


def within_budget(parameters: int, way_out: str) -> None:
    """Refuse a block that is too large, before it allocates."""
    if parameters > MAX_PARAMETERS:
        raise ValueError(
            f"this block would hold {parameters:,} parameters, over the limit of "
            f"{MAX_PARAMETERS:,}; {way_out}"
        )


def expect_map(x: Tensor, dim: int, owner: str) -> None:
    if x.ndim != 4 or x.shape[1] != dim:
        raise ValueError(f"{owner} expects a map (B, {dim}, H, W), got shape {tuple(x.shape)}")


def expect_vector(x: Tensor, dim: int, owner: str) -> None:
    if x.ndim != 2 or x.shape[1] != dim:
        raise ValueError(f"{owner} expects vectors (B, {dim}), got shape {tuple(x.shape)}")
