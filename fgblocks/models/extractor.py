"""Split a model into a frozen part, whose features can be stored, and the rest, which reads them.

The frozen part is the backbone, so that one pass serves many heads, or else the backbone's first
blocks, so that an epoch runs only the later ones.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backbones.loading import BackboneLoader
from ..backbones.trace import dry_run
from ..catalog.taps import Tap
from ..graph.chain import Chain, Features, features_read, is_backbone, steps_of, walk
from ..graph.combinators import Channels
from ..graph.step import MAP, Step
from ..spec.contract import Flow
from ..spec.parser import Term, unparse
from .build import build_with_loader
from .derive import of_steps
from .model import Model


class Feature(NamedTuple):
    """What a head reads: the backbone's own "map", a "tap", "cls", "pooled" or a "block"."""

    kind: str
    stage: int | str | None = None
    norm: bool = True


OWN_MAP = Feature(MAP)
Shapes = Mapping[Feature, tuple[int, ...]]
Stream = list[Step]  # a backbone, and the steps that follow it in its chain


@dataclass(frozen=True)
class Extractor:
    model: Model  # of the backbone alone
    keys: dict[Feature, str]  # in what the backbone gives
    shapes: dict[Feature, tuple[int, ...]]
    # If only the first blocks are frozen: the shape that each gives, by its path.
    blocks: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> "Extractor | None":
        """Share the backbone of `model`, unless it has none or several."""
        if len(streams := streams_of(model)) != 1:
            return None
        (first, *_), wanted = streams[0], features_wanted(streams[0], _cut(streams[0][0]))
        alone = of_steps(model, [first])
        alone.config.resolved_spec, alone.config.input_kind = unparse((first.term,)), "image"
        shapes = {MAP: first.gives.shape} | {s.reads: s.gives.shape for s in _taps(streams[0])}
        keys = {feature: key for key, feature in wanted.items()}
        return cls(alone, keys, {feature: shapes[key] for feature, key in keys.items()})

    @classmethod
    def before(cls, model: Model, last_blocks: int) -> "Extractor":
        """Share all of the backbone but its `last_blocks`. The features are blocks' outputs."""
        if not (whole := cls.of(model)):
            raise ValueError(f"--cache needs a model with one backbone, unlike {model.spec!r}")
        backbone = whole.step.module
        if not (paths := backbone.block_paths[:-last_blocks]):
            raise ValueError(
                f"--cache stores the frozen blocks, but --unfreeze {last_blocks} leaves none of "
                f"the {len(backbone.block_paths)} in {backbone.name}"
            )
        device = next(backbone.parameters()).device
        with dry_run(backbone), torch.enable_grad():
            x = torch.zeros(2, *whole.model.config.input_shape, device=device, requires_grad=True)
            outputs = _block_outputs(backbone, paths, x)
            read = _blocks_read(backbone, outputs, x)
        if not read:
            raise ValueError(
                f"{model.spec!r} needs more than the outputs of its frozen blocks, so they cannot "
                "be stored; train it without --cache"
            )
        blocks = {path: tuple(output.shape[1:]) for path, output in outputs.items()}
        keys = {Feature("block", path): path for path in read}
        return cls(whole.model, keys, {f: blocks[path] for f, path in keys.items()}, blocks)

    @property
    def step(self) -> Step:
        return steps_of(self.model.steps)[0]

    def __call__(self, x: Tensor) -> dict[Feature, Tensor]:
        """Return each feature as float32 rows. Maps lie channels last, as a pool reads them."""
        if self.blocks:
            named = _block_outputs(self.step.module, self.keys.values(), x)
        else:
            named = _by_key(self.model(x))
        return {f: named[key].movedim(1, -1).flatten(1).float() for f, key in self.keys.items()}

    def serves(self, model: Model) -> bool:
        """Whether it gives all that `model` reads, from the same network and weights."""
        streams, own = streams_of(model), self.step.module.net.state_dict()
        return bool(streams) and all(
            uncut(stream[0].term) == uncut(self.step.term)
            and set(features_wanted(stream, _cut(self.step)).values()) <= set(self.shapes)
            and all(
                key in own and own[key].equal(value.to(own[key].device))
                for key, value in stream[0].module.net.state_dict().items()
            )
            for stream in streams
        )

    def head_of(self, model: Model) -> Model:
        """Return `model` with its frozen part replaced by steps that unpack stored features.

        It shares the blocks of `model`, so fitting or training it changes them.
        """
        if not (streams := streams_of(model)):
            return model
        if self.blocks:
            stand_ins: list[Unpack] = [LastBlocks(self, streams[0][0].module)]
        else:
            wanted = [features_wanted(stream, _cut(self.step)) for stream in streams]
            packed = {feature: self.shapes[feature] for own in wanted for feature in own.values()}
            stand_ins = [Unpack(packed, own) for own in wanted]
        width = sum(map(prod, stand_ins[0].packed.values()))
        shared = [*model.parameters(), *model.buffers(), *(s.module for _, s in model.blocks())]
        memo: dict[int, Any] = {id(part): part for part in shared}
        for (step, *_), unpack in zip(streams, stand_ins, strict=True):
            memo[id(step.module)] = unpack
            memo[id(step)] = replace(step, module=unpack, takes=Flow("vector", (width,)))
        kind = "set" if model.config.input_kind == "images" else "vector"
        config = replace(model.config, input_kind=kind, input_shape=[width])
        return Model(copy.deepcopy(model.steps, memo), config)

    def build_head(self, spec: str, names: list[str] | None = None) -> Model:
        """Build `spec`, which names this backbone, as a head on its stored features."""
        channels, height, width = self.model.config.input_shape
        loader, size = _StandInLoader(self), (height, width)
        return self.head_of(build_with_loader(spec, loader, size, channels, None, None, names))

    def origins(self) -> dict[Feature, str]:
        """Digest all that each feature depends on, alike for a cut and a tap of one stage."""
        backbone, config = self.step.module, self.model.config.preprocessing or {}
        weights = {
            key: hashlib.sha256(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            for key, value in backbone.state_dict().items()
        }
        origins = {}
        for feature in self.shapes:
            plain = (
                feature if feature.stage is not None else feature._replace(stage=_cut(self.step))
            )
            if plain.kind == MAP and plain.stage is not None:
                plain = plain._replace(kind="tap")
            stages = backbone.stages if plain.stage in backbone.stages else [plain.stage]
            later = tuple(f"net.{stage}." for stage in stages[stages.index(plain.stage) + 1 :])
            used = [one.hexdigest() for key, one in weights.items() if not key.startswith(later)]
            facts = uncut(self.step.term), sorted(config.items()), plain, used
            origins[feature] = hashlib.sha256(repr(facts).encode()).hexdigest()
        return origins


class Unpack(nn.Module):
    """Stands for a backbone: the `packed` features side by side, (B, width) -> its output."""

    def __init__(self, packed: Shapes, wanted: dict[str, Feature]) -> None:
        super().__init__()
        self.packed, self.wanted = packed, wanted

    def forward(self, x: Tensor) -> Features:
        parts = x.split([prod(shape) for shape in self.packed.values()], 1)
        features = {
            feature: part.unflatten(1, (*shape[1:], shape[0])).movedim(-1, 1)
            for (feature, shape), part in zip(self.packed.items(), parts, strict=True)
        }
        named = {key: features[feature] for key, feature in self.wanted.items()}
        return named[MAP] if list(named) == [MAP] else named

    def add_tap(self, *fields: Any) -> tuple[str, tuple[int, ...]]:
        if (feature := Feature(*fields)) not in self.packed:
            raise ValueError("the search does not read that feature of this backbone")
        return repr(feature), self.packed[feature]

    def finish(self, map_used: bool) -> None:
        """Do nothing, since there is no network to trim."""


class LastBlocks(Unpack):
    """Runs a backbone from the stored outputs of its frozen blocks, (B, width)."""

    def __init__(self, extractor: Extractor, backbone: nn.Module) -> None:
        super().__init__(extractor.shapes, {key: f for f, key in extractor.keys.items()})
        self.backbone, self.blocks = backbone, extractor.blocks
        self.image = extractor.model.config.input_shape

    def forward(self, x: Tensor) -> Features:
        stored = _by_key(super().forward(x))
        # The network's own code still runs between the blocks, so it needs tensors of their shapes.
        outputs = {
            path: stored[path].contiguous() if path in stored else x.new_zeros(len(x), *shape)
            for path, shape in self.blocks.items()
        }
        return _replay(self.backbone, outputs, x.new_zeros(len(x), *self.image))


def features_of(head: Model) -> list[Feature]:
    """Return what a head on stored features reads, in the order in which they are packed."""
    return list(next(module for module in head.modules() if isinstance(module, Unpack)).packed)


def streams_of(model: Model) -> list[Stream]:
    """Return the chains that start with a backbone; none if they see only some of the channels."""
    modules = list(model.modules())
    if any(isinstance(m, Channels) and steps_of(m)[0].takes.kind[:5] == "image" for m in modules):
        return []
    chains = [steps_of(module) for module in modules if isinstance(module, Chain)]
    return [steps for steps in chains if is_backbone(steps[0])]


def features_wanted(stream: Stream, stage: int | str | None = None) -> dict[str, Feature]:
    """Return what `stream` reads of its backbone, by key, as features of that cut at `stage`."""
    cut = None if _cut(stream[0]) == stage else _cut(stream[0])
    wanted = {}
    if len(stream) == 1 or MAP in features_read(stream[1]):
        wanted[MAP] = OWN_MAP if cut is None else Feature("tap", cut)
    for step in _taps(stream):
        tap = step.module
        at = cut if tap.kind == "cls" and tap.stage is None else tap.stage
        wanted[step.reads] = Feature(tap.kind, at, tap.norm)
    return wanted


def uncut(term: Term) -> str:
    """Return a backbone's spec without its `stage`."""
    options = {key: value for key, value in term.options.items() if key != "stage"}
    return unparse((replace(term, options=options),))


def _cut(backbone: Step) -> int | str | None:
    return backbone.term.options.get("stage")


def _taps(stream: Stream) -> list[Step]:
    return [step for _, step in walk(Chain(stream[1:])) if isinstance(step.module, Tap)]


def _by_key(features: Features) -> dict[str, Tensor]:
    return features if isinstance(features, dict) else {MAP: features}


@torch.no_grad()
def _block_outputs(backbone: Any, paths: Iterable[str], x: Tensor) -> dict[str, Any]:
    """Run the backbone, and return what the blocks at `paths` gave."""

    def keep(path: str, _: nn.Module, inputs: Any, output: Any) -> None:
        # Cloned, since a later in-place activation would change it.
        outputs[path] = output.clone() if isinstance(output, Tensor) else None

    outputs: dict[str, Any] = {}
    with ExitStack() as hooks:
        for path in paths:
            block = backbone.net.get_submodule(path)
            hooks.enter_context(block.register_forward_hook(partial(keep, path)))
        backbone(x)
    return outputs


def _blocks_read(backbone: nn.Module, outputs: dict[str, Any], x: Tensor) -> list[str]:
    """Find which `outputs` the result depends on; none if it needs anything else of `x`."""
    if any(output is None or len(output) != len(x) for output in outputs.values()):
        return []
    leaves = [output.requires_grad_() for output in outputs.values()]
    try:
        given = _replay(backbone, {path: output.clone() for path, output in outputs.items()}, x)
    except KeyError:  # A tap reads inside a frozen block.
        return []
    totals = [y.sum() for y in _by_key(given).values()]
    of_image, *of_blocks = torch.autograd.grad(totals, [x, *leaves], allow_unused=True)
    read = [path for path, grad in zip(outputs, of_blocks, strict=True) if grad is not None]
    return read if of_image is None else []


def _replay(backbone: Any, outputs: Mapping[str, Tensor], x: Tensor) -> Features:
    """Run the backbone, in which the blocks at these paths give these outputs whatever they get."""
    with ExitStack() as undo:
        for path, output in outputs.items():
            block = backbone.net.get_submodule(path)
            block.forward = lambda *_, output=output, **__: output
            undo.callback(delattr, block, "forward")
        return backbone(x)


class TappingLoader(BackboneLoader):
    """Builds a bare backbone with taps for those features of `choose(stages)` that it has."""

    def __init__(self, choose: Callable[[list[str]], Iterable[Feature]], **weights: Any) -> None:
        super().__init__(**weights)
        self.choose, self.keys, self.shapes = choose, {OWN_MAP: MAP}, dict[Feature, Any]()

    def build(self, *arguments: Any) -> Any:
        backbone, resolved, self.shapes[OWN_MAP] = super().build(*arguments)
        for feature in (one for one in self.choose(backbone.stages) if one != OWN_MAP):
            with suppress(ValueError):
                self.keys[feature], self.shapes[feature] = backbone.add_tap(*feature)
        return backbone, resolved, self.shapes[OWN_MAP]


class _StandInLoader(BackboneLoader):
    """Builds no network, but answers for one from the shapes of an extractor's features."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.extractor = extractor

    def find(self, term: Term) -> Any:
        return None

    def build(self, term: Term, *_: Any) -> Any:
        stage, stand_in = term.options.get("stage"), Unpack(self.extractor.shapes, {})
        feature = OWN_MAP if stage == _cut(self.extractor.step) else Feature("tap", stage)
        return stand_in, term, stand_in.add_tap(*feature)[1]

    def preprocessing(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return self.extractor.model.pretrained_cfg
