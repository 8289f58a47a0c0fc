"""Descriptors on disk: rows in NAME.npy, their paths in NAME.txt, and a NAME.fgblocks.json.

The JSON says which model made the rows. It holds digests of the other files, since any may have
been replaced, or may be the user's own. Version 0.1 wrote no JSON. Format 2 adds each photo's
digest, the boxes of crops, and local features in NAME.patches.npy and NAME.pca.npy.

The paths start from the JSON's "folder", which starts from the file's own. Before version 0.3, that
was absolute, and so could the paths be.
"""

import glob
import json
import logging
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..files import check_replaceable, check_writable, digest, file_digest, shareable, writing
from .sharing import shareable_spec

log = logging.getLogger("fgblocks")

FORMATS = ("fgblocks descriptors 1", "fgblocks descriptors 2")  # The first has no "photos".
SAMPLED_ROWS = 64


@dataclass(frozen=True)
class DescriptorFiles:
    npy: Path
    rows: Tensor  # (N, D), mapped and read-only
    lines: list[bytes]
    about: dict[str, Any]  # empty where no JSON describes these rows

    @classmethod
    def open(cls, npy: Path) -> Self:
        rows, about, txt = map_rows(npy), _about(about_file(npy)), paths_file(npy)
        if not txt.is_file():
            raise ValueError(f"{txt} is missing; `fgblocks embed` lists the paths there")
        listing = txt.read_bytes()
        lines = listing.replace(b"\r\n", b"\n").removesuffix(b"\n").split(b"\n")
        if len(lines) != len(rows):
            raise ValueError(
                f"{npy} has {len(rows)} rows, but {txt} lists {len(lines)} paths; "
                "run `fgblocks embed` again"
            )
        if about.get("rows") != _rows_digest(rows):
            about = {}
        elif about.get("paths") != digest(listing):
            log.warning(
                "%s has changed since `fgblocks embed` wrote it. Unless its lines are in the same "
                "order, the matches get wrong names.",
                txt,
            )
        return cls(npy, rows, lines, about)

    def path(self, row: int) -> Path:
        """Return a row's path: from the folder where the list starts, or failing that as listed."""
        listed, photos = _expanded(os.fsdecode(self.lines[row])), self.about.get("photos")
        folder = self.npy.parent.resolve() / _expanded(self.about.get("folder", ""))
        there = Path(os.path.normpath(folder / listed))
        is_gone = photos and photos[row] and not listed.exists()
        return there if there != listed.absolute() and (is_gone or there.exists()) else listed

    def local(self) -> tuple[Tensor, Tensor]:
        """Return the mapped patches, (N, H, W, 64), and the PCA that reduced them."""
        files = list(local_files(self.npy).values())
        if not _described(self.npy, self.about) >= set(files):
            raise ValueError(
                f"--rerank needs {files[0]} and {files[1]}, which are missing or do not belong to "
                f"{self.npy}; run `fgblocks embed --local`"
            )
        return _mapped(files[0]), _mapped(files[1])


def paths_file(npy: Path) -> Path:
    return npy.with_suffix(".txt")


def about_file(npy: Path) -> Path:
    return npy.with_suffix(".fgblocks.json")


def local_files(npy: Path) -> dict[str, Path]:
    return {key: npy.with_suffix(f".{key}.npy") for key in ("patches", "pca")}


def map_rows(npy: Path) -> Tensor:
    rows = _mapped(npy)
    if rows.ndim != 2 or not rows.numel() or not rows.is_floating_point():
        found = f"{rows.numpy().dtype} of {tuple(rows.shape)}"
        raise ValueError(f"{npy} must hold floats of (N, D), got {found}")
    return rows


def sample(rows: Tensor) -> Tensor:
    return rows[:: 1 + len(rows) // SAMPLED_ROWS]


def check_output(npy: Path, local: bool) -> None:
    """Refuse to replace `npy` or a file beside it, unless it is an earlier output."""
    if npy.suffix.lower() != ".npy":
        raise ValueError(f"--out must end in .npy, got {npy}")
    files = [paths_file(npy), about_file(npy), npy, *(local_files(npy).values() if local else ())]
    check_writable(*files)
    ours = _own_files(npy)
    for file in files:
        check_replaceable(file, ours.__contains__)


def write_descriptors(
    npy: Path,
    paths: Sequence[Path],
    batches: Iterable[Sequence[Tensor]],
    pca: Tensor | None,
    origin: dict[str, Any],
) -> None:
    """Write `batches` as they come. Each holds rows and, if there is a `pca`, their patches.

    `origin` has the model's `spec` and `fingerprint`, the digests of the `photos`, and any `boxes`.
    """
    # A relative path is listed as it was typed, unless it climbs out of the working folder.
    start = npy.parent if all(path.is_absolute() for path in paths) else Path.cwd()
    names = (shareable(p, start) if p.is_absolute() or ".." in p.parts else p for p in paths)
    arrays = {"rows": npy} | ({} if pca is None else local_files(npy))
    outdated = _own_files(npy) - {about_file(npy), paths_file(npy), *arrays.values()}
    # All are drafted before the first replaces anything, and the JSON is renamed last.
    with writing(about_file(npy), listed=False) as json_draft, ExitStack() as stack:
        files = {"paths": paths_file(npy), **arrays}
        drafts = {key: stack.enter_context(writing(files[key], listed=False)) for key in files}
        drafts["paths"].write_bytes(b"".join(os.fsencode(name) + b"\n" for name in names))
        for batch in batches:
            for key, part in zip(arrays, batch, strict=False):
                _append(drafts[key], part, len(paths))
        if pca is not None:
            _append(drafts["pca"], pca, len(pca))
        about = {"format": FORMATS[-1], "folder": shareable(start, npy.parent)}
        about |= {key: _digest(key, draft) for key, draft in drafts.items()}
        about |= origin | {"spec": shareable_spec(origin["spec"])}
        json_draft.write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    for file in outdated:
        file.unlink()


def _append(npy: Path, rows: Tensor, count: int) -> None:
    """Add to a file that will hold `count` rows. A map would crash on a full disk."""
    array = rows.numpy()
    with npy.open("ab") as file:
        if not file.tell():
            header = {"descr": array.dtype.str, "shape": (count, *array.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header | {"fortran_order": False})
        file.write(array.tobytes())


def _mapped(npy: Path) -> Tensor:
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it is read-only.
            return torch.from_numpy(np.lib.format.open_memmap(npy, "r"))
    except (ValueError, EOFError, TypeError) as error:
        raise ValueError(f"{npy} is damaged, or is not what `fgblocks embed` writes") from error


def _own_files(npy: Path) -> set[Path]:
    """Return those of the files that are as `embed` wrote them."""
    file = about_file(npy)
    # A run that was killed between its renames has left the JSON of its files as a draft.
    drafts = file.parent.glob(glob.escape(f".new-{file.name}-") + "*/*")
    own = {one for json_file in (file, *drafts) for one in _described(npy, _about(json_file))}
    return own | {file} if _about(file) else own


def _described(npy: Path, about: dict[str, Any]) -> set[Path]:
    """Return the files that have the digests in `about`."""
    found = set()
    for key, file in {"rows": npy, "paths": paths_file(npy), **local_files(npy)}.items():
        with suppress(OSError, ValueError):
            if about.get(key) == _digest(key, file):
                found.add(file)
    return found


def _about(file: Path) -> dict[str, Any]:
    """Return the JSON in `file`, or nothing if it is missing or not ours."""
    with suppress(FileNotFoundError, ValueError):
        about = json.loads(file.read_bytes())
        if isinstance(about, dict) and about.get("format") in FORMATS:
            return about
    return {}


def _expanded(name: str) -> Path:
    return Path(name).expanduser() if Path(name).parts[:1] == ("~",) else Path(name)


def _digest(key: str, file: Path) -> str:
    return file_digest(file) if key == "paths" else _rows_digest(_mapped(file))


def _rows_digest(rows: Tensor) -> str:
    """Digest the shape and a sample, since reading every row would double a search's time."""
    return digest(str(tuple(rows.shape)).encode() + sample(rows).numpy().tobytes())
