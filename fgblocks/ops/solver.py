"""Solve (S + λI) W = M for the scatter S of any number of vectors, and choose λ by folds.

Conjugate gradients need no square matrix: a step is two products with the stored vectors. Where S
or the matrix of dot products is small, it is quicker to factorise that.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .rows import Centred
from .slices import add_lower_products, gram_matrix, mirror_lower_

# λ per row. The least keeps a float32 factorisation accurate; at the most, S no longer matters.
LEAST_SHRINKAGE, FIRST_SHRINKAGE, MOST_SHRINKAGE = 1e-5, 1 / 1500, 10.0
STEPS_PER_DECADE = 2
LEAST_GAIN = 1e-3  # of the loss, for which λ takes another step
TUNED_ROWS = 4096  # held out, past which further folds are not needed to choose λ
# A matrix is factorised if its side is under SIDE_PER_OUTPUT for each output, within these bounds.
SMALL_SIDE, SIDE_PER_OUTPUT, LARGEST_SIDE = 4096, 100, 20_000
TOLERANCE, MOST_STEPS = 3e-3, 100  # of the residual, as a share of M

Fold = Callable[[float], Tensor]  # λ -> the outputs for its held-out rows


class Trial(NamedTuple):
    loss: float
    shrinkage: float
    outputs: Tensor
    result: Any  # what the judge found beside the loss


def is_factorised(side: int, outputs: int) -> bool:
    return side <= min(LARGEST_SIDE, max(SMALL_SIDE, SIDE_PER_OUTPUT * outputs))


def gram_if_quicker(centred: Centred, outputs: int) -> Tensor | None:
    """Return the (n, n) dot products of the v − μ, if a fit is quickest from them."""
    rows = centred.rows
    if rows.whole is None or rows.count > rows.width or not is_factorised(rows.count, outputs):
        return None
    return gram_matrix(rows.whole, centred.mean)


class Scatter:
    """S = Σ (z − m_y)(z − m_y)ᵀ over the rows `fitted`, where m are the means of their classes."""

    def __init__(
        self, centred: Centred, fitted: Tensor, labels: Tensor, classes: int, outputs: int
    ) -> None:
        self.centred, self.fitted, rows = centred, fitted, centred.rows
        self.sums = rows.zeros(classes, rows.width)
        self.solution: Tensor | None = None
        self.matrix = rows.zeros(*[rows.width] * 2) if is_factorised(rows.width, outputs) else None
        for numbers, z in centred.blocks(fitted):
            self.sums.index_add_(0, labels[numbers].to(z.device), z)
            if self.matrix is not None:
                add_lower_products(self.matrix, z.T)
        self.sums = rows.total(self.sums)
        counts = labels[fitted].bincount(minlength=classes).clamp_min(1).to(rows.device)
        self.means = self.sums / counts[:, None]
        if self.matrix is not None:
            self.matrix = mirror_lower_(rows.total(self.matrix))
            self.matrix.addmm_(self.means.T, self.sums, alpha=-1)

    def times(self, x: Tensor, shrinkage: float) -> Tensor:
        """Return (S + λI) x."""
        product = torch.zeros_like(x)
        for _, z in self.centred.blocks(self.fitted):
            product.addmm_(z.T, z @ x)
        product = self.centred.rows.total(product).addmm_(self.means.T, self.sums @ x, alpha=-1)
        return product.add_(x, alpha=shrinkage)

    def solve(self, shrinkage: float, right: Tensor) -> Tensor:
        """Return (S + λI)⁻¹ right, (D, outputs)."""
        if self.matrix is not None:
            return solve_shrunk(self.matrix, shrinkage, right)
        # Conjugate gradients, for each column. Each λ starts from the last one's answer.
        x, residual = right.new_zeros(right.shape), right.contiguous().clone()
        if self.solution is not None:
            x.copy_(self.solution)
            residual -= self.times(x, shrinkage)
        direction, squares = residual.clone(), residual.square().sum(0)
        enough, tiny = TOLERANCE**2 * right.square().sum(0), torch.finfo(right.dtype).tiny
        for _ in range(MOST_STEPS):
            if not self.centred.rows.agreed(float((squares > enough).sum())):
                break
            product = self.times(direction, shrinkage)
            step = squares / (direction * product).sum(0).clamp_min(tiny) * (squares > enough)
            x.addcmul_(direction, step)
            residual.addcmul_(product, step, value=-1)
            before, squares = squares, residual.square().sum(0)
            direction.mul_(squares / before.clamp_min(tiny) * (squares > enough)).add_(residual)
        self.solution = x
        return x


def solve_shrunk(matrix: Tensor, shrinkage: float, right: Tensor) -> Tensor:
    """Return (matrix + shrinkage · I)⁻¹ right, for a symmetric matrix."""
    # The transpose is laid out as LAPACK wants it, so the factor can overwrite it.
    factor = matrix.clone().T
    factor.diagonal().add_(shrinkage)
    torch.linalg.cholesky(factor, out=factor)
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def tune_shrinkage(
    make_fold: Callable[[Tensor], Fold],
    folds: list[Tensor],
    judge: Callable[[Tensor, Tensor], tuple[float, Any]],
    out: Tensor,
    start: float | None = None,
) -> Trial:
    """Choose λ, and write each fold's outputs into its rows of `out`, (n, outputs).

    `judge(rows, their outputs)` gives a loss and a result. λ walks up a logarithmic grid from
    `start` while the loss falls, or else down.
    """
    used = 1 + sum(held < TUNED_ROWS for held in accumulate(map(len, folds)))
    rows = torch.cat([out.new_zeros(0).long(), *folds[:used]])
    fits = [make_fold(held) for held in folds[:used]]

    def attempt(step: int) -> Trial:
        shrinkage = 10 ** (step / STEPS_PER_DECADE)
        with suppress(torch.linalg.LinAlgError):  # Rounding outweighs this λ.
            outputs = torch.cat([out[:0], *(fit(shrinkage) for fit in fits)])
            if outputs.isfinite().all():
                loss, result = judge(rows, outputs)
                return Trial(loss, shrinkage, outputs, result)
        return Trial(math.inf, shrinkage, out[:0], None)

    start = start or FIRST_SHRINKAGE * len(out)
    limits = LEAST_SHRINKAGE * len(out), MOST_SHRINKAGE * len(out), start
    lowest, highest, first = (round(STEPS_PER_DECADE * math.log10(value)) for value in limits)
    first = min(max(first, lowest), highest)
    best = attempt(first)
    for steps in (range(first + 1, highest + 1), range(first - 1, lowest - 1, -1)):
        before = best.shrinkage
        for trial in map(attempt, steps):
            if math.isfinite(best.loss) and not trial.loss < best.loss - LEAST_GAIN:
                break
            best = trial
        if best.shrinkage != before:
            break
    if not math.isfinite(best.loss):
        raise ValueError("a classifier cannot be fitted to features that hold NaN or infinity")
    out[rows] = best.outputs
    fits.clear()
    for held in folds[used:]:
        out[held] = make_fold(held)(best.shrinkage)
    return best
