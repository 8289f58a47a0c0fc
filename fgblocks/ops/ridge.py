"""Ridge regression on unit vectors, tuned by cross-validation: outputs = W · L2(v − μ) + b.

λ minimises the squared error of out-of-fold outputs, and b is not penalised. `targets` are (n, K)
on the CPU, and `folds` come from `deal_folds`.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .folds import other_rows
from .numerics import full_precision
from .rows import Centred, Rows
from .solver import Fold, Scatter, gram_if_quicker, solve_shrunk, tune_shrinkage

# For scores that estimate a probability: logits a unit of score.
USUAL_SLOPE, LEAST_SLOPE, SLOPE_PULL = 8.0, 0.1, 0.02
NEWTON_STEPS, LONGEST_STEP = 25, 3.0


class PrimalFold:
    """A fit without the rows `held`, from the scatter of the others."""

    def __init__(self, centred: Centred, targets: Tensor, held: Tensor) -> None:
        fitted = other_rows(held, len(targets))
        self.centred, self.held, self.mean_target = centred, held, targets[fitted].mean(0)
        self.scatter = Scatter(centred, fitted, held.new_zeros(len(targets)), 1, targets.shape[1])
        self.right = centred.weighted_sums((targets - self.mean_target).index_fill_(0, held, 0))

    def solve(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Return Wᵀ and b."""
        weight = self.scatter.solve(shrinkage, self.right)
        return weight, self.mean_target - (self.scatter.means[0] @ weight).cpu()

    def __call__(self, shrinkage: float) -> Tensor:
        weight, bias = self.solve(shrinkage)
        return self.centred.times(self.held, weight) + bias


class DualFold:
    """A fit without the rows `held`, from the dot products of the z."""

    def __init__(self, gram: Tensor, targets: Tensor, held: Tensor) -> None:
        fitted = other_rows(held, len(gram))
        self.mean_target = targets[fitted].mean(0)
        self.right = (targets[fitted] - self.mean_target).to(gram.device)
        self.kernel, self.held_kernel = (gram[rows][:, fitted].float() for rows in (fitted, held))
        self.along_mean = self.kernel.mean(0)
        for part in (self.kernel, self.held_kernel):
            part -= self.along_mean
            part -= part.mean(1, keepdim=True)

    def solve(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Return the amount of each z in Wᵀ, and b."""
        amounts = solve_shrunk(self.kernel, shrinkage, self.right)
        amounts = amounts - amounts.mean(0)  # They sum to zero, but for rounding.
        return amounts, self.mean_target - (self.along_mean @ amounts).cpu()

    def __call__(self, shrinkage: float) -> Tensor:
        return (self.held_kernel @ self.solve(shrinkage)[0]).cpu() + self.mean_target


def cross_validate_ridge(
    gram: Tensor, targets: Tensor, folds: list[Tensor]
) -> tuple[float, Tensor]:
    """Return λ and the out-of-fold outputs, (n, K), from the (n, n) dot products of the z."""
    return _tune(partial(DualFold, gram, targets), targets, folds)


def fit_ridge(
    rows: Tensor | Rows, targets: Tensor, folds: list[Tensor], *, normalize: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fit (n, D) rows. Returns μ, W of (K, D), b, and the out-of-fold outputs.

    Without `normalize`, the outputs are W(v − μ) + b.
    """
    rows = Rows.of(rows)
    with full_precision(rows.zeros()):
        centred = Centred(rows, torch.ones(rows.count).double() / rows.count, normalize)
        gram, lengths = gram_if_quicker(centred, targets.shape[1]), centred.lengths
        make_fold: Callable[[Tensor], PrimalFold | DualFold] = partial(PrimalFold, centred, targets)
        if gram is not None:
            make_fold = partial(DualFold, gram.div_(lengths[:, None]).div_(lengths), targets)
        shrinkage, out_of_fold = _tune(make_fold, targets, folds, rows.agreed)
        solved, bias = make_fold(torch.arange(0)).solve(shrinkage)
        weight = (solved if gram is None else centred.weighted_sums(solved)).T
        weight = weight if normalize else weight / lengths[0]
        return centred.mean.cpu(), weight.cpu(), bias, out_of_fold


def _tune(
    make_fold: Callable[[Tensor], Fold],
    targets: Tensor,
    folds: list[Tensor],
    agreed: Callable[[float], float] = float,
) -> tuple[float, Tensor]:
    variance = float(targets.var(0, correction=0).mean().clamp_min(1e-20))

    def judge(rows: Tensor, outputs: Tensor) -> tuple[float, None]:
        error = float((outputs - targets[rows]).square().mean()) if len(rows) else 0.0
        return agreed(error / variance), None

    outputs = targets.mean(0).repeat(len(targets), 1)
    return tune_shrinkage(make_fold, folds, judge, outputs).shrinkage, outputs


def fit_logistic(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Platt's scaling of each column: (n, K) scores and 0/1 targets -> slopes and offsets, (K,).

    A light pull towards the usual slope keeps a rare label's positive, and finite.
    """
    x, y = scores.double().T, targets.double().T
    x = torch.stack([x, torch.ones_like(x)], 2)
    ones = y.sum(1, keepdim=True)
    zeros = y.shape[1] - ones
    y = torch.where(y > 0.5, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    usual, pull = x.new_tensor([USUAL_SLOPE, 0]), x.new_tensor([SLOPE_PULL, 1e-6])
    # Newton's method, from the constant that fits each label's share.
    line = torch.cat([torch.zeros_like(ones), ((ones + 1) / (zeros + 1)).log()], 1)
    for _ in range(NEWTON_STEPS):
        p = (x @ line[..., None])[..., 0].sigmoid()
        gradient = ((p - y)[..., None] * x).sum(1) + pull * (line - usual)
        curvature = (x * (p * (1 - p))[..., None]).mT @ x + pull.diag()
        step = torch.linalg.solve(curvature, gradient)
        line -= step / (step.norm(dim=1, keepdim=True) / LONGEST_STEP).clamp_min(1)
    return line[:, 0].clamp_min(LEAST_SLOPE).float(), line[:, 1].float()
