"""Image files as cameras and editors write them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from ..models.preprocessing import Size, to_rgb, white_level

with suppress(ModuleNotFoundError):
    from pillow_heif import register_heif_opener

    register_heif_opener()

MAX_PIXELS = 120_000_000
MAX_ASPECT = 100  # Resizing the short side of a thinner strip would fill the memory.

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Decoded:
    image: Image.Image  # upright 8-bit RGB, perhaps reduced
    size: Size  # of the upright image at its full size
    white: int | None = None  # the value taken for white, if the file has more than 8 bits


def open_image(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image; transparent parts are white.

    With `at_least`, a JPEG may come reduced, which is faster, but with no side shorter than that.
    """
    return decode(path, at_least).image


def decode(path: Path, at_least: int | None = None) -> Decoded:
    """The one reader, both for checking a file and for using it. Any fault is a ValueError."""
    try:
        with Image.open(path) as file:
            return _decode(file, at_least)
    except UnidentifiedImageError:
        raise ValueError(f"{path}: {_why_unknown(path)}") from None
    except Exception as error:  # Pillow's plugins meet damage with errors of every type.
        raise ValueError(f"{path}: {str(error) or type(error).__name__}") from error


def _decode(file: ImageFile.ImageFile, at_least: int | None) -> Decoded:
    width, height = file.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"{width}×{height} is over the limit of {MAX_ASPECT} to 1 between sides")
    is_jpeg = isinstance(file, JpegImagePlugin.JpegImageFile)
    reduced = file.draft(None, (at_least, at_least)) if at_least and is_jpeg else None
    deep_colour = file.mode.startswith("RGB") and re.search(";16[BLN]", str(file.tile))
    file.load()
    size = (width, height) if is_jpeg else file.size  # A TIFF turns itself upright as it loads.
    image, white = to_rgb(file), white_level(file)
    if reduced:  # Reducing rounds the sides up, which would shift the picture a little.
        image = image.resize(image.size, Image.Resampling.BICUBIC, reduced[1])
    # Pillow keeps the upper 8 bits of 16-bit colour, which leaves 4 of a 12-bit photo.
    if deep_colour and (brightest := np.asarray(image).max()) < 16:
        if not brightest:
            raise ValueError("its 16-bit colours are all below 256, and so black; save it with 8")
        image, white = image.point(lambda value: 17 * value), 4095
    if (orientation := _orientation(file)) in _TURNS:
        image = image.transpose(_TURNS[orientation])
        size = size[::-1] if orientation >= 5 else size
    return Decoded(image, size, white)


def _orientation(file: Image.Image) -> int:
    # ImageOps.exif_transpose also rewrites the tags, and fails on any that is malformed.
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _why_unknown(path: Path) -> str:
    if path.suffix.lower() in (".heic", ".heif", ".hif") and "HEIF" not in Image.OPEN:
        return 'HEIC photos need a plugin: pip install "fgblocks[heic]"'
    return "it is no image in a format that Pillow reads"
