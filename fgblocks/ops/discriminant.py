"""A classifier in closed form: shrunk discriminant analysis, tuned by cross-validation.

With μ the mean of the class means, z = L2(v − μ), class means m_c of z, and the within-class
scatter S = Σ (z − m_y)(z − m_y)ᵀ:

    A = (S + λI)⁻¹        score_c = t · zᵀA m_c / √(m_cᵀA m_c) + b_c

The shrinkage λ, the temperature t and the biases b minimise the log-loss of out-of-fold scores.
The primal form solves with the scatter, and the dual form with the n×n dot products, in float32.

`labels` are (n,) integers on the CPU, and `folds` come from `deal_folds`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .folds import FOLDS, class_is_seen, class_weights, other_rows
from .numerics import NORM_FLOOR, full_precision
from .rows import Centred, Rows, row_lengths
from .solver import Fold, Scatter, gram_if_quicker, solve_shrunk, tune_shrinkage

# The standard deviation of a row's logits: its bounds, and its value if no row is held out.
LEAST_SPREAD, USUAL_SPREAD, MOST_SPREAD = 0.01, 2.0, 20.0
BIAS_PENALTY = 0.05  # times Σb², beside the summed log-loss
CALIBRATED_SCORES, FEWEST_CALIBRATED = 1 << 22, 2000  # Two numbers need no more rows than that.


@dataclass(frozen=True)
class Validated:
    """What cross-validation chose, and the scores that it chose by."""

    shrinkage: float  # λ
    temperature: float  # t
    bias: Tensor  # b, (classes,)
    scores: Tensor  # (n, classes) logits, each row from the fit that left out its fold


class Classes:
    """The labels of the rows that a fit is made on."""

    def __init__(self, labels: Tensor, classes: int) -> None:
        self.labels = labels
        counts = labels.bincount(minlength=classes)
        self.present, self.counts = counts > 0, counts.clamp_min(1)[:, None]

    def means(self, x: Tensor) -> Tensor:
        """Px: (n, k) -> (classes, k)."""
        sums = x.new_zeros(len(self.counts), x.shape[1]).index_add_(0, self.labels, x)
        return sums.div_(self.counts)

    def centre_(self, x: Tensor) -> Tensor:
        """Hx, in place: each row of (n, k) less the mean of its class."""
        return x.sub_(self.means(x)[self.labels])

    def to_unit_length(self, directions: Tensor, squares: Tensor) -> Tensor:
        """Divide each class's column by √squares. An absent class gets the mean of the others."""
        directions = directions * squares.clamp_min(1e-20).rsqrt()
        others = directions[:, self.present].sum(1, keepdim=True) / self.present.sum().clamp_min(1)
        return directions.where(self.present, others)


class PrimalFold:
    """A fit without the rows `held`, from the scatter of the others."""

    def __init__(
        self, rows: Rows, labels: Tensor, classes: int, held: Tensor, normalize: bool
    ) -> None:
        fitted, weights = other_rows(held, len(labels)), torch.zeros_like(labels).double()
        weights[fitted] = class_weights(labels[fitted])
        self.centred, self.held = Centred(rows, weights, normalize), held
        self.classes = Classes(labels[fitted].to(rows.device), classes)
        self.scatter = Scatter(self.centred, fitted, labels, classes, classes)

    def solve(self, shrinkage: float) -> Tensor:
        """Return A m_c / √(m_cᵀA m_c), as (D, classes)."""
        means = self.scatter.means.T
        solved = self.scatter.solve(shrinkage, means)
        return self.classes.to_unit_length(solved, (solved * means).sum(0))

    def __call__(self, shrinkage: float) -> Tensor:
        return self.centred.times(self.held, self.solve(shrinkage))


class DualFold:
    """A fit without the rows `held`, from the dot products of the rows, for wider rows.

    With K the dot products of the others' z, A m_c = Zᵀα_c for α = (Pᵀ − H(HKH + λI)⁻¹HKPᵀ) / λ,
    where P averages each class's rows and H subtracts that average.
    """

    def __init__(
        self, gram: Tensor, labels: Tensor, classes: int, held: Tensor, normalize: bool
    ) -> None:
        fitted = other_rows(held, len(labels))
        self.classes = Classes(labels[fitted].to(gram.device), classes)
        order, count = torch.cat([fitted, held]).to(gram.device), len(fitted)
        kernel = gram.index_select(0, order).index_select(1, order[:count])
        weights = class_weights(labels[fitted]).to(kernel.dtype).to(kernel.device)
        along_mean = kernel @ weights  # v·μ
        offsets = along_mean - along_mean[:count] @ weights / 2
        squares = gram.diagonal()[order] - 2 * offsets
        # A squared length under this is the rounding of the dot products.
        rounding = 16 * torch.finfo(gram.dtype).eps * float(gram.diagonal().mean())
        lengths = row_lengths(squares, normalize, max(NORM_FLOOR**2, rounding))
        kernel.sub_(offsets[:, None]).sub_(offsets[:count])
        kernel = kernel.div_(lengths[:, None]).div_(lengths[:count]).float()

        within, self.held_kernel = kernel[:count], kernel[count:]
        self.to_means = self.classes.means(within).T.contiguous()  # KPᵀ
        self.within_to_means = self.classes.centre_(self.to_means.clone())  # HKPᵀ
        self.classes.centre_(within)
        self.within = within.sub_(self.within_to_means.index_select(1, self.classes.labels))  # HKH

    def solve(self, shrinkage: float) -> Tensor:
        """Return α_c / √(m_cᵀA m_c), as (rows, classes)."""
        classes, labels = self.classes, self.classes.labels
        solved = solve_shrunk(self.within, shrinkage, self.within_to_means).contiguous()
        alpha = classes.centre_(solved).neg_()
        alpha.scatter_add_(1, labels[:, None], (1 / classes.counts[labels]).to(alpha))
        alpha /= shrinkage
        return classes.to_unit_length(alpha, (alpha * self.to_means).sum(0))

    def __call__(self, shrinkage: float) -> Tensor:
        return (self.held_kernel @ self.solve(shrinkage)).cpu()


def cross_validate_gram(
    gram: Tensor,
    labels: Tensor,
    folds: list[Tensor],
    classes: int,
    *,
    balance: bool = False,
    shrinkage: float | None = None,
) -> Validated:
    """Cross-validate from the (n, n) dot products of the rows v; λ starts from `shrinkage`.

    Moving every row by one vector changes nothing, and centred rows lose the least to rounding.
    """
    with full_precision(gram):
        make_fold = partial(DualFold, gram, labels, classes, normalize=True)
        return _tune(make_fold, folds, labels, classes, balance, shrinkage)


def fit_discriminant(
    rows: Tensor | Rows,
    labels: Tensor,
    folds: list[Tensor],
    classes: int,
    *,
    balance: bool = False,
    normalize: bool = True,
) -> tuple[Tensor, Tensor, Validated]:
    """Cross-validate, then fit on all (n, D) rows. Returns μ, (D,), and W, (classes, D).

    The logits are W · L2(v − μ) + b, or W(v − μ) + b without `normalize`. With `balance`, every
    class weighs the same in the log-loss. A class with no rows gets the mean of the others'
    weights, so it never wins.

    S is a sum over rows, and this fit has a quarter more of them than a fold's, which shrinks its
    scores. So its temperature is √1.25 times that of five equal folds.
    """
    if labels.max() >= classes:
        raise ValueError(
            f"labels must be from 0 to {classes - 1}, since the model has {classes} classes, "
            f"but these run from {int(labels.min())} to {int(labels.max())}"
        )
    rows = Rows.of(rows)
    with full_precision(rows.zeros()):
        centred = Centred(rows, class_weights(labels), normalize)
        gram = gram_if_quicker(centred, classes)
        form = partial(PrimalFold, rows) if gram is None else partial(DualFold, gram)
        make_fold = partial(form, labels, classes, normalize=normalize)
        validated = _tune(make_fold, folds, labels, classes, balance, None, rows.agreed)
        solved = make_fold(labels[:0]).solve(validated.shrinkage)
        weight = (solved if gram is None else centred.weighted_sums(solved)).T
        held_share = sum(map(len, folds)) / rows.count / FOLDS if folds else 1 / FOLDS
        weight = weight * (validated.temperature / math.sqrt(1 - held_share))
        weight = weight if normalize else weight / centred.lengths[0]
        return centred.mean.cpu(), weight.cpu(), validated


def _tune(
    make_fold: Callable[[Tensor], Fold],
    folds: list[Tensor],
    labels: Tensor,
    classes: int,
    balance: bool,
    start: float | None,
    agreed: Callable[[float], float] = float,
) -> Validated:
    seen = class_is_seen(labels, folds)
    # A bias follows the size of its class. Free biases would fit the noise of small classes, and
    # flatter the very scores that they were fitted to.
    counts = labels.bincount(minlength=classes)
    sizes = counts.clamp_min(1).float().log()
    sizes = (sizes - sizes.mean()) * (counts > 0)

    def judge(rows: Tensor, scores: Tensor) -> tuple[float, tuple[float, float]]:
        spread = max(float(scores.var(1, correction=0).mean().sqrt()), 1e-6) if folds else 1.0
        usable = seen[rows].nonzero()[:, 0]
        if not len(usable):
            return 0.0, (USUAL_SPREAD / spread, 0.0)
        usable = usable[:: 1 + len(usable) // max(FEWEST_CALIBRATED, CALIBRATED_SCORES // classes)]
        loss, t, slope = _calibrate(scores[usable] / spread, labels[rows[usable]], sizes, balance)
        return agreed(loss), (t / spread, slope)

    scores = torch.zeros(len(labels), classes, dtype=torch.float32, device="cpu")
    _, shrinkage, _, (t, slope) = tune_shrinkage(make_fold, folds, judge, scores, start)
    return Validated(shrinkage, t, slope * sizes, scores.mul_(t).add_(slope * sizes))


def _calibrate(
    scores: Tensor, labels: Tensor, sizes: Tensor, balance: bool
) -> tuple[float, float, float]:
    """Minimise the log-loss of t · scores + β · sizes. Returns that loss, t and β."""
    from scipy.optimize import minimize

    count = len(labels)
    weights = class_weights(labels) if balance else torch.ones_like(labels).double() / count
    # Platt's smoothing: n right answers are no proof of being right more than n + 1 times in
    # n + 2. It keeps t moderate when the folds make no error.
    doubt = 1 / (count + 2)
    own = torch.stack([scores.gather(1, labels[:, None])[:, 0], sizes[labels]], 1)
    uniform = torch.stack([scores.mean(1), sizes.mean().expand(count)], 1)
    target = weights @ ((1 - doubt) * own + doubt * uniform).double()
    penalty = target.new_tensor([0, BIAS_PENALTY * float(sizes.square().sum()) / count])

    def loss(values: Sequence[float]) -> tuple[float, list[float]]:
        x = target.new_tensor(values)
        total, gradient = (penalty * x - target) @ x, 2 * penalty * x - target
        for part, weight in zip(scores.split(1024), weights.split(1024), strict=True):
            logits = x[0] * part.double() + x[1] * sizes
            p = logits.softmax(1)
            total += weight @ logits.logsumexp(1)
            gradient += weight @ torch.stack([(p * part).sum(1), p @ sizes.double()], 1)
        return float(total), gradient.tolist()

    bounds = (LEAST_SPREAD, MOST_SPREAD), (None, None)
    best = minimize(loss, (USUAL_SPREAD, 0.0), jac=True, bounds=bounds, method="SLSQP", tol=1e-8)
    return float(best.fun), float(best.x[0]), float(best.x[1])
