"""Pool a long clip or set by chunks, through the blocks' `accumulate` and `finish`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .chain import Chain, Container, walk
from .combinators import Changes, Each
from .step import Pass, Step

Chunk = Tensor | tuple[Tensor, Tensor | None]


@torch.no_grad()
def pool_chunks(steps: Chain, run: Callable[..., Tensor], chunks: Iterable[Chunk]) -> Tensor:
    """Return what `run(x, mask, record=...)` would give for all the chunks at once."""
    pools = pools_across_members(steps)
    if not pools:
        raise ValueError("forward_chunks needs a pool after the members, such as actionvlad")
    for path, step in pools.items():
        if not step.accumulates:
            raise ValueError(
                f"step {path!r} cannot pool by chunks, as it has no accumulate and finish; "
                "the VLAD pools have them"
            )
    record = Pass()
    changes = [path for path, step in _outside_members(steps) if isinstance(step.module, Changes)]
    record.carried.update(dict.fromkeys([*pools, *changes]))
    # Each pass gives the answer so far; what follows the pools costs little.
    output = None
    for chunk in chunks:
        x, mask = (chunk, None) if isinstance(chunk, Tensor) else chunk
        if output is not None and len(x) != len(output):
            raise ValueError("every chunk must have the same batch size")
        output = run(x, mask, record=record)
    if output is None:
        raise ValueError("forward_chunks needs at least one chunk")
    return output


def pools_across_members(steps: Chain) -> dict[str, Step]:
    """Return the steps that must accumulate, if a set is to be pooled by chunks."""
    pools = {}
    unions: list[str] = []
    for path, step in _outside_members(steps):
        # A union orders its members differently in chunks, which `changes` after it would show.
        reordered = isinstance(step.module, Changes) and not all(map(path.startswith, unions))
        if step.takes.kind == "set" and (reordered or not isinstance(step.module, Container)):
            pools[path] = step
        if step.term.name == "union":
            unions.append(f"{path}.")
    return pools


def _outside_members(steps: Chain) -> list[tuple[str, Step]]:
    """Return the steps that are not inside `each` or `changes`, and so see the whole set."""
    inside = tuple(f"{path}." for path, step in walk(steps) if isinstance(step.module, Each))
    return [(path, step) for path, step in walk(steps) if not path.startswith(inside)]
