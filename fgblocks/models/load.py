"""Open a saved model, and derive a model from another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..spec.parser import parse
from .build import rebuild
from .checkpoint import CONFIG, WEIGHTS, damaged, read_checkpoint
from .model import Model
from .recipe import Recipe


def load_model(source: str | PathLike[str]) -> Model:
    """Open a folder that `save_pretrained` wrote, or `"hf-hub:owner/name[@revision]"`.

    The model is on the CPU and in eval mode. A folder needs no network.
    """
    folder = _download(source) if str(source).startswith("hf-hub:") else Path(source)
    saved = read_checkpoint(folder)
    try:
        model = _unseeded_rebuild(saved.recipe)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if saved.altered == folder / CONFIG:
            raise damaged(saved.altered, str(error)) from error
        raise
    expected = model.state_dict()
    if found := difference(expected, saved.state):
        if saved.altered:
            raise damaged(saved.altered, found)
        versions = {b["distribution"]: b["version"] for b in saved.recipe.blocks.values()}
        raise ValueError(
            f"the weights in {folder} do not fit the installed blocks and backbones: {found}. "
            f"Install the versions that saved them: {versions}"
        )
    if saved.altered:
        raise damaged(saved.altered, "its checksum differs from the saved one")
    _adopt(model, saved.state)
    return model.eval()


def extend_model(model: Model, spec: str) -> Model:
    """A copy of `model` with more blocks at its end, such as `"whiten(dim=256)"`."""
    parse(spec)
    recipe = model.recipe
    longer = replace(
        recipe, spec=f"{recipe.spec}+{spec}", resolved_spec=f"{recipe.resolved_spec}+{spec}"
    )
    return _copy_into(rebuild(longer), model, model.state_dict())


def swap_classes(model: Model, class_names: Sequence[str], class_embeddings: Any) -> Model:
    """A copy of `model` that scores other classes from their embeddings: zero-shot prediction."""
    heads = {path: block for path, block, link in model.blocks() if link.gives.kind == "scores"}
    if not heads or not all(hasattr(head, "set_embeddings") for head in heads.values()):
        raise ValueError(
            f"{model.spec!r} does not score classes by their embeddings; end it in semantic"
        )
    names = list(class_names)
    other = _unseeded_rebuild(replace(model.recipe, num_classes=len(names), class_names=names))
    shapes = {key: value.shape for key, value in other.state_dict().items()}
    _copy_into(other, model, {k: v for k, v in model.state_dict().items() if v.shape == shapes[k]})
    for path, block, _ in other.blocks():
        if path in heads:
            block.set_embeddings(class_embeddings, names)
    other.recipe.calibrated = sorted({*other.recipe.calibrated, *heads})
    return other


def _unseeded_rebuild(recipe: Recipe) -> Model:
    # Its initial weights are all overwritten, so drawing them must not move the caller's stream.
    with torch.random.fork_rng(devices=[]):
        return rebuild(recipe)


def _copy_into(copy: Model, model: Model, state: Mapping[str, Tensor]) -> Model:
    _adopt(copy, state)
    for name, parameter in model.named_parameters():
        copy.get_parameter(name).requires_grad_(parameter.requires_grad)
    device = next((value.device for value in state.values()), None)
    return copy.to(device).train(model.training)


def _adopt(model: Model, state: Mapping[str, Tensor]) -> None:
    """Load `state` in its own precision."""
    dtypes = {value.dtype for value in state.values() if value.is_floating_point()}
    if len(dtypes) == 1:
        model.to(dtypes.pop())  # This also reaches buffers that are not saved.
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in state and tensor.dtype != state[key].dtype:
            tensor.data = tensor.data.to(state[key].dtype)
    model.load_state_dict(state, strict=False)


def difference(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str:
    faults = [f"{key} is missing" for key in expected if key not in found]
    for key, value in found.items():
        if key not in expected:
            faults.append(f"{key} is unexpected")
        elif value.shape != expected[key].shape:
            faults.append(f"{key} has shape {tuple(value.shape)}, not {tuple(expected[key].shape)}")
    return "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")


def _download(source: object) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, revision = str(source).removeprefix("hf-hub:").partition("@")
    folder = Path(hf_hub_download(repository, CONFIG, revision=revision or None)).parent
    # The folder is named after its commit, so both files come from the same one.
    hf_hub_download(repository, WEIGHTS, revision=folder.name)
    return folder
