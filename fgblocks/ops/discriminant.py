"""A classifier in closed form: shrunk discriminant analysis, tuned by cross-validation.

With z = L2(v − μ), class means m_c and the within-class scatter S = Σ (z − m_y)(z − m_y)ᵀ:

    A = (S + λI)⁻¹        score_c = t · zᵀA m_c / √(m_cᵀA m_c)

The shrinkage λ and the temperature t minimise the log-loss of out-of-fold scores. Everything here
takes CPU tensors: `labels` and `groups` are (n,) integers, and equal groups share a fold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .discriminant_forms import Centred, DualFold, DualForm, PrimalFold, PrimalForm
from .numerics import full_precision

FOLDS = 5
# S is a sum over rows, so the scores of a fit on all of them are smaller than a fold's by this.
ALL_ROWS_GAIN = math.sqrt(FOLDS / (FOLDS - 1))
LARGEST_SYSTEM = 10_000  # the side of the matrix that is factorised
# λ per row. The least keeps a float32 factorisation accurate; at the most, S no longer matters.
LEAST_SHRINKAGE, FIRST_SHRINKAGE, MOST_SHRINKAGE = 1e-5, 1 / 1500, 10.0
STEPS_PER_DECADE = 2
LEAST_GAIN = 1e-3  # of log-loss, for which λ takes another step
# The standard deviation of a row's logits: its bounds, and its value if no row can be judged.
LEAST_SPREAD, USUAL_SPREAD, MOST_SPREAD = 0.01, 2.0, 20.0


@dataclass(frozen=True)
class Validated:
    """What cross-validation chose, and how that did.

    Attributes:
        shrinkage: λ.
        temperature: t.
        scores: (n, classes) logits, each row from the fit that left out its fold.
        losses: (n,) log-losses; NaN for a row whose class that fit never saw.
    """

    shrinkage: float
    temperature: float
    scores: Tensor
    losses: Tensor


def rows_to_fit(width: int) -> int:
    """How many rows of this width a fit can take."""
    return LARGEST_SYSTEM if width > LARGEST_SYSTEM else 2**31


def cross_validate_gram(
    gram: Tensor, labels: Tensor, groups: Tensor, classes: int, *, shrinkage: float | None = None
) -> Validated:
    """Cross-validate from the (n, n) dot products of the rows v; λ starts from `shrinkage`.

    Moving every row by one vector changes nothing, and centred rows lose the least to rounding.
    """
    with full_precision(gram):
        form = DualForm(gram, labels, classes, _held_out(labels, groups, classes), normalize=True)
        return _tune(form.folds, labels, classes, shrinkage)


def cross_validate(
    rows: Tensor, labels: Tensor, groups: Tensor, classes: int, *, shrinkage: float | None = None
) -> Validated:
    """Cross-validate on the (n, D) rows v; λ starts from `shrinkage`."""
    with full_precision(rows):
        form = _form(Centred(rows), labels, groups, classes)
        return _tune(form.folds, labels, classes, shrinkage)


def fit_discriminant(
    rows: Tensor,
    labels: Tensor,
    groups: Tensor,
    classes: int,
    *,
    shrinkage: float | None = None,
    normalize: bool = True,
) -> tuple[Tensor, Tensor, Validated]:
    """Cross-validate, then fit on all (n, D) rows: μ, (D,), and W, (classes, D).

    The logits are W · L2(v − μ), or W(v − μ) without `normalize`. A class with no rows gets the
    mean of the others' weights, so it never wins.
    """
    with full_precision(rows):
        centred = Centred(rows, normalize)
        form = _form(centred, labels, groups, classes)
        validated = _tune(form.folds, labels, classes, shrinkage)
        if isinstance(form, DualForm):
            weight = form.weight(validated.shrinkage, centred)
        else:
            weight = form.weight(validated.shrinkage)
        weight *= validated.temperature * ALL_ROWS_GAIN
        return centred.mean, weight if normalize else weight / centred.lengths[0], validated


def _form(centred: Centred, labels: Tensor, groups: Tensor, classes: int) -> DualForm | PrimalForm:
    held_out = _held_out(labels, groups, classes)
    count, width = centred.rows.shape
    if count > width:
        return PrimalForm(centred, labels, classes, held_out)
    return DualForm(centred.gram(), labels, classes, held_out, centred.normalize)


def _held_out(labels: Tensor, groups: Tensor, classes: int) -> list[Tensor]:
    """The rows of each fold. Each class's groups are shuffled, then dealt out in turn."""
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"labels must be from 0 to {classes - 1}, since the model has {classes} classes, "
            f"but these run from {int(labels.min())} to {int(labels.max())}"
        )
    names, group_of_row = groups.unique(return_inverse=True)
    group_labels = labels.new_zeros(len(names)).scatter_reduce(0, group_of_row, labels, "amax")
    shuffled = torch.randperm(len(names), generator=torch.Generator().manual_seed(0), device="cpu")
    dealt = shuffled[group_labels[shuffled].argsort(stable=True)]
    fold_of_row = dealt.argsort()[group_of_row] % FOLDS
    return [(fold_of_row == fold).nonzero()[:, 0] for fold in range(min(FOLDS, len(names)))]


def _tune(
    folds: Sequence[DualFold | PrimalFold], labels: Tensor, classes: int, start: float | None
) -> Validated:
    """Walk λ along a logarithmic grid, for as long as the log-loss falls."""
    count = len(labels)
    judged = torch.zeros_like(labels, dtype=torch.bool)
    for fold in folds:
        judged[fold.held] = fold.classes.present[labels[fold.held]]

    def attempt(step: int) -> tuple[float, Validated | None]:
        shrinkage = 10 ** (step / STEPS_PER_DECADE)
        scores = torch.zeros(count, classes, dtype=torch.float32, device="cpu")
        try:
            for fold in folds:
                scores[fold.held] = fold.scores(shrinkage)
        except torch.linalg.LinAlgError:  # Rounding outweighs this λ.
            return math.inf, None
        temperature = _temperature(scores, labels, judged)
        losses = F.cross_entropy(scores.mul_(temperature), labels, reduction="none")
        validated = Validated(shrinkage, temperature, scores, losses.where(judged, torch.nan))
        return float(losses[judged].sum() / judged.sum().clamp_min(1)), validated

    lowest, first, highest = (
        round(STEPS_PER_DECADE * math.log10(value))
        for value in (
            LEAST_SHRINKAGE * count,
            start or FIRST_SHRINKAGE * count,
            MOST_SHRINKAGE * count,
        )
    )
    first = min(max(first, lowest), highest)
    least, best = attempt(first)
    for steps in (range(first + 1, highest + 1), range(first - 1, lowest - 1, -1)):
        at_start = best
        for step in steps:
            loss, validated = attempt(step)
            if best is not None and not loss < least - LEAST_GAIN:
                break
            least, best = loss, validated
        if best is not at_start:
            break
    if best is None or not math.isfinite(least):
        raise ValueError("a classifier cannot be fitted to features that hold NaN or infinity")
    return best


def _temperature(scores: Tensor, labels: Tensor, judged: Tensor) -> float:
    """The factor on `scores` that minimises the log-loss of the rows that can be `judged`."""
    from scipy.optimize import minimize_scalar

    spread = max(float(scores.var(1, correction=0).mean().sqrt()), 1e-6)
    if not judged.any() or not math.isfinite(spread):
        return USUAL_SPREAD / spread
    if not judged.all():
        scores, labels = scores[judged], labels[judged]
    # Platt's smoothing: n right answers are no proof of being right more than n + 1 times in
    # n + 2. It keeps t moderate when the folds make no error.
    doubt = 1 / (len(labels) + 2)
    own = float(scores.gather(1, labels[:, None]).mean())
    target = (1 - doubt) * own + doubt * float(scores.mean())

    def loss(log_t: float) -> float:
        t = math.exp(log_t)
        total = sum(float((t * part).logsumexp(1).sum()) for part in scores.split(1024))
        return total / len(scores) - t * target

    bounds = math.log(LEAST_SPREAD / spread), math.log(MOST_SPREAD / spread)
    return math.exp(minimize_scalar(loss, bounds=bounds, options={"xatol": 0.005}).x)
