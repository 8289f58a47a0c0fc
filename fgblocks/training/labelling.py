"""Close the loop of labelling: which examples to look at next, and a table to correct them in."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.examples import UNLABELLED, Example, Examples
from ..data.inputs import Inputs
from ..files import File, shareable, write_csv
from ..models.model import Model
from ..tasks.novelty import OpenSetTask
from ..tasks.score import Row
from ..tasks.task import Task, check_outputs

Outputs = dict[Any, Tensor]  # by the key of an example


def key_of(record: Mapping[str, Any]) -> tuple[Any, ...]:
    return record["path"], *record.get("box", ())


def by_key(examples: Sequence[Example], outputs: Tensor) -> Outputs:
    return {key_of(e.record()): row for e, row in zip(examples, outputs, strict=True)}


def with_the_rest(known: Outputs, model: Model, inputs: Inputs) -> Outputs:
    """Add to the `known` outputs those of `model` for the other examples of `inputs`."""
    if not (rest := inputs.where(lambda example: key_of(example.record()) not in known)):
        return known
    check_outputs(outputs := rest.outputs(model).values, rest.examples)
    return known | by_key(rest.examples, outputs)


def to_label(task: Task, examples: Examples, outputs: Outputs) -> list[Row]:
    """List the unlabelled examples with their predictions, the most useful to label first."""
    unlabelled = examples.split(UNLABELLED)
    return task.to_label(_stacked(unlabelled, outputs), unlabelled) if unlabelled else []


def check_table(task: Task, examples: Examples) -> None:
    """Refuse, before the work, a table that could not be written."""
    if not isinstance(task, OpenSetTask):
        raise ValueError(f"--csv lists labels to correct, which the task {task.name} does not give")
    if any(member.item for example in examples for member in example.members or [example]):
        raise ValueError("--csv lists files, but this data is in memory; read `to_label` instead")


def write_table(
    path: File,
    task: Task,
    examples: Examples,
    outputs: Outputs,
    unlabelled: Sequence[Row],
    suspects: Sequence[Row],
) -> None:
    """Write every row as `fit` reads it: those to label, then the suspects, then the others."""
    place = {key_of(record): n for n, record in enumerate([*unlabelled, *suspects])}
    ordered = sorted(examples, key=lambda e: place.get(key_of(e.record()), len(place)))
    column = "labels" if examples.several_labels else "label"
    has_splits = any((e.joins or e.split) != "all" for e in examples)
    # A group that nobody named goes by the path of one of its photos.
    unnamed = {str(member.path) for example in examples for member in (example, *example.members)}

    def rows(example: Example, guess: Row) -> Iterator[Row]:
        split = (example.joins or example.split).replace("all", "train")
        row = {
            column: example.label,
            "guess": guess["label"] if column == "label" else ";".join(guess["labels"]),
            "probability": guess["top"][0]["probability"],
            "novelty": guess["novelty"],
            "suspect": bool(example.label) and key_of(example.record()) in place,
        }
        row |= {"split": split} if has_splits else {}
        row |= {} if example.group in unnamed else {"group": _hidden(example.group)}
        row |= {"set": _hidden(example.path)} if example.members else {}
        for member in example.members or [example]:
            box = {"box": member.box} if member.box else {}
            yield {"path": shareable(member.path, Path(path).parent), **row, **box}

    def _hidden(name: File) -> str:
        return shareable(name, Path(path).parent) if Path(name).is_absolute() else str(name)

    guesses = task.predictions(_stacked(ordered, outputs))
    write_csv(path, [row for pair in zip(ordered, guesses, strict=True) for row in rows(*pair)])


def _stacked(examples: Sequence[Example], outputs: Outputs) -> Tensor:
    return torch.stack([outputs[key_of(example.record())] for example in examples])
