"""Set how sure a classifier is, and when it answers, from fresh labelled photos."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.examples import Examples, count, first_few, group_numbers, label_indices, plural
from ..data.opening import inputs_for, is_multi_image, open_model
from ..files import write_json
from ..models.model import Model
from ..options.commands import RecalibrateOptions
from ..options.declaring import command
from ..runtime import Runtime
from ..saving.format import reserved
from ..tasks.classification import Classification
from ..tasks.open_set import answer_figures, split_off_strangers
from ..tasks.registry import task_of
from ..tasks.selective import least_probability
from ..tasks.task import check_outputs
from ..training.card import describe_model
from ..training.preparing import read_examples

log = logging.getLogger("fgblocks")

FEWEST = 20  # Fewer photos cannot tell the novelty that 95% of them pass.


@dataclass(frozen=True, repr=False)
class Recalibrated:
    model: Model  # on the CPU and in eval mode
    figures: dict[str, Any]  # what `--json` holds

    def __repr__(self) -> str:
        return f"<Recalibrated {self.model.spec}, on {self.figures['photos']:,} photos>"


@command(RecalibrateOptions)
def recalibrate(options: RecalibrateOptions) -> Recalibrated:
    """Set a classifier's temperature and thresholds. The keywords are the command's flags.

    Args:
        model: A saved model's folder, or a Model, which is copied and left as it is.
        data: Labelled photos that the model has not seen, drawn as those that it will meet.
        out: A folder to save the model in. Without it, no model is written.
    """
    runtime, model = Runtime.of(options), open_model(options.model)
    if not isinstance(task := task_of(model).for_model(model), Classification):
        raise ValueError(f"recalibrate is for one class a photo, and not the task {task.name}")
    out = Path(options.out) if options.out is not None and runtime.is_first else None
    with reserved(out, options.overwrite):
        fresh = _fresh(read_examples(options, is_multi_image(model), model), model)
        if model.config.min_probability is not None and options.accuracy is None:
            log.warning("The model's promised accuracy is dropped; --accuracy makes a new promise.")
        figures = _recalibrate(model, task, fresh, options, runtime)
        log.info("%s", story := _story(figures, fresh))
        if out:
            model.save_pretrained(out)
            story += " The card of MODEL says how it was fitted, and who or what gave its labels."
            describe_model(out, model, task, fresh, {"Fresh": figures}, ["MODEL"], options, story)
    write_json(options.json, figures)
    return Recalibrated(model.cpu().eval(), figures)


def _fresh(examples: Examples, model: Model) -> Examples:
    """Return the photos of one split that the model has not seen: val first, and test last."""
    examples.require_labels()
    seen = set(model.config.fitted_on or ())
    old = {example.group for example in examples if example.short_digest in seen}
    new = examples.with_rows(e for e in examples if e.group not in old and not e.copy_of)
    # An older model does not say what it has seen, and a train split is likely to be that.
    has_fresh_train = model.config.fitted_on is not None and not old
    for name in ("val", "all", *["train"] * has_fresh_train, "test"):
        if fresh := new.split(name):
            if name == "test":
                log.warning("The test split is taken as the fresh photos, so it is a test no more.")
            elif name != "all":
                log.info("The %s split is taken as the fresh photos.", name)
            if repeats := len(examples.split(name)) - len(fresh):
                log.info("Left out %d that repeat what the model was fitted on.", repeats)
            return fresh
    raise ValueError(
        f"{examples.source} has no photos that the model is known not to have learned from; "
        "give new ones in class folders, with no splits"
    )


def _recalibrate(
    model: Model,
    task: Classification,
    fresh: Examples,
    options: RecalibrateOptions,
    runtime: Runtime,
) -> dict[str, Any]:
    known, strangers = split_off_strangers(fresh, task.names)
    names = sorted({example.label for example in strangers})
    if not known:
        raise ValueError(
            f"{fresh.source} has the classes {first_few(names)}, and none of the model's, which "
            f"are {first_few(task.names)}; label the photos with those names"
        )
    if names:
        log.warning("Any answer counts as wrong for these new classes: %s.", first_few(names, 10))
    inputs = inputs_for(model, fresh, runtime, options.cache, frames=options.frames)
    check_outputs(outputs := inputs.outputs(model).values, fresh)
    fresh, index = inputs.grouped().examples, label_indices(task.names)
    groups = torch.tensor(group_numbers(fresh))
    if (number := len(groups.unique())) < len(fresh):
        log.info("The %s are in %s, so they count as fewer.", count(fresh), plural(number, "group"))
    labels = torch.tensor([index.get(example.label, -1) for example in fresh])
    known = fresh.take((labels >= 0).nonzero()[:, 0].tolist())  # now in their groups
    before = model.config.temperature
    task.set_confidence(model, outputs[labels >= 0], known)
    task = task.changed(novelty_threshold=model.config.novelty_threshold)
    outputs, blank = outputs * before / model.config.temperature, task.blank(inputs)
    if options.accuracy is not None:
        passes = ~task.is_unknown(outputs, blank)
        probabilities, guesses = outputs[passes].softmax(1).max(1)
        model.config.min_probability = least_probability(
            probabilities, guesses == labels[passes], groups[passes], options.accuracy, len(fresh)
        )
    if len(known) < FEWEST:
        raise ValueError(
            f"it takes {FEWEST} fresh photos of the model's classes, and about 100 do well; "
            f"label {FEWEST - len(known)} more at least"
        )
    task, config = task.for_model(model), model.config
    score = task.score(outputs[labels >= 0], known)
    return {
        **{key: score.figures[key] for key in ("top1", "interval", "calibration_error")},
        "photos": len(fresh),
        "temperature": config.temperature,
        "novelty_threshold": config.novelty_threshold,
        "accuracy": options.accuracy,
        "min_probability": config.min_probability,
        **answer_figures(fresh, task.predictions(outputs, blank=blank)),
    }


def _story(figures: dict[str, Any], fresh: Examples) -> str:
    story = (
        f"The probabilities and the novelty threshold are set from {count(fresh)}, on which top-1 "
        f"is {figures['top1']:.1f}."
    )
    if figures["accuracy"] is None:
        return story
    return (
        f"{story} From a probability of {figures['min_probability']:.3f}, about "
        f"{figures['answered']:.0f}% of such photos get an answer. With 95% confidence, at least "
        f"{100 * figures['accuracy']:g}% of those answers are right."
    )
