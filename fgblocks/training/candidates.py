"""The heads that the search can try on a backbone: their specs, and what each costs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..catalog import taps
from ..models.extractor import OWN_MAP, Extractor, Feature
from ..models.model import Model
from ..runtime import Runtime
from ..spec import registry
from ..spec.contract import declaration
from ..spec.options import parameters
from ..spec.parser import Term, unparse, value_text
from .judging import Verdict

STAGES = 3


class Cost(NamedTuple):
    parameters: int
    milliseconds: float  # for one photo


@dataclass(frozen=True)
class Candidate:
    spec: str
    width: int
    cost: Cost
    verdict: Verdict

    def record(self, measure: str) -> dict[str, Any]:
        return {
            "spec": self.spec,
            **self.verdict.figures(measure),
            "width": self.width,
            "total_parameters": self.cost.parameters,
            "milliseconds": self.cost.milliseconds,
        }


@dataclass
class LeftOut:
    """What could not be ranked, by spec."""

    failed: dict[str, str] = field(default_factory=dict)  # with the cause
    needs_training: list[str] = field(default_factory=list)

    @contextmanager
    def noting_failure(self, spec: str) -> Iterator[None]:
        """A stranger's block can fail in any way. Only a fault of the machine stops the rest."""
        try:
            yield
        except (OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            text = str(error).partition("\n")[0]
            own = isinstance(error, ValueError)
            self.failed[spec] = text if own else f"{type(error).__name__}: {text}"


@dataclass(frozen=True)
class Branch:
    """One feature under one pool. A vector needs none."""

    feature: Feature
    pool: str = ""

    def head(self) -> str:
        """As it follows the whole backbone."""
        kind, stage = self.feature.kind, self.feature.stage
        tap = "" if self.feature == OWN_MAP else core_name(kind)
        tap += "" if stage is None else f"(stage={value_text(stage)})"
        return "+".join(filter(None, (tap, self.pool)))

    def spec(self, backbone: Term) -> str:
        """Alone, an earlier stage reads better as a cut."""
        if self.feature.kind != "tap":
            return f"{unparse((backbone,))}+{self.head()}"
        cut = replace(backbone, options=backbone.options | {"stage": self.feature.stage})
        return f"{unparse((cut,))}+{self.pool}"


def pair_spec(backbone: Term, branches: Sequence[Branch], shares: Sequence[float]) -> str:
    pairs = zip(branches, shares, strict=True)
    heads = [f"{branch.head()}+{core_name('unit')}(share={share:g})" for branch, share in pairs]
    return f"{unparse((backbone,))}+concat({','.join(heads)})"


def core_name(name: str) -> str:
    """The shortest way to write one of our own blocks."""
    return registry.usable_name(registry.resolve(Term(f"fgblocks:{name}"))[0])


def searched_features(stages: list[str]) -> list[Feature]:
    """Beside the backbone's own map, which stands for its last stage."""
    earlier = [Feature("tap", stage) for stage in reversed(stages[-STAGES:-1])]
    return [*earlier, Feature("cls"), Feature("pooled")]


def installed_pools(left_out: LeftOut) -> list[str]:
    """Every block that turns a map into a vector or into scores, with no option that it needs."""
    pools = []
    for name in registry.list_blocks():
        with left_out.noting_failure(name):
            if _is_pool(registry.resolve(Term(name))[1]):
                pools.append(name)
    return pools


def _is_pool(factory: Any) -> bool:
    declared = declaration(factory)
    assert declared is not None
    pools_a_map = declared.takes != "vector" and declared.gives in ("vector", "scores")
    has_defaults = all(p.default is not p.empty for p in parameters(factory).values())
    return pools_a_map and has_defaults and factory not in (taps.cls, taps.pooled)


def needs_training(model: Model) -> bool:
    modules = (module for _, step in model.blocks() for module in step.module.modules())
    return any(getattr(module, "needs_training", False) for module in modules)


def descriptor_width(model: Model) -> int:
    """Of the model's output or, if that is scores, of what its last block reads."""
    _, last = list(model.blocks())[-1]
    return last.takes.dim if model.output_kind == "scores" else model.output_shape[0]


def size_of(model: Model) -> int:
    """The number of values that it saves."""
    return sum(value.numel() for value in model.state_dict().values())


@torch.no_grad()
def model_cost(model: Model, batch: dict[str, Tensor], runtime: Runtime) -> Cost:
    runtime.place(model).eval()
    times = []
    for _ in range(2):  # The first warms up.
        start = _now(runtime)
        with runtime.autocast():
            model(batch["input"], batch.get("mask"))
        times.append(_now(runtime) - start)
    return Cost(size_of(model), 1000 * min(times) / len(batch["input"]))


def feature_costs(
    extractor: Extractor, batch: dict[str, Tensor], runtime: Runtime
) -> dict[Feature, Cost]:
    """What it takes to run the backbone as far as each feature."""
    ((_, backbone),) = extractor.model.backbones()
    sizes = [(name, value.numel()) for name, value in backbone.net.state_dict().items()]
    stages = {f: str(f.stage) for f in extractor.shapes if f.kind == "tap"}
    clock: dict[Feature | None, float] = {}

    def stamp(feature: Feature | None, *_: object) -> None:
        clock[feature] = _now(runtime)

    with ExitStack() as hooks:
        hooks.enter_context(backbone.register_forward_pre_hook(partial(stamp, None)))
        hooks.enter_context(backbone.register_forward_hook(partial(stamp, OWN_MAP)))
        for feature, path in stages.items():
            module = backbone.net.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(stamp, feature)))
        whole = model_cost(extractor.model, batch, runtime)
    costs = dict.fromkeys(extractor.shapes, whole)
    for feature, path in stages.items():
        inside = [i for i, (name, _) in enumerate(sizes) if name.startswith(f"{path}.")]
        size = sum(size for _, size in sizes[: max(inside, default=len(sizes)) + 1])
        share = (clock[feature] - clock[None]) / (clock[OWN_MAP] - clock[None])
        costs[feature] = Cost(size, share * whole.milliseconds)
    return costs


def _now(runtime: Runtime) -> float:
    torch.zeros((), device=runtime.device).item()  # waits for the device
    return time.perf_counter()
