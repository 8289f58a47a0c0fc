"""Name the likeliest classes of photos, and say which photos are like no class."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..data.examples import Example
from ..data.views import Views
from ..models.model import Model
from ..runtime import Runtime
from ..tasks.accuracy import check_scores
from ..tasks.running import run_model
from .opening import class_names

log = logging.getLogger("fgblocks")


@dataclass(frozen=True)
class Prediction:
    example: Example
    ranked: list[tuple[str, float]]  # label and probability, best first
    novelty: float  # minus the largest score, before the softmax
    unknown: bool


def check_classifier(model: Model) -> None:
    if model.output_kind != "scores":
        raise ValueError(
            f"{model.spec!r} gives no class scores; `fgblocks embed` and `fgblocks search` suit it"
        )


def novelty_threshold(model: Model, asked: float | None) -> float:
    """`asked`, or else the model's own. With neither it is infinite, so nothing is unknown."""
    threshold = model.recipe.novelty_threshold if asked is None else asked
    if threshold is None:
        log.warning(
            "This model has no novelty threshold, so it calls no photo unknown. `fgblocks fit` "
            "and `fgblocks train` set one; or pass --novelty-threshold."
        )
        return math.inf
    if math.isnan(threshold):
        raise ValueError("the novelty threshold must be a number, got nan")
    return threshold


def predict(
    model: Model, examples: Sequence[Example], runtime: Runtime, top: int, threshold: float
) -> Iterator[Prediction]:
    names, done = class_names(model), 0
    views = Views(examples, model.pretrained_cfg)
    for scores, _ in run_model(model, views, range(len(examples)), runtime):
        batch = examples[done : done + len(scores)]
        done += len(scores)
        check_scores(scores, batch)
        best = scores.softmax(1).topk(min(top, len(names)))
        columns = best.indices.tolist(), best.values.tolist(), (-scores.amax(1)).tolist()
        for example, labels, probabilities, novelty in zip(batch, *columns, strict=True):
            ranked = [(names[label], p) for label, p in zip(labels, probabilities, strict=True)]
            yield Prediction(example, ranked, novelty, novelty > threshold)
