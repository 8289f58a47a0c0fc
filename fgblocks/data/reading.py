"""From the user's data to checked examples, with an account of every file."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from ..files import File
from .checking import readable, without_repeats
from .examples import SPLITS, UNLABELLED, Example, Examples, check_spellings, count, first_few
from .groups import with_groups
from .listing import LISTS, is_stored, mostly_videos
from .names import role_named, split_named
from .positions import as_sequences, check_metres
from .readers import DETECTIONS, READERS, list_examples
from .readers.source import Source

log = logging.getLogger("fgblocks")

Unusable = Literal["skip", "keep", "refuse"]


def read_data(
    data: Any,
    *,
    sequence: bool = False,
    groups: str = "auto",
    cache: File | None = None,
    **options: Any,
) -> Examples:
    """Read and check `data` in any layout. Logs what was read, and what was skipped.

    Args:
        sequence: Whether the i-th query shows the place of the i-th database photo.
        groups: "auto", "folders" or "none".
        cache: A folder that keeps what checking each file has shown.
        options: The fields of `Source`, such as `columns`, `layout` and `model`.
    """
    paths_among(data)  # It refuses an empty one.
    source = Source(data, **options)
    listed, skipped = list_examples(source, READERS), source.skipped
    if source.multi_image is None:
        has_sets = any(row.in_set for row in listed)
        source.multi_image = has_sets or mostly_videos([row.path for row in listed])
    if sequence:
        if source.multi_image:
            raise ValueError("a tolerance in frames pairs single photos, not sets or clips")
        listed = as_sequences(listed, skipped)
    _check_truth(source, listed)
    rows, thumbnails = readable(_of_one_unit(source, listed), skipped, source.model, cache)
    usable = listed.with_rows(without_repeats(rows, skipped))
    skipped.warn(row.path for row in usable)
    _check_remains(source, listed, usable)
    usable = with_groups(usable, groups, thumbnails, source.multi_image)
    rows = _joined_into_sets(usable) if source.multi_image else list(usable)
    examples = usable.with_rows(sorted(rows, key=lambda row: SPLITS.index(row.split)))
    log.info("%s", examples.describe())
    return examples


def gather(
    photos: Any, *, unusable: Unusable = "skip", cache: File | None = None, **options: Any
) -> Examples:
    """Read the examples to run a model on: files, folders, tables, boxes or data in memory.

    They come in the caller's order, and need no labels. `options` are the fields of `Source`. With
    `multi_image`, each video is a clip and each folder of photos a set. `unusable` says what
    becomes of an example that cannot be read: with "keep" it stays in its place with a `fault`,
    unless it was only found in a folder.
    """
    whole = Source(photos, needs_truth=False, keep_order=True, **options)
    whole.for_head = bool(whole.model and not whole.model.pretrained_cfg)
    paths, skipped, listed = paths_among(photos), whole.skipped, list[Example]()
    numbers, asked_for = dict[object, int](), dict[int, Example]()
    for turn, entry in enumerate(paths or [photos]):
        source = replace(whole, data=entry)
        found = _list_without_labels(source)
        if source.multi_image and not found:  # A set's row would be missing.
            raise source.nothing_in(str(entry))
        for row in found:
            in_set = row.in_set if source.multi_image and not row.is_clip else None
            key = (turn if source.folder else None, in_set) if in_set else len(listed)
            number = numbers.setdefault(key, len(numbers))
            listed.append(replace(row, number=number, in_set=in_set))
            if not source.folder or in_set == source.path:
                asked_for.setdefault(number, listed[-1])
    rows, _ = readable(_of_one_unit(whole, listed), skipped, whole.model, cache)
    if unusable == "refuse" and skipped.causes:
        raise ValueError(f"the result needs a row for every photo{skipped.first_cause()}")
    skipped.warn(row.path for row in rows)
    place = first_few(list(map(str, paths))) if paths else "the photos"
    if not rows:
        raise whole.nothing_in(place)
    rows = _joined_into_sets(rows)
    if unusable == "keep":
        for number in sorted(asked_for.keys() - {row.number for row in rows}):
            row = asked_for[number]
            fault = skipped.causes[row.path].pop(0)  # A photo may have several bad boxes.
            rows.append(replace(row, path=row.in_set or row.path, fault=fault))
    return Examples(sorted(rows, key=lambda row: row.number), place, "photos")


def paths_among(data: Any) -> Sequence[File]:
    """Return the paths that `data` consists of, or none if it is data in memory."""
    entries = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(entry, str | PathLike) for entry in entries):
        return []
    if "" in entries:  # `Path` would take it for the working folder.
        which = f"entry {entries.index('')} of the paths" if entries is data else "the path"
        raise ValueError(f"{which} is empty (''); name a photo or a folder")
    return entries


def _list_without_labels(source: Source) -> Examples:
    """List what a file names, or every file of a folder unless the crops of its boxes are meant."""
    if source.folder and source.wants_crops:
        layouts = [n for n in READERS if n != "folders"] if source.crop_to_box else DETECTIONS
    elif source.folder or (source.path and source.path.suffix.lower() not in LISTS):
        layouts = []
    else:
        layouts = list(READERS)
    found = list_examples(source, layouts)
    if found.layout and source.path:
        log.info("Read %s as %s: %s.", source.path, found.layout, count(found))
    return found.changed(label="", split="all")


def _of_one_unit(source: Source, rows: Sequence[Example]) -> list[Example]:
    """Keep the photos or, with `multi_image`, the videos and the members of sets."""
    kept, multi_image, skipped = [], source.multi_image, source.skipped
    for row in rows:
        if row.is_clip and not multi_image:
            skipped.add(row.path, "videos", "it is a video; specs for videos start with each(...)")
        elif row.is_clip:
            kept.append(replace(row, in_set=None, box=None, cropped=False))
        elif multi_image and not (row.in_set or row.item or is_stored(row.path)):
            advice = "each(...) reads sets, as <class>/<set>/<photo> or by a table's set column"
            skipped.add(row.path, "in no set", f"it is in no set; {advice}")
        else:
            kept.append(row)
    return kept


def _check_truth(source: Source, listed: Examples) -> None:
    """Refuse labels and positions that cannot be what the user means."""
    labels = sorted({label for row in listed for label in row.labels})
    positions = [row.position for row in listed if row.position]
    check_metres(positions, listed.source)
    check_spellings(listed, (source.model and source.model.class_names) or ())
    meanings = {split_named(label) or role_named(label) for label in labels}
    if len(meanings) > 1 and None not in meanings:
        raise ValueError(
            f"the classes of {listed.source} would be {first_few(labels)}, which name splits or "
            "roles; give each photo its class, or rename them if they are classes"
        )
    tables = source.folder.tables if source.folder and not (source.layout or source.guesses) else []
    if tables and listed and source.needs_truth and not labels and not positions:
        raise ValueError(
            f"{listed.source} has no class folders, and no positions in names like "
            f"@east@north@.jpg. If {first_few([str(table) for table in tables])} holds them, give "
            "that as --data; if there are none, add --layout folders"
        )


def _check_remains(source: Source, listed: Examples, usable: Examples) -> None:
    """Refuse a split, a role or a class to learn that has lost all its files, and name others."""
    if not usable:
        raise source.nothing_in(listed.source)
    needed = {(row.split, row.role) for row in listed if row.split != UNLABELLED}
    for split, role in sorted(needed - {(row.split, row.role) for row in usable}):
        place = listed.source if split == "all" else f"the {split} split of {listed.source}"
        raise source.nothing_in(f"the {role} files of {place}" if role else place)
    classes = {(row.split, row.label) for row in usable}
    if lost := {(row.split, row.label) for row in listed if row.label} - classes:
        for split, label in sorted(lost):
            if not source.model and split in ("all", "train") and not listed.several_labels:
                raise source.nothing_in(f"the class {label!r} of {listed.source}")
        names = [label if split == "all" else f"{split}/{label}" for split, label in sorted(lost)]
        log.warning("No readable file is left in these classes: %s.", first_few(names, 10))


def _joined_into_sets(rows: Sequence[Example]) -> list[Example]:
    """Replace the members of each set by one example."""
    sets = defaultdict[object, list[Example]](list)
    for index, row in enumerate(rows):
        sets[(row.number, row.in_set) if row.in_set else index].append(row)
    return [_set_of(own[0].in_set, own) if own[0].in_set else own[0] for own in sets.values()]


def _set_of(path: Path, members: list[Example]) -> Example:
    first = members[0]
    for fact in ("label", "split", "role"):
        if other := next((m for m in members if getattr(m, fact) != getattr(first, fact)), None):
            raise ValueError(
                f"the set {path} has the {fact} {getattr(first, fact)!r} for {first.path}, but "
                f"{getattr(other, fact)!r} for {other.path}; a set has one {fact}"
            )
    digest = hashlib.sha256("".join(member.digest for member in members).encode()).hexdigest()
    copy_of = next((member.copy_of for member in members if member.copy_of), None)
    own = replace(first, path=path, box=None, item=None, copy_of=copy_of)
    return replace(own, members=tuple(members), digest=digest)
