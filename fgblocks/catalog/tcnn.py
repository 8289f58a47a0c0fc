"""T-CNN's two heads."""

from typing import Any

from torch import nn

from ..blocks.box import BoxRegression
from ..blocks.semantic import SemanticProjectionHead
from ..spec.contract import Context, block
from ._options import options_of


@block(takes="vector", gives="vector")
@options_of(BoxRegression)
def box(ctx: Context, **options: Any) -> nn.Module:
    """Pass the input on, and add the loss of regressing the object's box from it."""
    return BoxRegression(ctx.dim, **options)


@block(takes="vector", gives="scores")
@options_of(SemanticProjectionHead)
def semantic(ctx: Context, **options: Any) -> nn.Module:
    """Score classes by nearness to their embeddings."""
    assert ctx.num_classes is not None
    return SemanticProjectionHead(ctx.dim, num_classes=ctx.num_classes, **options)
