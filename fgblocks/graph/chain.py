"""Steps that run one after the other."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..ops.sets import map_to_set
from ..spec.parser import Terms
from .step import MAP, Pass, Step, join, unwrap

# A tapped backbone gives its features by name.
Features = Tensor | dict[str, Tensor]
# A step of such a name gets a number. The names are state keys, so this is part of the format.
_RESERVED = {*dir(nn.Module()), "run"}


class Container(nn.Module):
    """A module of other steps. Its forward takes `mask` and `record`, and sets `record.mask`.

    It has no public method beyond a module's, since that would hide a step of the same name.
    """


class Chain(Container):
    def __init__(self, steps: Iterable[Step]) -> None:
        super().__init__()
        self._steps: dict[str, Step] = {}
        for step in steps:
            name = base = re.sub(r"\W", "_", step.name)
            count = 1
            while name in self._modules or name in _RESERVED:
                count += 1
                name = f"{base}_{count}"
            self._modules[name] = step.module
            self._steps[name] = replace(step, name=name)

    def forward(
        self,
        x: Features,
        mask: Tensor | None = None,
        record: Pass | None = None,
        start: int | None = None,
        stop: int | None = None,
    ) -> Any:
        """Run the steps `start:stop`."""
        record = record or Pass()
        for step in list(self._steps.values())[start:stop]:
            inner = record.at(step.name)
            x = _run(step, self._modules[step.name], x, mask, inner)
            mask = inner.mask
            if inner.path in record.watched:
                record.outputs[inner.path] = x
        record.mask = mask
        return x

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._follow(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._follow(name, module)

    def _follow(self, name: str, module: Any) -> None:
        """Update a step whose module was replaced. Wrapping the module changes nothing."""
        step = self.__dict__.get("_steps", {}).get(name)
        if step and not any(step.module is inner for inner in module.modules()):
            # A new dict, since DataParallel's replicas share the old one with the original.
            self._steps = self._steps | {name: replace(step, module=module)}


def steps_of(chain: nn.Module) -> list[Step]:
    """Return the steps of a chain, which may be inside a wrapper."""
    inner = next(module for module in chain.modules() if isinstance(module, Chain))
    return list(inner._steps.values())


def walk(container: nn.Module, path: str = "") -> Iterator[tuple[str, Step]]:
    """Yield every step inside `container`, with its path, in running order and parents first."""
    if not isinstance(unwrap(container), Chain):
        for name, branch in unwrap(container).named_children():
            yield from walk(branch, join(path, name))
        return
    for step in steps_of(container):
        yield join(path, step.name), step
        if isinstance(step.module, Container):
            yield from walk(step.module, join(path, step.name))


def is_backbone(step: Step) -> bool:
    return step.takes.kind == "image" and not isinstance(step.module, Container)


def terms_of(steps: Iterable[Step]) -> Terms:
    return tuple(step.term for step in steps)


def features_read(step: Step) -> set[str]:
    """Return the keys of the features that `step` reads from a backbone just before it."""
    if not isinstance(step.module, Container):
        return {step.reads}
    chains = [step.module] if isinstance(step.module, Chain) else step.module.children()
    return {key for chain in chains for key in features_read(steps_of(chain)[0])}


def own_map(x: Features) -> Tensor:
    return x[MAP] if isinstance(x, dict) else x


def _run(step: Step, module: Any, x: Features, mask: Tensor | None, record: Pass) -> Any:
    if isinstance(step.module, Container):
        return module(x, mask=mask, record=record)
    x = x[step.reads] if isinstance(x, dict) else x
    if step.takes.kind == "set" and x.ndim == 4:
        x = map_to_set(x)
    record.mask = mask if step.gives.kind == "set" else None
    if record.path in record.carried:  # A pool by chunks gives its output for all of them so far.
        sums, earlier = step.module.accumulate(x, mask), record.carried[record.path]
        record.carried[record.path] = sums = sums if earlier is None else earlier + sums
        return step.module.finish(sums)
    options: dict[str, Any] = {} if mask is None else {"mask": mask}
    if step.has_aux and record.path in record.watched:
        options["record"] = record
    return module(x, **options)
