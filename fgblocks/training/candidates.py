"""The heads that the search can try on a backbone, and the record of each trial."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..models.extractor import OWN_MAP, Feature
from ..models.model import Model
from ..spec.parser import Term, unparse, value_text
from ..tasks.score import Score
from .costs import Cost

STAGES = 3


@dataclass(frozen=True)
class Branch:
    """One feature under one pool. A photo's vector needs none."""

    feature: Feature
    pool: str = ""
    over: str = ""  # "each" or "changes", for the members of a set or clip

    def head(self) -> str:
        """Return its spec as it follows the whole backbone."""
        return "+".join(filter(None, (self._tap(), self.pool)))

    def spec(self, backbone: Term) -> str:
        """Return the whole spec, writing a lone tap as `resnet18(stage=...)`."""
        if self.feature.kind == "tap":
            cut = replace(backbone, options=backbone.options | {"stage": self.feature.stage})
            source = unparse((cut,))
        else:
            source = "+".join(filter(None, (unparse((backbone,)), self._tap())))
        return "+".join(
            filter(None, (f"{self.over}({source})" if self.over else source, self.pool))
        )

    def _tap(self) -> str:
        kind, stage = self.feature.kind, self.feature.stage
        tap = "" if self.feature == OWN_MAP else kind
        return tap + ("" if stage is None else f"(stage={value_text(stage)})")


def pair_spec(backbone: Term, branches: Sequence[Branch], shares: Sequence[float]) -> str:
    heads = [branch.spec(backbone) if branch.over else branch.head() for branch in branches]
    units = [f"unit(share={share:g})" for share in shares]
    pair = f"concat({','.join(map('+'.join, zip(heads, units, strict=True)))})"
    return pair if branches[0].over else f"{unparse((backbone,))}+{pair}"


@dataclass(frozen=True)
class Candidate:
    spec: str
    width: int
    cost: Cost
    score: Score | None  # in cross-validation; None if nothing could be measured
    branches: tuple[Branch, ...] = ()  # if the search made it
    shares: tuple[float, ...] = (1.0,)

    @property
    def loss(self) -> float:
        return self.score.loss if self.score else 0.0

    def record(self, measure: str) -> dict[str, Any]:
        score = self.score
        return {
            "spec": self.spec,
            measure: score and score.value,
            "interval": score and score.interval and list(score.interval),
            "held_out_loss": score and score.loss,
            "photos": len(score.examples) if score else 0,
            "width": self.width,
            **self.cost.record(),
        }


class Limits(NamedTuple):
    """The user's `--max-width` and `--max-ms`."""

    width: int | None = None
    milliseconds: float | None = None

    def broken_by(self, width: int, cost: Cost) -> str | None:
        """Say which limit a model passes, if any."""
        if self.width and width > self.width:
            return f"its {width:,} values are more than --max-width {self.width}"
        if self.milliseconds is not None and cost.milliseconds > self.milliseconds:
            return f"it takes {cost.milliseconds:.3g} ms, more than --max-ms {self.milliseconds:g}"
        return None


@dataclass
class LeftOut:
    """What could not be ranked, by spec."""

    failed: dict[str, str] = field(default_factory=dict)  # with the cause
    too_large: dict[str, str] = field(default_factory=dict)  # for the search, likewise
    needs_training: list[str] = field(default_factory=list)

    @contextmanager
    def noting_failure(self, spec: str) -> Iterator[None]:
        """Note any error of a block, which may be a stranger's, but not a fault of the machine."""
        try:
            yield
        except (OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            text = str(error).partition("\n")[0]
            own = isinstance(error, ValueError)
            self.failed[spec] = text if own else f"{type(error).__name__}: {text}"


def searched_features(stages: list[str]) -> list[Feature]:
    """List what the search reads beside the backbone's own map, which is its last stage."""
    earlier = [Feature("tap", stage) for stage in reversed(stages[-STAGES:-1])]
    return [*earlier, Feature("cls"), Feature("pooled")]


def needs_training(model: Model) -> bool:
    modules = (module for _, step in model.blocks() for module in step.module.modules())
    return any(getattr(module, "needs_training", False) for module in modules)


def descriptor_width(model: Model) -> int:
    """Return the width of the model's output or, if that is scores, of what they are made from."""
    _, last = list(model.blocks())[-1]
    return last.takes.dim if model.output_kind == "scores" else model.output_shape[0]
