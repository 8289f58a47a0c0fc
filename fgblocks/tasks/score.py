"""What every task's score has: a percentage, its interval, and which examples were right.

SciPy is imported where it is used, since that takes a second and most scores need only `value`.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..data.examples import Example

log = logging.getLogger("fgblocks")


@dataclass(frozen=True, eq=False)
class Score(ABC):
    measure: str  # the key of `value` in `figures`: "top1" or "recall@1"
    examples: Sequence[Example]  # those scored; in a search, the queries
    right: Tensor  # (n,) bool

    @property
    def value(self) -> float:
        return percent(self.right)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of `value`, for examples that are independent."""
        return wilson_interval(int(self.right.sum()), len(self.right))

    @property
    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """Everything that was measured, ready for JSON."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """Reasons not to take `value` at its word."""

    def warn(self) -> None:
        """Log the notes. Call it once, for the score that the user sees."""
        for note in self.notes:
            log.warning("%s", note)


def percent(right: Tensor) -> float:
    return 100 * int(right.sum()) / len(right)


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(right, count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def paired_p_value(first: Tensor, second: Tensor) -> float:
    """McNemar's exact two-sided test of two models' `right`, (n,) each, on the same examples."""
    from scipy.stats import binomtest

    if first.shape != second.shape:
        raise ValueError(
            f"a paired test needs the same examples, got {len(first)} and {len(second)}"
        )
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
