"""Image files as cameras and editors write them."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".ppm",
    ".pgm",
)


def is_stray(name: str) -> bool:
    """Whether a file or folder is an operating system's or a tool's, not the user's."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def find_images(folder: Path) -> Iterator[Path]:
    """The images under `folder`, in a fixed order."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_stray(name))
        for name in sorted(files):
            if not is_stray(name) and name.lower().endswith(SUFFIXES):
                yield Path(parent, name)


def open_image(path: Path) -> Image.Image:
    """An upright 8-bit RGB image; transparent parts are white."""
    with _open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits instead of scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fault(path: Path) -> str | None:
    """Why the image cannot be read, or None."""
    try:
        with _open(path) as file:
            file.draft(None, (1, 1))  # JPEG then decodes at an eighth of its size
            file.load()
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        return str(error)
    return None


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        file = Image.open(path)
    if file.width * file.height > MAX_PIXELS:
        file.close()
        raise ValueError(f"{file.width}×{file.height} is over the limit of {MAX_PIXELS:,} pixels")
    return file
