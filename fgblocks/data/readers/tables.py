"""A table with one row for each file, or for each box in a file, given or found with the photos."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ..examples import Example, Examples, clean_name
from ..names import names_no_class, role_named, split_named, split_within, splits_among
from ..positions import position_on_earth
from ..tables import NOTE_HEADERS, Row, Table, read_table
from .finding import find_photos
from .source import Source, named_by_folders

log = logging.getLogger("fgblocks")

_LABELS = ("label", "labels")
_BOX = ("x", "y", "width", "height")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = ("is_query", "is_gallery")
_METRES = ("easting", "northing")
_DEGREES = ("latitude", "longitude")
COLUMNS = ("path", *_LABELS, "split", "role", "set", "group", "camera")
COLUMNS += (*_BOX, *_CORNERS, *_METRES, *_DEGREES, *_FLAGS)  # type: ignore[assignment]
_PATH_HEADERS = ("file_name", "filename", "image_id", "id")  # as published tables have it
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")
_FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")

Record = dict[str, str]


def read(source: Source) -> Examples | None:
    file, folder = source.path, source.folder
    if folder:
        tables = folder.tables or [table for child in folder.folders for table in child.tables]
        file = tables[0] if len(tables) == 1 and (source.layout or source.images) else None
    if not file:
        return None
    found = from_table(source, read_table(file), source.columns or {})
    if source.misses_truth(found):
        log.warning("%s has no labels. If it holds them, add --column label=HEADER.", file)
    return source.listed(found.rows, found.layout, found.several_labels)


def read_metadata(source: Source) -> Examples | None:
    """Read Hugging Face's `metadata.jsonl`, `.csv` or `.parquet`, or Roboflow's `_classes.csv`."""
    if not source.path or not (source.folder or source.path.name in _METADATA):
        return None
    root = source.path if source.folder else source.path.parent
    files = source.files(*_METADATA) if source.folder else [source.path]
    files = files or [
        file
        for file in source.files(*(f"{above}*/{n}" for above in ("", "data/") for n in _METADATA))
        if split_within(file.parent.name)
    ]
    tables = _without_one_hot([read_table(file) for file in files])
    has_labels = any(table.has("file_name", name) for table in tables for name in _LABELS)
    if not (tables and (has_labels or source.columns or source.layout)):
        photos = source.folder.all_files() if source.folder and source.needs_truth else ()
        folders = {photo.parent for photo in photos}
        if tables and folders and not any(_names_a_class(folder, root) for folder in folders):
            raise ValueError(
                f"{files[0]} does not have the columns file_name and label. Name its own, as in "
                "--column label=species, or add --layout folders to use the photos without labels"
            )
        return None
    if len({file.parent for file in files}) < len(files):
        raise ValueError(f"{root} has both {files[0].name} and {files[-1].name}; give one of them")
    parts = [from_table(source, table, source.columns or {}) for table in tables]
    rows = named_by_folders([row for part in parts for row in part])
    root = Path(source.images or root)
    tops = [_top_folder(row.path, root) for row in rows]
    if len(set((splits := splits_among(sorted(set(tops)))).values())) > 1:
        for index, (row, top) in enumerate(zip(rows, tops, strict=True)):
            if row.split == "all" and top not in splits:
                raise ValueError(f"{files[0]} lists {row.path}, which is in no split's folder")
            rows[index] = replace(row, split=splits[top]) if row.split == "all" else row
    in_classes = [row for row in rows if row.label and _names_a_class(row.path.parent, root)]
    other = next((row for row in in_classes if row.label != clean_name(row.path.parent.name)), None)
    if source.folder and other and not source.columns:
        raise ValueError(
            f"{other.path} has the label {other.label!r} in {files[0].name}, but it lies in a "
            "folder of another name. For the table's labels, add --column label=label; for the "
            "folders', --layout folders"
        )
    several_labels = any(part.several_labels for part in parts)
    return source.listed(rows, f"photos with {files[0].name}", several_labels)


def from_table(source: Source, table: Table, columns: Mapping[str, str]) -> Examples:
    """Make an example of each row. `columns` gives the table's own header for any of ours."""
    records = _records(table, columns)
    names = [os.path.expanduser(record["path"].replace("\\", "/")) for _, record in records]
    is_search = source.path or source.images  # Paths in memory start from the working folder.
    paths = find_photos(source, table.path, names) if is_search else map(Path, names)
    column = _label_column(table, records)
    if column == "labels" and source.needs_truth:
        _split_at_spaces(table, records)
    labelled = any(record.get(column) for _, record in records)
    roles = [_role(table, row, record) for row, record in records]
    flagged = any(roles) and bool(records[0][1].keys() & _FLAGS)
    # Records of sightings have a label, a place and perhaps a role of quite another kind.
    only_labels = labelled and not any(roles) and "role" not in columns
    rows = []
    for (row, record), path, role in zip(records, paths, roles, strict=True):
        if not record["path"]:
            raise table.error(row, "each row needs a path")
        label = _label(table, row, record, column)
        awaits = not label and (labelled or source.guesses)  # It may lack a split and a role too.
        split = _split(table, row, record, awaits)
        is_scored = not awaits and split != "train"
        needs_role = "role" in record and (record["role"] or (is_scored and split != "val"))
        if needs_role and not role and not only_labels:
            raise table.error(row, f"role must be query or database, found {record['role']!r}")
        if flagged and not role and is_scored:
            raise table.error(row, "is_query or is_gallery must be true outside the train split")
        example = Example(
            path,
            label,
            _box(table, row, record),
            role or "",
            None if only_labels else _position(table, row, record),
            split,
            clean_name(record.get("group", "")),
            clean_name(record.get("camera", "")),
            table.path.parent / record["set"] if record.get("set") else None,
        )
        rows.append(example)
    return Examples(rows, str(table.path), "a table", several_labels=column == "labels")


def headers_of(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the header to look for, in lower case, for each of our columns that may have one."""
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise ValueError(f"there is no column {unknown[0]!r}; choose from {', '.join(COLUMNS)}")
    given = {name: header.strip().casefold() for name, header in columns.items()}
    taken = {*given.values(), *(_LABELS if given.keys() & _LABELS else ())}
    return {name: name for name in COLUMNS if name not in taken} | given


def _label_column(table: Table, records: list[tuple[Row, Record]]) -> str:
    filled = [name for name in _LABELS if any(record.get(name) for _, record in records)]
    if len(filled) > 1:
        log.info("%s has both label and labels; --column labels=labels takes those.", table.path)
    return filled[0] if filled else "label"


def _split_at_spaces(table: Table, records: list[tuple[Row, Record]]) -> None:
    """Part the cells of `labels` that spaces join, in a column with no ";".

    They are parted if they differ in length, and more of them differ than there are words. Cells
    that merely share a word, as "fish crow" and "crow" do, or that hold "," or "|", are an error.
    """
    cells = {record["labels"]: row for row, record in reversed(records) if record["labels"]}
    if any(";" in cell for cell in cells):
        return
    counts = Counter(word for cell in cells for word in set(cell.split()))
    has_marks = [cell for cell in cells if "," in cell or "|" in cell]
    if not has_marks and len(counts) < len(cells) and len({len(c.split()) for c in cells}) > 1:
        log.info("The labels of %s are taken as joined by spaces.", table.path)
        for _, record in records:
            record["labels"] = ";".join(record["labels"].split())
        return
    phrases = [cell for cell in cells if len(cell.split()) > 1]
    if unclear := has_marks or [c for c in phrases if any(counts[w] > 1 for w in c.split())]:
        raise table.error(
            cells[unclear[-1]],
            f'{unclear[-1]!r} may be one label or several. Join labels by ";", not by spaces or '
            "commas; if each cell is one class, name this column as in --column label=labels",
        )


def _label(table: Table, row: Row, record: Record, column: str) -> str:
    label = clean_name(record.get(column, ""))
    parts = sorted({part.strip() for part in label.split(";")} - {""})
    if failed := next(filter(_FAILED_FORMULA.fullmatch, parts), None):
        raise table.error(
            row, f"the label {failed!r} is a spreadsheet's error; correct it, or leave it empty"
        )
    # A lone ";" says that no label applies, where an empty cell is still to be labelled.
    return ";".join(parts) or ";" if column == "labels" and label else label


def _records(table: Table, columns: Mapping[str, str]) -> list[tuple[Row, Record]]:
    """Return the rows, with their cells under our names for the columns."""
    headers = {"path": "path"} | headers_of(columns)
    if "path" not in columns and not table.has("path"):
        has_truth = "label" in columns or any(map(table.has, (*_LABELS, "xmin")))
        if not (has_truth and (header := next(filter(table.has, _PATH_HEADERS), None))):
            raise ValueError(
                f"{table.path} needs a header with the columns path, label or others that say what "
                f"a photo shows; its first row is: {', '.join(table.rows[0].cells[:8])}. "
                "Name your own headers as in --column path=filename --column label=species"
            )
        headers["path"] = header
    required = dict.fromkeys(headers[name] for name in ("path", *columns))
    records = [
        (row, {name: cells[header] for name, header in headers.items() if header in cells})
        for row, cells in table.records(*required)
    ]
    if not records:
        raise ValueError(f"{table.path} has a header but no rows")
    return records


def _role(table: Table, row: Row, record: Record) -> str | None:
    if any(record.get(name) for name in _FLAGS) and split_named(record.get("split", "")) != "train":
        asks, stored = (table.flag(row, record[n]) if n in record else None for n in _FLAGS)
        # With one flag alone, the other is its opposite.
        asks, stored = not stored if asks is None else asks, not asks if stored is None else stored
        return "both" if asks and stored else "query" if asks else "database" if stored else None
    return role_named(record.get("role", "")) or role_named(record.get("split", ""))


def _split(table: Table, row: Row, record: Record, awaits_label: bool) -> str:
    if "split" not in record:
        return "all"
    if split := "test" if role_named(record["split"]) else split_named(record["split"]):
        return split
    if awaits_label:
        return "all"
    raise table.error(row, f"split must be train, val or test, found {record['split']!r}")


def _box(table: Table, row: Row, record: Record) -> tuple[float, ...] | None:
    columns = next((c for c in (_BOX, _CORNERS) if all(name in record for name in c)), ())
    if not any(record[column] for column in columns):
        return None
    left, top, a, b = (table.number(row, record[column]) for column in columns)
    return (left, top, a, b) if columns == _BOX else (left, top, a - left, b - top)


def _position(table: Table, row: Row, record: Record) -> tuple[float, ...] | None:
    # Degrees come first, since metres of different UTM zones cannot be compared.
    if not set(_DEGREES) <= set(record):
        has_metres = set(_METRES) <= set(record)
        return tuple(table.number(row, record[name]) for name in _METRES) if has_metres else None
    latitude, longitude = (table.number(row, record[column]) for column in _DEGREES)
    if abs(latitude) > 90 or abs(longitude) > 360:
        raise table.error(
            row,
            f"latitude {latitude:g} and longitude {longitude:g} are not degrees; "
            "metres go in the columns easting and northing",
        )
    return position_on_earth(latitude, longitude)


def _top_folder(path: Path, root: Path) -> str:
    folders = path.parent.relative_to(root).parts if path.is_relative_to(root) else ()
    return next((name for name in folders if not names_no_class(name)), "")


def _names_a_class(folder: Path, root: Path) -> bool:
    return folder != root and not (split_within(folder.name) or names_no_class(folder.name))


def _without_one_hot(tables: list[Table]) -> list[Table]:
    """Turn a column of 0 and 1 for each class into `label` or, if any row has several, `labels`."""
    bodies = {t.path: list(_one_hot_rows(t)) for t in tables if t.path.name == "_classes.csv"}
    several_labels = any(";" in row.cells[1] for body in bodies.values() for row in body)
    header = Row(1, ["file_name", "labels" if several_labels else "label"])
    for row in chain(*bodies.values()):  # Roboflow marks photos with no class yet as Unlabeled.
        label = row.cells[1] or (";" if several_labels else "")
        row.cells[1] = "" if label == "Unlabeled" else label
    return [Table(t.path, [header, *bodies[t.path]]) if t.path in bodies else t for t in tables]


def _one_hot_rows(table: Table) -> Iterator[Row]:
    records = table.records("filename")
    header = next(row.cells for row in table.rows if "filename" in map(str.casefold, row.cells))
    names = [name for name in header if name.casefold() not in ("", "filename", *NOTE_HEADERS)]
    for row, cells in records:
        labels = [name for name in names if table.flag(row, cells[name.casefold()])]
        yield Row(row.line, [cells["filename"], ";".join(labels)])
