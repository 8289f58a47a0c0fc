"""Walk a large matrix in slices, so that no temporary is as large as the matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor

SLICE = 256  # rows or columns
SLICE_VALUES = 1 << 20  # which very wide rows reach first


def row_slices(matrix: Tensor) -> list[slice]:
    step = min(SLICE, 1 + SLICE_VALUES // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def centred_columns(matrix: Tensor, mean: Tensor) -> Iterator[Tensor]:
    """Yield `SLICE` columns of matrix − mean at a time, in the dtype of `mean`."""
    means = mean.expand_as(matrix).split(SLICE, 1)
    for columns, part in zip(matrix.split(SLICE, 1), means, strict=True):
        yield columns.to(mean) - part


def gram_matrix(matrix: Tensor, mean: Tensor) -> Tensor:
    """Return the (n, n) dot products of the rows of matrix − mean, in the dtype of `mean`."""
    gram = mean.new_zeros(len(matrix), len(matrix))
    for columns in centred_columns(matrix, mean):
        add_lower_products(gram, columns)
    return mirror_lower_(gram)


def add_lower_products(matrix: Tensor, x: Tensor) -> None:
    """Add x xᵀ to the lower triangle of `matrix`, which takes half the time of the whole."""
    for start in range(0, len(x), SLICE):
        end = start + SLICE
        matrix[start:end, :end].addmm_(x[start:end], x[:end].T)


def mirror_lower_(matrix: Tensor) -> Tensor:
    return matrix.tril_().add_(matrix.tril(-1).T)


def mean_row(matrix: Tensor) -> Tensor:
    """Return the mean of the rows, in float64."""
    total = matrix.new_zeros(matrix.shape[1], dtype=torch.float64)
    for part in row_slices(matrix):
        total += matrix[part].sum(0, dtype=torch.float64)
    return total / len(matrix)


def weighted_mean(matrix: Tensor, weights: Tensor) -> Tensor:
    """(n, D) and (n,) weights that sum to 1 -> (D,) float32, summed in float64."""
    parts = (weights[part].double() @ matrix[part].double() for part in row_slices(matrix))
    return sum(parts, matrix.new_zeros(matrix.shape[1], dtype=torch.float64)).float()
