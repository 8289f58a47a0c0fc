"""What calibration fits to data: cluster centres, their sharpness, and a whitening basis."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor


class CalibrationData(Protocol):
    """What a block's `calibrate` method receives."""

    @property
    def generator(self) -> torch.Generator:
        """A seeded CPU generator, for every random choice."""

    @property
    def resources(self) -> Any:
        """The mapping passed to `fgblocks.calibrate`."""

    @property
    def class_names(self) -> list[str] | None:
        """The model's class names, if it has any."""

    def sample(self, n: int) -> Tensor:
        """At most `n` valid descriptors from the block's input, (n, D), on the CPU."""


def kmeans(points: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """(n, D) -> (K, D). The result does not depend on the order of the rows."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    direction = torch.randn(points.shape[1], generator=generator, dtype=torch.float64)
    keys = (points.double() * direction).sum(1)
    distinct = len(keys.unique())
    if distinct < clusters:
        raise ValueError(
            f"{clusters} clusters need at least {clusters} distinct descriptors, but the batches "
            f"gave {distinct} (of {len(points)}). Pass more images, or ask for fewer clusters."
        )
    seed = int(torch.randint(2**31, (), generator=generator))
    # Threads add their partial sums in the order they finish, which is not repeatable.
    with threadpool_limits(1, user_api="openmp"):
        fitted = KMeans(clusters, n_init=1, max_iter=100, random_state=seed)
        fitted.fit(points[keys.argsort()].numpy())
    return torch.from_numpy(fitted.cluster_centers_)


def sharpness(affinities: Tensor) -> float:
    """The α at which softmax(α·affinities) favours the best of K by 100 to 1, on log average."""
    if affinities.shape[1] == 1:
        return 1.0
    best, second = affinities.topk(2, dim=1).values.unbind(1)
    return math.log(100) / max(float((best - second).double().mean()), 1e-12)


def whitening(points: Tensor, width: int, eps: float) -> tuple[Tensor, Tensor]:
    """(n, D) -> the (width, D) matrix diag(λ + eps)^(−1/2) Uᵀ, and the (D,) mean."""
    n, dim = points.shape
    mean = torch.cat([part.double().mean(0) for part in points.split(1024, 1)])
    # Decompose the smaller of the Gram and scatter matrices; only slices are ever in float64.
    columns = list(zip(points.split(1024, 1), mean.split(1024), strict=True))
    product = torch.zeros(min(n, dim), min(n, dim), dtype=torch.float64)
    if n < dim:
        for part, centre in columns:
            centred = part - centre
            product.addmm_(centred, centred.T)
    else:
        for part in points.split(1024):
            centred = part - mean
            product.addmm_(centred.T, centred)
    values, vectors = torch.linalg.eigh(product)
    # Below this lies the rounding of float32 features, which whitening would blow up.
    noise = 1e-11 * float(values[-1] + n * mean.square().sum() / min(n, dim))
    rank = min(int((values > noise).sum()), n - 1)
    if width > rank:
        raise ValueError(
            f"whitening to {width} dimensions needs data of at least that rank, and so at least "
            f"{width + 1} vectors, but these {n} vectors have rank {rank}. "
            "Pass more images, or ask for fewer dimensions."
        )
    values, vectors = values[-width:].flip(0), vectors[:, -width:].flip(1)
    rows = vectors.T * (values / (n - 1) + eps).rsqrt()[:, None]
    if n >= dim:
        return rows.to(points.dtype), mean
    rows = rows * values.rsqrt()[:, None]
    matrix = points.new_empty(width, dim)
    for (part, centre), out in zip(columns, matrix.split(1024, 1), strict=True):
        out.copy_(rows @ (part - centre))
    return matrix, mean
