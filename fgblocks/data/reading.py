"""From a folder or a table to checked examples, with an account of every file."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from PIL import Image

from .checking import readable, without_repeats
from .examples import Data, Example, Listed, first_few
from .folders import from_folder
from .listing import Skipped, is_video, list_folder
from .names import role_named, split_named
from .positions import check_metres, number_frames
from .rows import from_rows

log = logging.getLogger("fgblocks")


def read_data(
    source: str | PathLike[str],
    *,
    several: bool = False,
    columns: Mapping[str, str] | None = None,
    sequence: bool = False,
    needs_truth: bool = True,
) -> Data:
    """The examples of a folder or a table. Logs what was read, and what was skipped.

    With `several`, an example is a clip or a set of photos. `columns` maps our column names to a
    table's own. With `sequence`, the i-th query shows the place of the i-th database photo.
    Without `needs_truth`, a folder is read even if a table in it seems to hold its ground truth.
    """
    source, skipped, tables = _existing(source), Skipped(), list[Path]()
    if not source.is_dir():
        listed, layout = from_rows(source, several, columns or {}), "a table"
    elif columns:
        raise ValueError(f"--column names the headers of a table, but {source} is a folder")
    else:
        root = list_folder(source, skipped)
        (listed, layout), tables = from_folder(root, several, skipped), root.tables
    if sequence:
        listed, layout = _as_sequences(listed, source, several, skipped), "two sequences"
    _check_truth(listed, source, tables if needs_truth else [])
    usable = without_repeats(readable(_of_one_unit(listed, several, skipped), skipped), skipped)
    skipped.report(len(usable))
    _check_remains(listed, usable, source, several, skipped)
    splits = _by_split(usable)
    unit = "photo" if not several else "set" if any(item.in_set for item in usable) else "clip"
    data = Data(source, layout, splits, unit)
    log.info("%s", data.describe())
    return data


def gather(paths: Sequence[str | PathLike[str]], *, several: bool = False) -> list[Example]:
    """The readable photos among files and under folders, with no labels.

    With `several`, each video is a clip, and the photos of each folder are a set.
    """
    skipped, files = Skipped(), list[Path]()
    for path in map(_existing, paths):
        files += list_folder(path, skipped).all_files() if path.is_dir() else [path]
    listed = [
        Listed(Example(file), in_set=file.parent if several and not is_video(file) else None)
        for file in files
    ]
    usable = readable(_of_one_unit(listed, several, skipped), skipped)
    skipped.report(len(usable))
    if not usable:
        raise _nothing_in(", ".join(map(str, paths)), several, skipped)
    return _by_split(usable)["all"]


def _existing(path: str | PathLike[str]) -> Path:
    if not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist")
    return Path(path)


def _of_one_unit(listed: Sequence[Listed], several: bool, skipped: Skipped) -> list[Listed]:
    """Photos; or else videos and the members of sets."""
    kept = []
    for item in listed:
        path = item.example.path
        if is_video(path) and not several:
            skipped.add(path, "videos", "it is a video; specs for videos start with each(...)")
        elif is_video(path):
            kept.append(replace(item, in_set=None))
        elif several and not item.in_set:
            advice = "each(...) reads sets, as <class>/<set>/<photo> or by a table's set column"
            skipped.add(path, "in no set", f"it is in no set; {advice}")
        else:
            kept.append(item)
    return kept


def _as_sequences(
    listed: Sequence[Listed], source: Path, several: bool, skipped: Skipped
) -> list[Listed]:
    if several:
        raise ValueError("a tolerance in frames pairs single photos, not sets or clips")
    # A damaged frame keeps its number, but a file that is no frame must not take one.
    suffixes, frames = Image.registered_extensions(), []
    for item in listed:
        if item.example.path.suffix.lower() in suffixes and not item.example.is_clip:
            frames.append(item)
        else:
            skipped.add(item.example.path, "not named as an image")
    return number_frames(frames, source)


def _check_truth(listed: Sequence[Listed], source: Path, tables: Sequence[Path]) -> None:
    """Refuse labels and positions that cannot be what the user means."""
    examples = [item.example for item in listed]
    labels = sorted({example.label for example in examples} - {""})
    positions = [example.position for example in examples if example.position]
    check_metres(positions, source)
    spellings: dict[str, str] = {}
    for label in labels:
        # One-letter classes are the exception: in handwriting, A and a do differ.
        if len(label) > 1 and (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"{source} has the classes {other!r} and {label!r}; spell one class one way, "
                "or rename one if they differ"
            )
    meanings = {split_named(label) or role_named(label) for label in labels}
    if len(meanings) > 1 and None not in meanings:
        raise ValueError(
            f"the classes of {source} would be {first_few(labels)}, which name splits or roles; "
            "give each photo its class, or rename them if they are classes"
        )
    if tables and examples and not labels and not positions:
        advice = f"If {first_few([str(table) for table in tables])} holds them, give that as --data"
        if any(example.role for example in examples):
            raise ValueError(
                f"{source} has a database and queries, but no class folders, and no positions in "
                f"names like @east@north@.jpg. {advice}"
            )
        log.warning("The folders of %s give no labels or positions. %s.", source, advice)


def _check_remains(
    listed: Sequence[Listed],
    usable: Sequence[Listed],
    source: Path,
    several: bool,
    skipped: Skipped,
) -> None:
    """No split or role may vanish with the files that were skipped, and no class in silence."""
    if not usable:
        raise _nothing_in(str(source), several, skipped)
    left = {(item.split, item.example.role) for item in usable}
    for split, role in sorted({(item.split, item.example.role) for item in listed} - left):
        place = str(source) if split == "all" else f"the {split} split of {source}"
        raise _nothing_in(f"the {role} files of {place}" if role else place, several, skipped)
    classes = {(item.split, item.example.label) for item in usable}
    if lost := {(item.split, item.example.label) for item in listed} - classes:
        names = [label if split == "all" else f"{split}/{label}" for split, label in sorted(lost)]
        log.warning("No readable file is left in these classes: %s.", first_few(names, 10))


def _nothing_in(place: str, several: bool, skipped: Skipped) -> ValueError:
    wanted = "video or set of photos" if several else "image"
    return ValueError(f"no readable {wanted} in {place}{skipped.first_cause()}")


def _by_split(listed: Sequence[Listed]) -> dict[str, list[Example]]:
    """The examples of each split, with the members of each set joined into one."""
    groups = defaultdict[Path | int, list[Listed]](list)
    for index, item in enumerate(listed):
        groups[item.in_set or index].append(item)
    splits = defaultdict(list)
    for group in groups.values():
        example = group[0].example
        if path := group[0].in_set:
            members = tuple(item.example.path for item in group)
            digest = hashlib.sha256("".join(item.example.digest for item in group).encode())
            example = replace(
                example, path=path, box=None, members=members, digest=digest.hexdigest()
            )
        splits[group[0].split].append(example)
    return {name: splits[name] for name in ("all", "train", "val", "test") if name in splits}
