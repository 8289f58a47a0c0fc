"""The user's list of classes, and the text that describes each."""

import re
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from .examples import clean_name
from .readers.memory import text_of
from .tables import read_lines, read_table

MAX_CLASSES = 100_000
_HEADERS = ("label", "labels", "class", "classes", "name", "names")


def read_classes(source: Any) -> dict[str, str]:
    """Return each class's text, from a file, a list of names or a mapping of label to text.

    A file has a name a line, or is a table with the columns `label` and `text`. A class without a
    text is described by its name: `017.Fish_Crow` as "Fish Crow".
    """
    if isinstance(source, str | PathLike):
        pairs, where = _in_file(Path(source)), str(source)
    else:
        pairs = list(source.items()) if isinstance(source, Mapping) else [(n, "") for n in source]
        where = "classes"
    labels = [clean_name(text_of(label)) for label, _ in pairs]
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise ValueError(f"{where} must name from 2 to {MAX_CLASSES:,} classes, not {len(labels)}")
    if "" in labels:
        raise ValueError(f"class number {labels.index('') + 1} of {where} has no label")
    if repeated := [label for label, times in Counter(labels).items() if times > 1]:
        raise ValueError(f"{where} names the class {repeated[0]!r} twice")
    texts = (clean_name(text_of(text)) for _, text in pairs)
    return {label: text or name_in_words(label) for label, text in zip(labels, texts, strict=True)}


def _in_file(path: Path) -> list[tuple[str, str]]:
    table, is_list = read_table(path), path.suffix.lower() in (".txt", "")
    # A name in a list may hold a comma.
    if table.rows[0].cells[1:] and (table.has("label") or not is_list):
        return [(row["label"], row["text"]) for _, row in table.records("label", "text")]
    lines = [line for _, line in read_lines(path)] if is_list else [r.cells[0] for r in table.rows]
    names = [line.strip('",;\t') for line in lines]
    top = names[: 1 if is_list else 3]  # A table may have titles above its header.
    header = next((n for n, name in enumerate(top, 1) if name.lower() in _HEADERS), 0)
    return [(name, "") for name in names[header:] if name]


def name_in_words(label: str) -> str:
    """`017.Fish_Crow` -> `Fish Crow`."""
    return re.sub(r"^\d+\.(?=\D)", "", label).replace("_", " ").strip()
