"""What the adapter needs from a library of networks."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from .trace import Trace

Size = tuple[int, int]


class Source(Protocol):
    # A name that rebuilds the same network offline, with its weights' tag.
    name: str
    # timm's data config: input_size, mean, std, interpolation, crop_pct and crop_mode.
    data_config: dict[str, Any]

    def candidates(self, size: Size) -> Iterator[dict[str, Any]]:
        """The options to try for images of `size`, best first."""

    def create(self, options: dict[str, Any], in_chans: int, size: Size) -> nn.Module:
        """A network with timm's `forward_features`."""

    def stages(self, net: nn.Module, run: Trace) -> list[str]:
        """The module paths that a `stage` index counts."""
