"""COCO JSON: one file, or a folder with one for each split."""

from pathlib import Path
from typing import Any

from ..examples import Example, Examples, clean_name, first_few
from ..names import split_within
from ..tables import parse_json, read_text, to_number
from .finding import find_photos
from .source import Source, check_distinct, mentions

_PLACES = ("annotations/*.json", "annotations.json", "*.coco.json", "*/_annotations.coco.json")
_MOST_FILES = 50  # More are some other format, with one file for each photo.


def read(source: Source) -> Examples | None:
    files = source.files(*_PLACES, suffixes=[".json"]) or _of_any_name(source)
    # The published set also describes the same photos by captions and by keypoints.
    files = [file for file in files if file.name.startswith("instances")] or files
    if len(files) > _MOST_FILES:
        return None
    found = {file: parse_json(read_text(file), str(file)) for file in files}
    found = {file: data for file, data in found.items() if _is_coco(data)}
    for file in files:
        if file not in found and (not found or _split_of(file)):
            raise ValueError(
                f"{file} is not COCO JSON, which has a list of images, each with a file_name, and "
                "a list of annotations. A detector's bare results go in as the annotations; "
                "--layout names another layout"
            )
    found = {file: data for file, data in found.items() if data.get("annotations")} or found
    if not found:
        return None
    if source.folder and not source.layout and source.files("data.yaml"):
        raise ValueError(
            f"{source.path} has both COCO JSON and data.yaml; add --layout coco or yolo"
        )
    splits = list(map(_split_of, found))
    if len(found) > 1 and len(set(splits) - {None}) < len(found):
        raise ValueError(
            f"{source.path} has COCO files that are not one for each split: "
            f"{first_few(list(map(str, found)))}. Give the one that you mean"
        )
    rows = [
        row
        for (file, data), split in zip(found.items(), splits, strict=True)
        for row in _rows(source, file, data, split if split and len(found) > 1 else "all")
    ]
    return source.listed(rows, f"COCO JSON ({', '.join(file.name for file in found)})")


def _of_any_name(source: Source) -> list[Path]:
    """Return a folder's files that hold COCO's keys. A detector's guesses are not its labels."""
    files = source.files("*.json", "*/*.json")
    return [
        file
        for file in (files if len(files) <= _MOST_FILES else source.files("*.json")[:_MOST_FILES])
        if mentions(file, '"images"', '"annotations"', '"file_name"')
        and (source.layout or (mentions(file, '"categories"') and not mentions(file, '"score"')))
    ]


def _split_of(file: Path) -> str | None:
    return split_within(file.stem) or split_within(file.parent.name)


def _is_coco(data: Any) -> bool:
    return isinstance(data, dict) and all(
        isinstance(part, list) for part in (data.get("images"), data.get("annotations", []))
    )


def _rows(source: Source, file: Path, data: dict[str, Any], split: str) -> list[Example]:
    images, categories = _by_id(file, data, "images", "file_name"), _by_id(file, data, "categories")
    names = [str(image["file_name"]) for image in images.values()]
    paths = dict(zip(images, find_photos(source, file, names), strict=True))
    if not data.get("annotations"):
        return [Example(path, split=split) for path in paths.values()]
    labels = {key: clean_name(str(category["name"])) for key, category in categories.items()}
    rows, bare, used = [], dict(paths), {}
    for number, entry in enumerate(data["annotations"], 1):
        place = f"{file}, annotation {number}"
        if not isinstance(entry, dict) or (key := str(entry.get("image_id"))) not in paths:
            raise ValueError(f"{place}: its image_id is not among the images: {entry!r:.80}")
        category = entry.get("category_id")
        if labels and category is not None and str(category) not in labels:
            raise ValueError(f"{place}: its category_id {category!r} is not among the categories")
        label = "" if category is None else labels.get(str(category), str(category))
        used[str(category)] = label
        bare.pop(key, None)
        if entry.get("iscrowd") in (1, "1"):
            source.skipped.add(paths[key], "crowds", f"annotation {number} marks a crowd")
        else:
            rows.append(Example(paths[key], label, _box(place, entry.get("bbox")), split=split))
    if source.needs_truth:  # Roboflow adds an unused category, often with the name of a class.
        check_distinct(file, used)
    source.skipped.add_all(bare.values(), "with no annotation")
    sizes = {paths[key]: (image.get("width"), image.get("height")) for key, image in images.items()}
    return source.of_stated_size(rows, sizes)


def _by_id(file: Path, data: dict[str, Any], part: str, field: str = "name") -> dict[str, Any]:
    found, entries = dict[str, Any](), data.get(part) or []
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        place = f"{file}, entry {number} of {part}"
        if not (isinstance(entry, dict) and "id" in entry and entry.get(field) not in (None, "")):
            raise ValueError(f"{place}: it needs an id and a {field}, found {entry!r:.80}")
        if found.setdefault(str(entry["id"]), entry)[field] != entry[field]:
            raise ValueError(f"{place}: the id {entry['id']!r} is used twice")
    return found


def _box(place: str, bbox: Any) -> tuple[float, ...] | None:
    if bbox in (None, []):
        return None
    rule = f"{place}: bbox must be [x, y, width, height]"
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"{rule}, found {bbox!r:.80}")
    return tuple(to_number(rule, str(value)) for value in bbox)
