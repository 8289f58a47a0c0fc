"""Users' own networks: those given to `register_backbone`, and installed ones."""

import copy
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..spec import registry
from ..spec.registry import LOCAL, Entry
from .source import BackboneError, HeightWidth, Request, Source, data_config_of
from .surgery import COLLECTIONS
from .trace import Trace
from .weights import adapt_channels, load_weights

log = logging.getLogger("fgblocks")

GROUP = "fgblocks.backbones"

_registered: dict[str, Entry] = {}


def register_backbone(name: str, factory: Callable[..., nn.Module]) -> None:
    """Let specs in this process start with your own network, replacing an earlier call.

    Args:
        name: What a spec calls it. It cannot be the name of one of timm's models.
        factory: Makes the network, whose `forward_features` or else `forward` gives a map
            (B, C, H, W). It gets the spec's options, and `pretrained` and `in_chans` if it names
            them. A `pretrained_cfg` dict on the network sets the preprocessing, as in timm.
    """
    import timm

    registry.check_name(name, GROUP)
    if timm.is_model(name):
        raise ValueError(f"the name {name!r} is taken by timm; choose another")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"the factory of {name!r} must make a network, as `lambda: MyNet()` does")
    _registered[name] = Entry(LOCAL, name, lambda: factory)


def own_backbones() -> list[Entry]:
    return [*registry.installed(GROUP), *_registered.values()]


class FactorySource(Source):
    def __init__(self, request: Request, entry: Entry) -> None:
        super().__init__(request)
        self.name = entry.qualified
        try:
            self.factory: Callable[..., Any] = entry.load()
        except (Exception, SystemExit) as error:
            raise BackboneError(
                f"it failed to import: {type(error).__name__}: {error}. "
                f"Repair or upgrade {entry.distribution}."
            ) from error
        self.takes = inspect.signature(self.factory).parameters
        self.cfg = getattr(self.factory, "pretrained_cfg", None)
        self.is_random &= "pretrained" in self.takes  # Otherwise it may load weights of its own.
        if request.pretrained and "pretrained" not in self.takes:
            message = "The factory of %s has no argument `pretrained`, so its weights are its own."
            log.warning(message, request.name)

    @property
    def data_config(self) -> dict[str, Any]:  # type: ignore[override]
        if self.cfg is None:  # The size is needed first, and only a network can tell it.
            # If the factory fails, it fails again in `create`, where that is explained.
            with suppress(Exception), torch.random.fork_rng(devices=[]):
                self._make(self.options, pretrained=False, in_chans=3)
        return data_config_of(self.cfg or {})

    def create(self, options: dict[str, Any], in_chans: int, size: HeightWidth) -> nn.Module:
        # A copy, since it will be cut and pruned, and the factory may hand out one network twice.
        net = copy.deepcopy(self._make(options, self.request.pretrained, in_chans)).train()
        if "in_chans" not in self.takes:
            adapt_channels(net, in_chans)
        if self.request.state is not None:
            load_weights(net, self.request.state)
        return net

    def stages(self, net: nn.Module, run: Trace) -> list[str]:
        # As in timm: the last module at each resolution, or every layer of a transformer.
        shapes = {path: run.shapes[path] for path in _units(net, run)}
        last = {shape[2:] if len(shape) == 4 else path: path for path, shape in shapes.items()}
        return super().stages(net, run) or list(last.values())

    def _make(self, options: dict[str, Any], pretrained: bool, in_chans: int) -> nn.Module:
        offered = {"pretrained": pretrained, "in_chans": in_chans}
        arguments = {key: value for key, value in offered.items() if key in self.takes} | options
        net = self.factory(**arguments)
        if not isinstance(net, nn.Module):
            raise BackboneError(f"its factory must return an nn.Module, got {type(net).__name__}")
        if self.cfg is None:
            self.cfg = getattr(net, "pretrained_cfg", None) or {}
        return net


def _units(parent: nn.Module, run: Trace, prefix: str = "") -> list[str]:
    """List the outermost modules that run once, in order, looking inside lists of stages."""
    paths = []
    for name, child in parent.named_children():
        path = prefix + name
        members = _units(child, run, f"{path}.") if type(child) in COLLECTIONS else []
        shapes = [run.shapes[member] for member in members]
        one_resolution = len({s[2:] for s in shapes}) <= 1 and all(len(s) == 4 for s in shapes)
        if one_resolution and run.calls[path] == 1 and len(run.shapes.get(path, ())) in (3, 4):
            paths.append(path)
        else:
            paths += members
    return sorted(paths, key=list(run.calls).index)
