"""T-CNN's two heads."""

from torch import nn

from ..blocks.box import BoxRegression
from ..blocks.semantic import SemanticProjectionHead
from ..spec.contract import Context, block


@block(takes="vector", gives="vector")
def box(ctx: Context, *, weight: float = 0.85) -> nn.Module:
    """Pass the input on, and add the loss of regressing the object's box from it."""
    return BoxRegression(ctx.dim, weight=weight)


@block(takes="vector", gives="scores")
def semantic(
    ctx: Context,
    *,
    dims: tuple[int, ...] = (120,),
    normalize: bool = True,
    scale: float = 5.0,
    margin: float | None = 0.5,
    center: bool = True,
) -> nn.Module:
    """Score classes by nearness to their embeddings."""
    assert ctx.num_classes is not None
    return SemanticProjectionHead(
        ctx.dim,
        num_classes=ctx.num_classes,
        dims=dims,
        normalize=normalize,
        scale=scale,
        margin=margin,
        center=center,
    )
