"""Read several features from one pass through a network."""

import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .readout import Reading, Readout, tokens_to_map
from .trace import first_tensor

Recorded = dict[str, Tensor]


class _CurrentPass(threading.local):
    recorded: Recorded | None = None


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


@dataclass(frozen=True)
class OwnMap:
    """The map at which the network ends."""

    def __call__(self, net: Any, reading: Reading, recorded: Recorded) -> Tensor:
        return reading.map


@dataclass(frozen=True)
class ModuleMap:
    """A module's output, as a map (B, C, H, W)."""

    recorder: Recorder
    layout: str

    def __call__(self, net: Any, reading: Reading, recorded: Recorded) -> Tensor:
        y = recorded[self.recorder.key]
        if self.layout == "NLC":
            return tokens_to_map(y, reading.map.shape[2], reading.map.shape[3])
        return y.permute(0, 3, 1, 2) if self.layout == "NHWC" else y


@dataclass(frozen=True)
class IntermediateMap:
    """A stage that only timm's `forward_intermediates` can lay out as a map."""

    index: int

    def __call__(self, net: Any, reading: Reading, recorded: Recorded) -> Tensor:
        return reading.stages[self.index]


@dataclass(frozen=True)
class ClassToken:
    """One token (B, C) of a module's sequence, put through the module at `norm`, if any."""

    recorder: Recorder
    position: int
    norm: str | None

    def __call__(self, net: Any, reading: Reading, recorded: Recorded) -> Tensor:
        token = recorded[self.recorder.key][:, self.position, None]
        return (net.get_submodule(self.norm)(token) if self.norm else token)[:, 0]


@dataclass(frozen=True)
class Pooled:
    """The vector (B, C) that the network's own classifier would get."""

    def __call__(self, net: Any, reading: Reading, recorded: Recorded) -> Tensor:
        return net.forward_head(reading.features, pre_logits=True).flatten(1)


Reader = OwnMap | ModuleMap | IntermediateMap | ClassToken | Pooled


class TappedReadout:
    """Runs `readout` once, and gives what each reader finds, under that reader's key."""

    def __init__(self, readout: Readout, readers: dict[str, Reader], features: bool) -> None:
        self.readout, self.readers, self.features = readout, readers, features
        self.indices = sorted({r.index for r in readers.values() if isinstance(r, IntermediateMap)})
        hooked = [r for r in readers.values() if isinstance(r, ModuleMap | ClassToken)]
        self.recorders = list(dict.fromkeys(reader.recorder for reader in hooked))

    def attach(self, net: nn.Module) -> None:
        for recorder in self.recorders:
            net.get_submodule(recorder.path).register_forward_hook(recorder)

    def __call__(self, net: Any, x: Tensor) -> dict[str, Tensor]:
        recorded: Recorded = {}
        outer, _current.recorded = _current.recorded, recorded
        try:
            reading = self.readout.read(net, x, self.indices, self.features)
        finally:
            _current.recorded = outer
        return {key: reader(net, reading, recorded) for key, reader in self.readers.items()}
