"""What the readers give: examples, in splits."""

import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .listing import is_video


@dataclass(frozen=True, slots=True)
class Example:
    """A photo, a video file, or a set of photos, with what is known about it."""

    path: Path
    label: str = ""
    box: tuple[float, ...] | None = None  # left, top, width and height, in upright pixels
    role: str = ""  # "query", "database" or neither
    position: tuple[float, ...] | None = None  # 2 or 3 values in metres, or one frame number
    members: tuple[Path, ...] = ()  # the photos of a set, whose `path` only names it
    digest: str = ""  # of the bytes

    @property
    def is_clip(self) -> bool:
        return not self.members and is_video(self.path)


@dataclass(frozen=True)
class Data:
    source: Path
    layout: str  # in words, for messages
    splits: dict[str, list[Example]]  # some of "train", "val" and "test"; or "all"
    unit: str = "photo"  # or "set" or "clip"

    @property
    def examples(self) -> list[Example]:
        return [example for examples in self.splits.values() for example in examples]

    @property
    def labelled(self) -> bool:
        return all(example.label for example in self.examples)

    @property
    def has_roles(self) -> bool:
        """Whether any split has queries and a database. The training split may have neither."""
        return any(example.role for example in self.examples)

    @property
    def has_positions(self) -> bool:
        return all(example.position for example in self.examples)

    @property
    def is_sequence(self) -> bool:
        """Whether positions count frames, not metres."""
        return all(len(example.position or ()) == 1 for example in self.examples)

    def require_labels(self) -> None:
        if not self.labelled:
            raise ValueError(
                f"{self.source} has no class folders or labels: it was read as {self.layout}. "
                f"Put each {self.unit} in a folder named after its class, inside its split if "
                "there are splits, or give a table with the columns path and label"
            )

    def describe(self) -> str:
        """One sentence: the layout, the size of each split, and the classes."""
        parts = []
        for split, examples in self.splits.items():
            roles = Counter(example.role for example in examples if example.role)
            count = f"{len(examples):,} {self.unit}{'s' * (len(examples) != 1)}"
            by_role = ", ".join(f"{n:,} {role}" for role, n in sorted(roles.items()))
            parts.append(count + f" in {split}" * (split != "all") + f" ({by_role})" * bool(roles))
        known = "no labels"
        if self.labelled:
            names = sorted({example.label for example in self.examples})
            known = f"{len(names):,} class{'es' * (len(names) != 1)} ({first_few(names)})"
        if self.has_positions and not self.is_sequence:
            known += "; positions in metres"
        return f"Read {self.source} as {self.layout}: {', '.join(parts)}; {known}."


@dataclass(frozen=True, slots=True)
class Listed:
    """One file as a folder or a table lists it, before it is checked or joined into a set."""

    example: Example
    split: str = "all"
    in_set: Path | None = None

    def changed(self, **fields: Any) -> "Listed":
        """The same, but for these fields of the example."""
        return replace(self, example=replace(self.example, **fields))


def hold_out(
    examples: Sequence[Example], share: float, purpose: str
) -> tuple[list[Example], list[Example]]:
    """Split off a share of each class, the same in every run. Each class keeps an example."""
    by_label = defaultdict(list)
    for example in examples:
        by_label[example.label].append(example)
    held: set[Example] = set()
    for label, group in by_label.items():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        # The bytes seed it as the text would, and also for a name that is not UTF-8.
        held.update(random.Random(label.encode(errors="surrogatepass")).sample(group, count))
    if not held:
        raise ValueError(f"no photo can be spared for {purpose}; each class needs more photos")
    return [e for e in examples if e not in held], [e for e in examples if e in held]


def clean_name(name: str) -> str:
    """One spelling for names that look alike: macOS splits accents, and the web has odd spaces."""
    name = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name))
    return re.sub(r"\s", " ", name).strip()


def label_indices(class_names: Sequence[str]) -> dict[str, int]:
    """Each class's index, under its own name and under the label that a reader would give it."""
    exact = {name: index for index, name in enumerate(class_names)}
    return {clean_name(name): index for name, index in exact.items()} | exact


def check_labels(examples: Iterable[Example], class_names: Sequence[str], message: str) -> None:
    if unknown := sorted({e.label for e in examples} - set(label_indices(class_names))):
        raise ValueError(f"{message}: {first_few([repr(label) for label in unknown], 10)}")


def first_few(names: Sequence[str], count: int = 3) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count + 1 else ""
    return ", ".join(names[:count] if more else names) + more
