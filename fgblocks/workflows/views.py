"""Photos as a model's input: cropped, flipped and normalised, with boxes that follow."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageOps
from timm.data import RandomResizedCropAndInterpolation, create_transform
from torch import Tensor
from torch.utils.data import Dataset

from .data import Photo
from .images import open_image

CROP_AREA = (0.35, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
Region = tuple[float, float, float, float]  # left, top, width, height


class Views(Dataset[dict[str, Any]]):
    """Indexed by (photo, view). View 0 is the evaluation crop, 1 its mirror, the rest random.

    A view depends only on its two numbers and the seed, so a resumed run sees the same pixels.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        config: dict[str, Any],
        class_names: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        self.photos, self.config, self.seed = photos, config, seed
        self.labels = {name: index for index, name in enumerate(class_names)}
        self.has_boxes = all(photo.box for photo in photos)
        self.centre = create_transform(**config)
        self.squash = create_transform(**{**config, "crop_pct": 1.0, "crop_mode": "squash"})

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Any]:
        index, view = key
        photo = self.photos[index]
        image = open_image(photo.path)
        if self.config["input_size"][0] == 1:
            image = ImageOps.grayscale(image)
        if view < 2:
            x, region, mirrored = self.centre(image), self.centre_region(image), view == 1
        else:
            region, mirrored = _random_crop(image, f"{self.seed} {index} {view}")
            left, top, width, height = region
            x = self.squash(image.crop((left, top, left + width, top + height)))
        sample = {"input": x.flip(-1) if mirrored else x, "label": self.labels.get(photo.label, -1)}
        if self.has_boxes and photo.box:
            sample["box"] = _box_within(photo.box, region, mirrored)
        return sample

    def centre_region(self, image: Image.Image) -> Region:
        """The part of `image` that timm's evaluation transform keeps."""
        _, rows, columns = self.config["input_size"]
        fits = (image.width / columns, image.height / rows)
        by_mode = {"squash": fits, "border": (max(fits),) * 2}
        across, down = by_mode.get(self.config["crop_mode"], (min(fits),) * 2)
        width, height = (self.config["crop_pct"] * side for side in (across * columns, down * rows))
        return (image.width - width) / 2, (image.height - height) / 2, width, height


def _random_crop(image: Image.Image, seed: str) -> tuple[Region, bool]:
    state = random.getstate()  # timm draws from the global generator
    random.seed(seed)
    top, left, height, width = RandomResizedCropAndInterpolation.get_params(
        image, CROP_AREA, CROP_RATIO
    )
    mirrored = random.random() < 0.5
    random.setstate(state)
    return (left, top, max(1, width), max(1, height)), mirrored


def _box_within(box: Sequence[float], region: Region, mirrored: bool) -> Tensor:
    """The visible part of a pixel box, as centre and size in fractions of `region`."""
    corner, size = torch.tensor(box).float().view(2, 2)
    origin, extent = torch.tensor(region).float().view(2, 2)
    low, high = (((point - origin) / extent).clamp(0, 1) for point in (corner, corner + size))
    centre = (low + high) / 2
    if mirrored:
        centre[0] = 1 - centre[0]
    return torch.cat([centre, high - low])


def box_overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of boxes given as centre and size: (B, 4) twice -> (B,)."""
    low = torch.maximum(a[:, :2] - a[:, 2:] / 2, b[:, :2] - b[:, 2:] / 2)
    high = torch.minimum(a[:, :2] + a[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2)
    shared = (high - low).clamp_min(0).prod(1)
    areas = a[:, 2:].clamp_min(0).prod(1) + b[:, 2:].clamp_min(0).prod(1)
    return shared / (areas - shared).clamp_min(1e-12)
