"""The interface that each library of networks is adapted to."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from .trace import Trace

HeightWidth = tuple[int, int]


class BackboneError(ValueError):
    """A backbone cannot be built as asked. `option` is the one to blame, if any."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Request:
    """A backbone as a spec names it, and where its weights come from."""

    name: str
    options: dict[str, Any]
    pretrained: bool = False
    # Weights from the user's own file, which take the place of the library's.
    state: dict[str, Any] | None = None
    # While a saved model is rebuilt, offline: each source's `saved_config`, under its name.
    saved: dict[str, Any] | None = None

    @property
    def brings_weights(self) -> bool:
        return self.pretrained or self.state is not None or self.saved is not None

    def warn_if_untrained(self) -> None:
        """Warn that the backbone names a checkpoint, but will not load its weights."""
        if not self.brings_weights:
            message = "is built with random weights. Pass pretrained=True to load its own."
            warnings.warn(f"{self.name} {message}", stacklevel=2)


class Source:
    """Looks up one backbone from a `Request`. No network is built before `create`."""

    name: str  # rebuilds the same network offline, with its weights' tag
    data_config: dict[str, Any]  # timm's description of the preprocessing
    saved_config: dict[str, Any] | None = None  # anything else that rebuilding needs, as JSON

    def __init__(self, request: Request) -> None:
        self.request, self.name, self.options = request, request.name, dict(request.options)
        self.is_random = not request.brings_weights

    @property
    def own_size(self) -> HeightWidth:
        return tuple(self.data_config["input_size"][-2:])

    def candidates(self, size: HeightWidth) -> list[dict[str, Any]]:
        """Return the options to try for images of `size`, best first."""
        return [self.options]

    def create(self, options: dict[str, Any], in_chans: int, size: HeightWidth) -> nn.Module:
        """Return the network, with the weights that were requested.

        It has timm's `forward_features`, and `forward_head` if it has a pool of its own.
        """
        raise NotImplementedError

    def stages(self, net: Any, run: Trace) -> list[str]:
        """Return the module paths that a `stage` index counts."""
        return [stage["module"] for stage in getattr(net, "feature_info", None) or []]


def data_config_of(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The preprocessing in a `pretrained_cfg`, with timm's defaults for what it leaves out."""
    from timm.models import PretrainedCfg

    keys = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
    return {key: cfg.get(key) or getattr(PretrainedCfg, key) for key in keys}
