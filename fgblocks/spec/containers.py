"""The containers that every model is made of: a chain, one run per member, and branches.

Each has `run`, which reaches every block through a `call` function. The plain forward, the
objective and chunked pooling differ only in that function.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn

from ..ops.sets import check_mask, map_to_set
from .contract import Flow
from .parser import Term

# (path of the step, block, input, mask) -> output
Call = Callable[[str, nn.Module, Tensor, Tensor | None], Tensor]
Masked = tuple[Tensor, Tensor | None]


def plain_call(path: str, block: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    return block(x) if mask is None else block(x, mask=mask)


@dataclass(frozen=True)
class Link:
    """A step's place in its chain: its resolved term, and what goes in and out."""

    term: Term
    takes: Flow
    gives: Flow


class Container(nn.Module):
    def run(self, x: Tensor, mask: Tensor | None, call: Call, path: str) -> Masked:
        raise NotImplementedError

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.run(x, mask, plain_call, "")[0]


class Chain(Container):
    """Named steps, one after the other."""

    def __init__(self, steps: Sequence[tuple[str, nn.Module, Link]]) -> None:
        super().__init__()
        self._links: dict[str, Link] = {}
        for name, module, link in steps:
            # These names are state keys, so this rule is part of the saved format.
            name = base = re.sub(r"\W", "_", name)
            count = 1
            while hasattr(self, name):
                count += 1
                name = f"{base}_{count}"
            self.add_module(name, module)
            self._links[name] = link

    def run(self, x: Tensor, mask: Tensor | None, call: Call, path: str) -> Masked:
        for name, link in self._links.items():
            step = getattr(self, name)
            if link.takes.kind == "set" and x.ndim == 4:
                x = map_to_set(x)
            if isinstance(step, Container):
                x, mask = step.run(x, mask, call, f"{path}{name}.")
            else:
                x = call(path + name, step, x, mask)
                mask = mask if link.gives.kind == "set" else None
        return x, mask


class Channels(Chain):
    """A chain that sees only the channels `start:stop` of images or maps."""

    def __init__(self, steps: Sequence[tuple[str, nn.Module, Link]], start: int, stop: int) -> None:
        super().__init__(steps)
        self._span = start, stop

    def run(self, x: Tensor, mask: Tensor | None, call: Call, path: str) -> Masked:
        return super().run(x[..., self._span[0] : self._span[1], :, :], mask, call, path)


class Each(Chain):
    """Run a chain on every valid member, (B, T, ...), and give one set of all their descriptors."""

    def run(self, x: Tensor, mask: Tensor | None, call: Call, path: str) -> Masked:
        batch, members = x.shape[:2]
        if mask is not None:
            check_mask(mask, x)
        # A graph cannot pick rows by value; in eval mode, rows of zeros affect no other row.
        traced = torch.compiler.is_compiling() and not self.training
        if members == 0 or (mask is not None and not traced and not bool(mask.any())):
            width = list(self._links.values())[-1].gives.dim
            return x.new_zeros(batch, 1, width), x.new_zeros(batch, 1, dtype=torch.bool)
        rows = x.flatten(0, 1)
        if mask is None:
            y = self._describe(rows, call, path)
        elif traced:
            valid = mask.reshape(-1, *[1] * (rows.ndim - 1))
            y = self._describe(torch.where(valid, rows, 0.0), call, path)
        else:
            index = mask.flatten().nonzero()[:, 0]
            y = self._describe(rows[index], call, path)
            y = y.new_zeros(batch * members, *y.shape[1:]).index_copy(0, index, y)
        if mask is not None:
            mask = mask[:, :, None].expand(-1, -1, y.shape[1]).flatten(1)
        return y.reshape(batch, -1, y.shape[2]), mask

    def _describe(self, rows: Tensor, call: Call, path: str) -> Tensor:
        y = super().run(rows, None, call, path)[0]
        return map_to_set(y) if y.ndim == 4 else y[:, None] if y.ndim == 2 else y


class Parallel(Container):
    """Feed one input to several chains, and merge what they give."""

    def __init__(self, merge: str, branches: Sequence[Chain], weights: Sequence[float]) -> None:
        super().__init__()
        self.merge = merge
        self.shares = [weight / sum(weights) for weight in weights]
        for number, branch in enumerate(branches, 1):
            self.add_module(f"branch{number}", branch)

    def run(self, x: Tensor, mask: Tensor | None, call: Call, path: str) -> Masked:
        results = [
            getattr(self, name).run(x, mask, call, f"{path}{name}.") for name in self._modules
        ]
        outputs = [y for y, _ in results]
        if self.merge == "union":
            return _union(results)
        if self.merge == "concat":
            return torch.cat(outputs, 1), None
        if self.merge == "product":
            return reduce(torch.mul, outputs), None
        weighted = [y * share for y, share in zip(outputs, self.shares, strict=True)]
        return reduce(torch.add, weighted), None

    def extra_repr(self) -> str:
        return self.merge


def _union(results: list[Masked]) -> Masked:
    sets = [map_to_set(y) if y.ndim == 4 else y for y, _ in results]
    if all(mask is None for _, mask in results):
        return torch.cat(sets, 1), None
    masks = [
        y.new_ones(y.shape[:2], dtype=torch.bool) if mask is None else mask
        for y, (_, mask) in zip(sets, results, strict=True)
    ]
    return torch.cat(sets, 1), torch.cat(masks, 1)


def links(chain: Chain) -> list[Link]:
    """What each step of `chain` takes and gives."""
    return list(chain._links.values())


def walk(container: Container, path: str = "") -> Iterator[tuple[str, nn.Module, Link]]:
    """Every step under `container` with its path, in running order, parents first."""
    for name, module in container._modules.items():
        assert module is not None
        if isinstance(container, Chain):
            yield path + name, module, container._links[name]
        if isinstance(module, Container):
            yield from walk(module, f"{path}{name}.")
