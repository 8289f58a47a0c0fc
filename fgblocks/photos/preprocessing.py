"""A model's preprocessing: crop, squash or pad a photo, normalise it, and say what region shows.

A config holds timm's own keys: input_size, mean, std, interpolation, crop_pct and crop_mode. It may
also hold those of a decoding `Rule`.
"""

import math
import random
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .images import VISIBLE, Rule, WidthHeight, decode_image

CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}
CROP_AREA = (0.35, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)  # times that of the input
# Squashing and padding are meant to keep the edges, so training trims only a tenth of a side.
TRIMMED_AREA = (0.81, 1.0)
_GLOBAL_RANDOM = threading.Lock()

Preprocessing = dict[str, Any]
Scale = tuple[float, float]
Corners = tuple[int, int, int, int]  # left, top, right, bottom
Region = tuple[float, float, float, float]  # left, top, width, height


def with_resize(config: Preprocessing, resize: str | None) -> Preprocessing:
    """Return `config` set to crop, squash or pad. None keeps what the backbone was trained with."""
    if resize is None:
        return dict(config)
    if resize not in CROP_MODES:
        raise ValueError(f"resize must be crop, squash or pad, got {resize!r}")
    margin = {} if resize == "crop" else {"crop_pct": 1.0}
    return {**config, "crop_mode": CROP_MODES[resize], **margin}


def keeps_edges(config: Preprocessing) -> bool:
    return config.get("crop_mode") in ("squash", "border")


def create_transform(config: Preprocessing, is_training: bool = False, **options: Any) -> Any:
    """Build timm's transform, after a step that makes any PIL image upright sRGB or grey."""
    from timm import data

    settings = {key: value for key, value in config.items() if key not in VISIBLE} | options
    transform = data.create_transform(**settings, is_training=is_training)
    steps = (transform[0] if settings.get("separate") else transform).transforms
    if not is_training and isinstance(steps[0], data.transforms.ResizeKeepRatio):
        # For an input that is not square, older releases of timm are always bilinear.
        steps[0].interpolation = data.transforms.str_to_interp_mode(settings["interpolation"])
    own_crop = any(options.get(key) for key in ("scale", "ratio", "train_crop_mode", "naflex"))
    if is_training and keeps_edges(settings) and not own_crop:
        resize = data.create_transform(**{**settings, "separate": False}).transforms[:2]
        if settings.get("no_aug"):
            steps[:2] = resize
        else:
            steps[:1] = [_trim, *resize]
    steps.insert(0, partial(_convert, channels=len(settings["mean"]), rule=config))
    return transform


def centre_view(image: Image.Image, size: WidthHeight, config: Preprocessing) -> Image.Image:
    """Resize and crop as timm's evaluation transform does, for a photo whose full size is `size`.

    timm's own would round the sides of a reduced `image` differently, and shift the crop.
    """
    _, rows, columns = config["input_size"]
    scaled = _resize(image, _scaled_size(size, config), config)
    left, top = (
        round((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in zip(scaled.size, (columns, rows), strict=True)
    )
    if config["crop_mode"] != "border":
        return scaled.crop((left, top, left + columns, top + rows))
    fill = tuple(round(255 * value) for value in config["mean"][: len(image.getbands())])
    canvas = Image.new(image.mode, (columns, rows), fill)
    canvas.paste(scaled, (-left, -top))
    return canvas


def centre_region(size: WidthHeight, config: Preprocessing) -> Region:
    """Return the region that `centre_view` shows. With padding, it reaches past the edges."""
    _, rows, columns = config["input_size"]
    fits = (size[0] / columns, size[1] / rows)
    by_mode = {"squash": fits, "border": (max(fits),) * 2}
    across, down = by_mode.get(config["crop_mode"], (min(fits),) * 2)
    width, height = (config["crop_pct"] * side for side in (across * columns, down * rows))
    return (size[0] - width) / 2, (size[1] - height) / 2, width, height


def random_view(
    image: Image.Image, config: Preprocessing, rng: random.Random, scale: Scale | None = None
) -> tuple[Image.Image, Region]:
    """Return a random crop at the input size, and the region of `image` that it shows.

    `scale` is the least and the greatest share of the area that it keeps.
    """
    _, rows, columns = config["input_size"]
    if keeps_edges(config):
        corners = random_trim(image.size, rng, scale or TRIMMED_AREA)
        part = image.crop(corners)
        left, top, width, height = centre_region(part.size, config)
        region = (corners[0] + left, corners[1] + top, width, height)
        return centre_view(part, part.size, config), region
    corners = _random_crop(image.size, columns / rows, rng, scale or CROP_AREA)
    part = image.crop(corners)
    return _resize(part, (columns, rows), config), (*corners[:2], *part.size)


def auto_augmenter(policy: str, config: Preprocessing) -> Callable[[Image.Image], Image.Image]:
    """Return timm's transform for a policy such as "rand-m9"."""
    from timm import data

    settings = {key: config[key] for key in ("input_size", "mean", "std", "interpolation")}
    try:
        return data.create_transform(
            **settings, is_training=True, auto_augment=policy, color_jitter=0, separate=True
        )[1]
    except (AssertionError, ValueError, KeyError) as error:
        raise ValueError(
            f"timm knows no auto_augment {policy!r}; try rand-m9-mstd0.5, augmix-m3 or original"
        ) from error


def seeded(transform: Callable[[Any], Any], image: Image.Image, seed: int) -> Image.Image:
    """Apply a transform that draws from the global generators, and leave those as they were."""
    with _GLOBAL_RANDOM:
        states: Any = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            return transform(image)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def pixels(image: Image.Image) -> Tensor:
    """Return an image's bytes, (H, W, C)."""
    return torch.from_numpy(np.atleast_3d(np.array(image)))


def normaliser(
    config: Preprocessing, channels: int, device: torch.device | str = "cpu"
) -> Callable[[Tensor], Tensor]:
    """Return a function from bytes on `device`, (..., H, W, C), to the input, (..., C, H, W).

    It removes the model's mean and deviation, and leaves the channels last in memory.
    """
    # As whole rows, since broadcasting over three values is slow. White is a tensor too, since
    # CUDA would multiply by a number's reciprocal, which rounds otherwise.
    colours = [[255] * channels, config["mean"][:channels], config["std"][:channels]]
    rows = torch.tensor(colours, dtype=torch.float32, device=device)
    white, mean, std = rows.repeat(1, config["input_size"][2]).unflatten(1, (-1, channels))
    return lambda x: x.float().div_(white).sub_(mean).div_(std).movedim(-1, -3)


def random_trim(size: WidthHeight, rng: random.Random, scale: Scale) -> Corners:
    """Draw a crop whose area is within `scale`, by trimming each side on its own."""
    width, height = (max(1, round(side * rng.uniform(*map(math.sqrt, scale)))) for side in size)
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    return left, top, left + width, top + height


def _resize(image: Image.Image, size: WidthHeight, config: Preprocessing) -> Image.Image:
    return image.resize(size, Image.Resampling[config.get("interpolation", "bilinear").upper()])


def _scaled_size(size: WidthHeight, config: Preprocessing) -> WidthHeight:
    high, wide = (math.floor(side / config["crop_pct"]) for side in config["input_size"][1:])
    width, height = size
    if config["crop_mode"] == "squash":
        return wide, high
    if config["crop_mode"] != "border" and high == wide:
        return int(wide * width / min(size)), int(high * height / min(size))
    shrink = (max if config["crop_mode"] == "border" else min)(width / wide, height / high)
    return max(1, round(width / shrink)), max(1, round(height / shrink))


def _random_crop(size: WidthHeight, shape: float, rng: random.Random, scale: Scale) -> Corners:
    """Draw a random resized crop (Szegedy et al.) as timm does, but from `rng`."""
    narrowest, widest = (shape * ratio for ratio in CROP_RATIO)
    for _ in range(10):
        area = rng.uniform(*scale) * (size[0] * size[1])
        ratio = math.exp(rng.uniform(math.log(narrowest), math.log(widest)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= size[0] and height <= size[1]:
            top, left = rng.randint(0, size[1] - height), rng.randint(0, size[0] - width)
            break
    else:
        width = min(size[0], round(size[1] * widest))
        height = min(size[1], round(size[0] / narrowest))
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + max(1, width), top + max(1, height)


def _convert(image: Any, channels: int, rule: Rule) -> Any:
    if not isinstance(image, Image.Image):
        return image
    if channels not in (1, 3):
        return ImageOps.exif_transpose(image)
    return decode_image(image, rule=rule).image.convert("L" if channels == 1 else "RGB")


def _trim(image: Any) -> Any:
    from torchvision.transforms import functional

    rng = random.Random(random.random())  # timm's transforms also follow the global seed
    left, top, right, bottom = random_trim(functional.get_image_size(image), rng, TRIMMED_AREA)
    return functional.crop(image, top, left, bottom - top, right - left)
