"""Retrieval: find photos of the same class, among classes that training never saw."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..data.examples import Example
from ..models.model import Model
from ..models.objective import Objective
from ..ops.numerics import full_precision, widen
from ..runtime import Runtime
from .recall import recall_by_label
from .score import Score
from .task import Batch, Examples, Sampler, Splits, Task, sizes

PER_CLASS = 4
Criterion = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Retrieval(Task):
    ranks: Sequence[int] = (1, 5, 10)
    loss: str | Criterion = "multi-similarity"

    name = "retrieval"

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        roles = defaultdict(list)
        for example in examples:
            roles[example.label].append(example.role)
        searchable = sorted(label for label in roles if _has_a_match(roles[label]))
        # Among the photos of one class, every result would be right.
        count = max(2, round(share * len(searchable)))
        if len(searchable) < count + 2:
            raise ValueError(
                f"retrieval holds out whole classes for {purpose}, so it needs at least "
                f"{count + 2} in which a photo has a match, and found {len(searchable)}; "
                "add classes, or give the data its own val and test splits"
            )
        held = set(random.Random(purpose).sample(searchable, count))
        kept = [example for example in examples if example.label not in held]
        return kept, [example for example in examples if example.label in held]

    def class_names(self, train: Examples, val: Examples, test: Examples) -> list[str]:
        # The training classes come first, so that a loss needs weights for those alone.
        seen = {example.label for example in train}
        return sorted(seen) + sorted({example.label for example in val} - seen)

    def describe(self, splits: Splits) -> str:
        scored = splits.test or splits.val or splits.train
        who = "queries search the database" if scored[0].role else "each searches all the others"
        parts = (splits.train, splits.val, splits.test)
        classes = ", ".join(str(len({e.label for e in part})) for part in parts if part)
        return (
            f"Task: retrieval, where {who} and a match of the same class is right. "
            f"{sizes(splits)}, of {classes} classes."
        )

    def sampler(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> Sampler:
        return ClassSampler(dataset, rows, runtime, seed)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        if not isinstance(self.loss, str):
            return Objective(model, self.loss)
        classes = len({example.label for example in examples})
        return Objective(model, MetricLoss(self.loss, classes, model.output_shape[0]))

    def score_outputs(
        self,
        outputs: Tensor,
        examples: Sequence[Example],
        class_names: Sequence[str],
        metrics: dict[str, Any] | None = None,
    ) -> Score:
        return recall_by_label(outputs, examples, self.ranks)


def _has_a_match(roles: list[str]) -> bool:
    return {"query", "database"} <= set(roles) if any(roles) else len(roles) > 1


class MetricLoss(nn.Module):
    """A loss of pytorch-metric-learning after its miner: (B, D) and labels (B,) -> a scalar."""

    def __init__(self, name: str, classes: int, width: int) -> None:
        super().__init__()
        from pytorch_metric_learning import losses, miners

        self.miner = None
        if name == "multi-similarity":
            self.loss = losses.MultiSimilarityLoss(alpha=1, beta=50, base=0)
            self.miner = miners.MultiSimilarityMiner(epsilon=0.1)
        elif name == "triplet":
            self.loss = losses.TripletMarginLoss(margin=0.1)
            self.miner = miners.TripletMarginMiner(margin=0.1, type_of_triplets="semihard")
        elif name == "contrastive":
            self.loss = losses.SupConLoss()
        elif name == "arcface":
            self.loss = losses.ArcFaceLoss(classes, width)
        else:
            raise ValueError(
                f"the loss must be multi-similarity, triplet, contrastive or arcface, got {name!r}"
            )

    def forward(self, descriptors: Tensor, labels: Tensor) -> Tensor:
        with full_precision(descriptors):
            descriptors = widen(descriptors)
            pairs = self.miner(descriptors, labels) if self.miner else None
            return self.loss(descriptors, labels, pairs)


class ClassSampler(Sampler):
    """P classes a batch, with four photos of each. An epoch is about as long as the data."""

    def __init__(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> None:
        super().__init__(dataset, rows, runtime, seed)
        by_label = defaultdict(list)
        for row in rows:
            by_label[dataset.examples[row].label].append(row)
        self.classes = list(by_label.values())
        if len(self.classes) < 2 or len(self.classes) == len(rows):
            raise ValueError("training for retrieval needs two classes, and two photos of a class")
        if runtime.batch_size < 4:
            raise ValueError("training for retrieval needs a --batch-size of 4 or more")

    def epoch(self, model: Model, seed: str) -> list[Batch]:
        generator = random.Random(f"{seed} {self.runtime.rank}")
        each = min(PER_CLASS, self.runtime.batch_size // 2)
        count = min(len(self.classes), self.runtime.batch_size // each)
        batches = []
        for _ in range(math.ceil(len(self.rows) / self.runtime.processes / (count * each))):
            rows = []
            for members in generator.sample(self.classes, count):
                # A class's lone photo would have no positive, but it still serves as a negative.
                rows += generator.sample(members, min(each, len(members)))
            batches.append(Batch(rows))
        return batches
