"""Make one model from another: longer, with other classes, or of some of its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.backbone import has_random_backbone, mark_random
from ..graph.chain import Chain, steps_of
from ..graph.step import Step
from ..spec.parser import parse
from .build import rebuild
from .calibration import calibrate_without_data
from .load import adopt_state
from .model import Model


def extend_model(model: Model, spec: str) -> Model:
    """Return a copy of `model` with more blocks at its end, such as `"whiten(dim=256)"`."""
    first = parse(spec)[0]
    if model.output_kind == "scores":
        raise first.error(
            "Scores end a chain. Make the model an embedder first: model.reset_classifier(0)"
        )
    config = model.config
    longer = replace(
        config, spec=f"{config.spec}+{spec}", resolved_spec=f"{config.resolved_spec}+{spec}"
    )
    return _copy_into(rebuild(longer), model, model.state_dict())


def swap_classes(model: Model, class_names: Sequence[str], class_embeddings: Any) -> Model:
    """A copy of `model` that scores other classes from their embeddings: zero-shot prediction."""
    names = list(class_names)
    scorers = [path for path, step in model.blocks() if step.gives.kind == "scores"]
    refusal = f"{model.spec!r} does not score classes by their embeddings; end it in semantic"
    if not scorers:
        raise ValueError(refusal)
    config = replace(
        model.config,
        num_classes=len(names),
        class_names=names,
        novelty_threshold=None,
        min_probability=None,
        taxonomy=None,
    )
    with torch.random.fork_rng(devices=[]):
        other = rebuild(config)
    shapes = {key: value.shape for key, value in other.state_dict().items()}
    _copy_into(other, model, {k: v for k, v in model.state_dict().items() if v.shape == shapes[k]})
    if calibrate_without_data(other, {"class_embeddings": class_embeddings}, scorers) != scorers:
        raise ValueError(refusal)
    return other


def of_steps(model: Model, steps: Sequence[Step]) -> Model:
    """Return a model of some of `model`'s own modules, so that fitting it fits them."""
    temperature = model.config.temperature if steps[-1].gives.kind == "scores" else 1.0
    config = replace(model.config, temperature=temperature)  # It shares the list `calibrated`.
    if (takes := steps[0].takes).kind == "vector":
        config = replace(config, input_kind=takes.kind, input_shape=list(takes.shape))
    return Model(Chain(steps), config)


def body_and_tail(model: Model) -> tuple[Model, Model | None]:
    """Split off the steps at the end that take a vector."""
    steps = steps_of(model.steps)
    if (steps[0].takes.kind, steps[0].gives.kind) == ("vector", "scores"):  # A lone classifier.
        steps.insert(0, replace(steps[0], name="input", module=nn.Identity(), gives=steps[0].takes))
    split = len(steps)
    while split > 1 and steps[split - 1].takes.kind == "vector":
        split -= 1
    return of_steps(model, steps[:split]), of_steps(model, steps[split:]) if steps[split:] else None


def _copy_into(copy: Model, model: Model, state: Mapping[str, Tensor]) -> Model:
    adopt_state(copy, state)
    copy.config.random_backbone = has_random_backbone(model)
    mark_random(copy, copy.config.random_backbone)
    for name, parameter in model.named_parameters():
        copy.get_parameter(name).requires_grad_(parameter.requires_grad)
    device = next((value.device for value in state.values()), None)
    return copy.to(device).train(model.training)
