"""Run a network that follows timm's conventions, and read its map and its taps from one pass."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..graph.step import MAP
from .trace import first_tensor

# What one pass gives, by name: the "map" (B, C, H, W), what `forward_features` gave as "features",
# each of timm's intermediate maps under its index, and what each `Recorder` kept under its key.
Found = dict[str | int, Any]
Reader = Callable[[Any, Found], Tensor]


@dataclass(frozen=True)
class Readout:
    """A way to run a network. It gives the map or, with `readers`, a dict of what those find."""

    # With an index, the map is that one of `forward_intermediates`, which gets the next two.
    index: int | None = None
    norm: bool = False
    stop_early: bool = False
    readers: dict[str, Reader] = field(default_factory=dict)
    indices: Sequence[int] = ()  # the other intermediate maps that the readers need
    to_the_end: bool = False  # whether they need what runs after the last of those

    def __call__(self, net: Any, x: Tensor) -> Any:
        run = self._last_map if self.index is None else self._intermediate
        if not self.readers:
            return run(net, x)[MAP]
        found: Found = {}
        outer, _current.recorded = _current.recorded, found
        try:
            found.update(run(net, x))
        finally:
            _current.recorded = outer
        return {key: reader(net, found) for key, reader in self.readers.items()}

    def _last_map(self, net: Any, x: Tensor) -> Found:
        if self.indices:
            y, maps = net.forward_intermediates(x, indices=self.indices, output_fmt="NCHW")
        else:
            y, maps = (net.forward_features(x) if hasattr(net, "forward_features") else net(x)), []
        found: Found = {MAP: y, "features": y}
        if hasattr(net, "patch_grid"):
            found[MAP] = tokens_to_map(y, *net.patch_grid(x))
        elif getattr(net, "output_fmt", None) == "NHWC" and is_map(y):
            found[MAP] = y.permute(0, 3, 1, 2)
        return found | dict(zip(self.indices, maps, strict=True))

    def _intermediate(self, net: Any, x: Tensor) -> Found:
        wanted = [*self.indices, self.index]
        result = net.forward_intermediates(
            x,
            indices=1 if wanted == [-1] else wanted,
            norm=self.norm,
            stop_early=self.stop_early,
            output_fmt="NCHW",
            intermediates_only=not self.to_the_end,
        )
        y, maps = result if self.to_the_end else (None, result)
        return {MAP: maps[-1], "features": y} | dict(zip(self.indices, maps, strict=False))


def is_map(output: object) -> bool:
    return isinstance(output, Tensor) and output.ndim == 4 and output.numel() > 0


def tokens_to_map(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """(B, N, C) -> (B, C, rows, columns). Class tokens and registers come first; drop them."""
    patches = tokens[:, tokens.shape[1] - rows * columns :]
    return patches.transpose(1, 2).unflatten(2, (rows, columns))


class _CurrentPass(threading.local):
    recorded: Found | None = None


# Hooks write here, not on a module, so threads can share a model and a copy holds no tensor.
_current = _CurrentPass()


@dataclass(frozen=True)
class Recorder:
    """A forward hook that stays on the module at `path`, and keeps its output or its input."""

    path: str
    side: str = "output"

    @property
    def key(self) -> str:
        return f"the {self.side} of {self.path}"

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        # Gradient checkpointing runs the module again, after the pass is over.
        if _current.recorded is not None:
            value: Any = first_tensor(inputs if self.side == "input" else output)
            # Cloned, since a later in-place activation would change it.
            _current.recorded[self.key] = value.clone()


def read_map(net: Any, found: Found, key: str | int = MAP, layout: str = "NCHW") -> Tensor:
    """Return what lies under `key` as a map (B, C, H, W)."""
    if layout == "NLC":
        return tokens_to_map(found[key], *found[MAP].shape[2:])
    return found[key].permute(0, 3, 1, 2) if layout == "NHWC" else found[key]


def read_token(net: Any, found: Found, key: str, position: int, norm: str | None) -> Tensor:
    """Return one token (B, C) of the sequence under `key`, through the module at `norm`, if any."""
    token = found[key][:, position, None]
    return (net.get_submodule(norm)(token) if norm else token)[:, 0]


def read_pooled(net: Any, found: Found) -> Tensor:
    """Return the vector (B, C) that the network's own classifier would get."""
    return net.forward_head(found["features"], pre_logits=True).flatten(1)
