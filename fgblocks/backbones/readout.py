"""The ways to get a channels-first map out of a network that follows timm's conventions."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .trace import Trace, trace


class BackboneError(ValueError):
    """A backbone cannot be built as asked. `option` is the one to blame, if any."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Features:
    def __call__(self, net: Any, x: Tensor) -> Any:
        y = net.forward_features(x)
        channels_last = getattr(net, "output_fmt", None) == "NHWC"
        return y.permute(0, 3, 1, 2) if channels_last and getattr(y, "ndim", 0) == 4 else y


@dataclass(frozen=True)
class Intermediate:
    index: int | None  # None is the last
    norm: bool
    stop_early: bool = False

    def __call__(self, net: Any, x: Tensor) -> Tensor:
        return net.forward_intermediates(
            x,
            indices=1 if self.index is None else [self.index],
            norm=self.norm,
            stop_early=self.stop_early,
            output_fmt="NCHW",
            intermediates_only=True,
        )[-1]


Readout = Features | Intermediate


def final_readout(net: nn.Module, shape: tuple[int, ...]) -> tuple[Readout, Trace]:
    """How to read the last map of `net`, and the trace of doing so."""
    readout: Readout = Features()
    run = trace(net, readout, shape)
    if not is_map(run.output) and hasattr(net, "forward_intermediates"):
        try:
            readout = Intermediate(None, norm=True)
            run = trace(net, readout, shape)
        except AssertionError:  # Hiera has no norm to apply.
            readout = Intermediate(None, norm=False)
            run = trace(net, readout, shape)
    if not is_map(run.output):
        raise BackboneError("it gives no feature map; choose another backbone or a newer timm")
    return readout, run


def is_map(output: object) -> bool:
    return isinstance(output, Tensor) and output.ndim == 4 and output.numel() > 0
