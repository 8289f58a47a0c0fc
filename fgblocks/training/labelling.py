"""Close the loop of labelling: which examples to look at next, and a table to correct them in."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..data.examples import Example, Examples, key_of
from ..data.inputs import Inputs
from ..files import File, shareable, write_csv
from ..models.model import Model
from ..tasks.novelty import OpenSetTask
from ..tasks.score import Row
from ..tasks.task import Task, check_outputs


class Outputs:
    """A model's output for any example of `inputs`: one that was noted, or else a new one."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self._noted: list[tuple[Sequence[Example], Tensor]] = []

    def note(self, examples: Sequence[Example], outputs: Tensor) -> None:
        self._noted.append((examples, outputs))

    def of(self, examples: Sequence[Example]) -> Tensor:
        keys = [example.key for example in examples]
        missing = set(keys).difference(e.key for noted, _ in self._noted for e in noted)
        if rest := self.inputs.where(lambda example: example.key in missing):
            check_outputs(outputs := rest.outputs(self.model).values, rest.examples)
            self.note(rest.examples, outputs)
        rows = {e.key: row for pair in self._noted for e, row in zip(*pair, strict=True)}
        return torch.stack([rows[key] for key in keys])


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
    ordered = sorted(examples, key=lambda e: place.get(e.key, len(place)))
    column = "labels" if examples.several_labels else "label"
    has_splits = any((e.joins or e.split) != "all" for e in examples)
    has_groups = examples.grouping in ("column", "folders")

    def spelled(name: File) -> str:
        return shareable(name, Path(path).parent) if Path(name).is_absolute() else str(name)

    def rows(example: Example, guess: Row) -> Iterator[Row]:
        split = (example.joins or example.split).replace("all", "train")
        row = {
            column: example.label,
            "guess": guess["label"] if column == "label" else ";".join(guess["labels"]),
            "probability": guess["top"][0]["probability"],
            "novelty": guess["novelty"],
            "suspect": bool(example.label) and example.key in place,
        }
        row |= {"split": split} if has_splits else {}
        row |= {"group": spelled(example.group)} if has_groups else {}
        row |= {"set": spelled(example.path)} if example.members else {}
        for member in example.members or [example]:
            box = {"box": member.box} if member.box else {}
            yield {"path": shareable(member.path, Path(path).parent), **row, **box}

    guesses = task.predictions(outputs.of(ordered))
    write_csv(path, [row for pair in zip(ordered, guesses, strict=True) for row in rows(*pair)])
