"""The `checkpoint.pt` from which a run resumes."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..files import writing
from .migrations import CHECKPOINT_STEPS, migrate

FORMAT = 4


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    # torch.save would turn a full disk into a RuntimeError that names no cause.
    torch.save({"format": FORMAT, **state}, buffer := io.BytesIO())
    with writing(path, listed=False) as draft:
        draft.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return its contents in the present format."""
    damaged = ValueError(f"{path} is damaged; delete it, and start again with --overwrite")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the archive's checksums.
            if archive.testzip():
                raise damaged
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise damaged from error
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise ValueError(f"{path} was not written by fgblocks train, so it cannot be resumed")
    if saved["format"] > FORMAT:
        raise ValueError(f"{path} has the newer format {saved['format']}; upgrade fgblocks")
    return migrate(saved, saved["format"], CHECKPOINT_STEPS)
