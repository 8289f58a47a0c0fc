"""Timing and memory, the same way on every device."""

import time
import weakref
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MIB = 1 << 20


def milliseconds(
    jobs: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, float]:
    """Median times. The jobs take turns, so that a drift in the machine's speed hits all alike."""

    def once(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for job in jobs.values():
        once(job)  # warms up, and compiles
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(5):
        for name, job in jobs.items():
            end = time.perf_counter() + seconds / 5
            times[name].append(once(job))
            while time.perf_counter() < end:
                times[name].append(once(job))
    return {name: 1e3 * median(values) for name, values in times.items()}


def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    return torch.no_grad()(lambda: function(x))


def step(
    function: Callable[[Tensor], Tensor], x: Tensor, module: torch.nn.Module
) -> Callable[[], Any]:
    """Forward, and backward to the input and every parameter."""
    x = x.detach().requires_grad_()

    def run() -> Any:
        y = function(x)
        ramp = torch.linspace(-1, 1, y.shape[-1], device=y.device)
        return torch.autograd.grad((y * ramp).sum(), [x, *module.parameters()], allow_unused=True)

    return run


def kept(function: Callable[[Tensor], Tensor], x: Tensor) -> int:
    """Bytes that a forward keeps for backward, the input included and parameters aside."""
    x = x.detach().requires_grad_()
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage()}

    def pack(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(x)
    return sum(storage.nbytes() for storage in storages.values())


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        inputs = {id(a.untyped_storage()) for a in args if isinstance(a, Tensor)}
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in inputs:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak(job: Callable[[], object]) -> int:
    """The most bytes of new tensors that are alive at once. Compiled code is not seen."""
    with _Allocations() as allocations:
        job()
    return allocations.peak
