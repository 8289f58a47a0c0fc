"""A model's backbones, and the one preprocessing that they must share."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..spec import registry
from ..spec.containers import Link
from ..spec.contract import Flow
from ..spec.parser import Term, expressible

if TYPE_CHECKING:
    from ..backbones.source import Source


class Streams:
    """The first backbone to read a channel sets its mean and deviation; later ones convert."""

    def __init__(self, pretrained: bool = False, offline: bool = False) -> None:
        self.pretrained, self.offline = pretrained, offline
        self.first_channel = 0
        self._sources: dict[int, Source] = {}
        self._statistics: dict[int, tuple[float, float]] = {}

    def source(self, term: Term) -> "Source":
        # Imported late: a head on stored features should not wait for timm.
        from ..backbones.adapter import find_source

        if self.offline and term.name.startswith(("hf-hub:", "local-dir:")):
            raise term.error("a saved spec names architectures, never a place to load from")
        if id(term) not in self._sources:
            with _blamed_on(term):
                self._sources[id(term)] = find_source(term.name, term.options, self.pretrained)
        return self._sources[id(term)]

    def first_data_config(self) -> dict[str, Any]:
        return next(iter(self._sources.values())).data_config

    def backbone(self, term: Term, flow: Flow) -> tuple[str, nn.Module, Link]:
        from ..backbones.adapter import build_backbone

        source, (channels, height, width) = self.source(term), flow.shape
        with _blamed_on(term):
            built = build_backbone(source, term.options.get("stage"), channels, (height, width))
        if odd := [key for key, value in built.options.items() if not expressible(value)]:
            raise term.error(f"backbone {term.name} needs {odd[0]!r}, which no spec can hold")
        mean, std = (_per_channel(source.data_config[key], channels) for key in ("mean", "std"))
        span = range(self.first_channel, self.first_channel + channels)
        shared = any(channel in self._statistics for channel in span)
        given = [
            self._statistics.setdefault(c, (m, s)) for c, m, s in zip(span, mean, std, strict=True)
        ]
        if shared:
            given_mean, given_std = torch.tensor(given).T[:, :, None, None]
            own_mean, own_std = torch.tensor([mean, std])[:, :, None, None]
            built.module.gain = given_std / own_std
            built.module.offset = (given_mean - own_mean) / own_std
        resolved = Term(source.name, (), built.options)
        return "backbone", built.module, Link(resolved, flow, Flow("map", built.shape))

    def preprocessing(self, shape: tuple[int, ...]) -> dict[str, Any]:
        pairs = [self._statistics.get(channel, (0.0, 1.0)) for channel in range(shape[0])]
        mean, std = map(list, zip(*pairs, strict=True))
        return {**self.first_data_config(), "input_size": list(shape), "mean": mean, "std": std}


def _per_channel(values: tuple[float, ...], channels: int) -> list[float]:
    return list(map(float, values)) if len(values) == channels else [fmean(values)] * channels


@contextmanager
def _blamed_on(term: Term) -> Iterator[None]:
    from ..backbones.readout import BackboneError

    try:
        yield
    except BackboneError as error:
        if term.name in registry.list_blocks():
            raise term.error(
                f"{term.name} is a block, but an image needs a backbone first, as in "
                f"'resnet18+{term.name}'. build_head builds blocks alone."
            ) from None
        raise term.error(f"backbone {term.name}: {error}", error.option) from error
