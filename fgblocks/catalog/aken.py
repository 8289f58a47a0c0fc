"""AKEN and its parts."""

from torch import nn

from ..blocks.cas import CasAttention
from ..blocks.fourier import FourierKernelEncoder
from ..spec.contract import Context, block


@block(takes="map", gives="map")
def cas(ctx: Context) -> nn.Module:
    """Cascaded attention."""
    return CasAttention(ctx.dim)


@block(takes="set", gives="vector")
def fourier(
    ctx: Context, *, features: int = 2048, sigma: float | None = None, normalize: bool = True
) -> nn.Module:
    """The mean Fourier features of the positions."""
    return FourierKernelEncoder(ctx.dim, features=features, sigma=sigma, normalize=normalize)


@block(takes="map", gives="vector")
def fourier_transverse(
    ctx: Context,
    *,
    features: int = 256,
    sigma: float = 4.0,
    normalize: bool = True,
    share: float = 0.1,
) -> nn.Module:
    """A learned mean of the Fourier features of the channel maps."""
    return FourierKernelEncoder(
        ctx.dim,
        features=features,
        direction="transverse",
        grid=(ctx.shape[1], ctx.shape[2]),
        sigma=sigma,
        normalize=normalize,
        share=share,
    )


@block(takes="map", gives="vector")
def aken(ctx: Context, *, features: int = 2048, transverse_features: int = 256) -> nn.Module:
    """Preset: cas+concat(fourier,fourier_transverse)."""
    return ctx.build(
        f"fgblocks:cas+concat(fgblocks:fourier(features={features}),"
        f"fgblocks:fourier_transverse(features={transverse_features}))"
    )
