"""The released builder's view of `BackboneLoader`."""

from typing import Any

from torch import nn

from ..backbones.loading import BackboneLoader
from ..spec.containers import Link
from ..spec.contract import Flow
from ..spec.parser import Term


class Streams(BackboneLoader):
    def __init__(self, pretrained: bool = False, offline: bool = False) -> None:
        super().__init__(pretrained, saved={} if offline else None)
        self.first_channel = 0

    source = BackboneLoader.find

    def first_data_config(self) -> dict[str, Any]:
        return self._first_data_config()

    def backbone(self, term: Term, flow: Flow) -> tuple[str, nn.Module, Link]:
        module, resolved, shape = self.build(term, flow, self.first_channel)
        module.finish(True)
        return "backbone", module, Link(resolved, flow, Flow("map", shape))
