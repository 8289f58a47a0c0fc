"""What `fit`, `compare` and `train` do before the work: read the data, and check the model."""

import logging
import os
import warnings
from collections.abc import Sequence
from statistics import median_low
from typing import Any

import torch

from ..backbones.trace import dry_run
from ..data.examples import Example, Examples, clean_name, first_few
from ..data.inputs import Inputs
from ..data.knowledge import read_class_embeddings
from ..data.listing import is_stored
from ..data.reading import read_data
from ..models.build import build_head
from ..models.model import Model
from ..models.objective import MissingTargetError, Objective
from ..options.shared import ModelOptions
from ..runtime import Runtime
from ..spec import registry
from ..spec.errors import suggest
from ..spec.parser import Term, parse
from ..tasks.task import Task

log = logging.getLogger("fgblocks")


def read_examples(
    options: Any,
    multi_image: bool | None,
    model: Model | None,
    specs: Sequence[Any] = (),
    guesses: bool = False,
) -> Examples:
    """Read `options.data` as the other options say. `model` is one that exists already."""
    for_head = not model.pretrained_cfg if model else any(map(is_head, specs))
    return read_data(
        options.data,
        multi_image=False if for_head else multi_image,
        for_head=for_head,
        columns=options.columns,
        layout=options.layout,
        images=options.images,
        sequence=getattr(options, "tolerance", None) is not None,
        groups=options.groups,
        crop_to_box=options.crop_to_box,
        model=model,
        guesses=guesses,
        cache=getattr(options, "cache", None),
    )


def first_term(spec: str) -> Term:
    """Return the backbone or the block that first reads the input."""
    term = parse(spec)[0]
    while term.chains:
        term = term.chains[0][0]
    return term


def is_head(spec: str) -> bool:
    name = first_term(spec).name
    return any(name in (entry.name, entry.qualified) for entry in registry.entries())


def head_for(spec: str, examples: Sequence[Example], names: Sequence[str] | None) -> Model | None:
    """Build `spec` as a head alone, if the examples are features and not its backbone's input."""
    if examples and examples[0].shape and is_head(spec):
        shape = [median_low(sides) for sides in zip(*(e.shape for e in examples), strict=True)]
        return build_head(spec, shape, class_names=names)
    if examples and is_stored(path := examples[0].path):
        hint = suggest(first_term(spec).name, [entry.name for entry in registry.entries()])
        raise ValueError(f"{path} holds features, so {spec!r} must be a head alone.{hint}")
    return None


def make_inputs(
    examples: Examples,
    model: Model,
    task: Task,
    options: ModelOptions,
    runtime: Runtime,
    mirror: bool,
) -> Inputs:
    return Inputs.of(
        examples,
        model,
        runtime,
        targets=task.targets,
        seed=options.seed,
        mirror=mirror,
        frames=options.frames,
    )


def chosen_mirror(options: ModelOptions, task: Task, saved: Model | None) -> bool | None:
    """Return the user's setting, else the saved model's, else the task's. None is still open."""
    for setting in (options.mirror, saved and saved.config.mirror):
        if setting is not None:
            return bool(setting)
    return None if task.mirror else False


def note_dropped_classes(saved: Model | None, task: Task) -> None:
    known = (saved and saved.class_names) or ()
    if task.names and (dropped := [name for name in known if clean_name(name) not in task.names]):
        log.warning(
            "The data has no photo of %d of the model's %d classes, so the new model will never "
            "name them: %s. To keep them, give their photos as well.",
            *(len(dropped), len(known), first_few(dropped, 10)),
        )


def check_gives_vector(model: Model) -> None:
    if model.output_kind not in ("vector", "scores"):
        raise ValueError(f"{model.spec!r} gives a {model.output_kind}; add a pool, such as +gem+l2")


@torch.no_grad()
def check_targets(model: Model, inputs: Inputs) -> None:
    """Try the blocks' losses on one example, so that a missing target fails before the work."""
    if not any(step.has_loss and step.gives.kind != "scores" for _, step in model.blocks()):
        return
    batch = next(inputs.with_cache(None).take([0]).load(model, [[(0, 0)]]))
    with warnings.catch_warnings(action="ignore"), dry_run(inputs.runtime.place(model)):
        objective = Objective(model, lambda output, _: output.sum())
        try:
            objective(batch["input"], batch, batch.get("mask"))
        except MissingTargetError as error:
            raise ValueError(
                f"{error.asker} needs a {error.key} for every example, which the data does not "
                "give. A table gives boxes in the columns x, y, width and height"
            ) from None


def class_resources(
    options: ModelOptions, task: Task, examples: Examples, spec: str
) -> dict[str, Any]:
    """Return the class embeddings for the calibration of `spec`, with the files among them read."""
    names = task.names or sorted({example.label for example in examples} - {""})
    tables = [
        read_class_embeddings(str(table), names, first_term(spec).name)
        if isinstance(table, str | os.PathLike)
        else table
        for table in options.class_embeddings
    ]
    return {"class_embeddings": tables} if tables else {}


def check_keeps_its_own(model: Model, options: ModelOptions) -> None:
    if options.weights or options.size not in (None, model.config.input_shape[1:]):
        raise ValueError(
            "--weights and --input-size are for a spec; a model that is already built keeps its own"
        )
