"""Tables as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

MAX_BYTES = 1 << 30
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_INDEX_HEADER = re.compile(r"|index|level_0|Unnamed: [\d.]+")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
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
        return any(set(columns) <= set(map(str.casefold, row.cells)) for row in self.rows)

    def records(self, *required: str) -> list[tuple[Row, dict[str, str]]]:
        """The rows under the first row that names all `required` columns, in any letter case."""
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
        """The table without the row numbers that pandas and R write before the first column."""
        header, *body = self.rows
        numbered = bool(body) and all(row.cells[0].isdecimal() for row in body)
        if not numbered or not _INDEX_HEADER.fullmatch(header.cells[0]) or len(header.cells) < 3:
            return self
        return Table(self.path, [Row(row.line, row.cells[1:]) for row in self.rows]).without_index()

    def number(self, row: Row, cell: str) -> float:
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
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(row, f"expected a number, found {cell!r}")
        return value

    @cached_property
    def _has_decimal_commas(self) -> bool:
        cells = (cell for row in self.rows for cell in row.cells)
        return any(_DECIMAL_COMMA.fullmatch(c) and not _MAYBE_THOUSANDS.fullmatch(c) for c in cells)


def read_text(path: str | PathLike[str]) -> str:
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None


def read_table(path: str | PathLike[str]) -> Table:
    """Read a table whose cells are separated by tabs, semicolons, commas or bars."""
    path, text = Path(path), read_text(path)
    try:
        separator = max("\t;,|", key=lambda s: _regularity(_split(text[:1_000_000], s)[:50]))
        rows = _split(text, separator)
    except csv.Error as error:
        raise ValueError(f"{path} is no table: {error}") from None
    while rows and _filled(rows[0]) < 2:  # titles
        del rows[0]
    if not rows:
        raise ValueError(f"{path} has no rows of two or more cells")
    used = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    return Table(path, [Row(row.line, _columns(row.cells, used)) for row in rows])


def _split(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if _filled(row)]


def _regularity(rows: list[Row]) -> int:
    """How many rows share the commonest width above one."""
    return max(Counter(len(row.cells) for row in rows if _filled(row) > 1).values(), default=0)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _columns(cells: list[str], used: Sequence[int]) -> list[str]:
    return [cells[column] if column < len(cells) else "" for column in used]
