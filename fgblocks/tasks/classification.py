"""Classification: one class a photo, the same classes in every split, scored by top-1."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..blocks.classifier import Classifier
from ..data.examples import (
    Example,
    Examples,
    check_known,
    count,
    first_few,
    label_indices,
)
from ..data.inputs import Inputs
from ..graph.step import Pass
from ..models.model import Model
from ..models.objective import Objective
from ..ops.discriminant import cross_validate_gram
from ..ops.folds import FOLDS, class_is_seen, class_weights
from ..ops.numerics import widen
from ..ops.rows import Rows
from .accuracy import Accuracy
from .answers import Taxonomy
from .novelty import OpenSetTask, fit_threshold
from .sampling import Sampler, in_turns
from .score import Row, Score
from .task import log, new_rows
from .taxonomy import read_taxonomy

MAX_TEMPERATURE = 1000.0
LEAST_ODDS = 10  # of the likelier class against the given one, for a label to be suspect
NAMED = 30  # classes, of those that the folds leave out
SMALLEST_CLASS = 3  # groups; in a smaller one, a fit without the example knows too little of it


class Classification(OpenSetTask):
    balance = False
    taxonomy: str | PathLike[str] | None = None
    min_probability: float | None = None

    supervised = True
    val_share = 0.1
    method = "top-1 and log-loss in five-fold cross-validation"
    _kinds: dict[str, Any] | None = None  # the taxonomy, as a model saves it
    _saved_least: float | None = None  # the model's own `min_probability`
    _shrinkage: float | None = None

    def targets(self, examples: Sequence[Example]) -> Tensor:
        check_known(
            (example.label for example in examples),
            self.names,
            "new classes can be scored by recall, with --task retrieval, "
            "but the model does not know these classes",
        )
        index = label_indices(self.names)
        return torch.tensor([index[example.label] for example in examples], dtype=torch.long)

    def score(self, outputs: Tensor, examples: Sequence[Example]) -> Accuracy:
        labels, scores = self.targets(examples), widen(outputs.detach().cpu())
        probabilities = scores.softmax(1)
        return Accuracy(
            "top1",
            examples,
            cross_entropy(scores, labels, reduction="none") * self._weights(labels),
            probabilities.argmax(1) == labels,
            taxonomy=Taxonomy(self.names, self._kinds),
            labels=labels,
            probabilities=probabilities,
            unknown=self.is_unknown(scores),
            training=self.training,
        )

    @property
    def watched(self) -> str:  # type: ignore[override]
        return "balanced_accuracy" if self.balance else "top1"

    def for_data(self, examples: Examples) -> Self:
        self._require_labels(examples)
        names = sorted({example.label for example in examples.split("train", "all")})
        if len(names) == 1:
            raise ValueError(
                f"the data has one class, {names[0]!r}; classification needs two or more"
            )
        for split in ("val", "test") if names else ():
            if unseen := sorted({example.label for example in examples.split(split)} - set(names)):
                raise ValueError(
                    f"the {split} split has classes with no training image: "
                    f"{', '.join(map(repr, unseen[:5]))}; to match new classes, "
                    "pass --task retrieval"
                )
        if absent := set(examples.classes) - set(names):
            raise ValueError(f"the class {min(absent)!r} has no training sample")
        return self.for_classes(list(examples.classes or names))

    def for_classes(self, names: list[str]) -> Self:
        return self.changed(
            names=names, _kinds=self.taxonomy and read_taxonomy(self.taxonomy, names)
        )

    def for_model(self, model: Model) -> Self:
        task, saved = super().for_model(model), model.config.taxonomy
        kinds = read_taxonomy(self.taxonomy, task.names) if self.taxonomy else saved
        return task.changed(_kinds=kinds, _saved_least=model.config.min_probability)

    def stamp(self, model: Model) -> None:
        super().stamp(model)
        model.config.taxonomy = self._kinds

    def describe(self, examples: Examples) -> str:
        return "scored by top-1"

    def solve(self, last: Classifier, vectors: Rows, examples: Sequence[Example]) -> Tensor:
        labels, folds = self._for_views(examples, vectors.count)
        return last.fit(vectors, labels, folds, self.balance)[: len(examples)]

    def set_confidence(
        self, model: Model, outputs: Tensor, examples: Sequence[Example], calibrated: bool = False
    ) -> Tensor:
        """Set the temperature, and a novelty threshold that 95% of these examples pass."""
        rows = new_rows(examples)
        scores = outputs * model.config.temperature
        labels, temperature = self.targets(examples)[rows], 1.0
        if not calibrated:
            temperature = fit_temperature(scores[rows].double(), labels, self._weights(labels))
        model.config.forget_confidence()
        model.config.temperature, scores = temperature, scores.div_(temperature)
        model.config.novelty_threshold = fit_threshold(scores[rows])
        return scores.float()

    def review(self, outputs: Tensor, examples: Sequence[Example]) -> list[Row]:
        """List the examples for which another class is ten times as likely, the likeliest first.

        The odds are those of the photo alone, without the classes' sizes: else every hard photo of
        a rare class would be suspect. A class of fewer than three groups has no suspects.
        """
        pairs = {(example.label, example.group or row) for row, example in enumerate(examples)}
        sizes = Counter(label for label, _ in pairs)
        self._note_unmeasured(sizes)
        labels, (probabilities, likelier) = self.targets(examples), outputs.softmax(1).max(1)
        prior = labels.bincount(minlength=len(self.names)).clamp_min(1).log()
        odds = outputs.amax(1) - outputs.gather(1, labels[:, None])[:, 0]  # their logarithm
        odds -= (prior[likelier] - prior[labels]).clamp_min(0)
        return [
            {
                **examples[row].record(),
                "label": examples[row].label,
                "likelier": self.names[int(likelier[row])],
                "probability": float(probabilities[row]),
            }
            for row in odds.argsort(descending=True, stable=True).tolist()
            if odds[row] >= math.log(LEAST_ODDS) and sizes[examples[row].label] >= SMALLEST_CLASS
        ]

    def measurable(self, examples: Examples) -> Tensor:
        return class_is_seen(self.targets(examples), self.folds(examples))

    def cross_validate_gram(self, gram: Tensor, examples: Examples) -> Score | None:
        # A sample may lack some classes.
        task = self.changed(names=sorted(set(self.strata(examples))))
        labels, folds, classes = task.targets(examples), self.folds(examples), len(task.names)
        found = cross_validate_gram(
            gram, labels, folds, classes, balance=self.balance, shrinkage=self._shrinkage
        )
        self._shrinkage = found.shrinkage  # The next head's best is seldom far.
        rows = class_is_seen(labels, folds).nonzero()[:, 0].tolist()
        return task.score(found.scores[rows], examples.take(rows)) if rows else None

    def sampler(self, inputs: Inputs, seed: int) -> Sampler:
        return BalancedSampler(inputs) if self.balance else Sampler(inputs)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        return SoftObjective(model)

    def evaluate(self, model: Model, inputs: Inputs) -> tuple[Tensor, Score]:
        outputs, score = super().evaluate(model, inputs)
        assert isinstance(score, Accuracy)
        # Training moves these two. Blank frames cost a pass, and only a taxonomy's figures need it.
        task = self.changed(
            novelty_threshold=model.config.novelty_threshold,
            least_contrast=model.config.least_contrast if self._kinds else None,
        )
        unknown = task.is_unknown(outputs, task.blank(inputs))
        return outputs, replace(score, unknown=unknown[new_rows(inputs.examples)])

    def present(self, outputs: Tensor, thumbnails: Tensor | None = None) -> dict[str, Tensor]:
        probabilities, doubts = outputs.softmax(1), super().present(outputs, thumbnails)
        if not doubts:  # It has no thresholds, so it would always answer.
            return {"probabilities": probabilities}
        is_sure = (probabilities.amax(1) >= (self._saved_least or 0)) & ~doubts["unknown"]
        answer = probabilities.argmax(1).where(is_sure, -1)
        return {"probabilities": probabilities, **doubts, "answer": answer}

    def predictions(self, outputs: Tensor, top: int = 1, blank: Tensor | bool = False) -> list[Row]:
        probabilities = outputs.softmax(1)
        best = probabilities.topk(min(top, len(self.names)))
        # The saved threshold promises an accuracy of labels, and not of their wider kinds.
        taxonomy = Taxonomy(self.names, None if self.min_probability is None else self._kinds)
        answers = taxonomy.answers(probabilities, self._least or 0, self.is_unknown(outputs, blank))
        columns = best.indices.tolist(), best.values.tolist(), self.doubts(outputs, blank)
        records = []
        for labels, values, doubts, answer in zip(*columns, answers, strict=True):
            pairs = zip(labels, values, strict=True)
            ranked = [{"label": self.names[label], "probability": p} for label, p in pairs]
            records.append({**ranked[0], "top": ranked, **doubts, "answer": answer})
        return records

    def table(self, prediction: Row) -> list[Row]:
        keys = ["novelty", "unknown", *([] if self._least is None else ["answer"])]
        rest = {key: prediction[key] for key in keys}
        return [{"rank": rank, **one, **rest} for rank, one in enumerate(prediction["top"], 1)]

    def summary(self, predictions: Sequence[Row]) -> list[str]:
        lines = super().summary(predictions)
        if self._least is not None:
            answered = sum(each["answer"] is not None for each in predictions)
            lines.append(
                f"Answered, at a probability of {self._least:g}: "
                f"{answered:,} of {len(predictions):,}."
            )
        return lines

    def to_label(self, outputs: Tensor, examples: Sequence[Example]) -> list[Row]:
        """List the closest calls first, one for each guessed class in turn."""
        best, labels = outputs.softmax(1).topk(2)
        guesses = zip(examples, labels[:, 0].tolist(), best[:, 0].tolist(), strict=True)
        records = [{**e.record(), "label": self.names[n], "probability": p} for e, n, p in guesses]
        closest = (best[:, 0] - best[:, 1]).argsort(stable=True).tolist()
        return [records[row] for row in in_turns(closest, labels[:, 0].tolist())]

    @property
    def _least(self) -> float | None:
        return self._saved_least if self.min_probability is None else self.min_probability

    def _note_unmeasured(self, groups: Mapping[str, int]) -> None:
        """Name the classes that the folds could not score, and those with few `groups`."""
        if left_out := [example for example in self.training if example.label not in groups]:
            sizes = Counter(example.label for example in left_out)
            log.warning(
                "The cross-validated score leaves out %s of %s, since a class can be scored only "
                "if two folds hold it: %s.",
                f"{len(left_out):,}",
                count(self.training),
                first_few([f"{name} ({size:,})" for name, size in sorted(sizes.items())], NAMED),
            )
        if few := sorted(name for name, size in groups.items() if size < FOLDS):
            log.warning(
                "These classes have fewer than %d independent photos, so the folds measure them "
                "poorly: %s.",
                *(FOLDS, first_few(few, 5)),
            )

    def _weights(self, labels: Tensor) -> Tensor:
        """(n,) weights of the losses, whose mean is 1."""
        return (len(labels) * class_weights(labels)).float() if self.balance else torch.ones(())


def fit_temperature(scores: Tensor, labels: Tensor, weights: Tensor | float = 1) -> float:
    """Return the T at which softmax(scores / T), (n, classes), has the least log-loss."""
    from scipy.optimize import minimize_scalar

    # As in Platt's scaling, n photos justify no more certainty than (n + 1) / (n + 2).
    # Without that doubt, T would fall to 0 whenever every photo is right.
    doubt = 1 / (len(labels) + 2)

    def log_loss(log_temperature: float) -> float:
        scaled = scores / math.exp(log_temperature)
        losses = cross_entropy(scaled, labels, reduction="none", label_smoothing=doubt)
        return float((weights * losses).mean())

    bound = math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(log_loss, bounds=(-bound, bound)).x)


class SoftObjective(Objective):
    """Gives a batch's `soft_label`, if it has one, to the blocks that score classes as `label`."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._scorers = {path for path, step in model.blocks() if step.gives.kind == "scores"}

    def _losses(self, path: str, record: Pass, targets: Any) -> Mapping[str, Tensor]:
        if "soft_label" not in targets or path not in self._scorers:
            return super()._losses(path, record, targets)
        targets["label"] = targets["soft_label"]
        try:
            return super()._losses(path, record, targets)
        except (ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"label_smoothing and mixup give soft labels, on which {path} failed: {error}"
            ) from error


class BalancedSampler(Sampler):
    """As many examples an epoch, with every class as likely as any other."""

    def draw(self, generator: random.Random) -> list[int]:
        labels = [example.label for example in self.inputs.examples]
        counts = Counter(labels)
        weights = [1 / counts[label] for label in labels]
        return generator.choices(range(len(labels)), weights, k=len(labels))
