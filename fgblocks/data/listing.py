"""The files under a folder, and the account of those that are not used."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

log = logging.getLogger("fgblocks")

NAMED = 5  # files named for each reason; the rest are counted
Wanted = Callable[[Path], bool]  # whether a file may be an example


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


_VIDEOS = _suffixes("3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv y4m")
TABLES = _suffixes("csv tsv xlsx jsonl parquet")
# Any file that lists photos.
LISTS = TABLES | _suffixes("json txt xml yaml yml")
# Every other file is offered to Pillow, so that no photo is lost to an unusual name.
_NOT_IMAGES = LISTS | _suffixes(
    "7z aae bat bin bz2 cache cfg ckpt css db doc docx dvc gz h5 htm html ini ipynb js "
    "lnk lock log m mat md md5 mp3 npy npz ods onnx pdf pkl pt pth py pyc rar rst rtf "
    "safetensors sh sqlite srt tar tgz toml url wav xls xmp xz zip"
)
_NOT_IMAGE_NAMES = ("readme", "license", "licence", "makefile", "icon\r")
_TOOL_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _TOOL_FOLDERS


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS


def is_stored(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def mostly_videos(paths: Sequence[Path]) -> bool:
    return 2 * sum(map(is_video, paths)) > len(paths)


def may_be_image(path: Path) -> bool:
    return path.suffix.lower() not in _NOT_IMAGES and path.name.lower() not in _NOT_IMAGE_NAMES


class Skipped:
    """Files that are left out. A file has a cause for each of its rows that is."""

    def __init__(self) -> None:
        self.by_reason: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        self.causes: dict[Path, list[str]] = defaultdict(list)

    def add(self, path: Path, reason: str, detail: str = "") -> None:
        self.by_reason[reason].append((path, detail or reason))
        self.causes[path].append(detail or reason)

    def add_all(self, paths: Iterable[Path], reason: str) -> None:
        for path in paths:
            self.add(path, reason)

    def warn(self, used: Iterable[Path]) -> None:
        """Name a few for each reason, and count them. A photo counts once, whatever its boxes."""
        used, counts = set(used), {}
        seen = set(used)
        for reason, files in self.by_reason.items():
            for path, cause in files[:NAMED]:
                log.warning("Skipped %s%s: %s", "a row of " * (path in used), path, cause)
            counts[reason] = len({path for path, _ in files} - seen)
            seen.update(path for path, _ in files)
            if (rows := sum(path in used for path, _ in files)) and len(files) > NAMED:
                log.warning("Skipped %d of the rows of photos that are used: %s.", rows, reason)
        if count := len(seen) - len(used):
            reasons = "; ".join(f"{number} {why}" for why, number in counts.items() if number)
            log.warning("Skipped %d of %d files: %s.", count, len(seen), reasons)

    def first_cause(self) -> str:
        """Return the end of an error message, for when nothing is left."""
        for path, causes in self.causes.items():
            return f"; the first file skipped is {path}: {causes[0]}"
        return ""


@dataclass
class Folder:
    """What may be a photo or a video in a folder, in a fixed order."""

    path: Path
    files: list[Path] = field(default_factory=list)
    folders: list["Folder"] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    def all_files(self) -> Iterator[Path]:
        yield from self.files
        for folder in self.folders:
            yield from folder.all_files()

    def without(self, names: Container[str]) -> "Folder":
        return replace(self, folders=[child for child in self.folders if child.name not in names])

    def is_empty(self) -> bool:
        return next(self.all_files(), None) is None

    def filled(self) -> list["Folder"]:
        return [folder for folder in self.folders if not folder.is_empty()]


def list_folder(
    path: Path, skipped: Skipped, wanted: Wanted = may_be_image, above: tuple[Path, ...] = ()
) -> Folder:
    """List a folder. Links are followed, but for those that lead back to a folder `above`."""
    folder, above = Folder(path), (*above, path.resolve())
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            continue
        child = path / entry.name
        if not os.path.isdir(entry):
            if child.suffix.lower() in TABLES:
                folder.tables.append(child)
            elif wanted(child):
                folder.files.append(child)
        elif entry.is_symlink() and any(at.is_relative_to(child.resolve()) for at in above):
            skipped.add(child, "linking back to a folder above")
        else:
            try:
                folder.folders.append(list_folder(child, skipped, wanted, above))
            except PermissionError:
                skipped.add(child, "unreadable", "the folder may not be opened")
    return folder
