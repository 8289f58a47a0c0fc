"""What a model costs: its size, and the operations and the time that it takes for one image.

Operations are counted, so they are the same in every run. Time is measured as a saved model runs:
one image alone, in float32. The quickest of a few runs counts, since other work only slows one.
"""

import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..data.inputs import Inputs
from ..models.extractor import OWN_MAP, Extractor, Feature, Unpack
from ..models.model import Model
from ..runtime import Runtime
from ..spec.contract import AXES

FRAMES = 2  # of a set or clip, on which it is measured
RUNS = 3


class Cost(NamedTuple):
    parameters: int = 0  # the values that it saves
    operations: float = 0.0
    milliseconds: float = 0.0

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))

    def record(self) -> dict[str, Any]:
        return {
            "total_parameters": self.parameters,
            "gflops": self.operations / 1e9,
            "milliseconds": self.milliseconds,
        }


class Meter:
    """Measures models, and each extractor's backbone once."""

    def __init__(self) -> None:
        self._features: dict[int, dict[Feature, Cost]] = {}
        self._linear: dict[tuple[int, int], Cost] = {}

    def cost(self, model: Model, inputs: Inputs) -> Cost:
        own = cost_of(head := inputs.runnable(model), inputs.runtime)
        return self.of_backbones([head], inputs).plus(own) if inputs.cache else own

    def of_features(self, inputs: Inputs) -> dict[Feature, Cost]:
        assert inputs.cache
        if id(extractor := inputs.cache.extractor) not in self._features:
            self._features[id(extractor)] = _by_feature(extractor, inputs.runtime)
        return self._features[id(extractor)]

    def of_backbones(self, heads: list[Model], inputs: Inputs) -> Cost:
        """Return the cost of the backbones that these heads stand on, as one model."""
        costs = self.of_features(inputs)
        unpacks = [m for h in heads for m in h.modules() if isinstance(m, Unpack)]
        deepest = [max(costs[feature] for feature in one.wanted.values()) for one in unpacks]
        # Heads on photos tap one backbone, but each stream of a clip has its own.
        if len(heads) > 1 and not inputs.views.multi_image:
            return max(deepest)
        return Cost().plus(*deepest)

    def of_linear(self, width: int, outputs: int, runtime: Runtime) -> Cost:
        """Return the cost of a centred linear layer, without building one."""
        if (width, outputs) not in self._linear:
            weight = torch.ones(outputs + 1, width, device=runtime.device)
            timer = timeit.Timer(lambda: weight @ weight[0], timer=lambda: _clock(runtime))
            size, spent = weight.numel(), timer.repeat(RUNS, number=1)
            self._linear[width, outputs] = Cost(size, 2 * size, min(runtime.gather(spent)))
        return self._linear[width, outputs]


def cost_of(model: Model, runtime: Runtime) -> Cost:
    return _costs_until(model, [], runtime)[model]


def _by_feature(extractor: Extractor, runtime: Runtime) -> dict[Feature, Cost]:
    """Return what it takes to run the backbone as far as each feature."""
    backbone = extractor.step.module
    stages = {
        f: backbone.stages[f.stage] if isinstance(f.stage, int) else f.stage
        for f in extractor.shapes
        if f.kind == "tap"
    }
    module = backbone.net.get_submodule
    until = _costs_until(extractor.model, map(module, stages.values()), runtime)
    costs = dict.fromkeys([OWN_MAP, *extractor.shapes], until[extractor.model])
    sizes = [(name, value.numel()) for name, value in backbone.net.state_dict().items()]
    for feature, stage in stages.items():
        inside = [i for i, (name, _) in enumerate(sizes) if name.startswith(f"{stage}.")]
        size = sum(size for _, size in sizes[: max(inside, default=len(sizes)) + 1])
        costs[feature] = until[module(stage)]._replace(parameters=size)
    return costs


@torch.no_grad()
def _costs_until(
    model: Model, parts: Iterable[nn.Module], runtime: Runtime
) -> dict[nn.Module, Cost]:
    """Return the cost up to the end of `model`, and of each of its `parts`."""
    shape = model.config.input_shape
    members = [FRAMES] * (len(AXES[model.config.input_kind]) - len(shape))
    x, images = torch.ones(1, *members, *shape, device=runtime.device), sum(members) or 1
    modules = [*parts, runtime.place(model).eval()]

    def readings(read: Callable[[], float]) -> list[float]:
        """Run the model, and return how far `read()` has risen by the end of each module."""
        ends: dict[nn.Module, float] = {}
        with ExitStack() as hooks:
            for module in modules:
                hook = module.register_forward_hook(lambda own, *_: ends.update({own: read()}))
                hooks.enter_context(hook)
            start = read()
            model(x)
        return [(ends[module] - start) / images for module in modules]

    with _counting() as counter:
        operations = readings(counter.get_total_flops)
    # Gathered, so that all processes decide alike.
    runs = runtime.gather([readings(lambda: _clock(runtime)) for _ in range(RUNS)])
    size = sum(value.numel() for value in model.state_dict().values())
    rows = zip(modules, operations, *runs, strict=True)
    return {module: Cost(size, counted, min(times)) for module, counted, *times in rows}


def _clock(runtime: Runtime) -> float:
    torch.zeros((), device=runtime.device).item()  # waits for the device
    return 1000 * time.perf_counter()


@contextmanager
def _counting() -> Iterator[FlopCounterMode]:
    """Count operations, with attention as plain products: the counter misses some fused kernels."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            yield counter
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
