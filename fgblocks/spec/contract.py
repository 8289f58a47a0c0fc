"""What a block factory declares and receives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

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
        """The one implicit conversion; anything but a map stays as it is."""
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
    """

    kind: str
    shape: tuple[int, ...]
    dim: int
    num_classes: int | None
    _build: Callable[[str], "nn.Module"] = field(repr=False)

    def build(self, spec: str) -> "nn.Module":
        """Build a chain of blocks on this block's input."""
        return self._build(spec)


@dataclass(frozen=True)
class Declaration:
    takes: str
    gives: str


def block(
    *, takes: Literal["map", "set", "vector"], gives: Literal["map", "set", "vector", "scores"]
) -> Callable[[Factory], Factory]:
    """Declare a factory `f(ctx, *, option=default, ...) -> nn.Module` as a block."""
    if takes not in TAKES:
        raise ValueError(f"takes must be one of {', '.join(TAKES)}, got {takes!r}")
    if gives not in GIVES:
        raise ValueError(f"gives must be one of {', '.join(GIVES)}, got {gives!r}")

    def declare(factory: Factory) -> Factory:
        factory.__fgblocks__ = Declaration(takes, gives)  # type: ignore[attr-defined]
        return factory

    return declare


def declaration(factory: object) -> Declaration | None:
    return getattr(factory, "__fgblocks__", None)
