"""Turn parsed terms into containers, step by step, learning each shape from a dry run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.loading import BackboneLoader
from ..backbones.trace import dry_run
from ..catalog import taps
from ..catalog.taps import Tap
from ..graph.chain import Chain, features_read, is_backbone, steps_of
from ..graph.combinators import Site, build_combinator, combinator_options, is_combinator
from ..graph.step import MAP, Step
from ..spec import registry
from ..spec.contract import AXES, Context, Flow, declaration
from ..spec.errors import SpecError
from ..spec.options import bind
from ..spec.parser import MAX_DEPTH, Term, Terms, expressible, parse

MAX_CLASSES = 10_000_000
_WAYS_OUT = {
    ("map", "vector"): "Pool it first, as with avg, gem or netvlad.",
    ("set", "vector"): "Pool it first, as with avg, gem or netvlad.",
    ("set", "map"): "Put this block before the step that makes the set, or use avg or netvlad.",
    ("vector", "map"): "Put this block before the pooling, or use linear or classifier.",
    ("vector", "set"): "Drop the earlier pooling, or wrap the earlier steps in each(...).",
}


class DryRunError(SpecError):
    """A block accepted its input when it was made, and then failed on it."""


class NoClassesError(SpecError):
    """A block gives scores, but the number of classes is not known."""


class NoBackboneError(SpecError):
    """A tap stands where no backbone feeds it."""


def check(terms: Terms, loader: BackboneLoader | None = None) -> None:
    """Refuse unknown names and bad options before anything is allocated or downloaded.

    With a `loader`, the chain is fed images, and so starts with backbones.
    """
    for term in terms:
        if is_combinator(term):
            combinator_options(term)
            for chain in term.chains:
                check(chain, loader)
        elif loader:
            loader.find(term)
        else:
            bind(registry.resolve(term)[1], term)
        loader = None


class Builder:
    def __init__(self, num_classes: int | None, loader: BackboneLoader | None = None) -> None:
        self.num_classes, self.loader = num_classes, loader or BackboneLoader()
        self.blocks: dict[str, dict[str, str | None]] = {}  # as a ModelConfig lists them
        self._depth = 0

    def steps(self, terms: Terms, site: Site) -> list[Step]:
        steps: list[Step] = []
        for term in terms:
            steps += self._term(term, site)
            backbone = steps[-1].module if is_backbone(steps[-1]) else None
            site = Site(steps[-1].gives, backbone, site.first_channel)
        if is_backbone(steps[0]):
            try:  # It drops the layers that only its own map needs, unless something reads that.
                steps[0].module.finish(len(steps) == 1 or MAP in features_read(steps[1]))
            except ValueError as error:
                raise terms[0].error(str(error)) from error
        return steps

    def steps_to_scores(self, terms: Terms, site: Site) -> list[Step]:
        """Build the steps of `terms`, and add a classifier if there are classes but no scores."""
        steps = self.steps(terms, site)
        last = steps[-1].gives
        if self.num_classes is None or last.kind == "scores":
            return steps
        if last.kind != "vector":
            raise terms[-1].error(
                "num_classes needs a chain that ends in a vector or scores, "
                f"but this gives a {last}. Add a pool such as +avg."
            )
        return steps + self.steps(parse("fgblocks:classifier"), Site(last))

    def _term(self, term: Term, site: Site) -> list[Step]:
        if is_combinator(term):
            return [build_combinator(term, site, self.steps)]
        if site.flow.kind == "images":
            raise term.error(f"{term.name} is fed several images; wrap it in each(...)")
        if site.flow.kind == "image":
            module, resolved, shape = self.loader.build(term, site.flow, site.first_channel)
            return [Step("backbone", module, resolved, site.flow, Flow("map", tuple(shape)))]
        return self._block(term, site)

    def _block(self, term: Term, site: Site) -> list[Step]:
        entry, factory = registry.resolve(term)
        declared = declaration(factory)
        assert declared is not None
        options = bind(factory, term)
        if factory in (taps.tap, taps.cls, taps.pooled) and site.backbone is None:
            message = f"{term.name} reads a backbone's own features, so it must come right after "
            message += f"one, or open a branch that does, as in resnet18+concat({term.name}...,gem)"
            raise NoBackboneError(*term.error(message).args)
        flow = site.flow.as_set() if declared.takes == "set" else site.flow
        if flow.kind != declared.takes:
            way_out = _WAYS_OUT.get((flow.kind, declared.takes), "Scores end a chain.")
            raise term.error(f"{term.name} takes a {declared.takes} but is fed a {flow}. {way_out}")
        if declared.gives == "scores" and self.num_classes is None:
            message = f"{term.name} gives class scores, so pass num_classes when you build"
            raise NoClassesError(*term.error(message).args)
        module = self._make(term, factory, flow, site, options)
        if type(module) is Chain and steps_of(module)[-1].gives.kind == declared.gives:
            # A preset leaves no trace, so that its expansion builds the same state keys.
            return [replace(step, name=_step_name(step.term)) for step in steps_of(module)]

        reads = MAP
        if isinstance(module, Tap):
            reads, shape = _tap(term, module, site)
            gives = Flow(declared.gives, shape)
        else:
            gives = _probe(term, module, flow, declared.gives)
        if gives.kind == "scores" and gives.dim != self.num_classes:
            raise term.error(f"{term.name} gives {gives.dim} scores for {self.num_classes} classes")
        version = registry.version(entry.distribution)
        self.blocks[entry.qualified] = {"distribution": entry.distribution, "version": version}
        written = {key: value for key, value in options.items() if expressible(value)}
        resolved = Term(entry.qualified, (), written)
        return [Step(_step_name(resolved), module, resolved, flow, gives, reads)]

    def _make(
        self,
        term: Term,
        factory: Callable[..., Any],
        flow: Flow,
        site: Site,
        options: dict[str, Any],
    ) -> nn.Module:
        def build(spec: str) -> Chain:
            if self._depth >= MAX_DEPTH:
                message = f"nesting of presets is limited to {MAX_DEPTH}; does one name itself?"
                raise term.error(message)
            self._depth += 1
            try:
                return Chain(self.steps(parse(spec), site))
            finally:
                self._depth -= 1

        try:
            module = factory(
                Context(flow.kind, flow.shape, flow.dim, self.num_classes, build), **options
            )
        except SpecError:
            raise
        except ValueError as error:
            raise term.error(f"{term.name}: {error}") from error
        if not isinstance(module, nn.Module):
            found = type(module).__name__
            raise term.error(f"the factory of {term.name} must return an nn.Module, got {found}")
        return module


def check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise SpecError(f"{name} must be an integer from 1 to {most:,}, got {value!r}")


def checked_classes(
    count: int | None, names: Sequence[str] | None
) -> tuple[int | None, list[str] | None]:
    if names is not None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise SpecError("class_names must be a list of strings")
        names = list(map(str, names))
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise SpecError(f"class_names must differ, but {repeated[0]!r} is repeated")
        if count is not None and count != len(names):
            raise SpecError(f"num_classes is {count}, but there are {len(names)} class_names")
        count = len(names)
    if count is not None:
        check_count("num_classes", count, MAX_CLASSES)
        count = int(count)
    return count, names


def gives_scores(term: Term) -> bool:
    declared = None if term.chains else declaration(registry.resolve(term)[1])
    return declared is not None and declared.gives == "scores"


def _step_name(term: Term) -> str:
    return term.name.rpartition(":")[2]


def _tap(term: Term, tap: Tap, site: Site) -> tuple[str, tuple[int, ...]]:
    assert site.backbone is not None
    try:
        key, shape = site.backbone.add_tap(tap.kind, tap.stage, tap.norm)
    except ValueError as error:
        raise term.error(f"{term.name}: {error}", "stage") from error
    return key, tuple(shape)


def _probe(term: Term, module: nn.Module, flow: Flow, kind: str) -> Flow:
    if any(isinstance(inner, Tap) for inner in module.modules()):
        message = (
            f"{term.name} uses tap, cls or pooled, so its factory must return what ctx.build "
            f"gives, and that chain must end in a {kind}; put other modules in blocks of their own"
        )
        raise DryRunError(*term.error(message).args)
    try:
        with dry_run(module), torch.no_grad():
            y = module(torch.rand(2, *flow.shape))
    except Exception as error:
        raise DryRunError(*term.error(f"{term.name} fails on a {flow}: {error}").args) from error
    if not isinstance(y, Tensor) or y.ndim != 1 + len(AXES[kind]) or len(y) != 2:
        found = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        message = (
            f"{term.name} declares that it gives a {kind}, (B, {', '.join(AXES[kind])}), "
            f"but gave {found} for a batch of 2"
        )
        raise DryRunError(*term.error(message).args)
    return Flow(kind, tuple(y.shape[1:]))
