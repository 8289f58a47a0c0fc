"""Set up a run of `train`: its model, its recipe and its splits, afresh or from a checkpoint."""

import copy
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..data.cache import FeatureCache
from ..data.examples import Examples, group_numbers
from ..data.inputs import Inputs
from ..data.views import adapted_to_pixels, note_boxes
from ..models.build import build_model, is_multi_image
from ..models.calibration import calibratable, check_resources, uncalibrated
from ..models.extractor import Extractor
from ..models.load import load_model
from ..models.model import Model
from ..options.commands import TrainOptions
from ..photos.preprocessing import with_resize
from ..runtime import Runtime
from ..tasks import splitting
from ..tasks.classification import Classification
from ..tasks.registry import choose_task
from ..tasks.task import Task
from . import preparing, resume
from .closed_form import EXAMPLES_FOR_VECTORS, ClosedForm
from .framing import should_squash
from .recipe import Recipe, default_recipe, read_recipe, resolve_recipe
from .run import Run

log = logging.getLogger("fgblocks")


def open_source(source: Any) -> Model | str:
    """Return the model that `source` is or holds, or else the spec from which to build one."""
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"train needs a spec, a saved model's folder or a Model, got {type(source).__name__}; "
            "register_backbone gives a network of your own a name for specs"
        )
    # A backbone from the Hub is followed by a head, and a saved model is not.
    is_spec = isinstance(source, str) and ("+" in source or not source.startswith("hf-hub:"))
    return str(source) if is_spec and not os.path.isdir(source) else load_model(source)


def set_up(
    source: Model | str, options: TrainOptions, runtime: Runtime, saved: dict[str, Any] | None
) -> tuple[Run, dict[str, Any]]:
    """Return a run that has not started, and what a checkpoint needs to split the photos alike."""
    given = source if isinstance(source, Model) else None
    multi_image = given.config.input_kind == "images" if given else is_multi_image(str(source))
    examples = preparing.read_examples(options, multi_image, given, [source])
    task = choose_task(examples, options.task, given, options.match_radius)
    task = task.with_options(balance=options.balance, taxonomy=options.taxonomy, loss=options.loss)
    task = task.for_data(examples)
    preparing.note_dropped_classes(given, task)
    if saved:
        model, paths = resume.unpack(saved), saved["fitted"]
    else:
        if given and options.out is not None:
            resume.check_saves(given)
        runtime.seed(options.seed)
        with runtime.first_process_first():
            model, paths = _initial_model(source, task, options, examples)
    task = task.for_model(model)
    recipe = read_recipe(saved["recipe"]) if saved else _recipe(options, model, task)
    frozen = [name for name, weights in model.named_parameters() if not weights.requires_grad]
    frozen, one_sided = (saved["frozen"], saved["one_sided"]) if saved else (frozen, None)
    # The start forgets what the classifier was fitted on only if it fits that again.
    fitted_on = model.config.fitted_on if recipe.start != "fitted" else None
    seen = saved["seen"] if saved else [*(model.config.tuned_on or ()), *(fitted_on or ())]
    resources = preparing.class_resources(options, task, examples, model.spec)
    # Workers hold a copy of the examples, so they start only once those are split.
    threads = replace(runtime, workers=0)
    inputs = preparing.make_inputs(
        examples, model, task, options, threads, recipe.augment.mirror is not False
    )
    if not saved:
        _check(inputs, recipe, resources)
        model.config.mirror = model.config.mirror if options.mirror is None else options.mirror
    if not (saved or given or options.resize):
        inputs = _cropped_or_squashed(inputs, task, options)
    if options.cache is not None:
        prefix = Extractor.before(model, recipe.unfreeze)
        inputs = inputs.with_cache(FeatureCache(prefix, threads, Path(options.cache)))
    elif len(examples) <= EXAMPLES_FOR_VECTORS:  # Finding groups and the start share one pass.
        inputs = inputs.with_frozen_backbone(model)

    large_val = splitting.can_calibrate(task, examples.split("val"))
    if saved:
        examples = resume.as_it_was_split(examples, saved)
    elif "val" not in examples.splits and recipe.needs_validation:
        examples = splitting.with_found_groups(inputs)
    groups = torch.tensor(group_numbers(examples.split("train", "all")))
    examples = _split(task, examples, recipe, set(seen))
    log.info("%s", splitting.describe(task, examples))
    inputs = replace(inputs.with_examples(examples), runtime=runtime)
    fitter = ClosedForm(task, options.seed, resources, paths)
    run = Run(model, inputs, recipe, fitter, frozen, one_sided, large_val)
    return run, {"groups": groups, "seen": seen}


def _recipe(options: TrainOptions, model: Model, task: Task) -> Recipe:
    default = default_recipe(options, model, task)
    if options.recipe is None:
        log.info("Following the recipe %s; --recipe names another.", default)
    recipe = resolve_recipe(options, default, model, task)
    if not recipe.phase:
        raise ValueError(
            f"the head of {model.spec!r} has no weights to train; add a block that has some, "
            "such as linear, or fine-tune the backbone"
        )
    if options.cache is not None and (
        recipe.update_statistics or not (recipe.unfreeze and recipe.augment.views)
    ):
        raise ValueError(
            "--cache stores what the frozen blocks give, so it needs --unfreeze, as in "
            "--unfreeze 2, and cannot go with --update-statistics or a recipe's views = 0"
        )
    return recipe


def _split(task: Task, examples: Examples, recipe: Recipe, seen: set[str]) -> Examples:
    """Split the examples, so that the model has learned from none of those that validate it."""
    share = task.val_share if recipe.needs_validation else 0
    parts = splitting.split(task, examples, needs_test=False, val_share=share)
    old = {e.group or e.digest for e in examples if e.digest and e.short_digest in seen}
    val = parts.split("val")
    if len(new := [e for e in val if (e.group or e.digest) not in old]) == len(val):
        return parts
    train = parts.split("train")
    if isinstance(task, Classification) and "val" not in examples.splits:
        both = parts.split("train", "val")
        fresh = both.with_rows(e for e in both if (e.group or e.digest) not in old)
        with suppress(ValueError):  # There are too few to choose among.
            new = list(task.hold_out(fresh, len(val) / max(1, len(fresh)), "validation")[1])
        held = {e.group or e.digest for e in new}
        train = both.with_rows(e for e in both if (e.group or e.digest) not in held)
    if not new and recipe.needs_validation:
        raise ValueError(
            "this model has learned from the photos that would validate it; give the data a val "
            'split of new photos, or use a recipe with keep = "last", such as finetune'
        )
    log.info("Only photos that the model has not learned from will validate it.")
    val = val.with_rows(new).changed(split="val")
    return parts.with_rows([*train.changed(split="train"), *val, *parts.split("test")])


def _initial_model(
    source: Model | str, task: Task, options: TrainOptions, examples: Examples
) -> tuple[Model, list[str]]:
    """Return the model to train, and the paths of its steps that are fitted in closed form."""
    if isinstance(source, Model):
        preparing.check_keeps_its_own(source, options)
        model = copy.deepcopy(source)
        if preprocessing := model.config.preprocessing:
            model.config.preprocessing = with_resize(preprocessing, options.resize)
        model.config.forget_confidence()
        task.adapt(model)
        # Whatever it was fitted on may include the photos that are about to validate it.
        scorers = [
            path
            for path, step in model.blocks()
            if step.gives.kind == "scores"
            and not getattr(step.module, "needs_training", False)
            and all(weights.requires_grad for weights in step.module.parameters())
        ]
        wanted = {*uncalibrated(model), *scorers}
    else:
        training = examples.split("train", "all")
        model = preparing.head_for(source, training, task.class_names) or build_model(
            source,
            class_names=task.class_names,
            pretrained=options.pretrained,
            input_size=options.input_size,
            in_chans=options.in_chans,
            resize=options.resize,
            weights=options.weights,
        )
        if config := model.config.preprocessing:
            model.config.preprocessing = adapted_to_pixels(config, training)
        wanted = {path for path, _ in calibratable(model)}
    preparing.check_gives_vector(model)
    return model, [path for path, _ in calibratable(model) if path in wanted]


def _cropped_or_squashed(inputs: Inputs, task: Task, options: TrainOptions) -> Inputs:
    """Let the training photos choose how a new model resizes them."""
    model, train = inputs.model, inputs.split("train", "all").where(splitting.is_fitted_on)
    if not should_squash(task, model, train.with_frozen_backbone(model), options.seed):
        return inputs
    model.config.preprocessing = with_resize(model.config.preprocessing or {}, "squash")
    mirror = inputs.views.mirror
    return preparing.make_inputs(inputs.examples, model, task, options, inputs.runtime, mirror)


def _check(inputs: Inputs, recipe: Recipe, resources: dict[str, Any]) -> None:
    """Refuse, before the work, what would fail in the middle of it."""
    model = inputs.model
    model.freeze_backbone(False, last_blocks=recipe.unfreeze or None)
    check_resources(model, resources)
    preparing.check_targets(model, inputs)
    note_boxes(inputs.examples, model)
