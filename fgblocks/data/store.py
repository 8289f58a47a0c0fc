"""Rows of float32 values on disk, a file each, under a checksum."""

import hashlib
import os
import shutil
import zlib
from pathlib import Path

import torch
from torch import Tensor

_CHECKSUM_BYTES = 4


class Store:
    """An entry's name says all that its values depend on, so an entry never goes stale."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, name: str, row: Tensor) -> None:
        path, data = self._path(name), row.contiguous().numpy().tobytes()
        # Not `files.writing`: the checksum makes its wait for the disk needless, and several
        # runs may write one entry at once.
        draft = path.with_suffix(f".{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(data + _checksum(name, data))
            os.replace(draft, path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise OSError(f"cannot store features in {self.folder}: {error.strerror}") from error

    def get(self, name: str) -> Tensor | None:
        """None for an entry that is missing or damaged."""
        try:
            content = bytearray(self._path(name).read_bytes())
        except FileNotFoundError:
            return None
        data = memoryview(content)[:-_CHECKSUM_BYTES]
        if not data or content[-_CHECKSUM_BYTES:] != _checksum(name, data):
            return None
        return torch.frombuffer(data, dtype=torch.float32)

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def check_room(self, size: int, way_out: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"the features need about {size / 1e9:.2f} GB in {self.folder}, where "
                f"{free / 1e9:.2f} GB are free; {way_out}"
            )

    def _path(self, name: str) -> Path:
        digest = hashlib.sha256(name.encode()).hexdigest()[:32]
        return self.folder / digest[:2] / f"{digest}.features"


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    """Of the name too, so that a file in another's place counts as damaged."""
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)
