"""NetVLAD checkpoints of other projects, as whole models that give the same descriptors."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .build import build_model
from .load import difference
from .model import Model


@dataclass(frozen=True)
class _Layout:
    backbone: str
    assignment: str
    centres: str
    whitening: str | None
    # hloc stores centres as (D, K), flattens as d·K + k, and takes 0-255 minus a mean.
    hloc: bool = False


_LAYOUTS = {
    "pytorch-NetVlad or Patch-NetVLAD": _Layout("encoder", "pool.conv", "pool.centroids", "WPCA.0"),
    "deep-visual-geo-localization-benchmark": _Layout(
        "backbone", "aggregation.conv", "aggregation.centroids", None
    ),
    "hloc": _Layout("backbone", "netvlad.score_proj", "netvlad.centers", "whiten", hloc=True),
}
_RESNET_CHILDREN = {"0": "conv1", "1": "bn1", **{str(i + 3): f"layer{i}" for i in range(1, 5)}}
# By the blocks in layer2 and layer3, and whether they are bottlenecks.
_RESNETS = {
    (2, 2, False): "resnet18",
    (4, 6, False): "resnet34",
    (4, 6, True): "resnet50",
    (4, 23, True): "resnet101",
    (8, 36, True): "resnet152",
}
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def import_netvlad(
    path: str | PathLike[str],
    *,
    input_size: int | tuple[int, int] = (480, 640),
    pixel_mean: Sequence[float] | None = None,
) -> Model:
    """Open a checkpoint of pytorch-NetVlad, Patch-NetVLAD, the geo-localization benchmark or hloc.

    Args:
        path: The checkpoint. Only tensors, plain values and NumPy scalars are unpickled.
        input_size: The size that the model's preprocessing resizes to.
        pixel_mean: For hloc, whose module state lacks it: `model.preprocess["mean"]`, in 0-255.
    """
    state = _read(path)
    layout = next((each for each in _LAYOUTS.values() if each.centres in state), None)
    if layout is None:
        raise ValueError(
            f"{path} has an unknown layout, with keys such as {', '.join(list(state)[-4:])}. "
            f"Known are: {'; '.join(_LAYOUTS)}."
        )
    preprocessing = _preprocessing(layout, pixel_mean)
    backbone, weights = _backbone(state, layout.backbone)
    head, head_weights = _head(state, layout)
    if state:
        raise ValueError(f"{path} has keys that its layout does not explain: {', '.join(state)}")
    with torch.random.fork_rng(devices=[]):
        model = build_model(f"{backbone}+{head}", input_size=input_size)
    expected = model.state_dict()
    # Checkpoints of old PyTorch lack these counters, which inference never reads.
    counters = {key: value for key, value in expected.items() if key.endswith("batches_tracked")}
    weights = counters | weights | head_weights
    if found := difference(expected, weights):
        raise ValueError(f"{path} does not fit {model.spec}: {found}")
    model.load_state_dict(weights)
    assert model.recipe.preprocessing is not None
    model.recipe.preprocessing |= preprocessing
    model.recipe.calibrated = [name for name, _, _ in model.blocks()]
    return model.eval()


def _read(path: str | PathLike[str]) -> dict[str, Tensor]:
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowed):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = (
            f"holds a {refused[1]}, which is not unpickled"
            if refused
            else "is truncated or no checkpoint"
        )
        raise ValueError(f"{path} {cause}. Save its state dict alone, with torch.save.") from error
    for container in ("state_dict", "model_state_dict"):
        if isinstance(content, Mapping) and container in content:
            content = content[container]
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} has an unknown layout: it holds no state dict")
    return {re.sub(r"\b(module|_orig_mod)\.", "", str(key)): v for key, v in content.items()}


def _backbone(state: dict[str, Tensor], prefix: str) -> tuple[str, dict[str, Tensor]]:
    """Take the backbone's weights out of `state`; give its spec and the weights under our keys."""
    keys = [key for key in state if re.match(rf"{prefix}\.\d+\.", key)]
    own = {key.removeprefix(f"{prefix}."): state.pop(key) for key in keys}
    children = {key.partition(".")[0] for key in own}
    names = {child: f"features.{child}" for child in children}
    blocks = [len({key.split(".")[1] for key in own if key[:2] == f"{i}."}) for i in (5, 6)]
    resnet = _RESNETS.get((blocks[0], blocks[1], "4.0.conv3.weight" in own))
    if "1.running_mean" in own and resnet:
        spec = f"torchvision:{resnet}(stage=layer{4 if '7' in children else 3})"
        names |= _RESNET_CHILDREN
    elif "28" in children:
        spec = "torchvision:vgg16(stage=features.28)"
    elif children == {"0", "3", "6", "8", "10"}:
        spec = "torchvision:alexnet(stage=features.10)"
    else:
        raise ValueError(
            f"the keys under {prefix!r} are those of no VGG-16, AlexNet or ResNet cut at its "
            f"usual place: {', '.join(keys[-4:]) or 'there are none'}"
        )
    renamed = {}
    for key, value in own.items():
        child, _, rest = key.partition(".")
        renamed[f"steps.backbone.net.{names[child]}.{rest}"] = value
    return spec, renamed


def _head(state: dict[str, Tensor], layout: _Layout) -> tuple[str, dict[str, Tensor]]:
    """Take the pool's and the whitening's weights out of `state`."""

    def take(key: str) -> Tensor:
        if key not in state:
            raise ValueError(f"the checkpoint lacks the key {key}")
        return state.pop(key)

    centres = take(layout.centres).T if layout.hloc else take(layout.centres)
    weights = {
        "netvlad.centroids": centres,
        "netvlad.assign.weight": take(f"{layout.assignment}.weight").flatten(1),
    }
    if bias := f"{layout.assignment}.bias" in state:
        weights["netvlad.assign.bias"] = take(f"{layout.assignment}.bias")
    spec = f"fgblocks:netvlad(clusters={len(centres)},bias={str(bias).lower()},eps=1e-12"
    if f"{layout.whitening}.weight" in state:
        weights["whiten.weight"] = matrix = take(f"{layout.whitening}.weight").flatten(1)
        weights["whiten.bias"] = take(f"{layout.whitening}.bias")
        after = f"+fgblocks:whiten(dim={len(matrix)})"
    else:
        after = ""
    spec += ",order=dk)" if layout.hloc else ")"
    return spec + after, {f"steps.{key}": value for key, value in weights.items()}


def _preprocessing(layout: _Layout, pixel_mean: Sequence[float] | None) -> dict[str, Any]:
    resizing = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
    if not layout.hloc:
        if pixel_mean is not None:
            raise ValueError("pixel_mean is for hloc's layout; this one takes ImageNet statistics")
        return resizing | _IMAGENET
    if pixel_mean is None or len(pixel_mean) != 3:
        raise ValueError(
            "hloc keeps its mean pixel outside the module state, so pass its three values: "
            'pixel_mean=hloc_model.preprocess["mean"]'
        )
    return resizing | {"mean": [float(value) / 255 for value in pixel_mean], "std": [1 / 255] * 3}
