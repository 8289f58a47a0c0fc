"""Read every file once before the long work, so that none can end it and none leaks unseen."""

import hashlib
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .examples import Listed, first_few
from .images import decode
from .listing import NAMED, Skipped, is_video
from .video import frame_times

log = logging.getLogger("fgblocks")

_THREADS = min(8, os.cpu_count() or 1)
_FILES_PER_JOB = 16


@dataclass(frozen=True, slots=True)
class _Checked:
    digest: str = ""
    fault: str = ""
    white: int | None = None


def readable(listed: Sequence[Listed], skipped: Skipped) -> list[Listed]:
    """The files that decode, each with its digest."""
    paths = [item.example.path for item in listed]
    jobs = (paths[start : start + _FILES_PER_JOB] for start in range(0, len(paths), _FILES_PER_JOB))
    # Pillow warns of large sizes and odd tags, which `decode` has its own answers to.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as pool:
        results = [one for job in pool.map(lambda job: list(map(_check, job)), jobs) for one in job]
    kept, scaled = [], defaultdict(list)
    for item, path, result in zip(listed, paths, results, strict=True):
        if result.fault:
            skipped.add(path, "unreadable", result.fault)
            continue
        kept.append(item.changed(digest=result.digest))
        if result.white not in (None, 65535):
            scaled[result.white].append(str(path))
    for white, names in scaled.items():
        log.warning(
            "Took %d for white in %d images whose values stop there: %s.",
            *(white, len(names), first_few(names)),
        )
    return kept


def _check(path: Path) -> _Checked:
    try:
        if not path.is_file():
            return _Checked(fault="it is not a file" if path.exists() else "it does not exist")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_video(path):
            frame_times(path)
            return _Checked(digest)
        return _Checked(digest, white=decode(path, at_least=1).white)
    except (OSError, ValueError) as error:
        return _Checked(fault=str(error).removeprefix(str(path)).lstrip(": "))


def without_repeats(listed: Sequence[Listed], skipped: Skipped) -> list[Listed]:
    """Each file once. One that stands on both sides of a score is refused; copies are named."""
    by_digest = defaultdict(list)
    for index, item in enumerate(listed):
        by_digest[item.example.digest].append(index)
    repeats, copies = set(), defaultdict(list)
    for indices in (indices for indices in by_digest.values() if len(indices) > 1):
        by_file: dict[Path, Listed] = {}
        original, seen = listed[indices[0]], set()
        for index in indices:
            item = listed[index]
            file = item.example.path.resolve()
            first = by_file.setdefault(file, item)
            if conflict := _conflict(first, item):
                paths = dict.fromkeys(str(one.example.path) for one in (first, item))
                raise ValueError(f"one file, {' or '.join(paths)}, is {conflict}; keep it in one")
            if (use := (file, item.in_set, item.example.box)) in seen:
                repeats.add(index)
                skipped.add(item.example.path, "listed twice")
            elif first is item and item is not original:
                copies[_conflict(original, item)].append((original, item))
            seen.add(use)
    for conflict, pairs in copies.items():
        _name_copies(pairs, conflict)
    return [item for index, item in enumerate(listed) if index not in repeats]


def _conflict(a: Listed, b: Listed) -> str:
    """Where two uses of one picture differ in a way that spoils a score, if they do."""
    if a.split != b.split:
        return "in both {} and {}".format(*sorted([a.split, b.split]))
    if a.example.role != b.example.role:
        return "in both the queries and the database"
    return "in two classes" if a.example.label != b.example.label else ""


def _name_copies(pairs: list[tuple[Listed, Listed]], conflict: str) -> None:
    named = first_few([f"{b.example.path} = {a.example.path}" for a, b in pairs], NAMED)
    where = f", {conflict}" if conflict else ""
    log.warning(
        "%d files are copies of others%s, which can distort the scores: %s.",
        *(len(pairs), where, named),
    )
