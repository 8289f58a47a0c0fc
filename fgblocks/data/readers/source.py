"""What a reader is handed, and the steps that readers share."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from ...files import File
from ...models.model import Model
from ...photos.images import upright_size
from ..examples import Example, Examples, clean_name
from ..listing import Folder, Skipped, is_hidden, is_stored, list_folder, may_be_image
from ..tables import MAX_BYTES


@dataclass
class Source:
    """The user's data, and how to read it."""

    data: Any  # a folder, a file that lists examples, or data in memory
    multi_image: bool | None = False  # whether an example is a set or a clip; None if the data says
    columns: Mapping[str, str] | None = None  # our names -> a table's own headers
    layout: str | None = None  # the name of a reader; None takes the first that fits
    images: File | None = None  # the folder of the photos that the data's files name
    crop_to_box: bool | None = None  # None if the model or the layout decides
    model: Model | None = None  # one that exists, which names numbered labels and may expect crops
    for_head: bool = False  # whether a folder's .npy files are meant, and not its photos
    needs_truth: bool = True  # whether to point out that labels seem to have been missed
    guesses: bool = False  # whether a model will label the rows that have no label
    keep_order: bool = False  # whether results must come in the order of the user's rows
    skipped: Skipped = field(default_factory=Skipped)

    @property
    def wants_crops(self) -> bool:
        if self.crop_to_box is None:
            return bool(self.model and self.model.config.crop_to_box)
        return self.crop_to_box

    @cached_property
    def path(self) -> Path | None:
        if not isinstance(self.data, str | PathLike):
            return None
        if not Path(self.data).exists():
            raise FileNotFoundError(f"{self.data} does not exist")
        return Path(self.data)

    @cached_property
    def folder(self) -> Folder | None:
        """The files under `path`, if it is a folder: of the kind that is meant, if it has any."""
        if not (self.path and self.path.is_dir()):
            return None
        meant, other = (is_stored, may_be_image) if self.for_head else (may_be_image, is_stored)
        found = list_folder(self.path, self.skipped, meant)
        return list_folder(self.path, Skipped(), other) if found.is_empty() else found

    def files(self, *patterns: str, suffixes: Sequence[str] = ()) -> list[Path]:
        """Return a folder's files that match in any case, or the file itself if it has a suffix."""
        if not self.path or not self.path.is_dir():
            return [self.path] if self.path and self.path.suffix.lower() in suffixes else []
        found = (file for pattern in patterns for file in in_any_case(self.path, pattern))
        return [
            file
            for file in dict.fromkeys(found)
            if file.is_file() and not any(map(is_hidden, file.relative_to(self.path).parts))
        ]

    def of_stated_size(self, rows: list[Example], sizes: Mapping[Path, Any]) -> list[Example]:
        """Skip the photos that were resized or turned after their boxes were drawn."""
        changed = set()
        for path in dict.fromkeys(row.path for row in rows if row.box):
            stated = sizes[path]
            is_stated = all(isinstance(side, int | float) and side > 0 for side in stated)
            if is_stated and (size := upright_size(path)) and size != stated:
                cause = "it is {}×{} when upright, but its boxes are for {}×{}"
                self.skipped.add(path, "of another size", cause.format(*size, *stated))
                changed.add(path)
        return [row for row in rows if row.path not in changed]

    def listed(
        self, rows: Sequence[Example], layout: str, several_labels: bool = False
    ) -> Examples:
        """Return the rows that some file lists, and skip the folder's photos that it leaves out."""
        if self.folder:
            known = set(map(os.path.abspath, {*self.skipped.causes, *(row.path for row in rows)}))
            others = (p for p in self.folder.all_files() if os.path.abspath(p) not in known)
            self.skipped.add_all(others, f"not listed in {layout}")
        if (self.guesses or any(row.label for row in rows)) and not self.keep_order:
            # Else the order would decide which rows are held out.
            rows = sorted(rows, key=lambda row: row.path)
        return Examples(rows, str(self.path), layout, several_labels=several_labels)

    def misses_truth(self, found: Examples) -> bool:
        """Whether the rows say nothing to learn from or score by, although they should."""
        has_truth = found.labelled or found.has_roles or found[0].position
        return self.needs_truth and not (self.guesses or has_truth)

    def nothing_in(self, place: str) -> ValueError:
        wanted = "video or set of photos" if self.multi_image else "image"
        return ValueError(f"no readable {wanted} in {place}{self.skipped.first_cause()}")


def in_any_case(folder: Path, pattern: str) -> list[Path]:
    """Return what matches a pattern in any letter case, as it would where the data was made."""
    caseless = re.sub("[a-zA-Z]", lambda match: f"[{match[0]}{match[0].swapcase()}]", pattern)
    return [folder / name for name in sorted(glob.glob(caseless, root_dir=folder))]


def mentions(file: Path, *words: str) -> bool:
    """Whether a file holds all these words, which is how one of any name shows its layout."""
    content = file.read_bytes() if file.stat().st_size <= MAX_BYTES else b""
    return all(word.encode() in content for word in words)


def check_distinct(file: Path, names: Mapping[str, str]) -> None:
    """Refuse classes that have different ids and one name, since they would become one."""
    ids: dict[str, str] = {}
    for key, name in sorted(names.items()):
        if (other := ids.setdefault(name, key)) != key:
            raise ValueError(
                f"{file}: the classes {other} and {key} are both named {name!r}; "
                "give them two names, or one id if they are one class"
            )


def named_by_folders(rows: list[Example]) -> list[Example]:
    """Give numbered classes the names of their folders, if each has a folder to itself."""
    pairs = {(row.label, row.path.parent.name) for row in rows if row.label}
    names = {label: clean_name(name) for label, name in pairs if label.isdecimal()}
    if len(pairs) < 2 or len(set(names.values())) < len(pairs):
        return rows
    return [replace(row, label=names.get(row.label, "")) for row in rows]
