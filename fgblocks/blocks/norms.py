"""L2 normalisation, batch normalisation and centring."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.folds import class_weights
from ..ops.numerics import NORM_FLOOR, l2_normalize, narrow_like, widen
from ..ops.slices import weighted_mean
from ..spec.protocols import CalibrationData
from ._checks import positive

MOMENTUM = 0.1
SAMPLES = 10_000
SAMPLED_VALUES = 1 << 27  # 512 MiB, which very wide vectors reach first


class L2Normalize(nn.Module):
    """x / max(‖x‖, eps): (B, D) -> (B, D)."""

    def __init__(self, *, eps: float = NORM_FLOOR) -> None:
        super().__init__()
        positive(eps=eps)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return narrow_like(l2_normalize(x, eps=self.eps), x)


class BatchNorm(nn.BatchNorm1d):
    """Batch normalisation of (B, D) or (B, D, N) that also trains on a batch of one.

    A lone value has no spread, so it meets the running statistics and leaves them as they are.
    With `warm_start` they begin at the first batch's, so that a run of a few steps evaluates well.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, dim: int, *, warm_start: bool = False) -> None:
        super().__init__(dim)
        self.warm_start = warm_start

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.numel() == input.shape[1]:
            statistics = self.running_mean, self.running_var
            return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        if self.training and self.warm_start:
            with torch.no_grad():
                variance, mean = torch.var_mean(widen(input), (0, *range(2, input.ndim)))
                first = self.num_batches_tracked == 0
                self.running_mean.copy_(torch.where(first, mean, self.running_mean))
                self.running_var.copy_(torch.where(first, variance, self.running_var))
        return super().forward(input)


class Centering(nn.Module):
    """x − μ, in float32 or wider: (B, D) -> (B, D).

    μ is the batch mean in training, and its running average in eval mode or for a batch of one.
    After `fix` it is a constant, which the state records as `batches_seen` = −1.
    """

    mean: Tensor
    batches_seen: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        x = widen(x)
        if not self.training or x.shape[0] == 0:
            return x - self.mean
        mean = x.mean(0)
        moving = self.batches_seen >= 0  # a tensor, since branching on it would break the graph
        # With torch.where, a compiled backward pass would read the buffer after it has moved.
        chosen = torch.stack([self.mean, mean]).index_select(0, moving.long()[None])
        centred = x - (chosen if x.shape[0] > 1 else self.mean)
        with torch.no_grad():
            # A plain average at first, so that a short run does not remember the initial zeros.
            self.batches_seen.add_(moving)
            rate = moving * (1 / self.batches_seen).clamp_min(MOMENTUM)
            # One overflowing batch, which a gradient scaler skips, must not spoil the average.
            self.mean.add_(rate * (mean - self.mean).nan_to_num(0.0, 0.0, 0.0))
        return centred

    def fix(self, mean: Tensor) -> None:
        """Set μ for good, so that weights fitted to it stay right in training."""
        self.mean.copy_(mean)
        self.batches_seen.fill_(-1)


class Unit(nn.Module):
    """Centre, and scale to a set length, so that branches are comparable.

    √share · L2(v − μ): (B, D) -> (B, D). μ is calibrated, and zero until then.

    Args:
        dim: Width D of the input.
        share: The output's squared length, which is its weight in a concatenation's dot products.
    """

    mean: Tensor

    def __init__(self, dim: int, *, share: float = 1.0) -> None:
        super().__init__()
        positive(share=share)
        self.share = share
        self.register_buffer("mean", torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        return narrow_like(math.sqrt(self.share) * l2_normalize(widen(x) - self.mean), x)

    def calibrate(self, data: CalibrationData) -> None:
        """Set μ to the mean of the input or, with labels, to the mean of its class means."""
        count = min(SAMPLES, math.ceil(SAMPLED_VALUES / len(self.mean)))
        if data.supervised:  # Else a common class would lie at μ, and L2 would make noise of it.
            rows, labels, _ = data.labelled(count)
            self.mean.copy_(weighted_mean(rows, class_weights(labels)))
        else:
            self.mean.copy_(data.sample(count).mean(0))
