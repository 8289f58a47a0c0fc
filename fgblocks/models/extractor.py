"""A frozen backbone apart from its heads, so that one pass can serve many of them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..backbones.loading import BackboneLoader
from ..blocks.tap import Tap
from ..graph.chain import features_read, is_backbone, steps_of
from ..graph.step import MAP, Step
from ..spec.contract import Flow
from ..spec.parser import Term, unparse
from .build import build_on_stand_in, build_with_loader
from .derive import of_steps
from .model import Model


class Feature(NamedTuple):
    """What a head reads: the backbone's own "map", or a "tap", "cls" or "pooled"."""

    kind: str
    stage: int | str | None = None
    norm: bool = True


OWN_MAP = Feature(MAP)
Shapes = Mapping[Feature, tuple[int, ...]]


@dataclass(frozen=True)
class Extractor:
    model: Model  # of the backbone alone
    keys: dict[Feature, str]  # in what the backbone gives
    shapes: dict[Feature, tuple[int, ...]]

    @classmethod
    def of(cls, model: Model) -> "Extractor":
        """The backbone that `model` starts with."""
        first = steps_of(model.steps)[0]
        alone = of_steps(model, [first])
        alone.recipe.resolved_spec = unparse((first.term,))
        wanted = features_wanted(model, _stage(model))
        shapes = {MAP: first.gives.shape} | {s.reads: s.gives.shape for s in _taps(model)}
        keys = {feature: key for key, feature in wanted.items()}
        return cls(alone, keys, {feature: shapes[key] for feature, key in keys.items()})

    @classmethod
    def build(
        cls,
        backbone: str,
        choose: Callable[[list[str]], Iterable[Feature]],
        *,
        pretrained: bool,
        weights: Any,
        **options: Any,
    ) -> "Extractor":
        """It gives its map and, as far as it has them, the features `choose(its stages)`."""
        loader = _TappingLoader(choose, pretrained, weights)
        model = build_with_loader(backbone, loader, **options)
        return cls(model, loader.keys, loader.shapes)

    def __call__(self, x: Tensor, features: Iterable[Feature]) -> dict[Feature, Tensor]:
        """Each as float32 rows on the CPU. Maps lie channels last, as a pool reads them."""
        given = self.model(x)
        named = given if isinstance(given, dict) else {MAP: given}
        return {f: named[self.keys[f]].movedim(1, -1).flatten(1).float().cpu() for f in features}

    def serves(self, model: Model) -> bool:
        """Whether it gives all that `model` reads, which starts with the same network."""
        return set(features_wanted(model, _stage(self.model)).values()) <= set(self.shapes)

    def head_of(self, model: Model) -> Model:
        """The rest of `model`, after a step that unpacks stored features."""
        first, *rest = steps_of(model.steps)
        unpack = Unpack(self.shapes, features_wanted(model, _stage(self.model)))
        takes = Flow("vector", (unpack.width,))
        return of_steps(model, [Step(first.name, unpack, first.term, takes, first.gives), *rest])

    def build_head(self, spec: str, num_classes: int | None = None) -> Model:
        """A new head on stored features."""
        unpack, gives = Unpack(self.shapes, {}), Flow("map", self.shapes[OWN_MAP])
        head = build_on_stand_in(spec, unpack, Flow("vector", (1,)), gives, num_classes)
        first, *rest = steps_of(head.steps)  # Only now is it known what the head reads.
        return of_steps(head, [replace(first, takes=Flow("vector", (unpack.width,))), *rest])


class Unpack(nn.Module):
    """Stands for a backbone: stored features side by side, (B, width) -> what it would give."""

    def __init__(self, shapes: Shapes, wanted: dict[str, Feature]) -> None:
        super().__init__()
        self.shapes, self.wanted = shapes, wanted

    @property
    def features(self) -> list[Feature]:
        return list(self.wanted.values())

    @property
    def width(self) -> int:
        return sum(prod(self.shapes[feature]) for feature in self.features)

    def add_tap(
        self, kind: str, stage: int | str | None = None, norm: bool = True
    ) -> tuple[str, tuple[int, ...]]:
        if (feature := Feature(kind, stage, norm)) not in self.shapes:
            raise ValueError("the search does not read that feature of this backbone")
        self.wanted[repr(feature)] = feature
        return repr(feature), self.shapes[feature]

    def finish(self, map_used: bool) -> None:
        if map_used:
            self.wanted[MAP] = OWN_MAP

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        shapes = [self.shapes[feature] for feature in self.features]
        parts = torch.split(x, [prod(shape) for shape in shapes], 1)
        return {
            key: part.unflatten(1, (*shape[1:], shape[0])).movedim(-1, 1)
            for key, part, shape in zip(self.wanted, parts, shapes, strict=True)
        }


def starts_with_backbone(model: Model) -> bool:
    first, *rest = steps_of(model.steps)
    return is_backbone(first) and bool(rest)


def features_of(head: Model) -> list[Feature]:
    """What a head on stored features reads."""
    return steps_of(head.steps)[0].module.features


def features_wanted(model: Model, stage: int | str | None = None) -> dict[str, Feature]:
    """What `model` reads of its backbone, by key, as features of that network cut at `stage`."""
    cut = None if _stage(model) == stage else _stage(model)
    wanted = {}
    if MAP in features_read(steps_of(model.steps)[1]):
        wanted[MAP] = OWN_MAP if cut is None else Feature("tap", cut)
    for step in _taps(model):
        tap = step.module
        at = cut if tap.kind == "cls" and tap.stage is None else tap.stage
        wanted[step.reads] = Feature(tap.kind, at, tap.norm)
    return wanted


def _stage(model: Model) -> int | str | None:
    return steps_of(model.steps)[0].term.options.get("stage")


def _taps(model: Model) -> list[Step]:
    return [step for _, step in model.blocks() if isinstance(step.module, Tap)]


class _TappingLoader(BackboneLoader):
    def __init__(
        self, choose: Callable[[list[str]], Iterable[Feature]], pretrained: bool, weights: Any
    ) -> None:
        super().__init__(pretrained, weights)
        self.choose = choose
        self.keys: dict[Feature, str] = {}
        self.shapes: dict[Feature, tuple[int, ...]] = {}

    def build(
        self, term: Term, flow: Flow, first_channel: int = 0
    ) -> tuple[Backbone, Term, tuple[int, ...]]:
        backbone, resolved, shape = super().build(term, flow, first_channel)
        self.keys[OWN_MAP], self.shapes[OWN_MAP] = MAP, shape
        for feature in self.choose(backbone.stages):
            with suppress(ValueError):
                self.keys[feature], self.shapes[feature] = backbone.add_tap(*feature)
        return backbone, resolved, shape
