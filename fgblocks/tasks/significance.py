"""Whether two models differ by more than the choice of test photos and of seeds explains."""

import math

from scipy import stats
from torch import Tensor

from .score import standard_error


def p_value(first: Tensor, second: Tensor, groups: Tensor, models: int = 2) -> float:
    """Return the two-sided p of the gap between two models' `merits`, (seeds, n) each.

    With one seed, it is a sign test over the groups, and so McNemar's exact test for photos that
    stand alone. With more, it is Welch's test. The best of many `models` leads the others by
    chance, which Tukey's range allows for.
    """
    gaps = first.double().mean(0) - second.double().mean(0)
    if len(first) == len(second) == 1:
        sums = groups.bincount(gaps)
        wins, losses = int((sums > 1e-9).sum()), int((sums < -1e-9).sum())
        p = float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
        size, degrees = float(stats.norm.isf(p / 2)), math.inf
    else:
        size, degrees = _welch(gaps, groups, [one.double().mean(1) for one in (first, second)])
        p = 2 * float(stats.t.sf(size, degrees))
    if models <= 2 or p == 0:
        return p
    # The range's far tail is not accurate, and Bonferroni's bound is tight there.
    by_range = float(stats.studentized_range.sf(size * math.sqrt(2), models, degrees))
    return min(max(by_range, p), p * math.comb(models, 2))


def _welch(gaps: Tensor, groups: Tensor, by_seed: list[Tensor]) -> tuple[float, float]:
    """Return |t| and its degrees of freedom, adding the variances over the groups and the seeds.

    A variance from two or three seeds is often far too small, and the usual degrees are then far
    too many. So they are worked out with that variance at its upper 75% confidence bound.
    """
    variance = standard_error(gaps, groups) ** 2
    bounds = [(variance, max(1, int(groups.max())))]
    for means in (means for means in by_seed if len(means) > 1):
        own, degrees = float(means.var()) / len(means), len(means) - 1
        variance += own
        bounds.append((own * degrees / float(stats.chi2.ppf(0.25, degrees)), degrees))
    if not 0 < variance < math.inf:  # There is one group, or the gap is the same everywhere.
        return (math.inf if not variance and gaps.any() else 0.0), 1.0
    spread = sum(own**2 / degrees for own, degrees in bounds)
    return abs(float(gaps.mean())) / math.sqrt(variance), sum(b for b, _ in bounds) ** 2 / spread
