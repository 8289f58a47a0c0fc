"""Run a network once, recording the order of its modules and the parameters that it uses."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Read = Callable[[Any, Tensor], Any]  # runs a network on images


@contextmanager
def dry_run(module: nn.Module, seed: int = 0) -> Iterator[None]:
    """Run in eval mode with a fixed CPU seed, and restore the modes and the random state."""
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


class Watched(NamedTuple):
    """One call of the watched module."""

    input: Tensor | None
    output: Tensor | None
    live: set[int]
    started_so_far: int


@dataclass
class Trace:
    output: Any = None  # a tensor, a dict of them, or None for anything else
    live: set[int] = field(default_factory=set)  # ids of the parameters behind `output`
    calls: Counter[str] = field(default_factory=Counter)  # by module path, in order of first call
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in order of first return
    watched: list[Watched] = field(default_factory=list)


def trace(net: nn.Module, read: Read, shape: tuple[int, ...], watch: str = "") -> Trace:
    """Run `read(net, image)` on one fixed random image of `shape`."""
    result = Trace()

    def before(path: str, *_: object) -> None:
        result.calls[path] += 1

    def after(path: str, module: nn.Module, inputs: object, outputs: object) -> None:
        output = first_tensor(outputs)
        if output is not None:
            result.shapes[path] = tuple(output.shape)
        if path == watch:
            copies = _copy(first_tensor(inputs)), _copy(output)
            result.watched.append(Watched(*copies, _parameters_behind(output), len(result.calls)))

    with ExitStack() as stack:
        for path, module in net.named_modules():
            if path:
                stack.enter_context(module.register_forward_pre_hook(partial(before, path)))
                stack.enter_context(module.register_forward_hook(partial(after, path)))
        stack.enter_context(dry_run(net))
        stack.enter_context(torch.enable_grad())
        # Only the graph's edges are read, so it need not keep any activation.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda t: t))
        # Drawn where the seed holds: a GPU would give each run another image.
        output = read(net, torch.randn(1, *shape, device="cpu").to(torch.get_default_device()))
    result.live, result.output = _parameters_behind(output), _copy(output)
    return result


def attempt(net: nn.Module, read: Read, shape: tuple[int, ...], gives: Any = None) -> Trace | None:
    """Trace the network. Return None if it fails, or if its output is not what it should give."""
    try:
        run = trace(net, read, shape)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # An altered network can fail in any way, and all mean the same.
        return None
    return run if gives is None or same(run.output, gives) else None


def same(a: Any, b: Any) -> bool:
    """Compare with a relative tolerance, since untrained networks give values near 1e-10."""
    if isinstance(b, dict):
        return all(same(a[key], b[key]) for key in b)
    if not isinstance(a, Tensor) or a.shape != b.shape:
        return False
    scale = float(b.nan_to_num().abs().max())
    return torch.allclose(a, b, rtol=0, atol=1e-5 * scale, equal_nan=True)


def first_tensor(value: object) -> Tensor | None:
    """Return a module's main input or output; some pass a size or attention weights beside it."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def _copy(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _copy(inner) for key, inner in value.items()}
    # Cloned, since a later in-place activation would change it.
    return value.detach().clone() if isinstance(value, Tensor) else None


def _parameters_behind(output: object) -> set[int]:
    outputs, seen = output.values() if isinstance(output, dict) else [output], set()
    nodes = [getattr(one, "grad_fn", None) for one in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
