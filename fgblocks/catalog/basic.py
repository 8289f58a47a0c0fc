"""The small blocks."""

from torch import nn

from ..blocks._checks import at_least, within_budget
from ..blocks.classifier import Classifier
from ..blocks.norms import BatchNorm, L2Normalize
from ..blocks.pooling import AveragePool, GeMPool, MaxPool
from ..blocks.whiten import Whitening
from ..ops.numerics import NORM_FLOOR
from ..spec.contract import Context, block


@block(takes="set", gives="vector")
def avg(ctx: Context) -> nn.Module:
    """The mean."""
    return AveragePool()


@block(takes="set", gives="vector")
def maximum(ctx: Context) -> nn.Module:
    """The maximum of each channel."""
    return MaxPool()


@block(takes="set", gives="vector")
def gem(ctx: Context, *, p: float = 3.0, eps: float = 1e-6) -> nn.Module:
    """The generalised mean, with a trained power."""
    return GeMPool(p=p, eps=eps)


@block(takes="vector", gives="vector")
def l2(ctx: Context, *, eps: float = NORM_FLOOR) -> nn.Module:
    """Scale to unit length."""
    return L2Normalize(eps=eps)


@block(takes="vector", gives="vector")
def linear(ctx: Context, *, dim: int = 512, bias: bool = True) -> nn.Module:
    """A fully connected layer."""
    at_least(1, dim=dim)
    within_budget(ctx.dim * dim, "ask for a smaller dim")
    return nn.Linear(ctx.dim, dim, bias=bias)


@block(takes="vector", gives="vector")
def bn(ctx: Context) -> nn.Module:
    """Batch normalisation."""
    return BatchNorm(ctx.dim)


@block(takes="vector", gives="vector")
def dropout(ctx: Context, *, p: float = 0.5) -> nn.Module:
    """Zero a share of the values in training."""
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p}")
    return nn.Dropout(p)


@block(takes="vector", gives="vector")
def whiten(ctx: Context, *, dim: int | None = None, eps: float = 1e-9) -> nn.Module:
    """PCA whitening, then L2. By default it keeps the width, up to 4096."""
    return Whitening(ctx.dim, width=min(ctx.dim, 4096) if dim is None else dim, eps=eps)


@block(takes="vector", gives="scores")
def classifier(ctx: Context, *, scale: float | None = 20.0) -> nn.Module:
    """A linear classifier that trains alike on inputs of any offset and size."""
    assert ctx.num_classes is not None
    return Classifier(ctx.dim, num_classes=ctx.num_classes, scale=scale)
