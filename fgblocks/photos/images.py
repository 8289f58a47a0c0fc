"""Decode an image of any mode, depth and profile to upright 8-bit sRGB, or say why not."""

import io
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, JpegImagePlugin, UnidentifiedImageError

from . import tones

with suppress(ModuleNotFoundError):
    from pillow_heif import register_heif_opener

    register_heif_opener()

PIXELS = 3  # Raise it when a file comes to be decoded differently, so that caches are missed.
MAX_PIXELS = 120_000_000
MAX_ASPECT = 100  # Resizing the short side of a thinner strip would fill the memory.

# The part of a preprocessing that decoding reads. Models of format 3 and before have neither key.
#   value_range: black and white in deep photos. Without it, white is guessed for each photo.
#   background: "contrast" puts a cut-out on a ground that shows it. Without it, that is white.
Rule = Mapping[str, Any]
NO_RULE: Rule = {}
# Where there is no model to follow, each deep photo has a range of its own.
VISIBLE: Rule = {"value_range": "own", "background": "contrast"}

WidthHeight = tuple[int, int]  # Pillow's order; `input_size` has the height first

# Many are TIFFs, in which Pillow finds only a preview or the bare sensor values.
_RAW_SUFFIX = re.compile(
    r"\.(3fr|arw|cr[23w]|dcr|dng|erf|fff|iiq|kdc|mef|mos|mrw|nef|nrw|orf|pef|raf|rw[2l]|sr[2fw])"
)


@dataclass(frozen=True)
class Decoded:
    image: Image.Image  # upright 8-bit sRGB, perhaps reduced
    size: WidthHeight  # of the upright image at its full size
    note: str | None = None  # why the pixels may not be what the file shows
    values: np.ndarray | None = field(default=None, compare=False)  # if a range has scaled them


def decode(
    path: Path, at_least: int | None = None, content: bytes | None = None, rule: Rule = NO_RULE
) -> Decoded:
    """Decode the file at `path`, or its `content` if that is given. Any fault is a ValueError.

    With `at_least`, a JPEG may come reduced, which is faster, but with no side shorter than that.
    """
    if _RAW_SUFFIX.fullmatch(path.suffix.lower()):
        raise ValueError(f"{path}: it is a camera's raw file; export it as a JPEG or TIFF")
    try:
        # Given a name, Pillow maps a plain TIFF to memory, and scrambles one that is on its side.
        stream = path.open("rb") if content is None else io.BytesIO(content)
        with stream, Image.open(stream) as file:
            check_header(file)
            return decode_image(file, at_least, rule)
    except UnidentifiedImageError:
        raise ValueError(f"{path}: {_why_unknown(path)}") from None
    except Exception as error:  # Pillow's plugins meet damage with errors of every type.
        raise ValueError(f"{path}: {str(error) or type(error).__name__}") from error


def decode_image(source: Image.Image, at_least: int | None = None, rule: Rule = NO_RULE) -> Decoded:
    """Like `decode`, for an image that is already open. `at_least` may reduce it in place."""
    size, reduced = source.size, None
    if at_least and isinstance(source, JpegImagePlugin.JpegImageFile):
        reduced = source.draft(None, (at_least, at_least))
    source, values = _within_range(source, rule)
    deep_colour = tones.is_deep_colour(source)
    image, note = _to_srgb(source, rule)
    if reduced and image.size != size:  # Reducing rounds the sides up, which shifts the picture.
        image = image.resize(image.size, Image.Resampling.BICUBIC, reduced[1])
    else:
        size = image.size
    # Pillow keeps the upper 8 bits of 16-bit colour, which leaves 4 of a 12-bit photo.
    if deep_colour and (brightest := np.asarray(image).max()) < 16:
        if not brightest:
            raise ValueError("its 16-bit colours are all below 256, and so black; save it with 8")
        image = image.point(lambda value: 17 * value)
    if deep_colour or source.mode.startswith(("I", "F")):
        note = "white is guessed, since the model was not fitted on a range of more than 8 bits"
    elif values is not None and np.ptp(values) and not np.ptp(np.asarray(image)):
        note = "the picture is blank within the range of values that the model was fitted on"
    # The source's own tags may be malformed, on which `exif_transpose` would fail.
    image.getexif()[ExifTags.Base.Orientation] = turn = _orientation(source)
    ImageOps.exif_transpose(image, in_place=True)
    return Decoded(image, size[::-1] if 5 <= turn <= 8 else size, note, values)


def upright_size(path: Path) -> tuple[int, int] | None:
    """Return a photo's width and height, or None if it is unreadable. Few need decoding for it."""
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception), Image.open(path) as image:
            # A PNG's own `getexif` would decode it.
            if Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1:
                return image.size
        with suppress(ValueError):
            return decode(path, at_least=1, rule=VISIBLE).size
    return None


def _orientation(image: Image.Image) -> int:
    """Return what a loaded image's tags say, or 1 if malformed. A TIFF turns itself as it loads."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _within_range(image: Image.Image, rule: Rule) -> tuple[Image.Image, np.ndarray | None]:
    """Scale a deep image to 8 bits if `rule` has a range, and also return the values it had."""
    if not (value_range := rule.get("value_range")):
        return image, None
    image, values = tones.deep_values(image)
    if values is None:
        return image, None
    if value_range == "own":
        value_range = tones.common_range([tones.extremes(values)])
    return tones.to_8_bits(image, values, value_range), values


def _to_srgb(image: Image.Image, rule: Rule) -> tuple[Image.Image, str | None]:
    """Return an opaque copy in 8-bit sRGB, and why its colours may be wrong.

    The copy has no metadata, so that no profile or orientation is ever applied twice.
    """
    image.load()
    profile, note = image.info.get("icc_profile"), None
    coding = image.info.get("nclx_profile")  # HEIC's other way to name its colours
    if white := tones.white_level(image):  # Pillow would clip deep values instead of scaling them.
        values = np.asarray(image).clip(0, white) / (white / 255)
        image = Image.fromarray(values.round().astype(np.uint8))
    try:
        transform = _profile_transform(profile, image.mode) if profile else None
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        transform, note = None, "its colour profile is damaged or does not fit it, and is ignored"
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    else:
        image = image.convert("RGB")
    if coding and not profile:
        transfer, primaries = coding["transfer_characteristics"], coding["color_primaries"]
        image = tones.from_wide_colours(image, transfer, primaries)
    if alpha:
        grey = tones.contrasting_ground(image, alpha) if rule.get("background") else 255
        image = Image.composite(image, Image.new("RGB", image.size, (grey,) * 3), alpha)
    image.info = {}
    return image, note


def check_header(image: Image.Image) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"{width}×{height} is over the limit of {MAX_ASPECT} to 1 between sides")
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.NewSubfileType, 0) & 1 or tags.get(ExifTags.Base.SubfileType) == 2:
        raise ValueError("its first image is only a thumbnail, as in a raw file; export the photo")


def _why_unknown(path: Path) -> str:
    if path.suffix.lower() in (".heic", ".heif", ".hif") and "HEIF" not in Image.OPEN:
        return 'HEIC photos need a plugin: pip install "fgblocks[heic]"'
    return "it is no image in a format that Pillow reads"


@lru_cache(maxsize=32)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from an ICC profile to sRGB, or None if it would change nothing."""
    if mode == "LAB":  # Its values mean the same under any profile.
        return None
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    is_grey = Image.getmodebase(mode) == "L" and source.profile.xcolor_space == "GRAY"
    mode = "L" if is_grey else "CMYK" if mode == "CMYK" else "RGB"
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    # Most photos carry one of many sRGB profiles, for which converting is slow and only rounds.
    colours = list(product(range(0, 256, 15 if is_grey else 51), repeat=len(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    change = np.array(transform.apply(probe), int) - np.array(probe.convert("RGB"), int)
    return transform if np.abs(change).max() > 1 else None
