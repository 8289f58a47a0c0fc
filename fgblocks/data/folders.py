"""Examples from a folder: its splits, then its roles, then its classes, each only if present."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from .examples import Example, Listed, clean_name, first_few
from .listing import Folder, Skipped, is_video
from .names import names_no_class, role_named, splits_among
from .positions import position_in_name


def from_folder(root: Folder, several: bool, skipped: Skipped) -> tuple[list[Listed], str]:
    """Every file that the layout has a place for, and the layout in words."""
    root = _unwrap(root, several, skipped)
    splits, roles = _splits(root, several), _roles(root)
    parts = list(splits)
    rest = replace(root, folders=[f for f in root.folders if all(f is not s for _, s in splits)])
    if not splits:
        parts = [("all", root)]
    elif roles and all(split != "test" for split, _ in splits):  # train/, query/ and gallery/
        parts.append(("test", rest))
    else:
        _check_lone_split(splits, rest)
        _skip(rest.all_files(), "outside the train, val and test folders", skipped)
    listed = [
        Listed(Example(path, label, role=role, position=position_in_name(path)), split, in_set)
        for split, part in parts
        for role, folder in _by_role(part, skipped)
        for path, label, in_set in _by_class(folder, several)
    ]
    listed = _with_one_truth(listed, root.path, skipped)
    if len({item.example.label for item in listed}) == 1 and listed[0].example.label:
        listed = _with_one_class(listed, several)
    return listed, _layout(listed, [folder.name for _, folder in splits])


def _unwrap(root: Folder, several: bool, skipped: Skipped) -> Folder:
    """The folder that holds the splits or roles: `root`, or its `images` or its only folder."""
    if _splits(root, several) or _roles(root):
        return root
    filled = root.filled()
    for folder in filled:
        if len(filled) == 1 or folder.name.lower() == "images":
            inner = _unwrap(folder, several, skipped)
            splits = _splits(inner, several)
            if len(splits) > 1 or any(split.folders for _, split in splits) or _roles(inner):
                rest = replace(root, folders=[other for other in filled if other is not folder])
                _skip(rest.all_files(), f"outside {folder.path}", skipped)
                return inner
    return root


def _splits(root: Folder, several: bool) -> list[tuple[str, Folder]]:
    names = splits_among([folder.name for folder in root.folders])
    named = [(names[f.name], f) for f in root.folders if f.name in names and not f.is_empty()]
    if len({split for split, _ in named}) > 1 or len(named) == len(root.filled()):
        return named
    # A class may be called "train", but a split holds folders of examples.
    return [(split, folder) for split, folder in named if _holds_classes(folder, several)]


def _holds_classes(folder: Folder, several: bool) -> bool:
    if not several or _roles(folder):
        return bool(folder.folders)
    return any(child.folders or any(map(is_video, child.files)) for child in folder.folders)


def _check_lone_split(splits: list[tuple[str, Folder]], rest: Folder) -> None:
    (_, folder), others = splits[0], [other.name for other in rest.filled()]
    if len(splits) == 1 and len(others) > 1 and _count(rest) > _count(folder):
        raise ValueError(
            f"{folder.path} looks like a split, since it holds folders, but most files lie beside "
            f"it, in {first_few(others)}. If it is a class, rename it or move its photos up; "
            "if it is the data, give that folder itself"
        )


def _roles(folder: Folder) -> dict[str, str]:
    """The role of each subfolder that has one. Beside other classes, "gallery" is a class."""
    filled = folder.filled()
    roles = {child.name: role for child in filled if (role := role_named(child.name))}
    return roles if len(set(roles.values())) == 2 or len(roles) == len(filled) else {}


def _by_role(folder: Folder, skipped: Skipped) -> list[tuple[str, Folder]]:
    if not (roles := _roles(folder)):
        return [("", folder)]
    rest = replace(folder, folders=[child for child in folder.folders if child.name not in roles])
    _skip(rest.all_files(), "outside the database and query folders", skipped)
    return [(roles[child.name], child) for child in folder.folders if child.name in roles]


def _by_class(folder: Folder, several: bool) -> Iterable[tuple[Path, str, Path | None]]:
    """Each file with its label and its set. Those that lie loose in `folder` have neither."""
    yield from ((path, "", None) for path in folder.files)
    if not folder.filled():
        return
    for child in folder.folders:
        if child.is_empty():
            raise ValueError(f"the class folder {child.path} has no images; fill it or remove it")
        inner = splits_among([below.name for below in child.filled()])
        if len(set(inner.values())) > 1 or len(set(_roles(child).values())) > 1:
            raise ValueError(
                f"{child.path} would be one class, but it holds "
                f"{first_few([below.name for below in child.filled()])}. Splits and roles go above "
                "the classes, as in train/<class>/; or give that folder itself"
            )
        label = clean_name(child.name)
        for path in child.all_files():
            is_member = several and not is_video(path) and path.parent != child.path
            yield path, label, path.parent if is_member else None


def _with_one_truth(listed: list[Listed], source: Path, skipped: Skipped) -> list[Listed]:
    """Labels and positions, each kept for every file or for none."""
    examples = [item.example for item in listed]
    placed, labelled = sum(bool(e.position) for e in examples), sum(bool(e.label) for e in examples)
    if labelled < len(listed) < 2 * placed:  # Any folders only sort the places.
        _skip((e.path for e in examples if not e.position), "with no @east@north@ name", skipped)
        return [item.changed(label="") for item in listed if item.example.position]
    if placed and (placed < len(listed) or not any(e.role for e in examples)):
        listed = [item.changed(position=None) for item in listed]
    if labelled in (0, len(listed)):
        return listed
    # Competitions give a test folder with no labels, which may be the largest of all.
    with_classes = {item.split for item in listed if item.example.label}
    loose = [i.example.path for i in listed if not i.example.label and i.split in with_classes]
    if len(loose) > labelled:
        raise ValueError(
            f"{len(loose)} files of {source}, such as {loose[0]}, are in no class folder, and only "
            f"{labelled} are in one. Sort them all into classes, or remove the subfolders"
        )
    _skip((e.path for e in examples if not e.label), "in no class folder", skipped)
    return [item for item in listed if item.example.label]


def _with_one_class(listed: list[Listed], several: bool) -> list[Listed]:
    """A lone folder may only wrap the photos, or the classes. As a class it would score 100."""
    label, parents = listed[0].example.label, {item.example.path.parent for item in listed}
    inner = sorted({parent.name for parent in parents})
    if not several and len(inner) > 1 and label not in map(clean_name, inner):
        raise ValueError(
            f"{label!r} would be the only class, and it holds the folders {first_few(inner)}. "
            "If those are the classes, give the folder that holds them"
        )
    return [item.changed(label="") for item in listed] if names_no_class(label) else listed


def _layout(listed: list[Listed], split_folders: list[str]) -> str:
    labelled = any(item.example.label for item in listed)
    inner = "class folders" if labelled else "files in no class folders"
    if any(item.example.role for item in listed):
        inner = "a database and queries" + " in class folders" * labelled
    if split_folders:
        return f"the split{'s' * (len(split_folders) > 1)} {', '.join(split_folders)}, with {inner}"
    return inner


def _count(folder: Folder) -> int:
    return sum(1 for _ in folder.all_files())


def _skip(paths: Iterable[Path], reason: str, skipped: Skipped) -> None:
    for path in paths:
        skipped.add(path, reason)
