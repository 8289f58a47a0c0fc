"""The least probability at which answers are right as often as asked, with 95% confidence.

This is selective classification (Geifman and El-Yaniv, 2017). Thresholds are tried from strict to
loose, and the last is kept whose one-sided binomial bound still reaches the accuracy. Stopping at
the first failure keeps the chance of a false promise at 5%, however many are tried. The first is
the one that is likeliest to pass, judged by the probabilities and not by the labels.
"""

import math

from torch import Tensor

from .score import effective_count

RISK = 0.05
STEPS = 50  # thresholds, at even shares of the photos
LEAST_GROWTH, MOST_GROWTH = 1.25, 1000


def least_probability(
    probabilities: Tensor, right: Tensor, groups: Tensor, accuracy: float, photos: int
) -> float:
    """Return the threshold, from (n,) values of those of `photos` that are not unknown.

    Raises ValueError, with the number of photos that it would take, if there is none.
    """
    thresholds = probabilities.sort().values[:: 1 + len(right) // STEPS].unique().flip(0)
    passing = [probabilities >= threshold for threshold in thresholds]
    found = [_evidence(right[rows], groups[rows]) for rows in passing]
    fewest = math.ceil(math.log(RISK) / math.log(accuracy))
    hopes = [_hope(probabilities[rows], groups[rows], accuracy, fewest) for rows in passing]
    start = end = hopes.index(max(hopes)) if hopes else 0
    while end < len(found) and _bound(*found[end]) >= accuracy:
        end += 1
    if end > start:
        return float(thresholds[end - 1])
    growth = min((_growth(share, count, accuracy) for share, count in found), default=math.inf)
    promise = f"cannot promise that {100 * accuracy:g}% of the answers are right"
    if growth > MOST_GROWTH:
        raise ValueError(
            f"these {photos:,} photos {promise}: even the surest answers are not right that "
            "often. Ask for a lower --accuracy, or fit a better model"
        )
    raise ValueError(
        f"these {photos:,} photos are too few, and {promise}. It would take about "
        f"{math.ceil(photos * (growth - 1)):,} more like them, and even with no mistake, "
        f"{fewest:,} independent answers. Label more, or ask for a lower --accuracy"
    )


def _evidence(right: Tensor, groups: Tensor) -> tuple[float, float]:
    """Return the share that is right, and how many independent photos say so."""
    return float(right.double().mean()), effective_count(
        right, groups.unique(return_inverse=True)[1]
    )


def _hope(probabilities: Tensor, groups: Tensor, accuracy: float, fewest: int) -> tuple[float, ...]:
    """Rank a first threshold: by passing enough groups, then by its expected lead over noise."""
    count = len(groups.unique())
    return min(count, fewest), (float(probabilities.mean()) - accuracy) * math.sqrt(count)


def _bound(share: float, count: float) -> float:
    """Return Clopper and Pearson's lower bound."""
    from scipy.special import betaincinv

    return float(betaincinv(share * count, (1 - share) * count + 1, RISK)) if share else 0.0


def _growth(share: float, count: float, accuracy: float) -> float:
    """Return how many times as many photos it takes for the bound to reach `accuracy`."""
    growth = LEAST_GROWTH
    while growth <= MOST_GROWTH and _bound(share, growth * count) < accuracy:
        growth *= 1.02 if share > accuracy else math.inf
    return growth
