"""The authors' checkpoints in terms of our blocks. Every size is read from a shape."""

import math
from dataclasses import replace

from torch import Tensor

from fgblocks import Imported

from . import dinov2

State = dict[str, Tensor]
Size = tuple[int, int] | None

_EPS = "eps=1e-12"  # The floor of the authors' norms.
_DINOV2_SIZE = (322, 322)
# Our names for the layers, and theirs.
_SALAD_CLUSTERS = {
    "features.hidden": "cluster_features.0",
    "features.out": "cluster_features.3",
    "scores.hidden": "score.0",
    "scores.out": "score.3",
}
_SALAD_TOKEN = {"perceptron.hidden": "token_features.0", "perceptron.out": "token_features.2"}
_BOQ_BLOCK = {
    "encoder": "encoder",
    "self_attention": "self_attn",
    "query_norm": "norm_q",
    "cross_attention": "cross_attn",
    "output_norm": "norm_out",
}
_MIXER = {"norm": "mix.0", "hidden": "mix.1", "out": "mix.3"}


def salad(state: State, input_size: Size) -> Imported | None:
    """SALAD on DINOv2."""
    if "aggregator.score.0.weight" not in state:
        return None
    return _salad(state, input_size, "aggregator")


def megaloc(state: State, input_size: Size) -> Imported | None:
    """MegaLoc: SALAD on DINOv2, then a linear layer."""
    if "aggregator.agg.score.0.weight" not in state:
        return None
    start, linear = _salad(state, input_size, "aggregator.agg"), "aggregator.linear"
    width = len(state[f"{linear}.weight"])
    return replace(
        start,
        head=f"{start.head}+fgblocks:linear(dim={width})+fgblocks:l2({_EPS})",
        head_weights={**start.head_weights, **_layer(state, linear, "linear")},
    )


def _salad(state: State, input_size: Size, at: str) -> Imported:
    size = input_size or _DINOV2_SIZE
    backbone, backbone_weights = dinov2.as_timm(_dinov2_weights(state), size)
    clusters, hidden = state[f"{at}.score.3.weight"].shape[:2]
    features, token = (
        len(state[f"{at}.{name}.weight"]) for name in ("cluster_features.3", "token_features.2")
    )
    state.pop(f"{at}.dust_bin", None)  # It cancels in the first normalisation.
    weights: State = {}
    for step, layers in (
        ("concat.branch1.salad_token", _SALAD_TOKEN),
        ("concat.branch2.salad_clusters", _SALAD_CLUSTERS),
    ):
        for ours, theirs in layers.items():
            weights |= _layer(state, f"{at}.{theirs}", f"{step}.{ours}")
    options = f"clusters={clusters},features={features},token={token},hidden={hidden}"
    return Imported(
        backbone=backbone,
        backbone_weights=backbone_weights,
        head=f"fgblocks-places:salad({options},{_EPS})",
        head_weights=weights,
        input_size=size,
    )


def boq(state: State, input_size: Size) -> Imported | None:
    """BoQ on DINOv2 or on a ResNet."""
    if "aggregator.boqs.0.queries" not in state:
        return None
    if dino := _dinov2_weights(state):
        size = input_size or _DINOV2_SIZE
        backbone, backbone_weights = dinov2.as_timm(dino, size, final_norm=False)
    else:
        size = input_size or (384, 384)
        backbone, backbone_weights = None, _take(state, "backbone.net.")
    queries, width = state["aggregator.boqs.0.queries"].shape[1:]
    rows, blocks = len(state["aggregator.fc.weight"]), _count(state, "aggregator.boqs.")
    weights = _take(state, "aggregator.proj_c.", "boq.project.")
    weights |= _layer(state, "aggregator.norm_input", "boq.norm")
    weights |= _layer(state, "aggregator.fc", "boq.rows")
    for i in range(blocks):
        weights[f"boq.blocks.{i}.queries"] = state.pop(f"aggregator.boqs.{i}.queries").squeeze(0)
        for ours, theirs in _BOQ_BLOCK.items():
            weights |= _take(state, f"aggregator.boqs.{i}.{theirs}.", f"boq.blocks.{i}.{ours}.")
    options = f"width={width},queries={queries},blocks={blocks},rows={rows}"
    return Imported(
        backbone=backbone,
        backbone_weights=backbone_weights,
        head=f"fgblocks-places:boq({options},{_EPS})",
        head_weights=weights,
        input_size=size,
        preprocessing={"interpolation": "bicubic"},
    )


def mixvpr(state: State, input_size: Size) -> Imported | None:
    """MixVPR on a ResNet."""
    if "aggregator.row_proj.weight" not in state:
        return None
    rows, positions = state["aggregator.row_proj.weight"].shape
    stride = 32 if _count(state, "backbone.model.layer4.") else 16
    side = math.isqrt(positions) * stride
    size = input_size or (side, side)
    if math.ceil(size[0] / stride) * math.ceil(size[1] / stride) != positions:
        raise ValueError(
            f"MixVPR is bound to its grid, here of {positions} positions {stride} pixels apart, "
            f"which {size[0]}x{size[1]} does not give. Pass the input size that it was trained at"
        )
    channels = len(state["aggregator.channel_proj.weight"])
    hidden, blocks = len(state["aggregator.mix.0.mix.1.weight"]), _count(state, "aggregator.mix.")
    weights = _layer(state, "aggregator.channel_proj", "mixvpr.channels")
    weights |= _layer(state, "aggregator.row_proj", "mixvpr.rows")
    for i in range(blocks):
        for ours, theirs in _MIXER.items():
            weights |= _layer(state, f"aggregator.mix.{i}.{theirs}", f"mixvpr.mixers.{i}.{ours}")
    options = f"channels={channels},rows={rows},blocks={blocks},hidden={hidden}"
    return Imported(
        backbone_weights=_take(state, "backbone.model."),
        head=f"fgblocks-places:mixvpr({options},{_EPS})",
        head_weights=weights,
        input_size=size,
    )


def convap(state: State, input_size: Size) -> Imported | None:
    """Conv-AP on a ResNet. No shape records the grid of its pool, which is taken as 2×2."""
    if "aggregator.channel_pool.weight" not in state:
        return None
    channels = len(state["aggregator.channel_pool.weight"])
    return Imported(
        backbone_weights=_take(state, "backbone.model."),
        head=f"fgblocks-places:convap(channels={channels},rows=2,columns=2,{_EPS})",
        head_weights=_layer(state, "aggregator.channel_pool", "convap.project"),
        input_size=input_size or (320, 320),
    )


def cosplace(state: State, input_size: Size) -> Imported | None:
    """CosPlace or EigenPlaces, on a ResNet or VGG-16."""
    if "aggregation.1.p" not in state:
        return None
    width = len(state["aggregation.3.weight"])
    weights = _layer(state, "aggregation.3", "cosplace.project")
    return Imported(
        backbone_weights=_take(state, "backbone."),
        head=f"fgblocks-places:cosplace(width={width},{_EPS})",
        head_weights=weights | {"cosplace.p": state.pop("aggregation.1.p")},
        input_size=input_size or (480, 640),
    )


def _take(state: State, prefix: str, new_prefix: str = "") -> State:
    """Take all that is under `prefix` out of `state`."""
    keys = [key for key in state if key.startswith(prefix)]
    return {new_prefix + key.removeprefix(prefix): state.pop(key) for key in keys}


def _layer(state: State, theirs: str, ours: str) -> State:
    """Take a weight and a bias out of `state`. A 1×1 convolution becomes a linear layer."""
    weight, bias = state.pop(f"{theirs}.weight"), state.pop(f"{theirs}.bias")
    weight = weight.flatten(1) if weight.ndim == 4 else weight
    return {f"{ours}.weight": weight, f"{ours}.bias": bias}


def _count(state: State, prefix: str) -> int:
    """How many modules are listed under `prefix`."""
    return len({key.removeprefix(prefix).split(".")[0] for key in state if key.startswith(prefix)})


def _dinov2_weights(state: State) -> State:
    """Take DINOv2 out of `state`, under whichever attribute the authors hold it; else nothing."""
    for prefix in ("backbone.model.", "backbone.dino.", "backbone."):
        if f"{prefix}cls_token" in state:
            return _take(state, prefix)
    return {}
