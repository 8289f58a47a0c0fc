"""Output in which names stay text, never Rich markup."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_first_process():
        print(text, flush=True)


def complain(text: str) -> None:
    Console(stderr=True).print(Text(text), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """The last `numbers` columns are aligned right."""
    first = len(header) - numbers
    columns = [
        Column(name, justify="right" if index >= first else "left", overflow="fold")
        for index, name in enumerate(header)
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(Text, row))
    console = Console()
    if is_first_process():  # In a pipe, a row stays on one line.
        (console if console.is_terminal else Console(width=1000)).print(grid)


def prepare(*files: Path | None) -> None:
    """Make the outputs' folders now, so that a bad path fails before the work."""
    for file in filter(None, files):
        if file.is_dir():
            raise ValueError(f"{file} is a folder; name a file")
        file.parent.mkdir(parents=True, exist_ok=True)


def write_json(file: Path | None, value: object) -> None:
    if file and is_first_process():
        file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
