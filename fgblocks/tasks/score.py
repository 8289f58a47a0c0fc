"""What every task's score has: a figure, its interval, and each example's loss.

Intervals and tests count groups, since the examples of a group tend to fail together. SciPy is
imported where it is used, since that takes a second and most scores need only `value`.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..data.examples import Example, count, group_numbers, plural

log = logging.getLogger("fgblocks")

Z = 1.959963984540054  # standard errors on each side of a 95% interval
Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Score:
    """How a model did on some examples.

    Args:
        measure: The name of the figure, such as "mae".
        examples: Those that were scored.
        losses: (n,) how wrong each was. Heads and epochs with a lower mean are preferred.
        right: (n,) bool. With it, the figure is the percentage right; without, the mean loss.
    """

    measure: str
    examples: Sequence[Example] = field(repr=False)
    losses: Tensor = field(repr=False)
    right: Tensor | None = field(default=None, repr=False)
    _: KW_ONLY
    metrics: Mapping[str, Tensor] = field(default_factory=dict, repr=False)  # the blocks' own
    # The same score with the copies that this one leaves out. If all are copies, both have all.
    with_duplicates: "Score | None" = field(default=None, repr=False)

    page: ClassVar[str] = ""  # the part of a report that shows it

    def __post_init__(self) -> None:
        if not self.examples or self.losses.shape != (len(self.examples),):
            raise ValueError(
                f"a score needs one loss for each of its {len(self.examples)} examples, and at "
                f"least one example; got {tuple(self.losses.shape)}"
            )

    def __str__(self) -> str:
        """Say it as in "top-1 80.7 on 1,389 photos (95% interval 78.5 to 82.7)"."""
        text = (
            f"{measure_name(self.measure)} {shown(self.value, self.sign)} on {count(self.examples)}"
        )
        if (groups := int(self.groups.max()) + 1) < len(self.examples):
            text += f" in {plural(groups, 'group')}"
        if self.has_only_copies:
            text += ", all of them copies"
        ends = " to ".join(shown(end, self.sign) for end in self.interval or ())
        return f"{text} (95% interval {ends})" if ends else text

    @property
    def sign(self) -> int:
        """1 where a higher figure is better, and -1 where a lower one is."""
        return -1 if self.right is None else 1

    @cached_property
    def value(self) -> float:
        return self.loss if self.right is None else percent(self.right)

    @property
    def has_only_copies(self) -> bool:
        return all(example.copy_of for example in self.examples)

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def merits(self) -> Tensor:
        """(n,) what a paired test compares; higher is better."""
        return -self.losses.double() if self.right is None else self.right.double()

    @cached_property
    def groups(self) -> Tensor:
        return torch.tensor(group_numbers(self.examples))

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `value`, or None for a mean of one group."""
        if self.right is not None:
            return wilson_interval(self.right, self.groups)
        from scipy.stats import t

        if not (degrees := int(self.groups.max())):
            return None
        margin = float(t.ppf(0.975, degrees)) * standard_error(self.losses, self.groups)
        return self.value - margin, self.value + margin

    @property
    def error(self) -> float:
        """One standard error of `value`."""
        return standard_error(self.merits, self.groups) * (1 if self.right is None else 100)

    @property
    def own_figures(self) -> dict[str, Any]:
        return {self.measure: self.value, "interval": self.interval and list(self.interval)}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """Everything that was measured, ready for JSON."""
        figures = self.own_figures
        figures |= {name: float(values.double().mean()) for name, values in self.metrics.items()}
        if (groups := int(self.groups.max()) + 1) < len(self.examples):
            figures["groups"] = groups
        if whole := self.with_duplicates:
            own = {"photos": len(self.examples), self.measure: self.value}
            nothing = {"photos": 0, self.measure: None}
            figures["without_duplicates"] = nothing if self.has_only_copies else own
            figures["with_duplicates"] = {"photos": len(whole.examples), self.measure: whole.value}
        return figures

    @property
    def notes(self) -> list[str]:
        """What the user should know beside `value`."""
        if not (whole := self.with_duplicates):
            return []
        copies = len(whole.examples) - (0 if self.has_only_copies else len(self.examples))
        verb, them = ("repeats", "it") if copies == 1 else ("repeat", "them")
        fact = f"{copies:,} of the {count(whole.examples)} {verb} what may have been learned from"
        if self.has_only_copies:
            return [f"{fact}, so the score says nothing about new ones."]
        return [
            f"{fact}, so the score leaves {them} out. "
            f"With {them}, {measure_name(self.measure)} would be {shown(whole.value, self.sign)}."
        ]

    def warn(self) -> None:
        """Log the notes. Call it once, for the score that the user sees."""
        for note in self.notes:
            log.warning("%s", note)

    def table(self) -> Iterator[Row]:
        """Yield one row for each example, for a CSV file."""
        for example, loss in zip(self.examples, self.losses.tolist(), strict=True):
            yield {**example.record(), "label": example.label, "loss": loss}

    @property
    def confused(self) -> list[Row] | None:
        """The commonest mistakes, where those have names."""
        return None

    def is_within_noise_of(self, best: "Score") -> bool:
        """Whether its loss is higher by less than one standard error of the paired difference."""
        gaps = self.losses - best.losses
        return float(gaps.mean()) <= standard_error(gaps, self.groups)


def percent(right: Tensor) -> float:
    return 100 * float(right.double().sum()) / len(right)


def measure_name(measure: str) -> str:
    names = {"top1": "top-1", "top5": "top-5", "map": "mAP", "map@r": "MAP@R"}
    return names.get(measure, measure.replace("_f1", " F1").replace("_", " "))


def shown(value: float, sign: int = 1) -> str:
    """Format a percentage or, for a `sign` of -1, an error in any unit."""
    return f"{value:.1f}" if sign > 0 else f"{value:.4g}"


def standard_error(values: Tensor, groups: Tensor) -> float:
    """Return that of the mean of (n,) values, when only their groups are independent."""
    residuals = groups.bincount(values.double() - values.double().mean())
    if (number := len(residuals)) < 2:
        return math.inf
    return math.sqrt(float(residuals.square().sum()) * number / (number - 1)) / len(values)


def effective_count(right: Tensor, groups: Tensor) -> float:
    """Return how many independent examples would say as much as these, (n,), in their groups.

    That number lies between all of them, and what is left if each group is right or wrong as one.
    """
    share, n = percent(right) / 100, len(right)
    fewest = n**2 / float(groups.bincount().double().square().sum())
    if share in (0, 1):
        return fewest
    variance = standard_error(right, groups) ** 2
    return min(n, max(fewest, share * (1 - share) / variance)) if variance else n


def wilson_interval(right: Tensor, groups: Tensor) -> tuple[float, float]:
    """Return Wilson's 95% interval in percent, at the effective number of independent examples."""
    share, n = percent(right) / 100, effective_count(right, groups)
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return 100 * max(0.0, centre - margin), 100 * min(1.0, centre + margin)
