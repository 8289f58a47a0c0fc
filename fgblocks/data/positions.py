"""Where a photo was taken: from its name, from degrees, or by its place in a sequence."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from .examples import Examples
from .listing import Skipped

log = logging.getLogger("fgblocks")

# WGS 84, the ellipsoid of GPS.
_EQUATOR_RADIUS = 6_378_137.0
_ECCENTRICITY_SQUARED = 6.69437999014e-3
_PLACE_NAME = re.compile(r"[^@]*@([+-]?\d+\.?\d*)@([+-]?\d+\.?\d*)@")


def position_in_name(path: Path) -> tuple[float, float] | None:
    """Return the UTM metres in a name like `@0584392.84@4477153.57@17@T@.jpg`."""
    match = _PLACE_NAME.match(path.name)
    return (float(match[1]), float(match[2])) if match else None


def position_on_earth(latitude: float, longitude: float) -> tuple[float, float, float]:
    """Return metres from the Earth's centre, in which distances hold across all zones."""
    north, east = math.radians(latitude), math.radians(longitude)
    radius = _EQUATOR_RADIUS / math.sqrt(1 - _ECCENTRICITY_SQUARED * math.sin(north) ** 2)
    from_axis = radius * math.cos(north)
    height = radius * (1 - _ECCENTRICITY_SQUARED) * math.sin(north)
    return from_axis * math.cos(east), from_axis * math.sin(east), height


def check_metres(positions: Sequence[tuple[float, ...]], source: str) -> None:
    """Refuse degrees given as metres, which would put every photo within every radius.

    Numbers that fit ±90 and ±360 get a warning, or an error if they all lie within one unit.
    """
    if len(positions) < 2:
        return
    if len(set(positions)) == 1:
        raise ValueError(f"{source} gives every photo the same position, so none can be told apart")
    axes = list(zip(*positions, strict=True))
    reaches = sorted(max(map(abs, axis)) for axis in axes)
    if len(axes) != 2 or reaches[0] > 90 or reaches[1] > 360:
        return
    advice = "they must be metres, and degrees go in a table's columns latitude and longitude"
    if all(max(axis) - min(axis) < 1 for axis in axes):
        raise ValueError(f"easting and northing in {source} look like degrees; {advice}")
    # A survey of one building has numbers as small as those of several cities in degrees.
    log.warning("Easting and northing in %s are small enough to be degrees; %s.", source, advice)


def as_sequences(listed: Examples, skipped: Skipped) -> Examples:
    """Give the i-th query and the i-th database photo one position. frame2 precedes frame10."""
    # A damaged frame keeps its number, but a file that is no frame must not take one.
    suffixes = {*Image.registered_extensions(), ".npy"}
    counts, frames = Counter[tuple[str, str]](), []
    for row in sorted(listed, key=lambda row: _natural(row.path)):
        if not row.item and (row.is_clip or row.path.suffix.lower() not in suffixes):
            skipped.add(row.path, "not named as an image")
            continue
        if not row.role:
            raise ValueError(
                f"a tolerance in frames needs the folders database and queries in {listed.source}, "
                "or a table with a role for each photo"
            )
        frames.append(replace(row, label="", position=(float(counts[row.split, row.role]),)))
        counts[row.split, row.role] += 1
    for split in sorted({split for split, _ in counts}):
        queries, stored = counts[split, "query"], counts[split, "database"]
        if queries != stored:
            log.warning(
                "%s has %d queries but %d database frames; they are paired from the first on.",
                *(listed.source, queries, stored),
            )
    return replace(listed, rows=frames, layout="two sequences")


def _natural(path: Path) -> list[str | int]:
    pieces = re.split(r"(\d+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
