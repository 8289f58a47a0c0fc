"""The guard before every output: it is never an input, another output or a file of the user's.

A model and stored descriptors say themselves who wrote them, so `saving/` tells `check_replaceable`
whether those are ours.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..files import LOCK, check_replaceable, check_writable, is_stream

Kind = Literal["file", "descriptors", "model", "pictures", "cache"]
_RUN_FILES = ("checkpoint.pt", "recipe.toml", "logs")
_MODEL_FILES = ("config.json", "model.safetensors", "README.md", *_RUN_FILES, LOCK)
_DATA_TABLES = ("metadata.csv", "_classes.csv")  # that are read wherever a folder of data has them
_DESCRIPTOR_SUFFIXES = (".txt", ".fgblocks.json", ".patches.npy", ".pca.npy")


class Output(NamedTuple):
    flag: str
    kind: Kind
    path: Path

    @property
    def is_folder(self) -> bool:
        return self.kind not in ("file", "descriptors")

    @property
    def files(self) -> list[Path]:
        """The files that it may write, as far as their names are known before the work."""
        if self.kind == "descriptors":
            return [self.path, *map(self.path.with_suffix, _DESCRIPTOR_SUFFIXES)]
        if self.kind == "model":
            return [self.path / name for name in _MODEL_FILES]
        return [] if self.is_folder else [self.path]


def guard(outputs: Sequence[Output], models: Any, data: Any) -> None:
    """Refuse outputs that would harm a file, and then make their folders.

    `models` and `data` are the values of the options that name a model, and any other input.
    """
    if not (outputs := [output for output in outputs if not is_stream(output.path)]):
        return
    _check_apart(outputs)
    saved, read = list(_paths_in(models)), list(_paths_in(data))
    inputs = set(map(_identity, read))
    of_models = {_identity(folder / name) for folder in saved for name in _MODEL_FILES}
    for output in outputs:
        flag, kind, path = output
        taken = inputs if kind == "model" else inputs | of_models  # A model may be refitted.
        in_data = not inputs.isdisjoint(map(_identity, path.resolve().parents))
        for file in (path, *output.files):
            is_table = in_data and file.name in _DATA_TABLES and file.exists()
            if is_table or _identity(file) in taken:
                raise ValueError(f"{file} is an input, which {flag} must not write; name another")
        if kind == "pictures" and in_data:
            raise ValueError(
                f"{path} is among the photos, where a later run would take the pictures of {flag} "
                "for photos; name a folder outside them"
            )
        if output.is_folder and path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file; name a folder")
        if kind == "file":
            check_replaceable(path)
    check_writable(*(output.path for output in outputs if not output.is_folder))
    check_writable(*(path / "0001.png" for _, kind, path in outputs if kind == "pictures"))


def _check_apart(outputs: Sequence[Output]) -> None:
    """Refuse a file that is also another output, or the folder of one. Folders may be shared."""
    for output, other in permutations(outputs, 2):
        theirs = set(map(_identity, [other.path, *other.files, *other.path.resolve().parents]))
        if shared := [file for file in output.files if _identity(file) in theirs]:
            raise ValueError(
                f"{shared[0]} is named for two outputs, {output.flag} and {other.flag}; "
                "give each a place of its own"
            )


def _identity(path: Path) -> object:
    """Return what all the links to a file and all its spellings share."""
    path = Path(os.path.realpath(path))
    if not os.path.exists(path):
        return path
    status = path.stat()
    return status.st_dev, status.st_ino or path


def _paths_in(value: Any) -> Iterator[Path]:
    """Yield the files and folders that a value names, also as `KIND:FILE` or `MODEL+head`."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        spellings = text, text.partition(":")[2], text.partition("+")[0]
        yield from [Path(one) for one in spellings if os.path.exists(one)][:1]
    elif isinstance(value, list | tuple | Mapping):
        for one in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(one)
