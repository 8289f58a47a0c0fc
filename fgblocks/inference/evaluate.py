"""Score a saved model on the task that it and the data imply."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..data.examples import Data, label_indices
from ..data.views import Views
from ..models.model import Model
from ..runtime import Runtime
from ..tasks.accuracy import accuracy, check_classes
from ..tasks.choosing import choose_task
from ..tasks.recall import queries_and_database
from ..tasks.retrieval import Retrieval
from ..tasks.running import compares_by_cosine, outputs
from ..tasks.score import Score
from ..tasks.task import Task, count
from .opening import class_names, scored_split
from .predict import check_classifier

log = logging.getLogger("fgblocks")

RANKS = (1, 5, 10)


@dataclass(frozen=True)
class Evaluation:
    protocol: str  # in sentences
    score: Score
    figures: dict[str, Any]  # ready for JSON


def evaluate(
    model: Model,
    data: Data,
    runtime: Runtime,
    *,
    task: str | None = None,
    ranks: Sequence[int] = (),
    radius: float = 25.0,
) -> Evaluation:
    """With `ranks`, a classifier is also scored by the recall of the vectors that it classifies."""
    split = scored_split(data)
    examples, names = data.splits[split], class_names(model)
    scored = replace(data, splits={split: examples})
    chosen = _choose(model, scored, task, ranks, radius)
    protocol = _protocol(model, chosen, scored, radius)
    log.info("%s", protocol)

    views, rows = Views(examples, model.pretrained_cfg, names), range(len(examples))
    score: Score
    if chosen.needs_scores:
        scores, metrics = outputs(model, views, rows, runtime)
        score = accuracy(scores, examples, names, metrics)
        score = replace(score, training=data.splits.get("train", ()))
    else:
        score = chosen.score(model, views, rows, runtime)
    score.warn()

    named = "query" if chosen.name == "places" else "all" if split == "train" else split
    figures = {"task": chosen.name, "split": named, "photos": len(score.examples), **score.figures}
    if chosen.needs_scores and ranks:
        retrieval = Retrieval(ranks)
        log.info("%s", _protocol(model, retrieval, scored, radius))
        recall = retrieval.score(model, views, rows, runtime)
        recall.warn()
        figures |= {key: value for key, value in recall.figures.items() if key not in figures}
    return Evaluation(protocol, score, figures)


def _choose(
    model: Model, data: Data, asked: str | None, ranks: Sequence[int], radius: float
) -> Task:
    """The task for `data` of one split. What cannot be scored is refused here, before the pass."""
    gives_scores = model.output_kind == "scores"
    if asked is None and data.labelled and data.has_positions:  # as version 0.1 reads it
        log.warning("Matches are judged by position; --task retrieval uses the labels instead.")
        asked = "places"
    task = choose_task(data, asked, gives_scores=gives_scores, ranks=ranks or RANKS, radius=radius)
    if task.needs_scores:
        check_classifier(model)
        labels, known = {e.label for e in data.examples}, set(label_indices(class_names(model)))
        # Where only some are new, that may as well be a misspelling: the user has to say.
        if asked or labels <= known or (labels & known and not ranks):
            check_classes(data.examples, class_names(model))
            return task
        log.warning(
            "The model does not know %d of the %d classes, such as %r, so it is scored by recall.",
            *(len(labels - known), len(labels), min(labels - known)),
        )
        task = Retrieval(ranks or RANKS)
    queries_and_database(data.examples)
    return task


def _protocol(model: Model, task: Task, data: Data, radius: float) -> str:
    """For `data` of one split."""
    ((split, examples),) = data.splits.items()
    where = f"the {count(examples)} of the {split} split"
    if split in ("train", "all"):
        where = f"all {count(examples)}, as there is no test or val split"
    if task.needs_scores:
        return f"Task: classify, scored by top-1 on {where}."
    who = "Queries search the database" if data.has_roles else "Each searches all the others"
    by = "cosine" if compares_by_cosine(model) else "Euclidean distance"
    unit = "frames" if data.is_sequence else "m"
    right = f"within {radius:g} {unit}" if task.name == "places" else "of the same class"
    return f"Task: {task.name}, on {where}. {who} by {by}, and a match {right} is right."
