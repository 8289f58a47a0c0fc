"""A transformers checkpoint's image processor, as timm's data config."""

import logging
import math
from typing import Any

import transformers
from huggingface_hub.errors import RemoteEntryNotFoundError
from PIL.Image import Resampling

from .layouts import read_config
from .source import BackboneError

log = logging.getLogger("fgblocks")

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# Older checkpoints do not name theirs.
_USUAL_PROCESSORS = {
    "vit": "ViTImageProcessor",
    "dinov2": "BitImageProcessor",
    "dinov2_with_registers": "BitImageProcessor",
}
# ConvNeXt's processor, which ResNet shares, stops cropping at this size.
_SQUASHED_FROM = 384


def read_data_config(place: str, config: dict[str, Any]) -> dict[str, Any]:
    """The preprocessing of the checkpoint at `place`, whose model has this `config`."""
    try:
        settings = read_config(place, "preprocessor_config.json")
    except (FileNotFoundError, RemoteEntryNotFoundError):
        return _assumed(place, config)
    # Only the library's own classes: a checkpoint's `auto_map` could name code to download.
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    name = str(named or _USUAL_PROCESSORS.get(config["model_type"], "ConvNextImageProcessor"))
    name = name.removesuffix("Fast").replace("FeatureExtractor", "ImageProcessor")
    if not name.endswith("ImageProcessor") or not hasattr(transformers, name):
        raise BackboneError(f"its image processor, {name}, is none of the library's own")
    processor = getattr(transformers, name).from_dict(settings)
    return {
        **_framing(processor),
        **_statistics(processor),
        "interpolation": Resampling(int(processor.resample)).name.lower(),
    }


def _framing(processor: Any) -> dict[str, Any]:
    size, shortest = processor.size, processor.size.get("shortest_edge")
    if shortest and getattr(processor, "crop_pct", None):
        if shortest >= _SQUASHED_FROM:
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
    """For pixels from 0 to 1, whatever range the processor works in."""
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (values if isinstance(values, list | tuple) else [values] * 3 for values in given)
    return {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}


def _assumed(place: str, config: dict[str, Any]) -> dict[str, Any]:
    size = config.get("image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    statistics = (
        {"mean": [0.5] * 3, "std": [0.5] * 3} if config["model_type"] == "vit" else _IMAGENET
    )
    log.warning(
        "%s has no preprocessor_config.json. Assuming a centre crop of %dx%d, mean %s and std %s.",
        *(place, height, width, statistics["mean"], statistics["std"]),
    )
    return {**_framed(height, width, 0.875, "center"), **statistics, "interpolation": "bicubic"}
