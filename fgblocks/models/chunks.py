"""Pool a long clip or set by chunks, through the blocks' `accumulate` and `finish`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..spec.containers import Call, Chain, Container, Each, plain_call, walk


@torch.no_grad()
def pool_chunks(
    steps: Chain,
    run: Callable[[Tensor, Tensor | None, Call], Tensor],
    chunks: Iterable[Tensor | tuple[Tensor, Tensor | None]],
) -> Tensor:
    pools = _pools(steps)
    totals: dict[str, Tensor] = {}

    def call(path: str, block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        if path not in pools:
            return plain_call(path, block, x, mask)
        sums = block.accumulate(x, mask)
        if path in totals and len(sums) != len(totals[path]):
            raise ValueError("every chunk must have the same batch size")
        totals[path] = totals[path] + sums if path in totals else sums
        return block.finish(totals[path])

    # Each pass gives the answer so far; what follows the pools costs little.
    output = None
    for chunk in chunks:
        x, mask = (chunk, None) if isinstance(chunk, Tensor) else chunk
        output = run(x, mask, call)
    if output is None:
        raise ValueError("forward_chunks needs at least one chunk")
    return output


def _pools(steps: Chain) -> set[str]:
    """The blocks that see members of more than one chunk."""
    per_member = tuple(f"{path}." for path, step, _ in walk(steps) if isinstance(step, Each))
    pools = set()
    for path, step, link in walk(steps):
        if link.takes.kind != "set" or isinstance(step, Container) or path.startswith(per_member):
            continue
        if not hasattr(step, "accumulate"):
            raise ValueError(
                f"step {path!r} cannot pool by chunks, as it has no accumulate and finish; "
                "the VLAD pools have them"
            )
        pools.add(path)
    if not pools:
        raise ValueError("forward_chunks needs a pool after the members, such as actionvlad")
    return pools
