"""A folder of splits, then roles, then classes, each of which may be absent; and Market-1501."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..examples import Example, Examples, clean_name, first_few
from ..listing import Folder, Skipped, is_video, mostly_videos
from ..names import means_unlabelled, names_no_class, role_named, splits_among
from ..positions import position_in_name
from .source import Source

_MARKET_FOLDERS = {
    "bounding_box_train": ("train", ""),
    "bounding_box_test": ("test", "database"),
    "query": ("test", "query"),
}
_MARKET_NAME = re.compile(r"(-1|\d+)_c(\d+)")


def read(source: Source) -> Examples | None:
    if not source.folder:
        return None
    multi_image, skipped = source.multi_image, source.skipped
    if multi_image is None:
        multi_image = mostly_videos(list(source.folder.all_files()))
    root = _unwrap(source.folder, multi_image, skipped)
    splits, roles = _splits(root, multi_image), _roles(root)
    parts, rest = list(splits), root.without([folder.name for _, folder in splits])
    if not splits:
        parts = [("all", root)]
    elif roles and all(split != "test" for split, _ in splits):  # train/, query/ and gallery/
        parts.append(("test", rest))
    else:
        waiting = [folder for folder in rest.folders if means_unlabelled(folder.name)]
        parts.append(("train", Folder(root.path, folders=waiting)))
        rest = rest.without([folder.name for folder in waiting])
        _check_lone_split(splits, rest)
        skipped.add_all(rest.all_files(), "outside the train, val and test folders")
    skips_empty = bool(source.layout or source.guesses)  # A class may still lack its photos.
    rows = [
        Example(path, label, None, role, position_in_name(path), split, in_set=in_set)
        for split, part in parts
        for role, folder in _by_role(part, skipped)
        for path, label, in_set in _by_class(folder, multi_image, skips_empty)
    ]
    to_label = [replace(row, label="") for row in rows if means_unlabelled(row.label)]
    rows = [row for row in rows if not means_unlabelled(row.label)]
    if source.guesses:
        rows = [replace(row, label="") if names_no_class(row.label) else row for row in rows]
    else:
        rows = _with_one_truth(rows, root.path, skipped)
    rows += to_label
    if len({row.label for row in rows}) == 1 and rows[0].label:
        rows = _with_one_class(rows, multi_image)
    return Examples(rows, str(source.path), _layout(rows, [f.name for _, f in splits]))


def read_market(source: Source) -> Examples | None:
    """Read Market-1501, where `0002_c1s1_000451_03.jpg` is identity 0002 on camera 1."""
    folders = {folder.name: folder for folder in source.folder.folders} if source.folder else {}
    if not {"bounding_box_test", "query"} <= folders.keys():
        return None
    rows = []
    for name, (split, role) in _MARKET_FOLDERS.items():
        for path in folders[name].all_files() if name in folders else ():
            if match := _MARKET_NAME.match(path.name):
                rows.append(Example(path, match[1], role=role, split=split, camera=match[2]))
            else:
                source.skipped.add(path, "with no identity and camera in the name, as in 0002_c1")
    return source.listed(rows, "the layout of Market-1501")


def _unwrap(root: Folder, multi_image: bool, skipped: Skipped) -> Folder:
    """Return the folder that holds the splits or roles: `root`, its `images` or its only one."""
    if _splits(root, multi_image) or _roles(root):
        return root
    filled = root.filled()
    for folder in filled:
        if len(filled) == 1 or folder.name.lower() == "images":
            inner = _unwrap(folder, multi_image, skipped)
            splits = _splits(inner, multi_image)
            if len(splits) > 1 or any(split.folders for _, split in splits) or _roles(inner):
                skipped.add_all(root.without([folder.name]).all_files(), f"outside {folder.path}")
                return inner
    return root


def _splits(root: Folder, multi_image: bool) -> list[tuple[str, Folder]]:
    names = splits_among([folder.name for folder in root.folders])
    named = [(names[f.name], f) for f in root.folders if f.name in names and not f.is_empty()]
    if len({split for split, _ in named}) > 1 or len(named) == len(root.filled()):
        return named
    # A class may be called "train", but a split holds folders of examples.
    return [(split, folder) for split, folder in named if _holds_classes(folder, multi_image)]


def _holds_classes(folder: Folder, multi_image: bool) -> bool:
    if not multi_image or _roles(folder):
        return bool(folder.folders)
    return any(child.folders or any(map(is_video, child.files)) for child in folder.folders)


def _check_lone_split(splits: list[tuple[str, Folder]], rest: Folder) -> None:
    (_, folder), others = splits[0], [other.name for other in rest.filled()]
    is_smaller = len(list(folder.all_files())) < len(list(rest.all_files()))
    if len(splits) == 1 and len(others) > 1 and is_smaller:
        raise ValueError(
            f"{folder.path} looks like a split, since it holds folders, but most files lie beside "
            f"it, in {first_few(others)}. If it is a class, rename it or move its photos up; "
            "if it is the data, give that folder itself"
        )


def _roles(folder: Folder) -> dict[str, str]:
    """Return the role of each subfolder that has one. Beside classes, "gallery" is a class."""
    filled = folder.filled()
    roles = {child.name: role for child in filled if (role := role_named(child.name))}
    return roles if len(set(roles.values())) == 2 or len(roles) == len(filled) else {}


def _by_role(folder: Folder, skipped: Skipped) -> list[tuple[str, Folder]]:
    if not (roles := _roles(folder)):
        return [("", folder)]
    skipped.add_all(folder.without(roles).all_files(), "outside the database and query folders")
    return [(roles[child.name], child) for child in folder.folders if child.name in roles]


def _by_class(
    folder: Folder, multi_image: bool, skips_empty: bool
) -> Iterable[tuple[Path, str, Path | None]]:
    """Yield each file with its label and its set. Those that lie loose have neither."""
    yield from ((path, "", None) for path in folder.files)
    if not folder.filled():
        return
    for child in folder.filled() if skips_empty else folder.folders:
        if child.is_empty():
            labels = child.tables[0] if child.tables else "it, or its file,"
            raise ValueError(
                f"{child.path} has no images, so it is no class. If it holds the labels, give "
                f"{labels} as the data; if the other folders are the classes, add --layout folders"
            )
        inner = splits_among([below.name for below in child.filled()])
        if len(set(inner.values())) > 1 or len(set(_roles(child).values())) > 1:
            raise ValueError(
                f"{child.path} would be one class, but it holds "
                f"{first_few([below.name for below in child.filled()])}. Splits and roles go above "
                "the classes, as in train/<class>/; or give that folder itself"
            )
        label = clean_name(child.name)
        for path in child.all_files():
            is_member = multi_image and not is_video(path) and path.parent != child.path
            yield path, label, path.parent if is_member else None


def _with_one_truth(rows: list[Example], source: Path, skipped: Skipped) -> list[Example]:
    """Keep labels for every file or for none, and positions likewise.

    The rows are places if most have a position and some have no class. Otherwise those in no class
    are skipped, unless they outnumber the rest.
    """
    placed, labelled = sum(bool(e.position) for e in rows), sum(bool(e.label) for e in rows)
    if labelled < len(rows) < 2 * placed:  # Any folders only sort the places.
        skipped.add_all((e.path for e in rows if not e.position), "with no @east@north@ name")
        return [replace(row, label="") for row in rows if row.position]
    if placed and (placed < len(rows) or not any(e.role for e in rows)):
        rows = [replace(row, position=None) for row in rows]
    if labelled in (0, len(rows)):
        return rows
    # Competitions give a test folder with no labels, which may be the largest of all.
    with_classes = {row.split for row in rows if row.label}
    loose = [i.path for i in rows if not i.label and i.split in with_classes]
    if len(loose) > labelled:
        raise ValueError(
            f"{len(loose)} files of {source}, such as {loose[0]}, are in no class folder, and only "
            f"{labelled} are in one. Sort them all into classes, or list them in a table"
        )
    skipped.add_all((e.path for e in rows if not e.label), "in no class folder")
    return [row for row in rows if row.label]


def _with_one_class(rows: list[Example], multi_image: bool) -> list[Example]:
    """Check a lone class folder, which may only wrap the photos or the real classes."""
    label, parents = rows[0].label, {row.path.parent for row in rows}
    inner = sorted({parent.name for parent in parents})
    if not multi_image and len(inner) > 1 and label not in map(clean_name, inner):
        raise ValueError(
            f"{label!r} would be the only class, and it holds the folders {first_few(inner)}. "
            "If those are the classes, give the folder that holds them"
        )
    return [replace(row, label="") for row in rows] if names_no_class(label) else rows


def _layout(rows: list[Example], split_folders: list[str]) -> str:
    labelled = any(row.label for row in rows)
    inner = "class folders" if labelled else "files in no class folders"
    if any(row.role for row in rows):
        inner = "a database and queries" + " in class folders" * labelled
    if split_folders:
        return f"the split{'s' * (len(split_folders) > 1)} {', '.join(split_folders)}, with {inner}"
    return inner
