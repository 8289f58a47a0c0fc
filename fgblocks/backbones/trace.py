"""The dry run: which modules run, in what order, and which parameters reach the output."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def dry_run(module: nn.Module, seed: int = 0) -> Iterator[None]:
    """Eval mode and a fixed CPU seed; modes and random state are restored afterwards."""
    modes = [(m, m.training) for m in module.modules()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module.eval()
        try:
            yield
        finally:
            # `train` also empties the caches that some timm layers fill in eval mode.
            module.train()
            for m, training in modes:
                m.training = training


@dataclass
class Trace:
    output: Any = None
    live: set[int] = field(default_factory=set)  # ids of the parameters behind `output`
    started: dict[str, int] = field(default_factory=dict)  # module path -> order of first call
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    watched: list["Watched"] = field(default_factory=list)


@dataclass
class Watched:
    """One call of the watched module."""

    output: Tensor | None
    live: set[int]
    started_so_far: int


def trace(
    net: nn.Module, read: Callable[[Any, Tensor], Any], shape: tuple[int, ...], watch: str = ""
) -> Trace:
    """Run `read(net, image)` on one fixed random image of `shape`."""
    result = Trace()

    def before(path: str, *_: object) -> None:
        result.started.setdefault(path, len(result.started))

    def after(path: str, module: nn.Module, inputs: object, output: Any) -> None:
        while isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, Tensor):
            result.shapes[path] = tuple(output.shape)
        if path == watch:
            # Cloned, since a later in-place activation would change it.
            copy = output.detach().clone() if isinstance(output, Tensor) else None
            result.watched.append(Watched(copy, _parameters_behind(output), len(result.started)))

    with ExitStack() as stack:
        for path, module in net.named_modules():
            if path:
                stack.enter_context(module.register_forward_pre_hook(partial(before, path)))
                stack.enter_context(module.register_forward_hook(partial(after, path)))
        stack.enter_context(dry_run(net))
        stack.enter_context(torch.enable_grad())
        # Only the graph's edges are read, so it need not keep any activation.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda t: t))
        output = read(net, torch.randn(1, *shape))
    result.live = _parameters_behind(output)
    result.output = output.detach() if isinstance(output, Tensor) else None
    return result


def same(a: Tensor, b: Tensor) -> bool:
    """Equal up to rounding, at whatever scale: untrained networks give values near 1e-10."""
    if a.shape != b.shape:
        return False
    scale = float(b.nan_to_num().abs().max())
    return torch.allclose(a, b, rtol=0, atol=1e-5 * scale, equal_nan=True)


def _parameters_behind(output: object) -> set[int]:
    found, seen = set(), set()
    nodes = [getattr(output, "grad_fn", None)]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.add(id(node.variable))
            nodes.extend(parent for parent, _ in node.next_functions)
    return found
