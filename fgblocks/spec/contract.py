"""What a block factory declares and receives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .parser import expressible

if TYPE_CHECKING:
    from torch import nn

Factory = TypeVar("Factory", bound=Callable[..., Any])

TAKES = ("map", "set", "vector")
GIVES = (*TAKES, "scores")
# Axes after the batch.
AXES = {
    "image": ("C", "H", "W"),
    "images": ("T", "C", "H", "W"),
    "map": ("C", "H", "W"),
    "set": ("N", "D"),
    "vector": ("D",),
    "scores": ("classes",),
}


@dataclass(frozen=True)
class Flow:
    """What passes between two steps. `shape` has no batch axis."""

    kind: str
    shape: tuple[int, ...]

    @property
    def dim(self) -> int:
        return self.shape[-1] if self.kind == "set" else self.shape[0]

    def as_set(self) -> "Flow":
        """Convert a map to the set of its positions. Any other kind stays as it is."""
        if self.kind != "map":
            return self
        return Flow("set", (self.shape[1] * self.shape[2], self.shape[0]))

    def __str__(self) -> str:
        return f"{self.kind} ({', '.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Context:
    """What a factory knows of its place in a model. Only the library makes one.

    Attributes:
        kind: The kind of the block's input, which is the kind it takes.
        shape: The input's shape without the batch. H, W and N may differ when the model runs.
        dim: The input's width: C of a map, D of a set or a vector.
        num_classes: The model's number of classes, if it has one.
        build: Builds a spec of blocks on this block's input.
    """

    kind: str
    shape: tuple[int, ...]
    dim: int
    num_classes: int | None
    build: Callable[[str], "nn.Module"] = field(repr=False)


@dataclass(frozen=True)
class Declaration:
    takes: str
    gives: str
    search: Sequence[Mapping[str, Any]] | None
    repeats: str | None


def block(
    *,
    takes: Literal["map", "set", "vector"],
    gives: Literal["map", "set", "vector", "scores"],
    search: Sequence[Mapping[str, Any]] | None = None,
    repeats: str | None = None,
) -> Callable[[Factory], Factory]:
    """Declare a factory `f(ctx, *, option=default, ...) -> nn.Module` as a block.

    Args:
        takes: The kind of its input.
        gives: The kind of its output.
        search: For a pool, the options of each variant that the search for a head tries.
            `{}` stands for the defaults, which are tried if nothing is said; `[]` tries none.
        repeats: The pool that this one only repeats on single photos. It is then tried on clips
            and sets alone.
    """
    if takes not in TAKES:
        raise ValueError(f"takes must be one of {', '.join(TAKES)}, got {takes!r}")
    if gives not in GIVES:
        raise ValueError(f"gives must be one of {', '.join(GIVES)}, got {gives!r}")
    if not isinstance(search, list | tuple | None) or not all(
        isinstance(options, Mapping) and all(map(expressible, options.values()))
        for options in search or ()
    ):
        raise ValueError(
            "search must be a list of dicts, each of options that a spec can hold, "
            f'such as [{{}}, {{"clusters": 16}}], got {search!r}'
        )

    def declare(factory: Factory) -> Factory:
        factory.__fgblocks__ = Declaration(takes, gives, search, repeats)  # type: ignore[attr-defined]
        return factory

    return declare


def declaration(factory: object) -> Declaration | None:
    return getattr(factory, "__fgblocks__", None)
