"""Make the splits that the data does not bring. No group is ever divided by a split."""

import logging
from dataclasses import replace

from ..data.examples import UNLABELLED, Example, Examples, count
from ..data.inputs import Inputs
from .classification import Classification
from .task import Task

log = logging.getLogger("fgblocks")

TEST_SHARE = 0.2
LARGE_VAL = 50  # photos, which are enough to calibrate a classifier
FAR = 1e9  # frames


def split(task: Task, examples: Examples, *, needs_test: bool, val_share: float) -> Examples:
    """Return the rows of train, val and test, in that order. Missing ones come out of train."""
    train, val, test = _training(examples), examples.split("val"), examples.split("test")
    if needs_test and not test:
        log.info("No test split: scoring on %s.", "val" if val else "a fifth of the photos")
        train, test = (train, val) if val else _hold_out(task, train, TEST_SHARE, "testing")
        val = val.take([])
    asked = [example for example in val if example.role != "database"]
    if val_share and asked and all(example.copy_of for example in asked):
        log.warning("The val split only copies training photos, so it is left out.")
        val = val.take([])
    if val_share and not val:
        train, val = _hold_out(task, train, val_share, "validation")
    parts = {"train": train, "val": val, "test": test}
    return examples.with_rows(
        row for name, part in parts.items() for row in part.changed(split=name)
    )


def with_found_groups(inputs: Inputs) -> Examples:
    """Return the examples with look-alikes among the training ones grouped, ready to be split."""
    train = inputs.split("train", "all").grouped().examples
    return inputs.examples.with_rows([*train, *inputs.examples.split("val", "test")])


def split_for_fitting(task: Task, examples: Examples, guesses: bool = False) -> Examples:
    """Name train what `fit` learns from, val what calibrates it, and test what it only scores."""
    unlabelled, val, test = (examples.split(name) for name in (UNLABELLED, "val", "test"))
    train = examples.split("train", "all") if guesses else _training(examples)
    if val and not test:
        log.info("There is no test split, so val is kept out of the fit, to score on.")
    if val and test and examples.is_sequence:  # Each split counts its frames from 0.
        val = val.with_rows(replace(e, position=(e.position[0] + FAR,)) for e in val if e.position)
    if not can_calibrate(task, val):
        val = val.changed(split="train" if test else "test")
    return examples.with_rows([*train.changed(split="train"), *val, *test, *unlabelled])


def can_calibrate(task: Task, val: Examples) -> bool:
    """Whether a val split is large enough to set a classifier's confidence in the folds' place."""
    return isinstance(task, Classification) and sum(not e.copy_of for e in val) >= LARGE_VAL


def is_fitted_on(example: Example) -> bool:
    """Whether blocks may be calibrated on a training example, which queries never are."""
    return example.role in ("", "database")


def describe(task: Task, examples: Examples) -> str:
    """Say the task, how it is scored, and the size of each split."""
    if task.name is None:
        return "Task: none, since there are no labels or positions. The model is an embedder."
    purposes = {"train": "training", "all": "training", "val": "validation", "test": "testing"}
    parts = [(purposes[name], examples.split(name)) for name in examples.splits]
    (purpose, first), *rest = parts or [("", examples)]
    sizes = count(first) + (f" for {purpose}" if rest or purpose == "testing" else "")
    sizes += "".join(f", {len(part):,} for {other}" for other, part in rest)
    classes = f"{len(task.names)} classes: " if task.supervised and task.names else ""
    return f"Task: {task.name}, {task.describe(examples)}. {classes}{sizes}."


def _training(examples: Examples) -> Examples:
    if train := examples.split("train", "all"):
        return train
    if any(example.joins in ("train", "all") for example in examples):
        raise ValueError(
            f"no training photo of {examples.source} has a label. Label some, or give `fit` "
            "--classes or --teacher"
        )
    raise ValueError(f"{examples.source} has no train split, only {', '.join(examples.splits)}")


def _hold_out(
    task: Task, examples: Examples, share: float, purpose: str
) -> tuple[Examples, Examples]:
    """Split by the task's own rule, and leave out what that would leave on both sides."""
    kept, held = task.hold_out(examples, share, purpose)
    groups = {example.group for example in held} - {""}
    apart = kept.with_rows(example for example in kept if example.group not in groups)
    if not apart:
        raise ValueError(
            f"every group has photos among those held out for {purpose}; "
            "give the data its own val and test splits"
        )
    if lost := len(kept) - len(apart):
        log.info("Left out %d photos whose groups are held out for %s.", lost, purpose)
    return apart, held
