"""The VLAD pools."""

from typing import Literal

from torch import nn

from ..blocks.actionvlad import ActionVLADPool
from ..blocks.ghostvlad import GhostVLADPool
from ..blocks.netvlad import NetVLADPool
from ..spec.contract import Context, block


@block(takes="set", gives="vector")
def netvlad(
    ctx: Context,
    *,
    clusters: int = 64,
    bias: bool = True,
    normalize_input: bool = True,
    normalize_clusters: bool = True,
    normalize_output: bool = True,
    eps: float = 1e-3,
    order: Literal["kd", "dk"] = "kd",
) -> nn.Module:
    """Soft-assigned residuals to learned centres."""
    return NetVLADPool(
        ctx.dim,
        clusters=clusters,
        bias=bias,
        normalize_input=normalize_input,
        normalize_clusters=normalize_clusters,
        normalize_output=normalize_output,
        eps=eps,
        order=order,
    )


@block(takes="set", gives="vector")
def ghostvlad(
    ctx: Context,
    *,
    clusters: int = 8,
    ghosts: int = 1,
    normalize_input: bool = True,
    normalize_clusters: bool = False,
    normalize_output: bool = True,
    eps: float = 1e-3,
) -> nn.Module:
    """NetVLAD with ghost clusters that absorb poor members."""
    return GhostVLADPool(
        ctx.dim,
        clusters=clusters,
        ghosts=ghosts,
        normalize_input=normalize_input,
        normalize_clusters=normalize_clusters,
        normalize_output=normalize_output,
        eps=eps,
    )


@block(takes="set", gives="vector")
def actionvlad(
    ctx: Context,
    *,
    clusters: int = 64,
    alpha: float | None = None,
    normalize_input: bool = True,
    normalize_clusters: bool = True,
    normalize_output: bool = True,
    eps: float = 1e-3,
) -> nn.Module:
    """NetVLAD over all frames and positions of a clip."""
    return ActionVLADPool(
        ctx.dim,
        clusters=clusters,
        alpha=alpha,
        normalize_input=normalize_input,
        normalize_clusters=normalize_clusters,
        normalize_output=normalize_output,
        eps=eps,
    )
