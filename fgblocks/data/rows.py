"""Examples from the rows of a table."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from .examples import Example, Listed, clean_name
from .names import role_named, split_named
from .positions import position_on_earth
from .tables import Row, Table, read_table

log = logging.getLogger("fgblocks")

_BOX = ("x", "y", "width", "height")
_METRES = ("easting", "northing")
_DEGREES = ("latitude", "longitude")
COLUMNS = ("path", "label", "split", "role", "set", *_BOX, *_METRES, *_DEGREES)

Record = dict[str, str]


def from_rows(path: Path, several: bool, columns: Mapping[str, str]) -> list[Listed]:
    """One file for each row. `columns` gives the table's own header for any of `COLUMNS`."""
    table = read_table(path)
    records = _records(table, columns)
    labelled = any(record.get("label") for _, record in records)
    roles = [role_named(r.get("role", "")) or role_named(r.get("split", "")) for _, r in records]
    # Records of sightings have a label, a place and perhaps a role of quite another kind.
    only_labels = labelled and not any(roles)
    listed = []
    for (row, record), role in zip(records, roles, strict=True):
        if not record["path"] or (labelled and not record["label"]):
            raise table.error(row, "each row needs a path" + " and a label" * labelled)
        split = _split(table, row, record)
        needs_role = "role" in record and (record["role"] or split in ("all", "test"))
        if needs_role and not role and not only_labels:
            raise table.error(row, f"role must be query or database, found {record['role']!r}")
        example = Example(
            path.parent / record["path"].replace("\\", "/"),
            clean_name(record.get("label", "")),
            _box(table, row, record),
            role or "",
            None if only_labels else _position(table, row, record),
        )
        in_set = path.parent / record["set"] if several and record.get("set") else None
        listed.append(Listed(example, split, in_set))
    _check_agreement(table, [row for row, _ in records], listed)
    if not labelled and not any(roles) and not listed[0].example.position:
        log.warning("%s has no labels. If a column holds them, add --column label=HEADER.", path)
    # The order of the rows must not decide which photos are held out.
    return sorted(listed, key=lambda item: item.example.path) if labelled else listed


def _records(table: Table, columns: Mapping[str, str]) -> list[tuple[Row, Record]]:
    """The rows, with their cells under our names."""
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise ValueError(f"there is no column {unknown[0]!r}; choose from {', '.join(COLUMNS)}")
    given = {name: header.strip().casefold() for name, header in columns.items()}
    headers = {name: name for name in COLUMNS if name not in given.values()} | given
    if "path" not in given and not table.has("path"):
        raise ValueError(
            f"{table.path} needs a header with the columns path, label or others that say what a "
            f"photo shows; its first row is: {', '.join(table.rows[0].cells[:8])}. "
            "Name your own headers as in --column path=filename --column label=species"
        )
    required = dict.fromkeys([given.get("path", "path"), *given.values()])
    records = [
        (row, {name: cells[header] for name, header in headers.items() if header in cells})
        for row, cells in table.records(*required)
    ]
    if not records:
        raise ValueError(f"{table.path} has a header but no rows")
    if "path" not in headers:
        raise ValueError("the column path is taken for another use; add --column path=HEADER")
    return records


def _split(table: Table, row: Row, record: Record) -> str:
    if "split" not in record:
        return "all"
    if split := "test" if role_named(record["split"]) else split_named(record["split"]):
        return split
    raise table.error(row, f"split must be train, val or test, found {record['split']!r}")


def _box(table: Table, row: Row, record: Record) -> tuple[float, ...] | None:
    if not set(_BOX) <= set(record) or not any(record[column] for column in _BOX):
        return None
    box = tuple(table.number(row, record[column]) for column in _BOX)
    if min(box[2:]) <= 0:
        raise table.error(row, "a box needs a positive width and height")
    return box


def _position(table: Table, row: Row, record: Record) -> tuple[float, ...] | None:
    if set(_METRES) <= set(record):
        return tuple(table.number(row, record[column]) for column in _METRES)
    if not set(_DEGREES) <= set(record):
        return None
    latitude, longitude = (table.number(row, record[column]) for column in _DEGREES)
    if abs(latitude) > 90 or abs(longitude) > 360:
        raise table.error(
            row,
            f"latitude {latitude:g} and longitude {longitude:g} are not degrees; "
            "metres go in the columns easting and northing",
        )
    return position_on_earth(latitude, longitude)


def _check_agreement(table: Table, rows: list[Row], listed: list[Listed]) -> None:
    """A path or a set has one label, split and role, and a path has one position."""
    first: dict[tuple[str, str], tuple[Row, dict[str, object]]] = {}
    for row, item in zip(rows, listed, strict=True):
        example = item.example
        facts: dict[str, object] = {"label": example.label, "split": item.split}
        facts["role"] = example.role
        claims = [("file", example.path, facts | {"position": example.position})]
        if item.in_set:
            claims.append(("set", item.in_set, facts))
        for kind, path, claim in claims:
            earlier, known = first.setdefault((kind, os.path.normpath(path)), (row, claim))
            if fact := next((fact for fact in claim if claim[fact] != known[fact]), None):
                raise table.error(
                    row,
                    f"the {kind} {path} has the {fact} {claim[fact]!r} here, but {known[fact]!r} "
                    f"on line {earlier.line}; a {kind} has one {fact}",
                )
