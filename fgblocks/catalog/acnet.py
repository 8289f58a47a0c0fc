"""ACNet's tree."""

from typing import Any

from torch import nn

from ..blocks.tree import BinaryNeuralTree
from ..spec.contract import Context, block
from ..spec.parser import Term, unparse
from ._options import block_of, options_of

tree = block_of(BinaryNeuralTree, takes="map", gives="scores")


@block(takes="map", gives="scores")
@options_of(BinaryNeuralTree, "height", "width")
def acnet(ctx: Context, **options: Any) -> nn.Module:
    """ACNet: a binary tree of attention branches. It is a preset for tree(height=3)."""
    return ctx.build(unparse((Term("fgblocks:tree", (), options),)))
