"""What `fit` and `compare` share: how they read data, build models and search a bare backbone."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.examples import Data, Example
from ..data.reading import read_data
from ..data.views import Views
from ..graph.combinators import is_combinator
from ..models.build import build_model, takes_several
from ..models.extractor import Extractor, Feature
from ..models.model import Model
from ..runtime import Runtime
from ..spec.parser import parse
from ..tasks.choosing import choose_task
from ..tasks.task import Task

log = logging.getLogger("fgblocks")


@dataclass(frozen=True, kw_only=True)
class FrozenOptions:
    """The commands' flags. None leaves the choice to the data and the backbone."""

    # The data
    task: str | None = None
    columns: Mapping[str, str] | None = None
    radius: float = 25.0
    tolerance: int | None = None
    mirror: bool = True
    # The models
    pretrained: bool = True
    weights: str | os.PathLike[str] | None = None
    input_size: int | tuple[int, int] | None = None
    resize: str | None = None
    in_chans: int = 3
    class_embeddings: Sequence[Any] = ()
    seed: int = 0
    # The run
    cache: str | os.PathLike[str] | None = None
    device: str | None = None
    precision: str = "auto"
    batch_size: int | None = None
    workers: int = 0

    @property
    def cache_folder(self) -> Path | None:
        return None if self.cache is None else Path(self.cache)

    def runtime(self) -> Runtime:
        return Runtime.create(self.device, self.precision, self.batch_size, self.workers)

    def read(self, data: str | os.PathLike[str], specs: Sequence[str]) -> Data:
        if len(several := set(map(takes_several, specs))) > 1:
            raise ValueError(
                "some of these specs take sets or clips, and others single photos; "
                "start all of them with each(...), or none"
            )
        sequence = self.tolerance is not None
        return read_data(data, several=several.pop(), columns=self.columns, sequence=sequence)

    def choose_task(self, data: Data) -> Task:
        radius = self.radius if self.tolerance is None else self.tolerance
        return choose_task(data, self.task, radius=radius)

    def views(self, examples: Sequence[Example], model: Model, names: Sequence[str]) -> Views:
        config = model.pretrained_cfg
        return Views(examples, config, names, self.seed, mirror=self.mirror)

    def build(self, spec: str, class_names: Sequence[str] | None, seed: int | None = None) -> Model:
        """Seeded, so that a model does not depend on which others were built before it."""
        torch.manual_seed(self.seed if seed is None else seed)
        model = build_model(spec, class_names=class_names, **self._building())
        if model.output_kind not in ("vector", "scores"):
            raise ValueError(f"{spec!r} gives a {model.output_kind}; add a pool, such as +gem+l2")
        return model

    def extractor(
        self, backbone: str, choose: Callable[[list[str]], Iterable[Feature]]
    ) -> Extractor:
        """With the weights that `build` gives the same backbone."""
        torch.manual_seed(self.seed)
        return Extractor.build(backbone, choose, **self._building())

    def _building(self) -> dict[str, Any]:
        names = ("pretrained", "weights", "input_size", "resize", "in_chans")
        return {name: getattr(self, name) for name in names}


def is_bare_backbone(spec: str) -> bool:
    first, *rest = parse(spec)
    return not rest and not is_combinator(first)


def distinct(specs: str | Iterable[str]) -> list[str]:
    found = [specs] if isinstance(specs, str) else list(dict.fromkeys(specs))
    if not found:
        raise ValueError('name a backbone or a spec, such as "resnet18"')
    return found
