"""Several labels a photo: one logit for each, scored by mean average precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..data.examples import (
    Example,
    Examples,
    check_known,
    first_few,
    label_indices,
    rarest_labels,
)
from ..models.model import Model
from ..ops.ridge import fit_logistic
from .novelty import OpenSetTask, fit_threshold
from .sampling import in_turns
from .score import Row, Score, Z
from .task import new_rows

RESAMPLES = 200


class Multilabel(OpenSetTask):
    min_probability = 0.5

    watched = "map"
    method = "mAP and log-loss in five-fold cross-validation"

    def output_names(self, examples: Sequence[Example]) -> list[str]:
        return sorted({label for example in examples for label in example.labels})

    def targets(self, examples: Sequence[Example]) -> Tensor:
        labels = [example.labels for example in examples]
        message = "the model cannot learn or score labels that no training photo has"
        check_known((label for own in labels for label in own), self.names, message)
        index, targets = label_indices(self.names), torch.zeros(len(examples), len(self.names))
        rows = [row for row, own in enumerate(labels) for _ in own]
        targets[rows, [index[label] for own in labels for label in own]] = 1
        return targets

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs, targets)

    def score(self, outputs: Tensor, examples: Sequence[Example]) -> Score:
        if not (targets := self.targets(examples)).any():
            raise ValueError("none of the scored photos has a label, so precision means nothing")
        losses = binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)
        return Precision("map", examples, losses, names=self.names, logits=outputs, targets=targets)

    def strata(self, examples: Sequence[Example]) -> list[str]:
        return rarest_labels(examples)

    def describe(self, examples: Examples) -> str:
        return "scored by mean average precision"

    def output_scaling(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return fit_logistic(outputs, targets)

    def set_confidence(
        self, model: Model, outputs: Tensor, examples: Sequence[Example], calibrated: bool = False
    ) -> Tensor:
        """Set a novelty threshold that 95% pass, and so does any photo with a likely label."""
        model.config.novelty_threshold = max(0.0, fit_threshold(outputs[new_rows(examples)]))
        return outputs

    def present(self, outputs: Tensor, thumbnails: Tensor | None = None) -> dict[str, Tensor]:
        return {"probabilities": outputs.sigmoid(), **super().present(outputs, thumbnails)}

    def predictions(self, outputs: Tensor, top: int = 1, blank: Tensor | bool = False) -> list[Row]:
        """List the likely `labels`, which an unknown photo lacks. `top` holds at least those."""
        records = []
        for row, doubts in zip(
            outputs.sigmoid().tolist(), self.doubts(outputs, blank), strict=True
        ):
            pairs = sorted(zip(self.names, row, strict=True), key=lambda pair: -pair[1])
            labels = [
                name for name, p in pairs if p >= self.min_probability and not doubts["unknown"]
            ]
            ranked = [
                {"label": name, "probability": p} for name, p in pairs[: max(top, len(labels))]
            ]
            records.append({"labels": labels, "top": ranked, **doubts})
        return records

    def table(self, prediction: Row) -> list[Row]:
        return [{"labels": ";".join(prediction["labels"]), "unknown": prediction["unknown"]}]

    def to_label(self, outputs: Tensor, examples: Sequence[Example]) -> list[Row]:
        pairs = zip(examples, self.predictions(outputs), strict=True)
        records = [{**e.record(), **p["top"][0], "labels": p["labels"]} for e, p in pairs]
        margins, labels = outputs.abs().min(1)  # of each photo's closest call
        closest = margins.argsort(stable=True).tolist()
        return [records[row] for row in in_turns(closest, labels.tolist())]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Precision(Score):
    """Its means are over the labels that some scored example has. F1 is at a probability of 0.5."""

    names: Sequence[str]
    logits: Tensor  # (n, labels)
    targets: Tensor  # (n, labels) of 0 and 1

    page = "labels"

    @property
    def sign(self) -> int:
        return 1

    @cached_property
    def value(self) -> float:
        return float(self._average_precisions(torch.ones(len(self.examples))).nanmean())

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        if not self.groups.max():
            return None
        return max(0.0, self.value - Z * self.error), min(100.0, self.value + Z * self.error)

    @cached_property
    def error(self) -> float:
        """From a bootstrap over the groups."""
        count, generator = int(self.groups.max()) + 1, torch.Generator().manual_seed(0)
        draws = (torch.randint(count, (count,), generator=generator) for _ in range(RESAMPLES))
        weights = (draw.bincount(minlength=count)[self.groups] for draw in draws)
        values = torch.stack([self._average_precisions(each).nanmean() for each in weights])
        return float(values[values.isfinite()].std())

    @property
    def own_figures(self) -> dict[str, Any]:
        said = (self.logits >= 0).double()
        right, guessed, photos = (said * self.targets).sum(0), said.sum(0), self.targets.sum(0)
        columns = {
            "ap": self._average_precisions(torch.ones(len(said))),
            "precision": 100 * right / guessed.clamp_min(1),
            "recall": 100 * right / photos,
            "f1": 200 * right / (guessed + photos),
            "photos": photos.long(),
        }
        per_class = {
            name: {key: values[label].item() for key, values in columns.items()}
            for label, name in enumerate(self.names)
            if photos[label]
        }
        return super().own_figures | {
            "micro_f1": float(200 * right.sum() / (guessed.sum() + photos.sum())),
            "macro_f1": fmean(each["f1"] for each in per_class.values()),
            "per_class": per_class,
        }

    @property
    def notes(self) -> list[str]:
        absent = [name for name in self.names if name not in self.figures["per_class"]]
        note = (
            f"No scored photo has these labels, so the means leave them out: {first_few(absent)}."
        )
        return [*super().notes, *([note] if absent else [])]

    def table(self) -> Iterator[Row]:
        for example, row in zip(self.examples, (self.logits >= 0).tolist(), strict=True):
            said = [name for name, is_said in zip(self.names, row, strict=True) if is_said]
            both = {"labels": ";".join(example.labels), "predicted": ";".join(said)}
            yield {**example.record(), **both, "right": set(said) == set(example.labels)}

    @cached_property
    def _ranking(self) -> tuple[Tensor, Tensor]:
        """For each label, the examples from the likeliest down, and where each one's tie ends."""
        values, order = (-self.logits.T.contiguous()).sort()
        return order, torch.searchsorted(values, values, right=True) - 1

    def _average_precisions(self, weights: Tensor) -> Tensor:
        """(labels,) in percent, with each example counted `weights` times; NaN if none has it."""
        order, ends = self._ranking
        counted = weights.double()[order]
        hits = counted * self.targets.T.gather(1, order)
        precisions = (hits.cumsum(1) / counted.cumsum(1).clamp_min(1)).gather(1, ends)
        return 100 * (precisions * hits).sum(1) / hits.sum(1)
