"""What a run learns from its held-out splits: how sure to be, and whether the folds were right."""

import logging
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..data.inputs import Inputs
from ..models.model import Model
from ..tasks.accuracy import Accuracy
from ..tasks.matching import Matching
from ..tasks.novelty import KNOWN_SHARE
from ..tasks.score import Score, Z, standard_error
from ..tasks.splitting import can_calibrate, is_fitted_on
from ..tasks.task import Task, check_outputs

log = logging.getLogger("fgblocks")

LEAST_GAP = 5.0  # points, by which a split must differ as well as by more than noise
EXPECTED_UNKNOWN = 100 - 100 * KNOWN_SHARE  # percent


def calibrate_on_val(task: Task, model: Model, inputs: Inputs) -> Score | None:
    """Set the temperature and the novelty threshold by a val split, and return its score."""
    val = inputs.split("val").where(lambda example: not example.trained_on)
    if not can_calibrate(task, val.examples):
        return None
    log.info("The val split sets the probabilities and the novelty threshold.")
    check_outputs(outputs := val.outputs(model).values, val.examples)
    examples = val.grouped(inputs.examples).examples
    return task.score(task.set_confidence(model, outputs, examples), examples)


def scored_split(task: Task, inputs: Inputs) -> Inputs:
    """Return the test split, else val, else the queries, which are never fitted on."""
    train, held = inputs.split("train"), inputs.split("test") or inputs.split("val")
    if held or all(map(is_fitted_on, train.examples)):
        return held
    if isinstance(task, Matching):  # The queries need their database.
        return train
    return train.where(lambda example: example.role == "query" and task.name)


def warn_of_contradiction(
    folds: Score | None, held: Sequence[Score | None], out: Path | None
) -> str | None:
    """Say how the first of a classifier's `held` scores belies its folds, and what mends that."""
    scores = (one for one in held if isinstance(one, Accuracy) and not one.has_only_copies)
    if not (faults := next(filter(None, (_faults(folds, score) for score in scores)), None)):
        return None
    source, target = (shlex.quote(f"{out or 'model'}{end}") for end in ("", "-recalibrated"))
    warning = (
        f"The held-out photos contradict the {'folds' if folds else 'fit'}: {'; '.join(faults)}. "
        "To make the probabilities and thresholds hold, label about 100 fresh photos, and run: "
        f"fgblocks recalibrate {source} --data FRESH --out {target}"
    )
    log.warning("%s", warning)
    return warning


def _faults(folds: Score | None, held: Accuracy) -> list[str]:
    faults, sure = [], 100 * float(held.confidence.mean())
    if folds and _is_clear(folds.value - held.value, math.hypot(folds.error, held.error)):
        faults.append(f"top-1 is {held.value:.1f}, where the folds said {folds.value:.1f}")
    error = 100 * standard_error(held.confidence - held.merits, held.groups)
    if _is_clear(sure - held.value, error):
        faults.append(f"the model is {sure:.0f}% sure on average, but {held.value:.0f}% right")
    unknown = 100 * held.unknown.double()
    if _is_clear(float(unknown.mean()) - EXPECTED_UNKNOWN, standard_error(unknown, held.groups)):
        faults.append(f"{unknown.mean():.0f}% are called unknown, and not {EXPECTED_UNKNOWN:.0f}%")
    return faults


def _is_clear(gap: float, error: float) -> bool:
    return gap > max(LEAST_GAP, Z * error)
