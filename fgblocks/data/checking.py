"""Read every file once before the long work, so that none can end it and none leaks unseen."""

import hashlib
import json
import logging
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from ..files import File, file_digest
from ..models.model import Model
from ..photos.images import PIXELS, VISIBLE, Decoded, Rule, check_header, decode, decode_image
from ..photos.tones import Range, common_range, extremes
from ..photos.video import scan
from .duplicates import SIDE, thumbnail
from .examples import UNLABELLED, Example, first_few, plural
from .listing import NAMED, Skipped, is_stored
from .store import Store
from .stored import check_alike, read_features

log = logging.getLogger("fgblocks")

CONTRAST_SIDE = 16  # pixels, which are few enough to average a sensor's noise away
_THREADS = min(8, os.cpu_count() or 1)
_FILES_PER_JOB = 16
_SEVERAL = ', or join its labels by ";" in the column labels of a table'


@dataclass(frozen=True, slots=True)
class _Checked:
    digest: str = ""
    fault: str = ""
    note: str | None = None
    size: tuple[int, int] | None = None
    contrast: float | None = None
    thumbnail: bytes = b""
    value_range: Range | None = None
    shape: tuple[int, ...] = ()


def readable(
    rows: Sequence[Example], skipped: Skipped, model: Model | None = None, cache: File | None = None
) -> tuple[list[Example], dict[str, bytes]]:
    """Return the rows that decode, each with its digest, and the photos' thumbnails by digest.

    They are decoded as `model` will decode them. Without one, a new model is to be fitted. A file
    that has passed with this `cache` before is only digested.
    """
    rule = model.pretrained_cfg if model else VISIBLE
    store = None if cache is None else Store(Path(cache), lasting=True, suffix=".checks")
    check = partial(_check, rule=rule, store=store)
    files = list({row.path: row for row in rows}.values())
    jobs = (files[start : start + _FILES_PER_JOB] for start in range(0, len(files), _FILES_PER_JOB))
    # Pillow warns of large sizes and odd tags, which `decode` has its own answers to.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as pool:
        results = chain.from_iterable(pool.map(lambda job: list(map(check, job)), jobs))
        results = tqdm(results, "Checking the files", len(files), leave=False, disable=None)
        checked = {row.path: result for row, result in zip(files, results, strict=True)}
    kept = []
    for row in rows:
        result = checked[row.path]
        if result.fault:
            skipped.add(row.path, "unreadable", result.fault)
        elif fault := _box_fault(row, result.size):
            skipped.add(row.path, "with a bad box", fault)
        else:
            facts = {"value_range": result.value_range, "contrast": result.contrast}
            kept.append(replace(row, digest=result.digest, shape=result.shape, **facts))
    check_alike(kept, model)
    training = (row for row in kept if row.split in ("train", "all"))
    if shown := rule.get("value_range") if model else range_of(training):
        kept = [replace(row, shown_range=shown) for row in kept]
    noted = defaultdict(list)
    for path, result in checked.items():
        if result.note:
            noted[result.note].append(str(path))
    for note, names in noted.items():
        log.warning("In %s, %s: %s.", plural(len(names), "file"), note, first_few(names))
    return kept, {c.digest: c.thumbnail for c in checked.values() if c.thumbnail}


def range_of(examples: Iterable[Example]) -> Range | None:
    """Return one range for the checked photos of more than 8 bits, if there are any."""
    photos = [one for example in examples for one in example.members or [example]]
    ranges = {photo.path: photo.value_range for photo in photos if photo.value_range}
    if not ranges:
        return None
    fractions = [
        path for path, (_, top) in ranges.items() if isinstance(top, float) and 0 < top < 2
    ]
    counts = [path for path, (_, top) in ranges.items() if isinstance(top, int) and top > 2]
    if fractions and counts:
        raise ValueError(
            f"{fractions[0]} holds fractions of one, but {counts[0]} whole numbers, so no range "
            "fits both; save all photos of more than 8 bits on one scale"
        )
    return common_range([*ranges.values()], not all(photo.value_range for photo in photos))


def _check(example: Example, rule: Rule, store: Store | None) -> _Checked:
    path = example.path
    try:
        if example.item:
            if isinstance(image := example.item(), Mapping):
                return _Checked(shape=tuple(image["input"].shape))
            check_header(image)
            photo = decode_image(image, rule=rule)
            pixels = photo.image if photo.values is None else photo.values
            digest = hashlib.sha256(repr(photo.size).encode() + pixels.tobytes()).hexdigest()
            return _described(digest, photo)
        if not path.is_file():
            return _Checked(fault="it is not a file" if path.exists() else "it does not exist")
        if is_stored(path):
            values = read_features(path)
            return _Checked(hashlib.sha256(values.data).hexdigest(), shape=values.shape)
        digest = file_digest(path)
        name = f"{PIXELS} {digest} {path.suffix.lower()} {rule.get('background')}"
        if store and (known := store.get(name)):
            facts, _, small = known.partition(b"\n")
            size, contrast = json.loads(facts)
            return _Checked(digest, "", None, size, contrast, small)
        if example.is_clip:
            found = _Checked(digest, note=scan(path).note)
        else:
            found = _described(digest, decode(path, at_least=2 * SIDE, rule=rule))
        # A note or a range may depend on the rest of the rule, and the file may just have changed.
        is_kept = store and not (found.note or found.value_range) and file_digest(path) == digest
    except (OSError, ValueError) as error:
        return _Checked(fault=str(error).removeprefix(str(path)).lstrip(": "))
    if store and is_kept:
        store.put(name, json.dumps([found.size, found.contrast]).encode() + b"\n" + found.thumbnail)
    return found


def _described(digest: str, photo: Decoded) -> _Checked:
    # Among photos smaller than a thumbnail, too many are alike by chance.
    small = thumbnail(photo.image).tobytes() if min(photo.size) >= SIDE else b""
    if photo.values is not None:  # Its contrast depends on a range that is not settled yet.
        return _Checked(digest, "", photo.note, photo.size, None, small, extremes(photo.values))
    tiny = np.asarray(photo.image.resize((CONTRAST_SIDE,) * 2, Image.Resampling.BILINEAR))
    return _Checked(
        digest, "", photo.note, photo.size, float(tiny.std((0, 1), ddof=1).max()), small
    )


def _box_fault(row: Example, size: tuple[int, int] | None) -> str:
    if not row.box or not size:
        return "it has no box to crop to" if row.cropped else ""
    left, top, width, height = row.box
    shown = f"its box at {left:g}, {top:g} of {width:g}×{height:g}"
    if min(width, height) <= 0:
        return f"{shown} is empty"
    if row.cropped and max(width, height) <= 1:
        return f"{shown} is within one pixel; boxes are in pixels, not in fractions of the photo"
    inside = min(left + width, size[0]) > max(left, 0) and min(top + height, size[1]) > max(top, 0)
    return "" if inside or not row.cropped else f"{shown} is outside its {size[0]}×{size[1]} pixels"


def without_repeats(rows: Sequence[Example], skipped: Skipped) -> list[Example]:
    """Keep each use of a file once. Refuse a file on both sides of a score, and name copies."""
    counts = Counter(row.digest for row in rows if row.digest)
    shared = [index for index, row in enumerate(rows) if counts[row.digest] > 1]
    shared.sort(key=lambda index: rows[index].split == UNLABELLED)  # so that a labelled row stays
    first, repeats, copies = dict[object, Example](), set(), defaultdict(list)
    for index in shared:
        row = rows[index]
        file = row.path.resolve()
        for earlier in (first.setdefault(file, row), first.setdefault((file, row.box), row)):
            if conflict := _conflict(earlier, row):
                paths = " or ".join(dict.fromkeys([str(earlier.path), str(row.path)]))
                advice = _SEVERAL if conflict == "in two classes" else ""
                raise ValueError(f"one file, {paths}, is {conflict}; keep it in one{advice}")
        original = first.setdefault(row.digest, row)
        if first.setdefault((file, row.box, row.in_set), row) is not row:
            repeats.add(index)
            skipped.add(row.path, "listed twice")
        elif first[file] is row and row is not original:
            copies[_conflict(original, row)].append(f"{row.path} = {original.path}")
    for conflict, pairs in copies.items():
        log.warning(
            "%s%s, which can distort the scores: %s.",
            f"{len(pairs)} files are copies of others" if pairs[1:] else "A file copies another",
            *(f", {conflict}" if conflict else "", first_few(pairs, NAMED)),
        )
    return [row for index, row in enumerate(rows) if index not in repeats]


def _conflict(a: Example, b: Example) -> str:
    """Say how two uses of one picture differ in a way that spoils a score, if they do."""
    if UNLABELLED in (a.split, b.split):
        return ""
    if a.split != b.split:
        return "in both {} and {}".format(*sorted([a.split, b.split]))
    if a.role != b.role:
        return "in both the queries and the database"
    if a.position != b.position:
        return "in two places"
    return "in two classes" if a.label != b.label and a.box == b.box else ""
