"""Descriptors on disk: rows in NAME.npy, their paths in NAME.txt, and a NAME.fgblocks.json.

The JSON says which model made the rows. It holds digests of the other two files, since either
may have been replaced since, or may be the user's own. Version 0.1 wrote no JSON.
"""

import hashlib
import json
import logging
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..files import check_writable, write_json, writing
from ..models.model import Model

log = logging.getLogger("fgblocks")

FORMAT = "fgblocks descriptors 1"
SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Stored:
    rows: Tensor  # (N, D), mapped and read-only
    lines: list[bytes]
    about: dict[str, Any]  # empty where no JSON describes these rows

    @classmethod
    def open(cls, npy: Path) -> Self:
        rows, about = map_rows(npy), _about(npy) or {}
        if not paths_file(npy).is_file():
            raise ValueError(
                f"{paths_file(npy)} is missing; `fgblocks embed` lists the paths there"
            )
        listing = paths_file(npy).read_bytes()
        if len(lines := _lines(listing)) != len(rows):
            raise ValueError(
                f"{npy} has {len(rows)} rows, but {paths_file(npy)} lists {len(lines)} paths; "
                "run `fgblocks embed` again"
            )
        if about.get("rows") != _rows_digest(rows):
            about = {}
        elif about.get("paths") != _digest(listing):
            log.warning(
                "%s has changed since `fgblocks embed` wrote it. Unless its lines are in the same "
                "order, the matches get wrong names.",
                paths_file(npy),
            )
        return cls(rows, lines, about)

    def path(self, row: int) -> Path:
        """As it was listed, or else from the folder in which `embed` ran, if it is found there."""
        listed = Path(os.fsdecode(self.lines[row]))
        there = Path(self.about.get("folder", ""), listed)
        return there if there != listed.absolute() and there.exists() else listed


def paths_file(npy: Path) -> Path:
    return npy.with_suffix(".txt")


def about_file(npy: Path) -> Path:
    return npy.with_suffix(".fgblocks.json")


def map_rows(npy: Path) -> Tensor:
    try:
        array = np.lib.format.open_memmap(npy, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{npy} is damaged, or is not what `fgblocks embed` writes") from error
    if array.ndim != 2 or not array.size or array.dtype not in (np.half, np.single, np.double):
        raise ValueError(f"{npy} must hold floats of (N, D), got {array.dtype} of {array.shape}")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it is read-only.
        return torch.from_numpy(array)


def sample(rows: Tensor) -> Tensor:
    return rows[:: 1 + len(rows) // SAMPLED_ROWS]


def check_output(npy: Path) -> None:
    """The user named only `npy`, so the files beside it must be absent or an earlier output."""
    if npy.suffix.lower() != ".npy":
        raise ValueError(f"--out must end in .npy, got {npy}")
    check_writable(npy, paths_file(npy), about_file(npy))
    for file, is_ours in ((paths_file(npy), _paths_are_ours), (about_file(npy), _about)):
        if file.exists() and not is_ours(npy):
            raise ValueError(
                f"{file} would be replaced, but it is not as `fgblocks embed` wrote it; "
                "move it, or give --out another name"
            )


def write_stored(npy: Path, paths: Sequence[Path], batches: Iterable[Tensor], model: Model) -> int:
    """Write `batches` of (B, D), one row a path, as they come. Returns D."""
    listing = b"".join(os.fsencode(path) + b"\n" for path in paths)
    # All three are drafted before the first replaces anything.
    with (
        writing(about_file(npy)) as about_draft,
        writing(paths_file(npy)) as paths_draft,
        writing(npy) as rows_draft,
    ):
        width = _write_rows(rows_draft, len(paths), batches)
        paths_draft.write_bytes(listing)
        about = {
            "format": FORMAT,
            "spec": model.spec,
            "fingerprint": model.fingerprint(),
            "folder": str(Path.cwd()),
            "rows": _rows_digest(map_rows(rows_draft)),
            "paths": _digest(listing),
        }
        write_json(about_draft, about)
    return width


def _write_rows(npy: Path, count: int, batches: Iterable[Tensor]) -> int:
    width = 0
    with npy.open("wb") as file:
        for rows in batches:
            if not width:
                width = rows.shape[1]
                file.seek(np.lib.format.open_memmap(npy, "w+", "<f4", (count, width)).offset)
            # Not through the map, where a full disk kills the process and raises nothing.
            file.write(rows.numpy().astype("<f4").tobytes())
    return width


def _about(npy: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError):
        about = json.loads(about_file(npy).read_bytes())
        if isinstance(about, dict) and about.get("format") == FORMAT:
            return about
    return None


def _paths_are_ours(npy: Path) -> bool:
    listing, about = paths_file(npy).read_bytes(), _about(npy) or {}
    if about.get("paths") == _digest(listing):
        return True
    try:
        rows = map_rows(npy)
    except (FileNotFoundError, ValueError):
        return False
    if about.get("rows") == _rows_digest(rows):
        return False  # The user has edited it.
    # With no JSON, as from version 0.1: the path of a photo for each float32 row.
    names, suffixes = [os.fsdecode(line) for line in _lines(listing)], Image.registered_extensions()
    is_listing = all(
        Path(name).suffix.lower() in suffixes or os.path.exists(name) for name in names
    )
    return rows.dtype == torch.float32 and len(names) == len(rows) and is_listing


def _lines(listing: bytes) -> list[bytes]:
    return listing.replace(b"\r\n", b"\n").removesuffix(b"\n").split(b"\n")


def _rows_digest(rows: Tensor) -> str:
    """Of the shape and a sample, since reading every row would double the time of a search."""
    return _digest(str(tuple(rows.shape)).encode() + sample(rows).numpy().tobytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
