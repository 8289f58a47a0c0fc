"""Labelled photos from folders or a table, and their splits."""

import logging
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .images import fault, find_images, is_stray
from .tables import read_table

log = logging.getLogger("fgblocks")

BOX_COLUMNS = ("x", "y", "width", "height")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Photo:
    path: Path
    label: str = ""
    box: tuple[float, ...] | None = None  # left, top, width and height, in pixels


@dataclass(frozen=True)
class Splits:
    train: list[Photo]
    val: list[Photo]
    test: list[Photo]
    class_names: list[str]


def read_photos(source: Path) -> dict[str, list[Photo]]:
    """The readable photos of a folder or a table, by split. Those with no split are `train`."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    found = _from_folders(source) if source.is_dir() else _from_table(source)
    found = {split: readable(photos) for split, photos in found.items()}
    if empty := [split for split, photos in found.items() if not photos]:
        raise ValueError(f"the {empty[0]} split of {source} has no readable image")
    spellings: dict[str, str] = {}
    for label in sorted({photo.label for photos in found.values() for photo in photos}):
        # One-letter classes are the exception: in handwriting, A and a do differ.
        if len(label) > 1 and (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"{source} has the classes {other!r} and {label!r}; spell one class one way, "
                "or rename one if they differ"
            )
    return found


def read_splits(source: Path, *, needs_test: bool, val_share: float = 0.2) -> Splits:
    """Training, validation and test photos. Missing splits come from the training photos."""
    found = read_photos(source)
    if "train" not in found:
        raise ValueError(f"{source} has no train split, only {', '.join(found)}")
    train, val, test = found["train"], found.get("val", []), found.get("test", [])
    names = sorted({photo.label for photo in train})
    if len(names) < 2:
        raise ValueError(f"{source} has one class, {names[0]!r}; classification needs two or more")
    for split, photos in (("val", val), ("test", test)):
        check_labels(photos, names, f"the {split} split has classes with no training image")
    if needs_test and not test:
        log.warning("No test split: scoring on %s.", "val" if val else "a fifth of the photos")
        train, test = (train, val) if val else hold_out(train, 0.2, "testing")
        val = []
    if not val:
        train, val = hold_out(train, val_share, "validation")
    return Splits(train, val, test, names)


def check_labels(photos: Iterable[Photo], names: Sequence[str], message: str) -> None:
    if unknown := sorted({photo.label for photo in photos} - set(names)):
        raise ValueError(f"{message}: {', '.join(map(repr, unknown))}")


def hold_out(photos: list[Photo], share: float, purpose: str) -> tuple[list[Photo], list[Photo]]:
    """Split off a share of each class, the same in every run. Each class keeps a photo."""
    by_label = defaultdict(list)
    for photo in photos:
        by_label[photo.label].append(photo)
    held: set[Photo] = set()
    for label, group in by_label.items():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        held.update(random.Random(label).sample(group, count))
    if not held:
        raise ValueError(f"no photo can be spared for {purpose}; each class needs more photos")
    return [p for p in photos if p not in held], [p for p in photos if p in held]


def readable(photos: list[Photo]) -> list[Photo]:
    """Decode every file once now, so that none can end a long run. The others are logged."""
    kept = []
    for photo in photos:
        if cause := fault(photo.path):
            log.warning("Skipped %s: %s", photo.path, cause)
        else:
            kept.append(photo)
    if len(kept) < len(photos):
        log.warning("Skipped %d of %d images.", len(photos) - len(kept), len(photos))
    return kept


def clean_name(name: str) -> str:
    """macOS writes accents as separate characters; the same class must get the same name."""
    return unicodedata.normalize("NFC", name)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))


def _from_folders(root: Path) -> dict[str, list[Photo]]:
    # A class may be called "train", but a split holds folders.
    splits = [f for f in _subfolders(root) if f.name.lower() in _SPLITS and _subfolders(f)]
    found: dict[str, list[Photo]] = defaultdict(list)
    for folder in splits or [root]:
        if not (classes := _subfolders(folder)):
            raise ValueError(f"{folder} has no class folders; expected <class>/<image> in it")
        for place in classes:
            photos = [Photo(path, clean_name(place.name)) for path in find_images(place)]
            if not photos:
                raise ValueError(f"the class folder {place} has no images; fill it or remove it")
            found[_SPLITS[folder.name.lower()] if splits else "train"] += photos
    if splits:
        for other in set(_subfolders(root)) - set(splits):
            log.warning("Ignored %s: it is no train, val or test folder of class folders.", other)
    return dict(found)


def _from_table(path: Path) -> dict[str, list[Photo]]:
    table, found = read_table(path), defaultdict(list)
    for row, record in table.records("path", "label"):
        if not record["path"] or not record["label"]:
            raise table.error(row, "each row needs a path and a label")
        split = _SPLITS.get(record.get("split", "train").casefold())
        if split is None:
            raise table.error(row, f"split must be train, val or test, found {record['split']!r}")
        cells = [record.get(column, "") for column in BOX_COLUMNS]
        has_box = set(BOX_COLUMNS) <= set(record) and any(cells)
        box = tuple(table.number(row, cell) for cell in cells) if has_box else None
        if box and min(box[2:]) <= 0:
            raise table.error(row, "a box needs a positive width and height")
        file = path.parent / record["path"].replace("\\", "/")
        found[split].append(Photo(file, clean_name(record["label"]), box))
    if not found:
        raise ValueError(f"{path} has a header but no rows")
    return {split: sorted(photos, key=lambda p: p.path) for split, photos in found.items()}
