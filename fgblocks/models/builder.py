"""Turn parsed terms into containers, step by step, learning each shape from a dry run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.trace import dry_run
from ..spec import registry
from ..spec.containers import Chain, Link, links
from ..spec.contract import AXES, Context, Flow, declaration
from ..spec.errors import SpecError
from ..spec.options import bind
from ..spec.parser import MAX_DEPTH, Term, Terms, expressible, parse
from . import combinators
from .combinators import Step
from .streams import Streams

_WAYS_OUT = {
    ("map", "vector"): "Pool it first, as with avg, gem or netvlad.",
    ("set", "vector"): "Pool it first, as with avg, gem or netvlad.",
    ("set", "map"): "Put this block before the step that makes the set, or use avg or netvlad.",
    ("vector", "map"): "Put this block before the pooling, or use linear or classifier.",
    ("vector", "set"): "Drop the earlier pooling, or wrap the earlier steps in each(...).",
}


class DryRunError(SpecError):
    """A block accepted its input when it was made, and then failed on it."""


def check(terms: Terms, fed_images: bool, streams: Streams) -> None:
    """Refuse unknown names and bad options before anything is allocated or downloaded."""
    for position, term in enumerate(terms):
        images = fed_images and position == 0
        if term.chains or term.name in registry.COMBINATORS:
            combinators.options(term)
            for chain in term.chains:
                check(chain, images, streams)
        elif images:
            streams.source(term)
        else:
            bind(registry.resolve(term)[1], term)


class Builder:
    def __init__(self, num_classes: int | None, streams: Streams) -> None:
        self.num_classes, self.streams = num_classes, streams
        self.entries: dict[str, registry.Entry] = {}
        self._depth = 0

    def steps(self, terms: Terms, flow: Flow) -> list[Step]:
        steps: list[Step] = []
        for term in terms:
            if term.chains or term.name in registry.COMBINATORS:
                steps.append(combinators.build(term, flow, self.steps, self.streams))
            elif flow.kind == "image":
                steps.append(self.streams.backbone(term, flow))
            elif flow.kind == "images":
                raise term.error(f"{term.name} is fed several images; wrap it in each(...)")
            else:
                steps.extend(self._block(term, flow))
            flow = steps[-1][2].gives
        return steps

    def _block(self, term: Term, given: Flow) -> list[Step]:
        entry, factory = registry.resolve(term)
        declared = declaration(factory)
        assert declared is not None
        options = bind(factory, term)
        flow = given.as_set() if declared.takes == "set" else given
        if flow.kind != declared.takes:
            way_out = _WAYS_OUT.get((flow.kind, declared.takes), "Scores end a chain.")
            raise term.error(f"{term.name} takes a {declared.takes} but is fed a {flow}. {way_out}")
        if declared.gives == "scores" and self.num_classes is None:
            raise term.error(f"{term.name} gives class scores, so pass num_classes when you build")
        module = self._make(term, factory, flow, options)
        gives = _probe(term, module, flow, declared.gives)
        if gives.kind == "scores" and gives.dim != self.num_classes:
            raise term.error(f"{term.name} gives {gives.dim} scores for {self.num_classes} classes")
        if type(module) is Chain and links(module)[-1].gives.kind == declared.gives:
            # A preset leaves no trace, so that its expansion builds the same state keys.
            pairs = zip(module.children(), links(module), strict=True)
            return [(combinators.step_name(link.term), child, link) for child, link in pairs]
        self.entries[entry.qualified] = entry
        written = {key: value for key, value in options.items() if expressible(value)}
        resolved = Term(entry.qualified, (), written)
        return [(combinators.step_name(resolved), module, Link(resolved, flow, gives))]

    def _make(
        self, term: Term, factory: Callable[..., Any], flow: Flow, options: dict[str, Any]
    ) -> nn.Module:
        def build(spec: str) -> Chain:
            with self._nested(term):
                return Chain(self.steps(parse(spec), flow))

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

    @contextmanager
    def _nested(self, term: Term) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise term.error(f"nesting of presets is limited to {MAX_DEPTH}; does one name itself?")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def _probe(term: Term, module: nn.Module, flow: Flow, kind: str) -> Flow:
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
