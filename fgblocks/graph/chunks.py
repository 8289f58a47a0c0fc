"""Pool a long clip or set by chunks, through the blocks' `accumulate` and `finish`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .chain import Chain, Container, walk
from .parts import Each
from .record import Pass
from .step import Step

Chunk = Tensor | tuple[Tensor, Tensor | None]


@torch.no_grad()
def pool_chunks(steps: Chain, run: Callable[..., Tensor], chunks: Iterable[Chunk]) -> Tensor:
    """What `run(x, mask, record=...)` would give for all the chunks at once."""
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
    record.sums.update(dict.fromkeys(pools))
    # Each pass gives the answer so far; what follows the pools costs little.
    output = None
    for chunk in chunks:
        x, mask = (chunk, None) if isinstance(chunk, Tensor) else chunk
        output = run(x, mask, record=record)
    if output is None:
        raise ValueError("forward_chunks needs at least one chunk")
    return output


def pools_across_members(steps: Chain) -> dict[str, Step]:
    """The blocks that see members of more than one chunk."""
    inside = tuple(f"{path}." for path, step in walk(steps) if isinstance(step.module, Each))
    return {
        path: step
        for path, step in walk(steps)
        if step.takes.kind == "set"
        and not isinstance(step.module, Container)
        and not path.startswith(inside)
    }
