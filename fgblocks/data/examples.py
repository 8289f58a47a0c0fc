"""The rows of a data set, as every reader gives them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .listing import is_stored, is_video

# The split of the rows that are still to be labelled.
UNLABELLED = "unlabelled"
SPLITS = ("all", "train", "val", "test", UNLABELLED)
KINDS = {1: "vector", 2: "set", 3: "map"}  # of stored features, by their number of axes
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0+")
# An empty cell, as NumPy, pandas, R, SQL and people write it.
_MISSING = {"nan", "NaN", "<NA>", "NA", "N/A", "n/a", "NULL", "null"}


@dataclass(frozen=True, slots=True)
class Example:
    """A photo, a crop, a video, a set of photos or stored features, with what is known about it."""

    path: Path  # only a name, for a set or an item in memory
    label: str = ""  # several are joined by ";"
    box: tuple[float, ...] | None = None  # left, top, width and height, in upright pixels
    role: str = ""  # "query", "database", "both" or none
    position: tuple[float, ...] | None = None  # 2 or 3 values in metres, or one frame number
    split: str = "all"
    group: str = ""  # shared by rows that are not independent; empty for a row that stands alone
    camera: str = ""
    in_set: Path | None = None
    # Loads a row that is no file: a PIL image, or a mapping whose "input" is a ready-made tensor.
    item: Callable[[], Any] | None = field(default=None, compare=False, repr=False)
    # The rest is filled in after the reader.
    joins: str = ""  # the split that an unlabelled row will be in once it has a label
    cluster: str = ""  # of bursts that were found: the groups that one fold holds out together
    guessed: bool = False  # whether a model gave the label, so that no score may count it
    cropped: bool = False  # whether the example is the crop of its box
    members: tuple["Example", ...] = ()  # the photos of a set
    digest: str = ""  # of the file's bytes, the image's pixels or the stored values
    shape: tuple[int, ...] = ()  # of a ready-made input, in memory or stored; a photo has none
    copy_of: Path | None = None  # a photo of an earlier split that this one nearly repeats
    trained_on: bool = False  # by the backbone, so that no fold may hold it out
    number: int = 0  # which row of a result it gives; the members of a set share one
    fault: str = ""  # why no model can run on it, where it keeps its row all the same
    contrast: float | None = None  # of the whole photo in colour, as `tasks.novelty` measures it
    # Of a photo of more than 8 bits: its lowest and highest value, and the range that pages show.
    value_range: tuple[float, float] | None = None
    shown_range: tuple[float, float] | None = None

    @property
    def labels(self) -> list[str]:
        return [label for part in self.label.split(";") if (label := part.strip())]

    @property
    def is_clip(self) -> bool:
        return not self.members and not self.item and is_video(self.path)

    @property
    def short_digest(self) -> str:
        """What a saved model remembers it by."""
        return self.digest[:16]

    @property
    def unit(self) -> str:
        if self.members or self.is_clip:
            return "set" if self.members else "clip"
        if is_stored(self.path):
            return KINDS.get(len(self.shape), "file")
        return "crop" if self.cropped else "photo"

    @property
    def key(self) -> tuple[Any, ...]:
        return key_of(self.record())

    def record(self) -> dict[str, Any]:
        """Return what identifies it in JSON: its path and, for a crop, its box."""
        box = {"box": list(self.box)} if self.cropped and self.box else {}
        return {"path": str(self.path), **box}


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """Immutable rows, with the facts that hold for all of them."""

    rows: Sequence[Example]
    source: str = "the data"
    layout: str = ""  # in words, for messages
    classes: Sequence[str] = ()  # in label order, where the data sets one
    several_labels: bool = False
    # Where the groups come from: "column", "folders", "found" (bursts, by their look) or "none".
    # With "auto", bursts are still to be looked for. Copies share a group whatever this says.
    grouping: str = "none"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.rows[row]

    def __iter__(self) -> Iterator[Example]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def with_rows(self, rows: Iterable[Example]) -> "Examples":
        return replace(self, rows=tuple(rows))

    def take(self, rows: Iterable[int]) -> "Examples":
        return self.with_rows(self.rows[row] for row in rows)

    def split(self, *names: str) -> "Examples":
        """Return the rows of these splits, which may be none."""
        return self.with_rows(example for example in self if example.split in names)

    def changed(self, **fields: Any) -> "Examples":
        """Return the same rows, with these fields set in each."""
        return self.with_rows(replace(example, **fields) for example in self)

    @property
    def splits(self) -> list[str]:
        """The splits that have rows, apart from the unlabelled."""
        present = {example.split for example in self}
        return [name for name in SPLITS[:-1] if name in present]

    @property
    def labelled(self) -> bool:
        return any(example.label for example in self)

    @property
    def has_roles(self) -> bool:
        """Whether any split has queries and a database. The training split may have neither."""
        return any(example.role for example in self)

    @property
    def has_positions(self) -> bool:
        return all(example.position for example in self)

    @property
    def is_sequence(self) -> bool:
        """Whether positions count frames, not metres."""
        return all(len(example.position or ()) == 1 for example in self)

    @property
    def multi_image(self) -> bool:
        """Whether the examples are sets or clips."""
        return any(example.members or example.is_clip for example in self)

    def require_labels(self) -> None:
        if not self.labelled:
            raise ValueError(
                f"{self.source} has no class folders or labels: it was read as {self.layout}. "
                f"Put each {self[0].unit} in a folder named after its class, inside its split if "
                "there are splits, or give a table with the columns path and label"
            )

    def describe(self) -> str:
        """Say the layout, the size of each split and the labels, in one sentence."""
        parts = []
        for name in SPLITS:
            if examples := self.split(name):
                where = {"all": "", UNLABELLED: " to label"}.get(name, f" in {name}")
                roles = Counter(example.role for example in examples if example.role)
                by_role = ", ".join(f"{n:,} {role}" for role, n in sorted(roles.items()))
                parts.append(count(examples) + where + (f" ({by_role})" if roles else ""))
        known = "no labels"
        if self.several_labels:
            names = sorted({label for example in self for label in example.labels})
            known = f"{plural(len(names), 'label')} ({first_few(names)}), several to a row"
        elif names := sorted({example.label for example in self} - {""}):
            known = f"{plural(len(names), 'class')} ({first_few(names)})"
        if self.has_positions and not self.is_sequence:
            known += "; positions in metres"
        return f"Read {self.source} as {self.layout}: {', '.join(parts)}; {known}."


def key_of(record: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return what tells the example of a record from any other."""
    return record["path"], *record.get("box", ())


def numbered(names: Iterable[str]) -> list[int]:
    """Number the names in order of appearance. Each empty name gets a number of its own."""
    numbers: dict[str | int, int] = {}
    return [numbers.setdefault(name or row, len(numbers)) for row, name in enumerate(names)]


def group_numbers(examples: Iterable[Example]) -> list[int]:
    return numbered(example.group for example in examples)


def rarest_labels(examples: Sequence[Example]) -> list[str]:
    sizes = Counter(label for example in examples for label in example.labels)
    return [min(example.labels, key=sizes.__getitem__, default="") for example in examples]


def clean_name(name: str) -> str:
    """Give look-alike names one spelling: macOS splits accents, and the web has odd spaces."""
    name = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name))
    return re.sub(r"\s", " ", name).strip()


def label_indices(class_names: Sequence[str]) -> dict[str, int]:
    """Map each class's own name, and the label that a reader would give it, to its index."""
    exact = {name: index for index, name in enumerate(class_names)}
    return {clean_name(name): index for name, index in exact.items()} | exact


def check_spellings(examples: Examples, known: Sequence[str] = ()) -> None:
    """Refuse two spellings of one class, and a label for an empty cell that is no `known` class."""
    spellings: dict[str, str] = {}
    for label in sorted({label for example in examples for label in example.labels}):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        plain = number[1] if (number := _WHOLE_NUMBER.fullmatch(plain)) else plain
        # One-letter classes are the exception: in handwriting, A and a do differ.
        if (other := spellings.setdefault(plain if len(label) > 1 else label, label)) != label:
            raise ValueError(
                f"{examples.source} has the classes {other!r} and {label!r}; spell one class "
                "one way, or rename one if they differ"
            )
        is_odd = label in _MISSING and label not in (*known, *examples.classes)
        if is_odd and not any(label in example.path.parts for example in examples):
            raise ValueError(
                f"{examples.source} has the label {label!r}; if it means no label, leave it empty, "
                "and if it is a class, give it another name"
            )


def check_known(labels: Iterable[str], names: Sequence[str], message: str) -> None:
    if unknown := sorted(set(labels) - set(label_indices(names))):
        raise ValueError(f"{message}: {first_few([repr(label) for label in unknown], 10)}")


def count(examples: Sequence[Example]) -> str:
    """Say how many there are, as in "1,500 photos"."""
    return plural(len(examples), examples[0].unit if examples else "photo")


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{number:,} {noun}{ending}"


def first_few(names: Sequence[str], count: int = 3) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count + 1 else ""
    return ", ".join(names[:count] if more else names) + more


def spelled_out(text: str) -> str:
    """Escape what a page or a picture cannot hold, so that distinct names stay distinct."""
    # Control characters, and the surrogates that stand for a file name's bytes that are not UTF-8.
    unwritable = "[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]"
    return re.sub(unwritable, lambda match: ascii(match[0])[1:-1], text)
