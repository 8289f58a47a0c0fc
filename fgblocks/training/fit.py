"""`fit`: from photos to the best model, with no gradient step."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..data.examples import Data
from ..data.views import note_cropping
from ..files import locked
from ..models.calibration import uncalibrated
from ..models.checkpoint import check_free
from ..models.model import Model
from ..tasks.choosing import has_ground_truth
from ..tasks.score import Score
from ..tasks.task import Splits, Task, count, fitting_rows
from .choosing import Chooser
from .frozen import FrozenOptions, distinct, is_bare_backbone
from .initial import class_resources
from .suspects import find_suspects

log = logging.getLogger("fgblocks")


@dataclass(frozen=True)
class Fitted:
    model: Model  # on the CPU and in eval mode, as from `load_model`; `model.spec` is the winner
    ranking: list[dict[str, Any]]  # best first, by examples that their fits had not seen
    test: dict[str, Any] | None  # named as in `evaluate --json`, if there is anything to score on
    mislabelled: list[dict[str, Any]]  # the likeliest first
    # The rest is for the command, and may change.
    details: dict[str, Any] = field(repr=False)
    score: Score | None = field(repr=False)


def fit(
    specs: str | Iterable[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Fitted:
    """Find and fit the best model with a frozen backbone, as `fgblocks fit` does.

    Args:
        specs: One or more. A bare backbone, such as "resnet18", stands for all its heads.
        data: A folder or a table.
        out: A folder to save the model in. Without it, nothing is written.
        overwrite: Replace a model that is in `out`.
        **options: The command's flags, such as `task="retrieval"` or `input_size=(240, 320)`.
    """
    chosen, specs = FrozenOptions(**options), distinct(specs)
    runtime = chosen.runtime()
    saves_to = Path(out) if out is not None and runtime.rank == 0 else None
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if saves_to:
            stack.enter_context(locked(saves_to))
            check_free(saves_to, overwrite)
        task, splits = _task_and_splits(chosen.read(data, specs), specs, chosen)
        examples = [*splits.train, *splits.test]
        rows = fitting_rows(examples, range(len(splits.train)))
        resources = class_resources(chosen.class_embeddings, splits.class_names)
        chooser = Chooser(task, examples, rows, splits.class_names, resources, chosen, runtime)
        stack.enter_context(chooser)
        model, feed = chooser.choose(specs)
        note_cropping(splits.train, model.pretrained_cfg)

        log.info("Fitting %s on %s.", model.spec, count([examples[row] for row in rows]))
        held_out = chooser.fit(model, feed, rows)
        if waiting := uncalibrated(model):
            log.warning("Nothing was given to calibrate these steps: %s.", ", ".join(waiting))
        if model.output_kind == "scores" and not held_out:
            log.warning("Its last step gives no held-out scores, so it has no novelty threshold.")
        if saves_to:  # Now, so that nothing after this can lose it.
            model.save_pretrained(saves_to)
        scored = _scored_rows(splits)
        score = feed.score(task, model, scored) if task and scored else None
        ranking = chooser.ranking(model, feed, held_out)
    if score:
        score.warn()
    suspects = find_suspects(held_out, examples, splits.class_names) if held_out else []
    details = {"task": task.name if task else None, **chooser.details()}
    test = {"photos": len(score.examples), **score.figures} if score else None
    model.freeze_backbone(False)
    return Fitted(model.cpu().eval(), ranking, test, suspects, details, score)


def _task_and_splits(
    data: Data, specs: Sequence[str], options: FrozenOptions
) -> tuple[Task | None, Splits]:
    """What is fitted on goes under `train`, and what is only scored under `test`."""
    if not has_ground_truth(data) and options.task is None:
        if len(specs) > 1 or is_bare_backbone(specs[0]):
            raise ValueError(
                f"{data.source} has no labels or positions, so heads cannot be told apart. Put "
                'photos in class folders, or name one head, as in "resnet18(stage=layer3)+netvlad"'
            )
        if data.splits.keys() != {"all"}:  # Splits without classes are a mistake.
            data.require_labels()
        log.info("Task: none, since there are no labels or positions. The model is an embedder.")
        return None, Splits(data.examples, [], [], [])
    task = options.choose_task(data)
    splits = task.split(data, needs_test=False, val_share=0)
    log.info("%s", task.describe(splits))
    if splits.val and not splits.test:
        log.info("There is no test split, so val is kept out of the fit, to score on.")
        return task, Splits(splits.train, [], splits.val, splits.class_names)
    return task, Splits([*splits.train, *splits.val], [], splits.test, splits.class_names)


def _scored_rows(splits: Splits) -> range:
    """The test split or, where there is none, the queries, which are never fitted on."""
    if splits.test:
        return range(len(splits.train), len(splits.train) + len(splits.test))
    return range(len(splits.train) if any(e.role == "query" for e in splits.train) else 0)
