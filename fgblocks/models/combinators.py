"""The terms that have sub-chains: what each accepts, and the container it becomes."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..spec.containers import Chain, Channels, Each, Link, Parallel, walk
from ..spec.contract import Flow
from ..spec.errors import suggest
from ..spec.options import bind
from ..spec.parser import Term, Terms
from ..spec.registry import COMBINATORS
from .streams import Streams

Step = tuple[str, nn.Module, Link]
BuildSteps = Callable[[Terms, Flow], list[Step]]

# The number of members that shapes are worked out for. A model takes any number.
NOMINAL_MEMBERS = 2
_MERGES = {
    "concat": ("vector", "map"),
    "product": ("vector", "map"),
    "mean": ("vector", "map", "scores"),
    "union": ("set",),
}


def _no_options() -> None: ...
def _mean_options(*, weights: list[float] | None = None) -> None: ...
def _channels_options(*, start: int = 0, stop: int | None = None) -> None: ...


def step_name(term: Term) -> str:
    return term.name.rpartition(":")[2]


def resolved(steps: list[Step]) -> Terms:
    return tuple(link.term for _, _, link in steps)


def options(term: Term) -> dict[str, Any]:
    """Check what can be known of a combinator without its input, and return its options."""
    if term.name not in COMBINATORS:
        raise term.error(
            f"{term.name} is no combinator, so it takes only key=value options."
            f"{suggest(term.name, COMBINATORS)} The combinators are {', '.join(COMBINATORS)}."
        )
    if term.name in _MERGES and len(term.chains) < 2:
        raise term.error(f"{term.name} needs two or more sub-chains, as in {term.name}(a,b)")
    if term.name not in _MERGES and len(term.chains) != 1:
        raise term.error(f"{term.name} needs exactly one sub-chain, as in {term.name}(a+b)")
    signatures: dict[str, Any] = {"mean": _mean_options, "channels": _channels_options}
    bound = bind(signatures.get(term.name, _no_options), term)
    if term.name == "mean":
        bound["weights"] = weights = bound["weights"] or [1.0] * len(term.chains)
        if len(weights) != len(term.chains) or min(weights) <= 0:
            message = f"weights must be {len(term.chains)} positive numbers, one per sub-chain"
            raise term.error(message, "weights")
    return bound


def build(term: Term, flow: Flow, build_steps: BuildSteps, streams: Streams) -> Step:
    bound = options(term)
    if term.name == "each":
        return _each(term, flow.as_set(), build_steps)
    if term.name == "channels":
        return _channels(term, flow, build_steps, streams, **bound)
    branches = [build_steps(chain, flow) for chain in term.chains]
    gives = _merged(term, [steps[-1][2].gives for steps in branches])
    module = Parallel(term.name, list(map(Chain, branches)), bound.get("weights", ()))
    return (
        term.name,
        module,
        Link(Term(term.name, tuple(map(resolved, branches)), bound), flow, gives),
    )


def _each(term: Term, flow: Flow, build_steps: BuildSteps) -> Step:
    member = {"images": "image", "set": "vector"}.get(flow.kind)
    if member is None:
        raise term.error(
            f"each takes several images or a set but is fed a {flow}; start every stream with it"
        )
    steps = build_steps(term.chains[0], Flow(member, flow.shape[1:]))
    module, last = Each(steps), steps[-1][2].gives.as_set()
    if last.kind == "scores" or any(hasattr(step, "loss") for _, step, _ in walk(module)):
        raise term.error("targets belong to whole sets, so scores and losses go after each(...)")
    count = flow.shape[0] * (last.shape[0] if last.kind == "set" else 1)
    return (
        "each",
        module,
        Link(Term("each", (resolved(steps),)), flow, Flow("set", (count, last.dim))),
    )


def _channels(
    term: Term, flow: Flow, build_steps: BuildSteps, streams: Streams, start: int, stop: int | None
) -> Step:
    if flow.kind not in ("image", "images", "map"):
        raise term.error(f"channels takes images or a map but is fed a {flow}")
    *members, count, height, width = flow.shape
    stop = count if stop is None else stop
    if not 0 <= start < stop <= count:
        hint = "" if flow.kind == "map" else "; in_chans must count the channels of all streams"
        raise term.error(f"channels {start}:{stop} are not within the {count} that it is fed{hint}")
    streams.first_channel += start
    steps = build_steps(term.chains[0], Flow(flow.kind, (*members, stop - start, height, width)))
    streams.first_channel -= start
    written = Term("channels", (resolved(steps),), {"start": start, "stop": stop})
    return "channels", Channels(steps, start, stop), Link(written, flow, steps[-1][2].gives)


def _merged(term: Term, flows: list[Flow]) -> Flow:
    found = " and ".join(map(str, flows))
    if term.name == "union":
        flows = [flow.as_set() for flow in flows]
    first, kinds = flows[0], _MERGES[term.name]
    if first.kind not in kinds or any(flow.kind != first.kind for flow in flows):
        raise term.error(
            f"{term.name} needs sub-chains that give one kind ({' or '.join(kinds)}), got {found}. "
            "A pool such as avg turns a map or a set into a vector."
        )
    stacks = term.name in ("concat", "union")  # along the first axis
    if any(flow.shape[stacks:] != first.shape[stacks:] for flow in flows):
        raise term.error(
            f"{term.name} cannot merge {found}. Match widths with linear(dim=...), "
            "and grids with stage."
        )
    length = sum(flow.shape[0] for flow in flows) if stacks else first.shape[0]
    return Flow(first.kind, (length, *first.shape[1:]))
