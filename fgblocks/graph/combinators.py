"""The terms with sub-chains: `channels`, `each`, `changes`, and those that merge branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.sets import check_mask, members_of
from ..spec.contract import Flow
from ..spec.errors import suggest
from ..spec.options import bind
from ..spec.parser import Term, Terms
from ..spec.registry import COMBINATORS
from .chain import Chain, Container, Features, own_map, steps_of, terms_of, walk
from .step import Pass, Step

# The combinators that merge branches, and the kinds that those may give.
_MERGES = {
    "concat": ("vector", "map"),
    "product": ("vector", "map"),
    "mean": ("vector", "map", "scores"),
    "union": ("set",),
}


@dataclass(frozen=True)
class Site:
    """Where a step is built."""

    flow: Flow
    backbone: Any = None  # the one that feeds it directly, or a stand-in with `add_tap`
    first_channel: int = 0  # where its channels start among those of the model's input


BuildSteps = Callable[[Terms, Site], list[Step]]


def is_combinator(term: Term) -> bool:
    return bool(term.chains) or term.name in COMBINATORS


def combinator_options(term: Term) -> dict[str, Any]:
    """Check what can be known without the input, and return the options with their defaults."""
    name, count = term.name, len(term.chains)
    if name not in COMBINATORS:
        raise term.error(
            f"{name} is no combinator, so it takes only key=value options."
            f"{suggest(name, COMBINATORS)} The combinators are {', '.join(COMBINATORS)}."
        )
    if name in _MERGES and count < 2:
        raise term.error(f"{name} needs two or more sub-chains, as in {name}(a,b)")
    if name not in _MERGES and count != 1:
        raise term.error(f"{name} needs exactly one sub-chain, as in {name}(a+b)")
    return bind(_builder(name), term)


def build_combinator(term: Term, site: Site, build: BuildSteps) -> Step:
    options = combinator_options(term)
    return _builder(term.name)(term, site, build, **options)


def _builder(name: str) -> Callable[..., Step]:
    """Return the function that builds a combinator. Its keyword-only parameters are the options."""
    if name in _MERGES:
        return _mean if name == "mean" else _merge
    return _channels if name == "channels" else _members


def _channels(
    term: Term, site: Site, build: BuildSteps, *, start: int = 0, stop: int | None = None
) -> Step:
    flow = site.flow
    if flow.kind not in ("image", "images", "map"):
        raise term.error(f"channels takes images or a map but is fed a {flow}")
    *members, count, height, width = flow.shape
    stop = count if stop is None else stop
    if not 0 <= start < stop <= count:
        hint = "" if flow.kind == "map" else "; in_chans must count the channels of all streams"
        raise term.error(f"channels {start}:{stop} are not within the {count} that it is fed{hint}")
    inner = replace(flow, shape=(*members, stop - start, height, width))
    steps = build(term.chains[0], Site(inner, first_channel=site.first_channel + start))
    written = Term("channels", (terms_of(steps),), {"start": start, "stop": stop})
    return Step("channels", Channels(steps, start, stop), written, flow, steps[-1].gives)


def _members(term: Term, site: Site, build: BuildSteps) -> Step:
    name, flow = term.name, site.flow.as_set()
    member = {"images": "image", "set": "vector"}.get(flow.kind)
    if member is None:
        raise term.error(
            f"{name} takes several images or a set but is fed a {flow}; start every stream with it"
        )
    inner = Site(Flow(member, flow.shape[1:]), first_channel=site.first_channel)
    steps = build(term.chains[0], inner)
    module, last = (Each if name == "each" else Changes)(steps), steps[-1].gives.as_set()
    if last.kind == "scores" or any(step.has_loss for _, step in walk(module)):
        raise term.error(f"targets belong to whole sets, so scores and losses go after {name}(...)")
    members = flow.shape[0] if name == "each" else max(flow.shape[0] - 1, 1)
    gives = Flow("set", (members * (last.shape[0] if last.kind == "set" else 1), last.dim))
    return Step(name, module, Term(name, (terms_of(steps),)), flow, gives)


def _mean(term: Term, site: Site, build: BuildSteps, *, weights: list[float] | None = None) -> Step:
    weights = weights or [1.0] * len(term.chains)
    if len(weights) != len(term.chains) or min(weights) <= 0:
        message = f"weights must be {len(term.chains)} positive numbers, one per sub-chain"
        raise term.error(message, "weights")
    return _merge(term, site, build, weights=weights)


def _merge(term: Term, site: Site, build: BuildSteps, **options: Any) -> Step:
    name, kinds = term.name, _MERGES[term.name]
    branches = [build(chain, site) for chain in term.chains]
    flows = [steps[-1].gives for steps in branches]
    found = " and ".join(map(str, flows))
    if name == "union":
        flows = [flow.as_set() for flow in flows]
    kind, shape = flows[0].kind, flows[0].shape
    if kind not in kinds or any(flow.kind != kind for flow in flows):
        raise term.error(
            f"{name} needs sub-chains that give one kind ({' or '.join(kinds)}), "
            f"got {found}. A pool such as avg turns a map or a set into a vector."
        )
    stacks = name in ("concat", "union")  # They join the outputs along their first axis.
    if len({flow.shape[1:] if stacks else flow.shape for flow in flows}) > 1:
        raise term.error(
            f"{name} cannot merge {found}. Match widths with linear(dim=...), and grids with stage."
        )
    if stacks:
        shape = (sum(flow.shape[0] for flow in flows), *shape[1:])
    written = Term(name, tuple(map(terms_of, branches)), options)
    return Step(name, Merge(name, branches, **options), written, site.flow, Flow(kind, shape))


class Merge(Container):
    """Feed one input to the chains `branch1`, `branch2` and so on, and merge what they give."""

    def __init__(
        self, name: str, branches: list[list[Step]], weights: Sequence[float] = ()
    ) -> None:
        super().__init__()
        self.name, self.shares = name, [weight / sum(weights) for weight in weights]
        for number, steps in enumerate(branches, 1):
            self.add_module(f"branch{number}", Chain(steps))

    def forward(
        self, x: Features, mask: Tensor | None = None, record: Pass | None = None
    ) -> Tensor:
        record = record or Pass()
        outputs, masks = [], []
        for name in self._modules:
            inner = record.at(name)
            outputs.append(getattr(self, name)(x, mask=mask, record=inner))
            masks.append(inner.mask)
        record.mask = None
        if self.name == "product":
            return reduce(torch.mul, outputs)
        if self.name == "mean":
            return reduce(torch.add, [y * s for y, s in zip(outputs, self.shares, strict=True)])
        if self.name == "union":
            outputs = [members_of(y) for y in outputs]
            if any(mask is not None for mask in masks):
                whole = [y.new_ones(y.shape[:2], dtype=torch.bool) for y in outputs]
                valid = [w if m is None else m for w, m in zip(whole, masks, strict=True)]
                record.mask = torch.cat(valid, 1)
        return torch.cat(outputs, 1)


class Channels(Chain):
    """A chain that sees only the channels `start:stop` of images or maps."""

    def __init__(self, steps: Sequence[Step], start: int, stop: int) -> None:
        super().__init__(steps)
        self._start, self._stop = start, stop

    def forward(  # type: ignore[override]
        self, x: Features, mask: Tensor | None = None, record: Pass | None = None
    ) -> Tensor:
        return super().forward(own_map(x)[..., self._start : self._stop, :, :], mask, record=record)


class Each(Chain):
    """Run a chain on every valid member, (B, T, ...), and give one set of all their descriptors."""

    def forward(  # type: ignore[override]
        self, x: Features, mask: Tensor | None = None, record: Pass | None = None
    ) -> Tensor:
        x, record = members_of(own_map(x)), record or Pass()
        if mask is not None:
            check_mask(mask, x)
        # A graph cannot pick rows by value; in eval mode, rows of zeros affect no other row.
        traced = torch.compiler.is_compiling() and not self.training
        if x.shape[1] == 0 or (mask is not None and not traced and not bool(mask.any())):
            record.mask = x.new_zeros(len(x), 1, dtype=torch.bool)
            return x.new_zeros(len(x), 1, steps_of(self)[-1].gives.dim)
        rows = x.flatten(0, 1)
        if mask is None:
            y = self._describe(rows, record)
        elif traced:
            valid = mask.reshape(-1, *[1] * (rows.ndim - 1))
            y = self._describe(torch.where(valid, rows, 0.0), record)
        else:
            index = mask.flatten().nonzero()[:, 0]
            y = self._describe(rows[index], record)
            y = y.new_zeros(rows.shape[0], *y.shape[1:]).index_copy(0, index, y)
        y, mask = self._combine(y.reshape(*x.shape[:2], *y.shape[1:]), mask, record)
        if mask is not None:
            record.mask = mask[:, :, None].expand(-1, -1, y.shape[2]).flatten(1)
        return y.flatten(1, 2)

    def _describe(self, rows: Tensor, record: Pass) -> Tensor:
        """Return one set of descriptors for each member."""
        y = super().forward(rows, record=record)
        return y[:, None] if y.ndim == 2 else members_of(y)

    def _combine(
        self, y: Tensor, mask: Tensor | None, record: Pass
    ) -> tuple[Tensor, Tensor | None]:
        """Turn the members' descriptors, (B, T, N, D) with a mask (B, T), into the output's."""
        return y, mask


class Changes(Each):
    """Like `Each`, but give the differences from every valid member to the next valid one."""

    def _combine(
        self, y: Tensor, mask: Tensor | None, record: Pass
    ) -> tuple[Tensor, Tensor | None]:
        by_chunks = record.path in record.carried
        if mask is None:
            if y.shape[1] > 1 and not by_chunks:
                return y[:, 1:] - y[:, :-1], None
            mask = y.new_ones(y.shape[:2], dtype=torch.bool)
        if by_chunks and (earlier := record.carried[record.path]) is not None:
            y, mask = torch.cat([earlier[0], y], 1), torch.cat([earlier[1], mask], 1)
        # Pools take an empty set as one masked member. An exported graph may get one frame later.
        if y.shape[1] == 1 or torch.compiler.is_exporting():
            y, mask = F.pad(y, (0, 0, 0, 0, 0, 1)), F.pad(mask, (0, 1))
        y, counts = _valid_first(y, mask), mask.sum(1, keepdim=True)
        if by_chunks:
            last = y.take_along_dim((counts - 1).clamp_min(0)[..., None, None], 1)
            record.carried[record.path] = last, counts > 0
        valid = torch.arange(1, y.shape[1], device=y.device) < counts
        return torch.where(valid[..., None, None], y[:, 1:] - y[:, :-1], 0.0), valid


def _valid_first(y: Tensor, mask: Tensor) -> Tensor:
    """Move each sample's valid members to the front, in their order."""
    # Distinct keys stand in for a stable sort, which ONNX lacks.
    places = torch.arange(mask.shape[1], device=mask.device)
    order = torch.where(mask, places, places + mask.shape[1]).argsort(1)
    return y[torch.arange(y.shape[0], device=y.device)[:, None], order]
