"""How a photo becomes a model's input: its colours, and whether it is cropped, squashed or padded.

A config holds timm's own keys: input_size, mean, std, interpolation, crop_pct and crop_mode.
"""

import random
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}
# Those who squash or pad want the edges seen, so training trims at most this share of a side.
MAX_TRIM = 0.1

Config = dict[str, Any]
Size = tuple[int, int]  # width and height, as in Pillow


def with_resize(config: Config, resize: str | None) -> Config:
    """`config` set to crop, squash or pad. None keeps what the backbone was trained with."""
    if resize is None:
        return dict(config)
    if resize not in CROP_MODES:
        raise ValueError(f"resize must be crop, squash or pad, got {resize!r}")
    margin = {} if resize == "crop" else {"crop_pct": 1.0}
    return {**config, "crop_mode": CROP_MODES[resize], **margin}


def keeps_edges(config: Config) -> bool:
    return config.get("crop_mode") in ("squash", "border")


def create_transform(config: Config, is_training: bool = False, **options: Any) -> Any:
    """timm's transform from a PIL image of any mode to the input; `options` go to timm."""
    from timm import data

    settings = {**config, **options}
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
    steps.insert(0, partial(_convert, channels=len(settings["mean"])))
    return transform


def random_trim(size: Size, rng: random.Random) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of nearly all of an image."""
    width, height = (round(side * rng.uniform(1 - MAX_TRIM, 1)) for side in size)
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    return left, top, left + width, top + height


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, with transparent parts white."""
    if white := white_level(image):  # Pillow would clip deep values instead of scaling them.
        values = np.asarray(image).clip(0, white) / (white / 255)
        image = Image.fromarray(values.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def white_level(image: Image.Image) -> int | None:
    """The value that means white in an image of more than 8 bits. Files seldom state it."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    for white in (1, 255, 4095, 65535):
        overshoot = white / 4 if image.mode == "F" else 0  # as resampling leaves it
        if -high / 4 <= low and high <= white + overshoot:
            return white
    raise ValueError(f"its values run from {low:g} to {high:g}; save it with 8 or 16 bits")


def _convert(image: Any, channels: int) -> Any:
    if not isinstance(image, Image.Image) or channels not in (1, 3):
        return image
    return to_rgb(image) if channels == 3 else to_rgb(image).convert("L")


def _trim(image: Any) -> Any:
    from torchvision.transforms import functional

    rng = random.Random(random.random())  # timm's transforms also follow the global seed
    left, top, right, bottom = random_trim(functional.get_image_size(image), rng)
    return functional.crop(image, top, left, bottom - top, right - left)
