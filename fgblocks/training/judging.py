"""How the search tells heads apart: by a loss on examples that their fit has not seen."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..data.examples import Example
from ..ops.discriminant import cross_validate_gram
from ..tasks.places import Places
from ..tasks.score import percent, wilson_interval
from ..tasks.task import Task

# A sample keeps about this many classes, so that each has enough examples to learn from.
SAMPLED_CLASSES = 50
FEWEST_QUERIES = 4
PLACE_FOLDS = 3

# (rows that may be fitted on, queries, searched rows) -> their similarities
Similarity = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Verdict:
    losses: Tensor  # (n,); NaN for an example that cannot be judged
    right: Tensor  # (n,) bool

    @property
    def loss(self) -> float:
        return float(self.losses.nanmean().nan_to_num(0))

    def figures(self, measure: str) -> dict[str, object]:
        judged = self.losses.isfinite()
        right = self.right[judged] if judged.any() else self.right
        return {
            measure: percent(right),
            "interval": list(wilson_interval(int(right.sum()), len(right))),
            "held_out_loss": self.loss,
            "photos": len(right),
        }

    def is_within_noise_of(self, best: "Verdict") -> bool:
        """Whether it is behind by less than one standard error of the paired difference."""
        gaps = self.losses - best.losses
        gaps = gaps[gaps.isfinite()]
        return len(gaps) < 2 or bool(gaps.mean() <= gaps.std() / math.sqrt(len(gaps)))


class ClassJudge:
    """The log-loss of a closed-form classifier, out of fold."""

    measure = "top1"
    method = "top-1 and log-loss in five-fold cross-validation"

    def __init__(self, examples: Sequence[Example], rows: Sequence[int]) -> None:
        self.rows = rows
        self.labels = _class_numbers(examples, rows)
        self._shrinkage: float | None = None

    def of_gram(self, gram: Tensor) -> Verdict:
        groups, classes = torch.arange(len(gram)), int(self.labels.max()) + 1
        found = cross_validate_gram(gram, self.labels, groups, classes, shrinkage=self._shrinkage)
        self._shrinkage = found.shrinkage  # The next head's best is seldom far.
        return Verdict(found.losses, found.scores.argmax(1) == self.labels)

    @staticmethod
    def of_scores(scores: Tensor, labels: Tensor) -> Verdict:
        losses = cross_entropy(scores, labels, reduction="none")
        alone = labels.bincount()[labels] == 1  # No fit without it has seen its class.
        return Verdict(losses.masked_fill(alone, torch.nan), scores.argmax(1) == labels)


class MatchJudge:
    """1 − MAP@R. Classes search among themselves, and a share of the places search the rest."""

    measure = "recall@1"

    def __init__(self, examples: Sequence[Example], rows: Sequence[int], task: Task) -> None:
        self.rows, index = rows, torch.arange(len(rows))
        self.labels = _class_numbers(examples, rows)
        if isinstance(task, Places):
            positions = torch.tensor([examples[row].position for row in rows], dtype=torch.float64)
            positions -= positions.mean(0)
            self.positive = torch.cdist(positions, positions) <= task.radius
            folds = [index % PLACE_FOLDS == fold for fold in range(PLACE_FOLDS)]
            self.folds = [(index[~held], index[held], index[~held]) for held in folds]
            self.method = "recall@1 and 1 − MAP@R of database photos that search the others"
        else:
            self.positive = self.labels[:, None] == self.labels
            # With fewer than four classes, a half would have no wrong match to find.
            halves = [self.labels % 2 == half for half in (0, 1)]
            self.folds = [(index[~held], index[held], index[held]) for held in halves]
            if self.labels.max() < 3:
                self.folds = [(index[:0], index, index)]
            self.method = "recall@1 and 1 − MAP@R on classes that no whitening was fitted on"
        self.positive.fill_diagonal_(False)
        answerable = sum(int(self.positive[q][:, s].any(1).sum()) for _, q, s in self.folds)
        if answerable < FEWEST_QUERIES:
            raise ValueError(
                "too few of the photos that may be fitted on have a match among the others, so "
                'heads cannot be told apart; name one, as in "resnet18(stage=layer3)+netvlad"'
            )

    def of_gram(self, gram: Tensor) -> Verdict:
        return self.of_similarity(lambda _, queries, searched: gram[queries][:, searched])

    def of_similarity(self, similarity: Similarity) -> Verdict:
        losses = torch.full((len(self.rows),), torch.nan)
        right = torch.zeros(len(self.rows), dtype=torch.bool)
        for fitted, queries, searched in self.folds:
            similar = similarity(fitted, queries, searched)
            similar = similar.masked_fill(queries[:, None] == searched, -torch.inf)
            order = similar.argsort(dim=1, descending=True, stable=True)
            hits = self.positive[queries][:, searched].gather(1, order)
            rank, positives = torch.arange(1, len(searched) + 1), hits.sum(1, keepdim=True)
            precisions = hits.cumsum(1) / rank * (hits & (rank <= positives))
            losses[queries], right[queries] = 1 - (precisions / positives).sum(1), hits[:, 0]
        return Verdict(losses, right)


Judge = ClassJudge | MatchJudge


def judge_on_sample(
    task: Task, examples: Sequence[Example], rows: Sequence[int], size: int, seed: int
) -> Judge:
    """A judge of about `size` of `rows`. A smaller sample lies within a larger one."""
    if isinstance(task, Places):
        # One end of the map, since scattered photos would have no neighbours.
        return MatchJudge(
            examples, sorted(rows, key=lambda row: examples[row].position or ())[:size], task
        )
    by_label = defaultdict(list)
    for row in random.Random(seed).sample(list(rows), len(rows)):
        by_label[examples[row].label].append(row)
    each, chosen = size // min(len(by_label), SAMPLED_CLASSES), list[int]()
    for members in by_label.values():
        if len(chosen) < size:
            chosen += members[:each]
    chosen = list(rows) if len(rows) <= size else sorted(chosen)
    return ClassJudge(examples, chosen) if task.needs_scores else MatchJudge(examples, chosen, task)


def _class_numbers(examples: Sequence[Example], rows: Sequence[int]) -> Tensor:
    numbers = {name: n for n, name in enumerate(sorted({examples[row].label for row in rows}))}
    return torch.tensor([numbers[examples[row].label] for row in rows])
