"""Classification: the same classes in every split, scored by top-1."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..data.examples import Example, hold_out, label_indices
from ..models.model import Model
from ..models.objective import Objective, Result
from ..ops.numerics import widen
from ..runtime import Runtime
from .accuracy import accuracy
from .score import Score
from .task import Batch, Examples, Sampler, Splits, Task, sizes

KNOWN_SHARE = 0.95  # of held-out photos, which pass the novelty threshold
MAX_TEMPERATURE = 1000.0


@dataclass(frozen=True)
class Classification(Task):
    balance: bool = False
    label_smoothing: float = 0.0

    name = "classify"
    needs_scores = True
    val_share = 0.1

    @property
    def watched(self) -> str:
        return "balanced_accuracy" if self.balance else "top1"

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        return hold_out(examples, share, purpose)

    def class_names(self, train: Examples, val: Examples, test: Examples) -> list[str]:
        names = sorted({example.label for example in train})
        if len(names) < 2:
            raise ValueError(
                f"the data has one class, {names[0]!r}; classification needs two or more"
            )
        for split, examples in (("val", val), ("test", test)):
            if unseen := sorted({example.label for example in examples} - set(names)):
                raise ValueError(
                    f"the {split} split has classes with no training image: "
                    f"{', '.join(map(repr, unseen[:5]))}; to match new classes, "
                    "pass --task retrieval"
                )
        return names

    def describe(self, splits: Splits) -> str:
        return (
            f"Task: classify, scored by top-1. {len(splits.class_names)} classes: {sizes(splits)}."
        )

    def sampler(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> Sampler:
        return (BalancedSampler if self.balance else ShufflingSampler)(dataset, rows, runtime, seed)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        return SmoothedObjective(model, self.label_smoothing)

    def score_outputs(
        self,
        outputs: Tensor,
        examples: Sequence[Example],
        class_names: Sequence[str],
        metrics: dict[str, Any] | None = None,
    ) -> Score:
        return accuracy(outputs, examples, class_names, metrics or {})

    def set_confidence(self, model: Model, outputs: Tensor, examples: Sequence[Example]) -> None:
        index = label_indices(model.class_names or ())
        scores = outputs.double() * model.recipe.temperature
        temperature = fit_temperature(scores, torch.tensor([index[e.label] for e in examples]))
        model.recipe.temperature = temperature
        model.recipe.novelty_threshold = novelty_threshold(scores / temperature)


def novelty_threshold(scores: Tensor) -> float:
    """The novelty that most rows of held-out `scores`, (n, classes), stay under."""
    return float((-scores.amax(1)).quantile(KNOWN_SHARE))


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """The T at which softmax(scores / T), (n, classes), has the least log-loss."""
    # As in Platt's scaling, n photos justify no more certainty than (n + 1) / (n + 2).
    # Without that doubt, T would fall to 0 whenever every photo is right.
    doubt = 1 / (len(labels) + 2)

    def log_loss(log_temperature: float) -> float:
        scaled = scores / math.exp(log_temperature)
        return float(cross_entropy(scaled, labels, label_smoothing=doubt))

    bound = math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(log_loss, bounds=(-bound, bound)).x)


class SmoothedObjective(Objective):
    """Smooths the labels of a model's one cross-entropy. Other losses stay as they are."""

    def __init__(self, model: Model, smoothing: float) -> None:
        super().__init__(model)
        self.smoothing = smoothing

    def forward(
        self, x: Tensor, targets: Tensor | Mapping[str, Any], mask: Tensor | None = None
    ) -> Result:
        result = super().forward(x, targets, mask)
        if not self.smoothing or "cross_entropy" not in result.terms:
            return result
        uniform = -widen(result.output).log_softmax(1).mean()
        change = self.smoothing * (uniform - result.terms["cross_entropy"])
        return result._replace(loss=result.loss + change)


class ShufflingSampler(Sampler):
    """Every row once an epoch."""

    def epoch(self, model: Model, seed: str) -> list[Batch]:
        rows, processes = self.draw(random.Random(seed)), self.runtime.processes
        rows += (rows * processes)[: -len(rows) % processes]
        mine = rows[self.runtime.rank :: processes]
        # Batches are of nearly one size, so that none is left with a single photo.
        count = math.ceil(len(mine) / self.runtime.batch_size)
        return [Batch(mine[i::count]) for i in range(count)]

    def draw(self, generator: random.Random) -> list[int]:
        return generator.sample(self.rows, len(self.rows))


class BalancedSampler(ShufflingSampler):
    """As many rows an epoch, with every class as likely as any other."""

    def draw(self, generator: random.Random) -> list[int]:
        labels = [self.dataset.examples[row].label for row in self.rows]
        counts = Counter(labels)
        return generator.choices(self.rows, [1 / counts[label] for label in labels], k=len(labels))
