"""The small blocks."""

from typing import Any

from torch import nn

from ..blocks.classifier import Classifier, Linear
from ..blocks.norms import BatchNorm, L2Normalize, Unit
from ..blocks.pooling import AttentionPool, AveragePool, GeMPool, MaxPool
from ..blocks.whiten import Whitening
from ..spec.contract import Context, block
from ._options import block_of, options_of

gem = block_of(GeMPool, takes="set", gives="vector")
attention_pool = block_of(AttentionPool, takes="set", gives="vector")
unit = block_of(Unit, takes="vector", gives="vector")
linear = block_of(Linear, takes="vector", gives="vector")
whiten = block_of(Whitening, takes="vector", gives="vector")
classifier = block_of(Classifier, takes="vector", gives="scores")


@block(takes="set", gives="vector")
def avg(ctx: Context) -> nn.Module:
    """The mean."""
    return AveragePool()


@block(takes="set", gives="vector")
def maximum(ctx: Context) -> nn.Module:
    """The maximum of each channel."""
    return MaxPool()


@block(takes="vector", gives="vector")
@options_of(L2Normalize)
def l2(ctx: Context, **options: Any) -> nn.Module:
    """Scale to unit length."""
    return L2Normalize(**options)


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
