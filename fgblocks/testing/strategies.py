"""Hypothesis strategies for a block's own tests.

A size is a number or a strategy. Values are standard normal, from a drawn seed, so a
counterexample shrinks in shape.
"""

import torch
from hypothesis import strategies as st
from torch import Tensor

Size = int | st.SearchStrategy[int]

_FEW = st.integers(1, 4)
_SEVERAL = st.integers(1, 8)


def maps(
    *,
    batch: Size = _FEW,
    dim: Size = _SEVERAL,
    height: Size = _FEW,
    width: Size = _FEW,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """Maps (B, C, H, W)."""
    return _normal((batch, dim, height, width), dtype)


def sets(
    *,
    batch: Size = _FEW,
    members: Size = _SEVERAL,
    dim: Size = _SEVERAL,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """Sets (B, N, D)."""
    return _normal((batch, members, dim), dtype)


def masks(x: Tensor, *, allow_empty: bool = True) -> st.SearchStrategy[Tensor]:
    """Boolean masks (B, N) for the sets `x`. They shrink towards no padding."""
    batch, members = x.shape[:2]
    padding = st.lists(st.booleans(), min_size=members, max_size=members)
    rows = padding if allow_empty else padding.filter(lambda row: not all(row))
    drawn = st.lists(rows, min_size=batch, max_size=batch)
    return drawn.map(lambda values: ~torch.tensor(values, dtype=torch.bool))


def _normal(sizes: tuple[Size, ...], dtype: torch.dtype) -> st.SearchStrategy[Tensor]:
    def draw(shape: tuple[int, ...], seed: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)

    shapes = st.tuples(*(st.just(size) if isinstance(size, int) else size for size in sizes))
    return st.builds(draw, shapes, st.integers(0, 2**16))
