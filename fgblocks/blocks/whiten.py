"""PCA whitening, as NetVLAD applies it after training."""

import torch
from torch import Tensor, nn

from ..ops.fitting import CalibrationData, whitening
from ..ops.numerics import full_precision, l2_normalize, narrow_like, widen
from ._checks import at_least, expect_vector, positive, within_budget


class Whitening(nn.Module):
    """L2(diag(λ + eps)^(−1/2) Uᵀ(v − μ)): (B, D) -> (B, width).

    Fitted by calibration and never trained. Until then it is a random projection.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, dim: int, *, width: int, eps: float = 1e-9) -> None:
        super().__init__()
        at_least(1, dim=width)
        positive(eps=eps)
        if width > dim:
            raise ValueError(f"cannot whiten {dim} dimensions to {width}; ask for at most {dim}")
        within_budget(width * dim, "ask for fewer dimensions")
        self.eps = eps
        self.register_buffer("weight", torch.randn(width, dim).div_(width**0.5))
        self.register_buffer("bias", torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        expect_vector(x, self.weight.shape[1], "Whitening")
        with full_precision(x):
            x = widen(x)
            y = l2_normalize(nn.functional.linear(x, self.weight.to(x), self.bias.to(x)))
        return narrow_like(y, self.weight)

    def calibrate(self, data: CalibrationData) -> None:
        width = self.weight.shape[0]
        matrix, mean = whitening(data.sample(max(10_000, 2 * width)), width, self.eps)
        self.weight.copy_(matrix)
        self.bias.copy_(torch.cat([-(rows.double() @ mean) for rows in matrix.split(128)]))
