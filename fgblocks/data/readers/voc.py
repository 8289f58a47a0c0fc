"""Pascal VOC: an XML file of boxes for each photo, and perhaps the splits in `ImageSets/Main/`."""

import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from ..examples import Example, Examples, clean_name
from ..names import names_no_class, split_within
from ..tables import check_size, read_lines, to_number
from .finding import find_photos
from .lists import splits_of_lists
from .source import Source, mentions

MAX_XML_BYTES = 4 << 20
_ANNOTATIONS = re.compile("annotations?|labels?|xmls?", re.IGNORECASE)
_LISTS = [
    f"imagesets/{folder}{name}.txt"
    for folder in ("main/", "")
    for name in ("train", "val", "trainval", "test")
]


def read(source: Source) -> Examples | None:
    if not (by_folder := _annotation_files(source)):
        return None
    lists = splits_of_lists(source, source.files(*_LISTS) if source.folder else [])
    listed = defaultdict(list)
    for file, split in lists.items():
        for _, line in read_lines(file):
            listed[line.split()[0]].append(split)
    rows, sizes = list[Example](), {}
    for (folder, own), files in by_folder.items():
        if not own and not lists and any(split for _, split in by_folder):
            raise ValueError(f"{files[0]} is in no split's folder, though other annotations are")
        notes = list(map(_parse, files))
        names = [file.relative_to(folder).with_suffix("").as_posix() for file in files]
        paths = _photos(source, folder / "*.xml", own, names, notes)
        for file, note, name, path in zip(files, notes, names, paths, strict=True):
            splits = listed[name] or listed[path.name] if lists else [own or "all"]
            if not (boxes := _boxes(file, note)):
                source.skipped.add(path, "with no box", f"it has no box in {file}")
            elif not splits:
                source.skipped.add(path, "not listed in ImageSets")
            rows += [Example(path, *box, split=split) for split in splits for box in boxes]
            sides = (note.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
            sizes[path] = tuple(int(side) if side.isdecimal() else 0 for side in sides)
    found = source.listed(source.of_stated_size(rows, sizes), "Pascal VOC")
    return found.changed(split="all") if len(found.splits) == 1 else found


def _annotation_files(source: Source) -> dict[tuple[Path, str], list[Path]]:
    """Return the XML files by their folder and its split. Those in class folders are only notes."""
    found = defaultdict(list)
    for file in source.files("*.xml", "*/*.xml", "*/*/*.xml", suffixes=[".xml"]):
        root = source.folder.path if source.folder else file.parent
        folders = file.parent.relative_to(root).parts
        known = list(takewhile(_is_no_class, folders))
        is_meant = source.layout or not source.folder or any(map(_ANNOTATIONS.fullmatch, known))
        if is_meant or (len(known) == len(folders) and _may_be_voc(file)):
            split = next(filter(None, map(split_within, known)), "")
            found[root.joinpath(*known), split].append(file)
    return found


def _may_be_voc(file: Path) -> bool:
    return not file.stat().st_size or mentions(file, "<annotation")


def _is_no_class(name: str) -> bool:
    return bool(_ANNOTATIONS.fullmatch(name) or names_no_class(name) or split_within(name))


def _photos(
    source: Source, files: Path, split: str, names: list[str], notes: list[Element]
) -> list[Path]:
    """Find the photos by the files' own names or else by `filename`, which is often out of date."""
    try:
        return find_photos(source, files, names, split)
    except ValueError:
        if not all(stated := [note.findtext("filename", "").strip() for note in notes]):
            raise
    return find_photos(source, files, stated, split)


def _parse(file: Path) -> Element:
    check_size(file, MAX_XML_BYTES)
    try:
        note = fromstring(file.read_bytes())
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{file} cannot be read as XML: {error}") from None
    if note.tag != "annotation":
        raise ValueError(
            f"{file} is not Pascal VOC, which starts with <annotation>, not <{note.tag}>; "
            "--layout names another layout"
        )
    return note


def _boxes(file: Path, note: Element) -> list[tuple[str, tuple[float, ...]]]:
    """Return each object's label and box. Its parts, such as a person's hands, are no objects."""
    boxes: list[tuple[str, tuple[float, ...]]] = []
    for number, entry in enumerate(note.findall("object"), 1):
        left, top, right, bottom = (
            to_number(f"{file}, {side} of object {number}", entry.findtext(f"bndbox/{side}", ""))
            for side in ("xmin", "ymin", "xmax", "ymax")
        )
        label = clean_name(entry.findtext("name", ""))
        boxes.append((label, (left, top, right - left, bottom - top)))
    return boxes
