"""Examples as a model's input: cropped, mirrored and normalised, with boxes that follow."""

import hashlib
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.ops import box_convert

from ..files import file_digest
from ..models.collate import collate_sets
from ..models.model import Model
from ..photos.images import VISIBLE, Decoded, Rule, decode, decode_image
from ..photos.preprocessing import (
    Preprocessing,
    Region,
    Scale,
    auto_augmenter,
    centre_region,
    centre_view,
    normaliser,
    pixels,
    random_view,
    seeded,
)
from ..photos.video import check_clip, clip_frames, mirrored_clip
from ..runtime import Batch, Key, Runtime
from .checking import range_of
from .examples import Example
from .stored import read_features

log = logging.getLogger("fgblocks")

# A JPEG is decoded smaller only while its short side keeps this many pixels, and twice the input's.
MIN_REDUCED_SIDE = 720
CROP_MARGIN = 0.1  # of a box's side, at each end
FRAMES = 25
# Of ready-made sets: the vectors that count as one image, and the most in a padded batch.
VECTORS_AN_IMAGE, MOST_VECTORS = 256, 65_536


@dataclass(eq=False)
class Views:
    """A dataset indexed by (row, view). View 0 is for evaluation, 1 is its mirror, the rest random.

    A view depends only on its two numbers and the seed, so a resumed run sees the same pixels.
    With `mirror=False` none is mirrored, and view 1 is random too. A photo with a `one_sided`
    label is its own view 1. A ready-made tensor is its own only view, but a stored set is
    sampled where its batch would pass `MOST_VECTORS`, which those of `batched` never do.

    The input is (C, H, W) for a photo, and (T, C, H, W) for a set or a clip. A clip gives at most
    `frames` frames. A set gives all its photos, but at most `frames` of them in a random view.
    Photos are read as bytes, (H, W, C), and become the input only on the device.
    """

    examples: Sequence[Example]
    config: Preprocessing
    _: KW_ONLY
    seed: int = 0
    mirror: bool = True
    one_sided: frozenset[str] = frozenset()  # the labels that a mirror image does not keep
    frames: int = FRAMES
    scale: Scale | None = None  # of the area that a random view keeps
    auto_augment: str = ""  # timm's policy for a random view
    multi_image: bool = False  # Examples show it, unless they are ready-made.
    strict: bool = False  # whether to refuse a file that has changed since it was checked

    def __post_init__(self) -> None:
        examples = self.examples
        self.multi_image |= any(example.members or example.is_clip for example in examples)
        self.has_boxes = not self.multi_image and all(e.box and not e.cropped for e in examples)
        self.collate = collate_sets if self.multi_image else default_collate
        self.ready_made = any(example.shape for example in examples)
        self.as_bytes = False
        if self.ready_made:
            self.mirror = False
            return
        channels, *sides = self.config["input_size"]
        if channels not in (1, 3) and not all(example.is_clip for example in examples):
            raise ValueError(
                f"this model takes {channels} channels, but photos give 1 or 3; "
                "only video files give optical flow"
            )
        for example in examples:
            if example.is_clip:  # Now, and not in the middle of the work.
                check_clip(example.path, self.config, self.frames)
        self.policy = auto_augmenter(self.auto_augment, self.config) if self.auto_augment else None
        self.as_bytes = channels in (1, 3)  # Optical flow does not fit in bytes.
        self.at_least = max(MIN_REDUCED_SIDE, round(2 * max(sides) / self.config["crop_pct"]))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: Key) -> dict[str, Any]:
        sample = self._read(key)
        return sample | {"input": self._normaliser("cpu")(sample["input"])}

    def __getitems__(self, keys: Sequence[Key]) -> list[dict[str, Any]]:
        """Return samples as they travel. A DataLoader calls this in place of `__getitem__`."""
        return [self._read(key, len(keys)) for key in keys]

    def load(self, runtime: Runtime, batches: Sequence[Sequence[Key]]) -> Iterator[Batch]:
        """Yield these batches on the device, as the model takes them.

        A `mask` also stays on the CPU as `host_mask`, where reading it waits for nothing.
        """
        normalise = self._normaliser(runtime.device)
        for read in runtime.read(self, batches):
            batch = {key: runtime.send(value) for key, value in read.items()}
            x = normalise(batch["input"])
            if "mask" in read:
                batch["host_mask"] = read["mask"]
                if self.as_bytes:
                    x.masked_fill_(~batch["mask"][..., None, None, None], 0)
            yield batch | {"input": runtime.lay_out(x)}

    def _normaliser(self, device: torch.device | str) -> Callable[[Tensor], Tensor]:
        if not self.as_bytes:
            return lambda x: x
        return normaliser(self.config, self.config["input_size"][0], device)

    def _read(self, key: Key, batch_size: int = 1) -> dict[str, Any]:
        row, view = key
        example = self.examples[row]
        if self.ready_made and example.item:
            return example.item()
        if self.ready_made:
            values, most = read_features(example.path), MOST_VECTORS // batch_size
            if values.ndim == 2 and batch_size > 1 and len(values) > most:  # only in training
                draw = np.random.default_rng([self.seed, row, view])
                values = draw.choice(values, max(most, 1), replace=False)
            return {"input": torch.from_numpy(values)}
        rng = random.Random(f"{self.seed} {row} {view}") if self.is_random(view) else None
        if self.multi_image:
            x = torch.stack(list(self._members(example, rng)))
        else:
            x, region = self._photo(example, rng)
        mirrored = self.may_mirror(row) and (rng.random() < 0.5 if rng else view == 1)
        if mirrored:
            x = x.flip(-2) if self.as_bytes else mirrored_clip(x)
        if self.has_boxes and example.box:
            return {"input": x, "box": _box_within(example.box, region, mirrored)}
        return {"input": x}

    def may_mirror(self, row: int) -> bool:
        example = self.examples[row]
        return self.mirror and self.one_sided.isdisjoint([example.label, *example.labels])

    def is_random(self, view: int) -> bool:
        return view >= (2 if self.mirror else 1)

    def name(self, key: Key) -> str:
        """Spell out all that a view's pixels depend on, apart from the preprocessing."""
        row, view = key
        example = self.examples[row]
        boxes = [one.box for one in example.members or [example] if one.cropped or self.has_boxes]
        augment = self.may_mirror(row), self.scale, self.auto_augment
        draw = (self.seed, row, *augment) if self.is_random(view) else None
        view = view if draw or self.may_mirror(row) else 0
        frames = self.frames if self.multi_image else None
        return f"{example.digest or example.path} {example.cropped} {boxes} {view} {draw} {frames}"

    def length(self, row: int) -> int:
        """Return the most images that view 0 of a row can hold."""
        example = self.examples[row]
        if len(example.shape) == 2:
            return max(1, ceil(example.shape[0] / VECTORS_AN_IMAGE))
        return self.frames if example.is_clip else len(example.members) or 1

    def chunks(self, row: int, runtime: Runtime) -> Iterator[Tensor]:
        """Yield view 0 of a clip or a set in pieces of (1, at most a batch, C, H, W)."""
        members = self._members(self.examples[row], None)
        normalise = self._normaliser(runtime.device)
        while chunk := list(islice(members, runtime.batch_size)):
            yield runtime.lay_out(normalise(runtime.send(torch.stack(chunk)[None])))

    def _members(self, example: Example, rng: random.Random | None) -> Iterator[Tensor]:
        if example.is_clip:
            return self._clip(example, rng)
        members: Sequence[Example] = example.members or [example]
        if rng and len(members) > self.frames:
            members = rng.sample(members, self.frames)
        return (self._photo(member, rng)[0] for member in members)

    def _clip(self, example: Example, rng: random.Random | None) -> Iterator[Tensor]:
        if self.strict and file_digest(example.path) != example.digest:
            raise _changed(example)
        if rng is None:
            return clip_frames(example.path, self.config, self.frames)
        seed = rng.random()  # Every frame gets the same crop, or the flow would be the crop's.
        return clip_frames(
            example.path,
            self.config,
            self.frames,
            lambda image: self._random_view(image, random.Random(seed))[0],
        )

    def _random_view(self, image: Image.Image, rng: random.Random) -> tuple[Image.Image, Region]:
        seen, region = random_view(image, self.config, rng, self.scale)
        return seeded(self.policy, seen, rng.getrandbits(32)) if self.policy else seen, region

    def _photo(self, example: Example, rng: random.Random | None) -> tuple[Tensor, Region]:
        """Return the bytes, and the part of the full-size photo that it shows."""
        photo = open_photo(example, self.at_least, self.strict, self.config)
        image = photo.image.convert("L") if self.config["input_size"][0] == 1 else photo.image
        if rng is None:
            seen = centre_view(image, photo.size, self.config)
            return pixels(seen), centre_region(photo.size, self.config)
        seen, (left, top, width, height) = self._random_view(image, rng)
        across, down = photo.size[0] / image.width, photo.size[1] / image.height
        region = (left * across, top * down, width * across, height * down)
        return pixels(seen), region


def note_boxes(examples: Sequence[Example], model: Model) -> None:
    """Warn if the data's boxes go unused, or if the model expects crops and gets none."""
    if any(example.cropped for example in examples):
        return
    boxless = [example for example in examples if not example.box]
    learns_boxes = any(step.has_loss and step.gives.kind != "scores" for _, step in model.blocks())
    if model.config.crop_to_box:
        log.warning(
            "This model was fitted on crops, but it is given whole photos. Unless they are cropped "
            "already, give a table with the columns path, x, y, width and height."
        )
    elif len(boxless) < len(examples) and not learns_boxes:
        log.warning("The boxes are ignored. To use each as an example, pass --crop-to-box.")
    elif 0 < len(boxless) < len(examples):
        log.warning("Boxes are ignored: %d photos have none, as %s.", len(boxless), boxless[0].path)


def open_photo(
    example: Example, at_least: int | None = None, strict: bool = False, rule: Rule | None = None
) -> Decoded:
    """Decode a photo from its file or from memory. Of a crop, cut out the box and `CROP_MARGIN`.

    With `strict`, a file whose bytes no longer have its digest is refused. Without a model's
    `rule`, the photo is as pages show it.
    """
    if rule is None:
        rule = {**VISIBLE, "value_range": example.shown_range or "own"}
    if example.item:
        photo = decode_image(example.item(), rule=rule)
    else:
        content = example.path.read_bytes() if strict else None
        if content is not None and hashlib.sha256(content).hexdigest() != example.digest:
            raise _changed(example)
        photo = decode(example.path, None if example.cropped else at_least, content, rule)
    if not (example.cropped and example.box):
        return photo
    start, extent = np.reshape(example.box, (2, 2))
    low = np.floor(start - CROP_MARGIN * extent).clip(0, photo.size)
    high = np.ceil(start + (1 + CROP_MARGIN) * extent).clip(0, photo.size)
    crop = photo.image.crop((*low, *high))
    return Decoded(crop, crop.size)


def _changed(example: Example) -> OSError:
    return OSError(f"{example.path} changed during the run; run it again")


def _box_within(box: Sequence[float], region: Region, mirrored: bool) -> Tensor:
    """Return the visible part of a pixel box, as centre and size in fractions of `region`."""
    corners = box_convert(torch.tensor(box).float(), "xywh", "xyxy").view(2, 2)
    origin, extent = torch.tensor(region).float().view(2, 2)
    within = box_convert(((corners - origin) / extent).clamp(0, 1).flatten(), "xyxy", "cxcywh")
    if mirrored:
        within[0] = 1 - within[0]
    return within


def adapted_to_pixels(config: Preprocessing, examples: Sequence[Example]) -> Preprocessing:
    """Return the preprocessing of a new model, with what it must know of these photos' pixels."""
    if config and (value_range := range_of(examples)):
        return {**config, "value_range": list(value_range)}
    return config
