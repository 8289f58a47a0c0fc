"""What every task provides, so that the training loop knows none of them by name."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..data.examples import Data, Example
from ..models.model import Model
from ..models.objective import Objective
from ..runtime import Runtime
from .running import outputs
from .score import Score

log = logging.getLogger("fgblocks")

TEST_SHARE = 0.2
FIRST_RANDOM_VIEW = 2
Examples = list[Example]


@dataclass(frozen=True)
class Splits:
    train: Examples
    val: Examples
    test: Examples
    class_names: list[str]  # of train and val, in label order; none for places


class Batch(NamedTuple):
    rows: list[int]
    labels: list[int] | None = None  # what the loss gets, if not the examples' own


class Sampler(ABC):
    """Deals the training rows of `dataset` into batches, as many for each process."""

    def __init__(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> None:
        self.dataset, self.rows, self.runtime, self.seed = dataset, rows, runtime, seed

    @abstractmethod
    def epoch(self, model: Model, seed: str) -> list[Batch]:
        """This process's batches. Every process calls it, with the same seed."""

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one epoch to the next."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from what `state_dict` gave."""


class Task(ABC):
    """How examples are split, batched, given a loss and scored."""

    name: ClassVar[str]
    needs_scores: ClassVar[bool] = False  # class scores from the model, or else descriptors
    val_share: ClassVar[float] = 0.2  # what `train` holds out of data with no val split
    mirror: ClassVar[bool] = True  # whether a mirrored photo teaches the same
    backbone_lr: ClassVar[float] = 1e-4  # for a convolutional network

    @property
    def watched(self) -> str:
        """The figure of a `Score` by which an epoch is kept."""
        return "recall@1"

    def split(self, data: Data, *, needs_test: bool, val_share: float) -> Splits:
        """Missing splits come from the training examples. With a share of 0, val may be empty."""
        train = data.splits.get("train") or data.splits.get("all")
        if not train:
            raise ValueError(f"{data.source} has no train split, only {', '.join(data.splits)}")
        val, test = data.splits.get("val", []), data.splits.get("test", [])
        if needs_test and not test:
            log.warning("No test split: scoring on %s.", "val" if val else "a fifth of the photos")
            train, test = (train, val) if val else self.hold_out(train, TEST_SHARE, "testing")
            val = []
        if val_share and not val:
            train, val = self.hold_out(train, val_share, "validation")
        return Splits(train, val, test, self.class_names(train, val, test))

    def score(self, model: Model, views: Any, rows: Sequence[int], runtime: Runtime) -> Score:
        """Run `model` once on each of `rows`. Every process gets the whole score."""
        found, metrics = outputs(model, views, rows, runtime, embed=not self.needs_scores)
        examples = [views.examples[row] for row in rows]
        return self.score_outputs(found, examples, model.class_names or (), metrics)

    def view(self, epoch: int, mirror: bool) -> int:
        """Which view of each example an epoch shows, as `Views` numbers them."""
        return FIRST_RANDOM_VIEW + epoch

    def set_confidence(  # noqa: B027
        self, model: Model, outputs: Tensor, examples: Sequence[Example]
    ) -> None:
        """Fit what `model` says of its own certainty, from its outputs on held-out examples."""

    @abstractmethod
    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        """Those left for training and those held out, the same in every run."""

    @abstractmethod
    def class_names(self, train: Examples, val: Examples, test: Examples) -> list[str]:
        """The classes in label order. Labels that do not suit the task are a ValueError."""

    @abstractmethod
    def describe(self, splits: Splits) -> str:
        """The task and its protocol, in one sentence."""

    @abstractmethod
    def sampler(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> Sampler:
        """`dataset` has `examples`, and gives a sample for each `[row, view]`."""

    @abstractmethod
    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        """The whole loss for training `model` on `examples`."""

    @abstractmethod
    def score_outputs(
        self,
        outputs: Tensor,
        examples: Sequence[Example],
        class_names: Sequence[str],
        metrics: dict[str, Any] | None = None,
    ) -> Score:
        """`outputs` is (n, classes) scores or (n, D) descriptors; `metrics` are the blocks' own."""


def fitting_rows(examples: Sequence[Example], rows: Sequence[int]) -> list[int]:
    """Those of `rows` that blocks may be calibrated on, which queries never are."""
    return [row for row in rows if examples[row].role != "query"]


def sizes(splits: Splits) -> str:
    """As in "90 photos for training, 10 for validation, 50 for testing"."""
    parts = {"training": splits.train, "validation": splits.val, "testing": splits.test}
    (purpose, first), *rest = ((purpose, part) for purpose, part in parts.items() if part)
    others = "".join(f", {len(part):,} for {other}" for other, part in rest)
    return f"{count(first)} for {purpose}{others}" if rest else count(first)


def count(examples: Sequence[Example]) -> str:
    """As in "1,500 photos"."""
    unit = "set" if examples[0].members else "clip" if examples[0].is_clip else "photo"
    return f"{len(examples):,} {unit}{'s' * (len(examples) != 1)}"
