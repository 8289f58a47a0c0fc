"""AKEN and its parts."""

from typing import Any

from torch import nn

from ..blocks.cas import CasAttention
from ..blocks.fourier import FEATURES, SIGMA, TRANSVERSE_FEATURES, FourierKernelEncoder
from ..spec.contract import Context, block
from ._options import options_of


@block(takes="map", gives="map")
def cas(ctx: Context) -> nn.Module:
    """Cascaded attention."""
    return CasAttention(ctx.dim)


@block(takes="set", gives="vector")
@options_of(FourierKernelEncoder, "sigma", "normalize")
def fourier(ctx: Context, *, features: int = FEATURES, **options: Any) -> nn.Module:
    """The mean Fourier features of the positions."""
    return FourierKernelEncoder(ctx.dim, features=features, **options)


@block(takes="map", gives="vector")
@options_of(FourierKernelEncoder, "normalize", "share")
def fourier_transverse(
    ctx: Context, *, features: int = TRANSVERSE_FEATURES, sigma: float = SIGMA, **options: Any
) -> nn.Module:
    """A learned mean of the Fourier features of the channel maps."""
    grid = ctx.shape[1], ctx.shape[2]
    return FourierKernelEncoder(
        ctx.dim, features=features, direction="transverse", grid=grid, sigma=sigma, **options
    )


@block(takes="map", gives="vector")
def aken(
    ctx: Context, *, features: int = FEATURES, transverse_features: int = TRANSVERSE_FEATURES
) -> nn.Module:
    """Preset: cas+concat(fourier,fourier_transverse)."""
    return ctx.build(
        f"fgblocks:cas+concat(fgblocks:fourier(features={features}),"
        f"fgblocks:fourier_transverse(features={transverse_features}))"
    )
