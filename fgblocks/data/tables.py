"""Tables as people and spreadsheets save them."""

import csv
import io
import json
import logging
import math
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

log = logging.getLogger("fgblocks")

MAX_BYTES = 1 << 30
MAX_JSON_KEYS = 1000
MAX_TITLE_ROWS = 1000
NOTE_HEADERS = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_GUARDED = re.compile(r"'+\s*[=+@-]")
_INDEX_HEADER = re.compile(r"|index|level_0|Unnamed: [\d.]+")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Rows of equal width with stripped cells. Empty rows, empty columns and titles are gone."""

    path: Path
    rows: list[Row]

    def error(self, row: Row, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {row.line}: {message}")

    def has(self, *columns: str) -> bool:
        top = self.rows[: MAX_TITLE_ROWS + 1]
        return any(set(columns) <= set(map(str.casefold, row.cells)) for row in top)

    def records(self, *required: str) -> list[tuple[Row, dict[str, str]]]:
        """Return the rows under the first row that names all `required` columns, in any case."""
        for start, header in enumerate(self.rows):
            names = [cell.casefold() for cell in header.cells]
            if set(required) <= set(names):
                if repeated := [n for n, count in Counter(names).items() if n and count > 1]:
                    raise self.error(header, f"the column {repeated[0]!r} is repeated")
                body = (row for row in self.rows[start + 1 :] if row.cells != header.cells)
                return [(row, dict(zip(names, row.cells, strict=True))) for row in body]
        raise ValueError(
            f"{self.path} needs a header with the columns {', '.join(required)}; "
            f"its first row is: {', '.join(self.rows[0].cells[:8])}"
        )

    def without_index(self) -> "Table":
        """Return the table without the row numbers that pandas and R write first."""
        header, *body = self.rows
        numbered = bool(body) and all(row.cells[0].isdecimal() for row in body)
        if not numbered or not _INDEX_HEADER.fullmatch(header.cells[0]) or len(header.cells) < 3:
            return self
        return Table(self.path, [Row(row.line, row.cells[1:]) for row in self.rows]).without_index()

    def number(self, row: Row, cell: str) -> float:
        """Read a number. Commas mark decimals if any in the table cannot mark thousands."""
        text = cell.replace("\N{MINUS SIGN}", "-")
        if _DECIMAL_COMMA.fullmatch(text):
            if not self._has_decimal_commas:
                raise self.error(
                    row,
                    f"the comma in {cell!r} may mark decimals or thousands; use a point or none",
                )
            text = text.replace(",", ".")
        elif self._has_decimal_commas and "." in text:
            raise self.error(row, f"{cell!r} has a point, but other numbers have decimal commas")
        return to_number(f"{self.path}, line {row.line}", text)

    def flag(self, row: Row, cell: str) -> bool:
        if cell.casefold() not in _FLAGS:
            raise self.error(row, f"expected 1 or 0, or true or false, found {cell!r}")
        return _FLAGS[cell.casefold()]

    @cached_property
    def _has_decimal_commas(self) -> bool:
        cells = (cell for row in self.rows for cell in row.cells)
        return any(_DECIMAL_COMMA.fullmatch(c) and not _MAYBE_THOUSANDS.fullmatch(c) for c in cells)


def check_size(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is over the limit of {limit >> 20} MiB")


def read_text(path: str | PathLike[str], limit: int | None = None) -> str:
    check_size(path := Path(path), limit or MAX_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return each line that is not blank, after its place for an error message."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line]


def to_number(place: str, word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{place}: expected a number, found {word!r:.80}")
    return value


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None


def read_table(path: str | PathLike[str]) -> Table:
    """Read a workbook, JSON lines, Parquet, or text parted by tabs, semicolons, commas or bars."""
    path = Path(path)
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a kind of workbook that is not read; save it as .xlsx or CSV")
    readers = {".xlsx": _workbook_rows, ".jsonl": _json_rows, ".parquet": _parquet_rows}
    rows = readers.get(path.suffix.lower(), _text_rows)(path)
    # Lone cells at the top are titles, unless the table has one column.
    rows = list(dropwhile(lambda row: _filled(row) < 2, rows)) or rows
    if not any(map(_filled, rows)):
        raise ValueError(f"{path} has no rows")
    used = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    return Table(path, [Row(row.line, _columns(row.cells, used)) for row in rows])


def _text_rows(path: Path) -> list[Row]:
    """Split at the separator that gives the most of the first 50 rows one width."""
    text = read_text(path)
    try:
        separator = max("\t;,|", key=lambda s: _regularity(_split(text[:1_000_000], s)[:50]))
        return _split(text, separator)
    except csv.Error as error:
        raise ValueError(f"{path} is no table: {error}") from None


def _workbook_rows(path: Path) -> list[Row]:
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
                raise ValueError(f"unpacked, it is over the limit of {MAX_BYTES >> 20} MiB")
            book = load_workbook(file, read_only=True, data_only=True)
            sheets = {s.title: _sheet_rows(s) for s in book if s.sheet_state == "visible"}
        except Exception as error:  # Damage gives errors of every type.
            raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    tops = {t: [row.cells for row in rows if _filled(row) > 1][:1] for t, rows in sheets.items()}
    titles = [title for title, top in tops.items() if top]
    if alike := [title for title in titles[1:] if tops[title] == tops[titles[0]]]:
        raise ValueError(
            f"the sheets {titles[0]} and {alike[0]} of {path} have the same header, and only one "
            "is read; put all rows on one sheet, or hide the other"
        )
    if len(titles) > 1:
        log.warning("Of the sheets %s in %s, only the first is read.", ", ".join(titles), path)
    return sheets[titles[0]] if titles else next(filter(None, sheets.values()), [])


def _sheet_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = (
        Row(line, [_unguarded(_cell(v)) for v in row]) for line, row in enumerate(sheet.values, 1)
    )
    return [row for row in rows if _filled(row)]


def _json_rows(path: Path) -> list[Row]:
    records = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            records[number] = parse_json(line, f"{path}, line {number}")
            if not isinstance(records[number], dict):
                raise ValueError(f"{path}, line {number}: expected an object, found {line!r:.80}")
    return _record_rows(path, records)


def _parquet_rows(path: Path) -> list[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ModuleNotFoundError:
        raise ValueError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None
    check_size(path, MAX_BYTES)
    try:
        records = parquet.read_table(path).to_pylist()
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    if any(isinstance(v, dict) and "bytes" in v for row in records[:1] for v in row.values()):
        raise ValueError(
            f"{path} holds the photos themselves; in Python, pass what datasets.load_dataset gives"
        )
    return _record_rows(path, dict(enumerate(records, 1)))


def _record_rows(path: Path, records: dict[int, dict[str, Any]]) -> list[Row]:
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(keys) > MAX_JSON_KEYS:
        raise ValueError(f"{path} is over the limit of {MAX_JSON_KEYS:,} different keys")
    body = (Row(n, [_cell(record.get(key)) for key in keys]) for n, record in records.items())
    return [Row(0, list(map(_cell, keys))), *body]


def _cell(value: Any) -> str:
    if isinstance(value, list):  # of labels
        return ";".join(map(str, value)) or ";"
    return "" if value is None else str(value).strip()


def _unguarded(cell: str) -> str:
    """Strip a cell, and the apostrophe that `write_csv` puts before what looks like a formula."""
    cell = cell.strip()
    return cell[1:].strip() if _GUARDED.match(cell) else cell


def _split(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, list(map(_unguarded, cells))) for cells in reader)
    return [row for row in rows if _filled(row)]


def _regularity(rows: list[Row]) -> int:
    """Count the rows that share the commonest width above one."""
    return max(Counter(len(row.cells) for row in rows if _filled(row) > 1).values(), default=0)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _columns(cells: list[str], used: Sequence[int]) -> list[str]:
    return [cells[column] if column < len(cells) else "" for column in used]
