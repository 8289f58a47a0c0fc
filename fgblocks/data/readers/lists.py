"""Text files with a line for each photo: lists such as `train.txt`, CUB-200 and Tiny ImageNet."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..examples import Example, Examples, clean_name, first_few
from ..names import split_named, split_within, splits_among
from ..tables import read_lines, to_number
from .finding import find_photos
from .source import Source, check_distinct, named_by_folders

_PATH = r"(?P<path>[^,;|\t]+\.[A-Za-z]\w{1,3})"
_LINE = re.compile(rf"{_PATH}(?:\s+(?P<label>.+))?")
_LABEL_FIRST = re.compile(rf"(?P<label>[^\s,;|/\\]+)\s++{_PATH}")
_NUMBERS = re.compile(r"[-\d.]+(\s+[-\d.]+)+")
_CUB_SPLITS = {"1": "train", "0": "test"}


def read(source: Source) -> Examples | None:
    """Read lists whose lines are a path, with a label before it, after it or in its folder."""
    files = [f for f in source.files("*.txt", suffixes=[".txt"]) if _is_list(source, f)]
    if not files:
        return None
    splits = splits_of_lists(source, files)
    parts = [_rows(source, file, own if len(splits) > 1 else "all") for file, own in splits.items()]
    is_lone = len(parts) == 1 and not (source.layout or any(row.label for row in parts[0]))
    if is_lone and source.folder and len(parts[0]) < len(list(source.folder.all_files())):
        raise ValueError(
            f"{files[0]} names only some of the photos, and no list names the others. Add one, "
            "give this list as the data, or add --layout folders to use every photo"
        )
    names = ", ".join(file.name for file in splits)
    return source.listed(
        named_by_folders(_labelled_by_folders(parts)), f"lists of photos ({names})"
    )


def splits_of_lists(source: Source, files: list[Path]) -> dict[Path, str]:
    """Return each list's split. `trainval` serves only where there is no `train`."""
    splits = {file: _split_of(file) or split_within(file.stem) or "all" for file in files}
    joined = [file for file in files if file.stem.lower().startswith("trainval")]
    if any(split == "train" and file not in joined for file, split in splits.items()):
        splits = {file: split for file, split in splits.items() if file not in joined}
    elif joined:
        splits = {file: split for file, split in splits.items() if split != "val"}
    if len(set(splits.values())) < len(splits):
        raise ValueError(
            f"{source.path} has several lists for one split, among "
            f"{first_few([file.name for file in splits], 6)}. Give the one that you mean, or a "
            "folder with a copy of one for each split and --images; or add --layout folders"
        )
    return splits


def _split_of(file: Path) -> str | None:
    """Return the split of a file that is named as lists are: `val.txt`, `trainlist01.txt`."""
    return split_named(re.sub("list|labels?|(?<=train)val$", "", file.stem.lower()))


def _is_list(source: Source, file: Path) -> bool:
    """Whether a text file is meant as a list: by its name in a folder, or by its first line."""
    if source.folder and not (_split_of(file) or split_within(file.stem)):
        return False
    if not (lines := read_lines(file)):
        if _split_of(file) == "train":
            raise ValueError(f"{file} is empty; to use the folders instead, add --layout folders")
        return False
    is_meant = _split_of(file) if source.folder else source.layout
    return bool(is_meant or _LINE.fullmatch(lines[0][1]) or _LABEL_FIRST.fullmatch(lines[0][1]))


def _rows(source: Source, file: Path, split: str) -> list[Example]:
    lines, names, labels = read_lines(file), [], []
    form = _LABEL_FIRST if _has_labels_first(source, file, [line for _, line in lines]) else _LINE
    for place, line in lines:
        if not (match := form.fullmatch(line)) or _NUMBERS.fullmatch(match["label"] or ""):
            raise ValueError(
                f"{place}: expected a photo's path and one label, found {line!r:.80}; "
                "if this is no list of photos, name the layout, as in --layout folders"
            )
        names.append(match["path"])
        labels.append(clean_name(match["label"] or ""))
    paths = find_photos(source, file, names, _split_of(file) or "")
    return [Example(path, label, split=split) for path, label in zip(paths, labels, strict=True)]


def _has_labels_first(source: Source, file: Path, lines: list[str]) -> bool:
    """Whether lines such as `0 crow/1.jpg` start with a label, not with a folder `0 crow`."""
    if 2 * sum(bool(_LABEL_FIRST.fullmatch(line)) for line in lines) <= len(lines):
        return False
    with suppress(ValueError):
        pairs = zip(find_photos(source, file, lines), lines, strict=True)
        return not any(p.is_file() and p.match(glob.escape(n.replace("\\", "/"))) for p, n in pairs)
    return True


def _labelled_by_folders(parts: list[list[Example]]) -> list[Example]:
    """Label the lists that have no labels by their photos' folders, if those are classes.

    They are if the other lists give each folder one label of its own. Where no list has labels,
    the classes are the first folders that differ, below any that name splits.
    """
    rows = [row for part in parts for row in part]
    bare = [not any(row.label for row in part) for part in parts]
    if all(bare):
        parents = [Path(os.path.abspath(row.path.parent)) for row in rows]
        depth = len(Path(os.path.commonpath(parents)).parts)
        tops = sorted({name for parent in parents for name in parent.parts[depth : depth + 1]})
        depth += len(splits_among(tops)) == len(tops)
        names = ["".join(parent.parts[depth : depth + 1]) for parent in parents]
        if len(set(names) - {""}) < 2:
            return rows
        return [replace(row, label=clean_name(n)) for row, n in zip(rows, names, strict=True)]
    pairs = {(row.path.parent.name, row.label) for row in rows if row.label}
    labels = dict(pairs)
    if not 1 < len(pairs) == len(set(labels.values())):
        return rows
    return [
        replace(row, label=labels.get(row.path.parent.name, "")) if is_bare else row
        for part, is_bare in zip(parts, bare, strict=True)
        for row in part
    ]


def read_cub(source: Source) -> Examples | None:
    """Read `images/`, and the text files beside it whose lines are an id and a value."""
    if not source.folder or len(source.files("images.txt", "image_class_labels.txt")) < 2:
        return None
    root, rows = source.folder.path, []
    files = ("images", "image_class_labels", "classes", "train_test_split", "bounding_boxes")
    values = {name: _by_id(source.files(f"{name}.txt")) for name in files}

    def look_up(name: str, place: str, key: str) -> tuple[str, str]:
        if key not in values[name]:
            raise ValueError(f"{place}: the id {key} is not in {name}.txt")
        return values[name][key]

    check_distinct(root / "classes.txt", {key: v for key, (_, v) in values["classes"].items()})
    names = [name for _, name in values["images"].values()]
    paths = find_photos(source, root / "images.txt", names)
    for (key, (place, _)), path in zip(values["images"].items(), paths, strict=True):
        where, label = look_up("image_class_labels", place, key)
        label = look_up("classes", where, label)[1] if values["classes"] else label
        split, box = "all", None
        if values["train_test_split"]:
            where, flag = look_up("train_test_split", place, key)
            if not (split := _CUB_SPLITS.get(flag, "")):
                raise ValueError(f"{where}: expected 1 for train or 0 for test, found {flag!r}")
        if values["bounding_boxes"]:
            where, text = look_up("bounding_boxes", place, key)
            if len(box := tuple(to_number(where, word) for word in text.split())) != 4:
                raise ValueError(f"{where}: expected x, y, width and height, found {text!r}")
        rows.append(Example(path, clean_name(label), box, split=split))
    return source.listed(rows, "the layout of CUB-200")


def _by_id(files: list[Path]) -> dict[str, tuple[str, str]]:
    """Return the place and the value of each id. A file that is absent has none."""
    found = {}
    for place, line in read_lines(files[0]) if files else ():
        key, *value = line.split(maxsplit=1)
        if not value or key in found:
            raise ValueError(f"{place}: expected a new id and its value, found {line!r:.80}")
        found[key] = place, value[0]
    return found


def read_tiny_imagenet(source: Source) -> Examples | None:
    """Read the class folders in `train/`, and `val/val_annotations.txt`."""
    files = source.files("val/val_annotations.txt", "val_annotations.txt")
    # Many people sort val into class folders, and leave the file behind.
    is_meant = source.layout or source.images or source.files("val/images/*.*", "images/*.*")
    if not (source.folder and files and is_meant):
        return None
    rows = [
        Example(path, clean_name(folder.name), split="train")
        for split in source.folder.folders
        if split.name.lower() == "train"
        for folder in split.folders
        for path in folder.all_files()
    ]
    split, lines = "val" if rows else "all", _by_id(files)
    paths = find_photos(source, files[0], list(lines))
    for path, (_, label_and_box) in zip(paths, lines.values(), strict=True):
        rows.append(Example(path, clean_name(label_and_box.split()[0]), split=split))
    return source.listed(rows, "the layout of Tiny ImageNet")
