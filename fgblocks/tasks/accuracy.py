"""A classifier's score: how often it is right, for which classes, and whether it knows when."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example, check_labels, first_few, label_indices
from ..ops.numerics import widen
from .score import Score, percent

BINS = 10
RARE_SHARE = 0.5  # of the mean class's size
RARE_GAP = 15.0  # points of top-1
NAMED = 5


@dataclass(frozen=True, eq=False)
class Accuracy(Score):
    class_names: Sequence[str]
    labels: Tensor  # (n,) indices into class_names
    predicted: Tensor  # (n,)
    confidence: Tensor  # (n,) the probability of the predicted class
    in_top5: Tensor  # (n,) bool
    metrics: Mapping[str, Tensor]  # the blocks' own, (n,) each
    training: Sequence[Example] = ()  # where known: a class may be rare there alone

    @cached_property
    def per_class(self) -> dict[str, dict[str, float]]:
        """Precision and recall in percent, for each class that has photos."""
        from sklearn.metrics import precision_recall_fscore_support

        present = self.labels.unique().tolist()
        precision, recall, _, photos = precision_recall_fscore_support(
            self.labels.numpy(), self.predicted.numpy(), labels=present, zero_division=0
        )
        return {
            self.class_names[label]: {
                "precision": 100 * float(precision[row]),
                "recall": 100 * float(recall[row]),
                "photos": int(photos[row]),
            }
            for row, label in enumerate(present)
        }

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over ten equal bins (low, high]."""
        confidence = self.confidence.double()
        bins = (confidence * BINS).ceil().long().clamp(1, BINS)
        gaps = torch.bincount(bins, weights=self.right.double() - confidence)
        return float(gaps.abs().sum()) / len(bins)

    @property
    def figures(self) -> dict[str, Any]:
        return {
            "top1": self.value,
            "interval": list(self.interval),
            "top5": percent(self.in_top5),
            "balanced_accuracy": fmean(each["recall"] for each in self.per_class.values()),
            "calibration_error": self.calibration_error,
            **{name: float(values.double().mean()) for name, values in self.metrics.items()},
            "per_class": self.per_class,
        }

    @property
    def notes(self) -> list[str]:
        rare = _rare(self.examples) | _rare(self.training)
        right = self.right[torch.tensor([example.label in rare for example in self.examples])]
        if not len(right) or percent(right) > self.value - RARE_GAP:
            return []
        worst = sorted((f["recall"], name) for name, f in self.per_class.items() if name in rare)
        named = first_few([f"{name} ({recall:.0f}%)" for recall, name in worst], NAMED)
        return [
            f"The rare classes do much worse than the whole: {percent(right):.1f}% of their "
            f"{len(right)} photos are right, against {self.value:.1f}% of all. "
            f"The lowest recalls: {named}."
        ]


def accuracy(
    scores: Tensor,
    examples: Sequence[Example],
    class_names: Sequence[str],
    metrics: Mapping[str, Tensor] | None = None,
) -> Accuracy:
    """Score `scores` (n, classes), taken before any softmax, against the examples' labels."""
    if not examples or scores.shape != (len(examples), len(class_names)):
        raise ValueError(
            f"need scores of {len(examples)} examples for {len(class_names)} classes, and at "
            f"least one example, got {tuple(scores.shape)}"
        )
    check_classes(examples, class_names)
    index = label_indices(class_names)
    labels = torch.tensor([index[example.label] for example in examples])
    scores = widen(scores.detach().cpu())
    check_scores(scores, examples)
    predicted = scores.argmax(1)
    in_top5 = (scores.topk(min(5, len(class_names))).indices == labels[:, None]).any(1)
    return Accuracy(
        measure="top1",
        examples=examples,
        right=predicted == labels,
        class_names=class_names,
        labels=labels,
        predicted=predicted,
        confidence=scores.softmax(1).amax(1),
        in_top5=in_top5 | (predicted == labels),  # among ties, topk and argmax may differ
        metrics=metrics or {},
    )


def check_classes(examples: Sequence[Example], class_names: Sequence[str]) -> None:
    check_labels(
        examples,
        class_names,
        "new classes can be scored by recall, with --task retrieval, "
        "but the model does not know these classes",
    )


def check_scores(scores: Tensor, examples: Sequence[Example]) -> None:
    """Refuse a row of `scores` (n, classes) that has no softmax. A class may be ruled out by −∞."""
    if len(broken := scores.amax(1).isfinite().logical_not().nonzero()):
        raise ValueError(
            f"the scores of {examples[int(broken[0])].path} are not finite: "
            "the model's weights are damaged, or its precision is too low"
        )


def _rare(examples: Sequence[Example]) -> set[str]:
    sizes = Counter(example.label for example in examples)
    return {name for name, size in sizes.items() if size <= RARE_SHARE * len(examples) / len(sizes)}
