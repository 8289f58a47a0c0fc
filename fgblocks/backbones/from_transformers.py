"""Vision models in the layout of Hugging Face's transformers, from the Hub or a folder."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, create_transform
from torch import nn

from ..spec.errors import suggest
from .hub import OTHER_LAYOUT, Place, fetch, fetch_first, read_json
from .source import BackboneError, HeightWidth, Request, Source
from .trace import Trace
from .transformers_trunks import MapTrunk, RotaryTrunk, TokenTrunk, TowerTrunk, file_keys
from .weights import adapt_channels, check_fit, checkpoint_state, load_part, outline

try:
    import transformers
except ModuleNotFoundError as error:
    raise BackboneError(
        'it needs the library transformers. Install it with: pip install "fgblocks[transformers]"'
    ) from error

log = logging.getLogger("fgblocks")

PREFIX = "transformers:"
# Settings of the library's own feature pyramids, which taps replace.
_UNUSED_SETTINGS = {"out_features", "out_indices", "stage_names"}
# What a checkpoint may hold beyond the backbone, or lack.
_SPARE_KEYS: tuple[str, ...] = ("classifier.", "pooler.", "decoder.", "embeddings.mask_token")
_SPARE_KEYS += ("text_model.", "text_projection.", "visual_projection.", "logit_")

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_HALF = {"mean": [0.5] * 3, "std": [0.5] * 3}
_CLIP = {"mean": list(OPENAI_CLIP_MEAN), "std": list(OPENAI_CLIP_STD)}
# By model_type: the trunk, and the image processor and statistics of a checkpoint that names none.
FAMILIES: dict[str, tuple[Any, str, dict[str, list[float]]]] = {
    "vit": (TokenTrunk, "ViTImageProcessor", _HALF),
    "dinov2": (TokenTrunk, "BitImageProcessor", _IMAGENET),
    "dinov2_with_registers": (TokenTrunk, "BitImageProcessor", _IMAGENET),
    "dinov3_vit": (RotaryTrunk, "DINOv3ViTImageProcessor", _IMAGENET),
    "clip_vision_model": (TowerTrunk, "CLIPImageProcessor", _CLIP),
    "siglip_vision_model": (TowerTrunk, "SiglipImageProcessor", _HALF),
    "resnet": (MapTrunk, "ConvNextImageProcessor", _IMAGENET),
    "regnet": (MapTrunk, "ConvNextImageProcessor", _IMAGENET),
    "convnext": (MapTrunk, "ConvNextImageProcessor", _IMAGENET),
    "convnextv2": (MapTrunk, "ConvNextImageProcessor", _IMAGENET),
}
MAX_RESIZED_SIDE = 8192


class TransformersSource(Source):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        where = request.name.removeprefix(PREFIX)
        self.place: Place = Path(where) if os.path.isdir(where) else where
        if request.saved is not None and self.name not in request.saved:
            raise BackboneError("the saved model lacks its config, and so cannot open offline")
        with quiet():
            saved = _describe(self.place) if request.saved is None else request.saved[self.name]
        self.saved_config, self.data_config = saved, saved["data_config"]
        self.model_type, self.with_patch_mean = saved["model_type"], saved["with_patch_mean"]
        self.settings = _settings(self.model_type, saved["settings"])
        for key in request.options.keys() - self.settings.keys():
            hint = suggest(key, ["stage", *self.settings])
            raise BackboneError(f"it has no option {key!r}.{hint}", key)
        request.warn_if_untrained()

    def create(self, options: dict[str, Any], in_chans: int, size: HeightWidth) -> nn.Module:
        config = transformers.CONFIG_MAPPING[self.model_type](**self.settings | options)
        trunk, _, _ = FAMILIES[self.model_type]
        # Named here, since a checkpoint could ask for an implementation from the Hub.
        config._attn_implementation = "eager" if trunk is MapTrunk else "sdpa"
        model_class: Any = transformers.MODEL_MAPPING[type(config)]
        # No classifier reads ViT's pooler, and most checkpoints have no weights for it.
        arguments = {"add_pooling_layer": False} if self.model_type == "vit" else {}
        construct = partial(model_class, config, **arguments)
        with quiet():
            state = checkpoint_state(self.request, self.place)
            if state is None:
                model = construct()
            else:
                names = file_keys(outline(construct))
                keys = [key for name, own in names.items() for key in (name, *own)]
                # A model with a head keeps the backbone under this name.
                base = f"{model_class.base_model_prefix}."
                state = {key.removeprefix(base): value for key, value in state.items()}
                model = load_part(state, keys, partial(_load, model_class, config, arguments))
        adapt_channels(model.train(), in_chans)
        for module in model.modules():
            if hasattr(module, "num_channels"):  # The embeddings check their input by it.
                module.num_channels = in_chans
        return MapTrunk(model) if trunk is MapTrunk else trunk(model, self.with_patch_mean)

    def stages(self, net: Any, run: Trace) -> list[str]:
        return net.stages()


def _load(model_class: Any, config: Any, arguments: dict[str, Any], state: dict[str, Any]) -> Any:
    with torch.device("cpu"):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            # Copies, since the library adopts the tensors, and two backbones may read one file.
            state_dict={key: value.clone() for key, value in state.items()},
            dtype=torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **arguments,
        )
    missing, unexpected = (
        [key for key in report[kind] if not key.startswith(_SPARE_KEYS)]
        for kind in ("missing_keys", "unexpected_keys")
    )
    check_fit(missing, unexpected, [key for key, *_ in report["mismatched_keys"]])
    return model.to(torch.get_default_device())


def _describe(place: Place) -> dict[str, Any]:
    """Read all that it takes to build the checkpoint's network offline, as JSON."""
    config = read_json(fetch(place, "config.json"))
    if "model_type" not in config:
        raise BackboneError(OTHER_LAYOUT)
    model_type = config["model_type"]
    if model_type in ("clip", "siglip"):  # Of a model of images and text, take the image tower.
        model_type, config = f"{model_type}_vision_model", config["vision_config"]
    settings = _settings(model_type, config)
    classifies = "ForImageClassification" in str(config.get("architectures"))
    return {
        "model_type": model_type,
        "settings": settings,
        "data_config": _data_config(place, model_type, settings.get("image_size", 224)),
        # DINOv2's classifier gets the mean of the patches beside the class token.
        "with_patch_mean": classifies and model_type.startswith("dinov2"),
    }


def _settings(model_type: str, config: dict[str, Any]) -> dict[str, Any]:
    """Keep the architecture's settings. The rest of a config can name code, files and kernels."""
    if model_type not in FAMILIES:
        raise BackboneError(
            f"its model_type is {model_type!r}, and fgblocks reads {', '.join(FAMILIES)}. "
            "Use timm's version of it, or wrap it and call fgblocks.register_backbone."
        )
    defaults = transformers.CONFIG_MAPPING[model_type]().to_dict()
    unused = transformers.PreTrainedConfig().to_dict().keys() | _UNUSED_SETTINGS
    return {
        key: config.get(key, list(value) if isinstance(value, tuple) else value)
        for key, value in defaults.items()
        if key not in unused and not key.startswith("_")
    }


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the library's progress bars and load reports, since the keys are checked here."""
    logs = transformers.logging
    verbosity, earlier_hook = logs.get_verbosity(), logs.set_tqdm_hook(_hidden_bar)
    logs.set_verbosity_error()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        logs.set_tqdm_hook(earlier_hook)


def _hidden_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **{**kwargs, "disable": True})


def _data_config(place: Place, model_type: str, image_size: int | list[int]) -> dict[str, Any]:
    """Return the preprocessing of the checkpoint at `place`."""
    _, usual_processor, usual_statistics = FAMILIES[model_type]
    # A processor of images and text keeps its image processor inside the second file.
    path = fetch_first(place, ["preprocessor_config.json", "processor_config.json"])
    settings = read_json(path) if path else None
    if settings and path and path.name == "processor_config.json":
        settings = settings.get("image_processor")
    if settings is None:
        return _assumed(place, image_size, usual_statistics)
    # Only the library's own classes: a checkpoint's `auto_map` could name code to download.
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    name = str(named or usual_processor)
    name = name.removesuffix("Fast").replace("FeatureExtractor", "ImageProcessor")
    if not name.endswith("ImageProcessor") or not hasattr(transformers, name):
        raise BackboneError(f"its image processor, {name}, is none of the library's own")
    processor = getattr(transformers, name).from_dict(settings)
    data_config = {
        **_framing(processor),
        **_statistics(processor),
        "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
    }
    if not _agrees(data_config, processor):
        log.warning(
            "The image processor of %s does what fgblocks cannot repeat, such as padding, or "
            "do_resize=false. Photos are resized to %dx%d instead, so the features will differ.",
            *(place, *data_config["input_size"][1:]),
        )
    return data_config


def _agrees(data_config: dict[str, Any], processor: Any) -> bool:
    """Compare our transform with the processor's on a colour gradient."""
    sides = data_config["input_size"][1:]
    if max(sides) > MAX_RESIZED_SIDE * min(data_config["crop_pct"], 1):
        raise BackboneError(f"its image processor resizes to over {MAX_RESIZED_SIDE} pixels")
    if len(data_config["mean"]) != 3:
        return True
    across, down = np.meshgrid(np.linspace(0, 255, 400), np.linspace(0, 255, 300))
    picture = Image.fromarray(np.dstack([across, down, 255 - across]).astype(np.uint8))
    ours = create_transform(**data_config)(picture).numpy()
    theirs = processor(picture, return_tensors="np")["pixel_values"][0]
    # The two libraries may round a crop's corner to different pixels.
    tolerance = (0.01 + 1 / min(sides)) / min(data_config["std"])
    return ours.shape == theirs.shape and np.abs(ours - theirs).max() <= tolerance


def _framing(processor: Any) -> dict[str, Any]:
    size, shortest = processor.size, processor.size.get("shortest_edge")
    if shortest and getattr(processor, "crop_pct", None):
        if shortest >= 384:  # ConvNeXt's processor, which ResNet shares, then stops cropping.
            return _framed(shortest, shortest, 1.0, "squash")
        return _framed(shortest, shortest, processor.crop_pct, "center")
    resized = (shortest, shortest) if shortest else (size["height"], size["width"])
    crop = processor.crop_size if getattr(processor, "do_center_crop", False) else None
    height, width = (crop["height"], crop["width"]) if crop else resized
    share = height / resized[0]
    if math.floor(height / share) < resized[0]:  # timm would round to one pixel less.
        share = math.nextafter(share, 0)
    return _framed(height, width, share, "center" if shortest else "squash")


def _framed(height: int, width: int, crop_pct: float, crop_mode: str) -> dict[str, Any]:
    return {"input_size": [3, height, width], "crop_pct": crop_pct, "crop_mode": crop_mode}


def _statistics(processor: Any) -> dict[str, list[float]]:
    """Return the mean and std for pixels from 0 to 1, whatever the processor's own range."""
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (values if isinstance(values, list | tuple) else [values] * 3 for values in given)
    return {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}


def _assumed(place: Place, size: int | list[int], statistics: dict[str, Any]) -> dict[str, Any]:
    height, width = (size, size) if isinstance(size, int) else size
    log.warning(
        "%s has no preprocessor_config.json. Assuming a centre crop of %dx%d, mean %s and std %s. "
        "If it was trained otherwise, save its image processor there.",
        *(place, height, width, statistics["mean"], statistics["std"]),
    )
    return {**_framed(height, width, 0.875, "center"), **statistics, "interpolation": "bicubic"}
