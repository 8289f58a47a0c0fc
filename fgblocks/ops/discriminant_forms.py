"""Two ways to solve the equations of `discriminant`, before its temperature, in float32.

The primal form factorises the D×D scatter, and the dual form an n×n matrix of dot products.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .numerics import NORM_FLOOR
from .slices import column_slices, mean_row, row_slices


class Centred:
    """The rows z = (v − μ) / length, made a slice at a time, so that v is never copied.

    The length is each row's own with `normalize`, and else the root mean square of them all.
    """

    def __init__(self, rows: Tensor, normalize: bool = True) -> None:
        self.rows, self.normalize, self.mean = rows, normalize, mean_row(rows).float()
        lengths = [(rows[part].float() - self.mean).norm(dim=1) for part in row_slices(rows)]
        squares = torch.cat(lengths).square()
        self.lengths = _lengths(squares, normalize, NORM_FLOOR**2)

    def slices(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the `chosen` row numbers at a time, with their z."""
        for part in chosen.split(1024):
            yield part, self.rows[part].float().sub_(self.mean).div_(self.lengths[part, None])

    def columns(self) -> Iterator[Tensor]:
        """Some columns of v − μ at a time."""
        return (self.rows[:, part].float() - self.mean[part] for part in column_slices(self.rows))

    def gram(self) -> Tensor:
        """The (n, n) dot products of v − μ."""
        gram = self.mean.new_zeros(len(self.rows), len(self.rows))
        for part in self.columns():
            gram.addmm_(part, part.T)
        return gram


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


class PrimalForm:
    """For more rows than dimensions, where one μ for all folds leaks nothing that matters."""

    def __init__(
        self, centred: Centred, labels: Tensor, classes: int, held_out: list[Tensor]
    ) -> None:
        self.centred, self.labels, self.classes = centred, labels, classes
        # One pass gives each fold's Σ z zᵀ and class sums, which are then taken from the totals.
        width = len(centred.mean)
        products = centred.mean.new_zeros(len(held_out), width, width)
        sums = centred.mean.new_zeros(len(held_out), classes, width)
        for fold, held in enumerate(held_out):
            for part, z in centred.slices(held):
                products[fold].addmm_(z.T, z)
                sums[fold].index_add_(0, labels[part], z)
        self.products, self.sums = products.sum(0), sums.sum(0)
        others = products.neg_().add_(self.products), sums.neg_().add_(self.sums)
        self.folds = [PrimalFold(self, *fold) for fold in zip(held_out, *others, strict=True)]

    def weight(self, shrinkage: float) -> Tensor:
        """(classes, D), fitted on all rows."""
        whole = PrimalFold(self, self.labels[:0], self.products.clone(), self.sums)
        return whole.directions(shrinkage).T


class PrimalFold:
    """A fit without the rows `held`, from the Σ z zᵀ and the class sums of the others."""

    def __init__(self, form: PrimalForm, held: Tensor, products: Tensor, sums: Tensor) -> None:
        self.centred, self.held = form.centred, held
        self.classes = Classes(form.labels[_others(held, form.labels)], form.classes)
        # Subtraction leaves rounding where a class has no rows.
        self.means = sums * self.classes.present[:, None] / self.classes.counts
        self.scatter = products.addmm_(self.means.T, sums, alpha=-1)

    def directions(self, shrinkage: float) -> Tensor:
        """A m_c / √(m_cᵀA m_c), as (D, classes)."""
        solved = _solve(self.scatter, shrinkage, self.means.T)
        return self.classes.to_unit_length(solved, (solved * self.means.T).sum(0))

    def scores(self, shrinkage: float) -> Tensor:
        directions = self.directions(shrinkage)
        return torch.cat([z @ directions for _, z in self.centred.slices(self.held)])


class DualForm:
    """For fewer rows than dimensions. There a shared μ would leak, so each fold takes its own."""

    def __init__(
        self, gram: Tensor, labels: Tensor, classes: int, held_out: list[Tensor], normalize: bool
    ) -> None:
        self.gram, self.labels, self.classes, self.normalize = gram, labels, classes, normalize
        # A squared length under this is the rounding of the dot products.
        rounding = 16 * torch.finfo(gram.dtype).eps * float(gram.diagonal().mean())
        self.floor = max(NORM_FLOOR**2, rounding)
        self.folds = [DualFold(self, held) for held in held_out if len(held) < len(self.labels)]

    def weight(self, shrinkage: float, centred: Centred) -> Tensor:
        """(classes, D), fitted on all rows, which are needed here at last."""
        whole = DualFold(self, self.labels[:0])
        amounts = whole.coefficients(shrinkage).T / centred.lengths
        return torch.cat([amounts @ part for part in centred.columns()], 1)


class DualFold:
    """A fit without the rows `held`, from the dot products K of the others' z.

    A m_c = Zᵀα_c for α = (Pᵀ − H(HKH + λI)⁻¹HKPᵀ) / λ, where P averages each class's rows and
    H subtracts that average.
    """

    def __init__(self, form: DualForm, held: Tensor) -> None:
        fitted = _others(held, form.labels)
        self.held, self.classes = held, Classes(form.labels[fitted], form.classes)
        order, count = torch.cat([fitted, held]), len(fitted)
        kernel = form.gram.index_select(0, order).index_select(1, fitted)
        along_mean = kernel.mean(1)  # v·μ
        offsets = along_mean - along_mean[:count].mean() / 2
        squares = form.gram.diagonal()[order] - 2 * offsets
        lengths = _lengths(squares, form.normalize, form.floor)
        kernel.sub_(offsets[:, None]).sub_(offsets[:count])
        kernel = kernel.div_(lengths[:, None]).div_(lengths[:count]).float()

        within, self.held_kernel = kernel[:count], kernel[count:]
        self.to_means = self.classes.means(within).T.contiguous()  # KPᵀ
        self.within_to_means = self.classes.centre_(self.to_means.clone())  # HKPᵀ
        self.classes.centre_(within)
        self.within = within.sub_(self.within_to_means.index_select(1, self.classes.labels))  # HKH

    def coefficients(self, shrinkage: float) -> Tensor:
        """α_c / √(m_cᵀA m_c), as (rows, classes)."""
        classes, labels = self.classes, self.classes.labels
        solved = _solve(self.within, shrinkage, self.within_to_means).contiguous()
        alpha = classes.centre_(solved).neg_()
        alpha.scatter_add_(1, labels[:, None], (1 / classes.counts[labels]).to(alpha))
        alpha /= shrinkage
        return classes.to_unit_length(alpha, (alpha * self.to_means).sum(0))

    def scores(self, shrinkage: float) -> Tensor:
        return self.held_kernel @ self.coefficients(shrinkage)


def _lengths(squares: Tensor, normalize: bool, floor: float) -> Tensor:
    return (squares if normalize else squares.mean().expand_as(squares)).clamp_min(floor).sqrt()


def _others(held: Tensor, labels: Tensor) -> Tensor:
    """The numbers of the rows that are not `held`."""
    return torch.ones_like(labels).index_fill_(0, held, 0).nonzero()[:, 0]


def _solve(matrix: Tensor, shrinkage: float, right: Tensor) -> Tensor:
    """(matrix + shrinkage · I)⁻¹ right, for a symmetric matrix."""
    # The transpose is laid out as LAPACK wants it, so the factor can overwrite it.
    factor = matrix.clone().T
    factor.diagonal().add_(shrinkage)
    torch.linalg.cholesky(factor, out=factor)
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)
