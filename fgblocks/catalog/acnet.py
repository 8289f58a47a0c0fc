"""ACNet's tree."""

from typing import Annotated

from torch import nn

from ..blocks.tree import MAX_HEIGHT, BinaryNeuralTree
from ..spec.contract import Context, block
from ..spec.parser import value_text

Height = Annotated[int, range(1, MAX_HEIGHT + 1)]


@block(takes="map", gives="scores")
def tree(
    ctx: Context,
    *,
    height: Height = 3,
    width: int | None = 128,
    scale: float = 20.0,
    center: bool = True,
    residual: bool = True,
    dilations: tuple[int, ...] = (1,),
) -> nn.Module:
    """A binary tree of attention edges, whose routers mix its leaves' predictions."""
    assert ctx.num_classes is not None
    return BinaryNeuralTree(
        ctx.dim,
        num_classes=ctx.num_classes,
        height=height,
        width=width,
        scale=scale,
        center=center,
        residual=residual,
        dilations=dilations,
    )


@block(takes="map", gives="scores")
def acnet(ctx: Context, *, height: Height = 3, width: int | None = 128) -> nn.Module:
    """Preset: tree(height=3)."""
    return ctx.build(f"fgblocks:tree(height={height},width={value_text(width)})")
