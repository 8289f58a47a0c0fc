"""Principal directions, of all the variation or that in classes. Points are (n, D), on a CPU."""

import torch
from torch import Tensor

from .slices import SLICE, centred_columns, gram_matrix, mean_row, row_slices


def principal_directions(points: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first principal directions, (k, D), their variances, and the mean.

    k is `width`, or the rank of the points if that is less.
    """
    (count, dim), mean = points.shape, mean_row(points)
    # Decompose the smaller of the Gram and scatter matrices; only slices are ever in float64.
    product = gram_matrix(points, mean) if count < dim else gram_matrix(points.T, mean[:, None])
    values, vectors = torch.linalg.eigh(product)
    # Below this lies the rounding of float32 features, which whitening would blow up.
    noise = 1e-11 * float(values[-1] + count * mean.square().sum() / min(count, dim))
    dropped = len(values) - min(int((values > noise).sum()), count - 1, width)
    values, vectors = values[dropped:].flip(0), vectors[:, dropped:].flip(1).T
    if count >= dim:
        return vectors.to(points.dtype), values / (count - 1), mean
    vectors *= values.rsqrt()[:, None]
    directions = points.new_empty(len(values), dim)
    for out, columns in zip(directions.split(SLICE, 1), centred_columns(points, mean), strict=True):
        out.copy_(vectors @ columns)
    return directions, values / (count - 1), mean


def within_class_directions(
    points: Tensor, labels: Tensor, width: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `width` principal directions of the variation within classes, variances and the mean.

    The directions that vary most within a class are the least useful, so a `width` under D keeps
    the principal directions of all points, and rotates among those.
    """
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(counts) == len(points):
        raise ValueError("within_class=true needs a class with at least two examples")
    means = points.new_zeros(len(counts), points.shape[1]).index_add_(0, classes, points)
    means /= counts[:, None]
    basis = _basis(points, width, generator) if width < points.shape[1] else None
    scatter = points.new_zeros(width, width, dtype=torch.float64)
    for part in row_slices(points):
        residuals = points[part] - means[classes[part]]
        residuals = (residuals if basis is None else residuals @ basis.T).double()
        scatter.addmm_(residuals.T, residuals)
    variances, vectors = torch.linalg.eigh(scatter.div_(len(points) - len(counts)))
    directions = vectors.T.to(points) if basis is None else vectors.T.to(points) @ basis
    return directions, variances.clamp_min(0), mean_row(points)


def _basis(points: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """Return `width` orthonormal rows: principal directions, then random ones if needed."""
    directions = principal_directions(points, width)[0]
    if missing := width - len(directions):
        others = directions.new_empty(missing, points.shape[1]).normal_(generator=generator)
        return torch.linalg.qr(torch.cat([directions, others]).T).Q.T
    return directions
