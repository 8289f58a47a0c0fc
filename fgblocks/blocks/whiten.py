"""PCA whitening, as NetVLAD applies it after training."""

import math

import torch
from torch import Tensor, nn

from ..ops.numerics import full_precision, l2_normalize, narrow_like, widen
from ..ops.whitening import principal_directions, within_class_directions
from ..spec.protocols import CalibrationData
from ._checks import at_least, positive, within_budget

DEFAULT_WIDTH_LIMIT = 4096
SAMPLES = 10_000
WITHIN_CLASS_SHRINKAGE = 4.0


class Whitening(nn.Module):
    """PCA whitening, then unit length.

    L2(diag(λ + shrinkage · mean λ + eps)^(−power) Uᵀ(v − μ)): (B, in_features) -> (B, dim).
    Fitted by calibration and never trained. Until then it is a random projection.

    Args:
        in_features: Width of the input.
        dim: Width of the output. None keeps the input's, up to 4096.
        eps: Added to each eigenvalue.
        power: From 0, which only rotates, to 1; 0.5 makes all variances equal.
        within_class: Take λ and U from the covariance within classes, which needs labels.
        shrinkage: Added to each eigenvalue, in units of their mean. None is 0, or 4 with
            `within_class`.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        *,
        dim: int | None = None,
        eps: float = 1e-9,
        power: float = 0.5,
        within_class: bool = False,
        shrinkage: float | None = None,
    ) -> None:
        super().__init__()
        if dim is None:
            dim = min(in_features, DEFAULT_WIDTH_LIMIT)
        if shrinkage is None:
            shrinkage = WITHIN_CLASS_SHRINKAGE if within_class else 0.0
        at_least(1, dim=dim)
        positive(eps=eps)
        if not 0 <= power <= 1:
            raise ValueError(f"power must be from 0 to 1, got {power!r}")
        if not 0 <= shrinkage < math.inf:
            raise ValueError(f"shrinkage must be 0 or a positive number, got {shrinkage!r}")
        if dim > in_features:
            raise ValueError(
                f"cannot whiten {in_features} dimensions to {dim}; ask for at most {in_features}"
            )
        within_budget(dim * in_features, "ask for fewer dimensions")
        self.eps, self.power = eps, power
        self.within_class, self.shrinkage = within_class, shrinkage
        self.register_buffer("weight", torch.randn(dim, in_features).div_(dim**0.5))
        self.register_buffer("bias", torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            x = widen(x)
            y = l2_normalize(nn.functional.linear(x, self.weight.to(x), self.bias.to(x)))
        return narrow_like(y, self.weight)

    def calibrate(self, data: CalibrationData) -> None:
        """Fit μ, U and λ to a sample of the input."""
        width = self.weight.shape[0]
        count = max(SAMPLES, 2 * width)
        if not self.within_class:
            points = data.sample(count)
            axes, variances, mean = principal_directions(points, width)
        elif data.supervised:
            points, labels, _ = data.labelled(count)
            axes, variances, mean = within_class_directions(points, labels, width, data.generator)
        else:
            raise ValueError(
                "within_class=true needs labels: use labelled photos, or in Python, pass batches "
                "with labels and supervised=True"
            )
        if len(axes) < width:
            raise ValueError(
                f"whitening to {width} dimensions needs data of at least that rank, and so at "
                f"least {width + 1} vectors, but these {len(points)} vectors have rank "
                f"{len(axes)}. Pass more images, or ask for fewer dimensions."
            )
        gains = (variances + self.shrinkage * variances.mean() + self.eps).pow(-self.power)
        self.weight.copy_(axes.mul_(gains[:, None].to(axes)))
        self.bias.copy_(torch.cat([-(rows.double() @ mean) for rows in axes.split(16)]))
