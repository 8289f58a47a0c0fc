"""The soft-assigned VLAD sum, without any K×D×N tensor.

Descriptors are columns here, (B, D, N), which is how a feature map lies in memory. Their norms
are folded into the assignment, so the normalised descriptors are never written out.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .numerics import full_precision, inverse_root, is_traced, widen

NORM_ROWS = 32


def vlad_sum(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    centroids: Tensor,
    floor: float | None,
) -> Tensor:
    """V_k = Σ_i a_k(x_i)(x_i − c_k), in float32 or wider: (B, N, D) -> (B, K, D).

    `weight` is (K + G, D); the last G assignments are dropped. Descriptors are L2-normalised
    unless `floor` is None, and those shorter than `floor` count as zero. Padding must be finite.
    """
    with full_precision(x):
        x = widen(x).transpose(1, 2)
        bias = x.new_zeros(weight.shape[0]) if bias is None else bias.to(x.dtype)
        weight, centroids = weight.to(x.dtype), centroids.to(x.dtype)
        if is_traced():  # Compilers, exporters and torch.func differentiate it themselves.
            return _sums(x, *_project(x, weight, floor), bias, centroids, mask)
        return _VladSum.apply(x, weight, bias, centroids, mask, floor)


def _project(x: Tensor, weight: Tensor, floor: float | None) -> tuple[Tensor, Tensor]:
    """Return w_k·x_i as (B, K + G, N), and the (B, 1, N) factors that turn x into x̂."""
    scale = torch.ones_like(x[:, :1]) if floor is None else inverse_root(_squared_norms(x), floor)
    return torch.bmm(weight.expand(x.shape[0], -1, -1), x), scale


def _squared_norms(x: Tensor) -> Tensor:
    """Return the squared norms, (B, D, N) -> (B, 1, N), without a squared copy of `x`."""
    if is_traced() or torch.is_grad_enabled():
        return (x * x).sum(1, keepdim=True)
    if x.device.type != "cpu" or x.stride(1) == 1:
        return torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
    # On a CPU that norm is slow across rows, so add them up a few at a time.
    squares = x.new_zeros(len(x), NORM_ROWS, x.shape[2])
    for rows in x.split(NORM_ROWS, 1):
        squares[:, : rows.shape[1]].addcmul_(rows, rows)
    return squares.sum(1, keepdim=True)


def _assign(products: Tensor, scale: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    assignment = torch.addcmul(bias[:, None], products, scale).softmax(1)
    return assignment if mask is None else assignment * mask[:, None]


def _sums(
    x: Tensor, products: Tensor, scale: Tensor, bias: Tensor, centroids: Tensor, mask: Tensor | None
) -> Tensor:
    kept = _assign(products, scale, bias, mask)[:, : centroids.shape[0]]
    sums = torch.bmm(kept * scale, x.transpose(1, 2))
    return sums.addcmul(kept.sum(2, keepdim=True), centroids, value=-1)


class _VladSum(torch.autograd.Function):
    """The VLAD sum, with a backward that keeps only one (K + G)×N table beside the input."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, centroids, mask, ctx.floor = arguments
        products, scale = _project(x, weight, ctx.floor)
        ctx.save_for_backward(x, weight, bias, centroids, mask, products, scale)
        return _sums(x, products, scale, bias, centroids, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        with full_precision(grad):
            return _backward(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, centroids, mask, products, scale = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative needs their graph too.
        products, scale = _project(x, weight, ctx.floor)
    assignment = _assign(products, scale, bias, mask)
    kept, ghosts = assignment[:, : len(centroids)], len(weight) - len(centroids)
    along = torch.bmm(grad, x) * scale  # dV_k·x̂_i
    pull = F.pad(kept * (along - (grad * centroids).sum(2, keepdim=True)), (0, 0, 0, ghosts))
    d_logits = pull.addcmul(assignment, pull.sum(1, keepdim=True), value=-1)
    d_products = d_logits * scale

    d_x = None
    if ctx.needs_input_grad[0]:
        amounts = torch.cat([d_products, kept * scale], 1)
        directions = torch.cat([weight.expand(len(x), -1, -1), grad], 1)
        # Written in the layout of `x`, so that nothing after this has to transpose it.
        d_x = (amounts.mT @ directions).mT if x.stride(1) == 1 else directions.mT @ amounts
        if ctx.floor is not None:
            # The norm removes the part of the gradient along x̂. Its size follows from two small
            # tables, which saves a pass over the input.
            radial = (d_products * products).sum(1, True) + (along * kept).sum(1, True)
            d_x.addcmul_(x, radial * scale * scale, value=-1)
    d_weight = torch.bmm(d_products, x.mT).sum(0)
    d_centroids = -(kept.sum(2, keepdim=True) * grad).sum(0)
    return d_x, d_weight, d_logits.sum((0, 2)), d_centroids, None, None
