"""The options of `train`, which the command's flags repeat."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ..models.model import Model
from ..tasks.retrieval import Criterion
from ..tasks.task import Task

TRANSFORMER_LR = 1e-5
LABEL_SMOOTHING = 0.1
# These say where a run goes or what it starts from, so they may change when it resumes.
_FREE = {"resume", "overwrite", "device", "workers", "weights", "class_embeddings", "columns"}
_LEAST = {
    **dict.fromkeys(("epochs", "batch_size", "accumulate", "unfreeze", "frames"), 1),
    **dict.fromkeys(("head_epochs", "lr", "backbone_lr", "radius", "tolerance", "workers"), 0),
}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """None leaves the choice to the data and the model."""

    # The data
    task: str | None = None
    columns: Mapping[str, str] | None = None
    radius: float = 25.0
    tolerance: int | None = None
    frames: int = 25
    mirror: bool | None = None
    # The model, when it is a spec
    pretrained: bool = True
    weights: str | os.PathLike[str] | None = None
    input_size: int | tuple[int, int] | None = None
    resize: str | None = None
    in_chans: int = 3
    class_embeddings: Sequence[Any] = ()
    # The loss
    label_smoothing: float | None = None
    balance: bool = False
    loss: str | Criterion | None = None
    # The schedule
    epochs: int = 20
    head_epochs: int | None = None
    lr: float = 2e-3
    backbone_lr: float | None = None
    unfreeze: int | None = None
    update_statistics: bool = False
    batch_size: int = 32
    accumulate: int = 1
    seed: int = 0
    # The run
    precision: str = "no"
    device: str | None = None
    workers: int = 0
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise ValueError(f"{flag(name)} must be a number of {least} or more, got {value}")
        if (self.head_epochs or 0) > self.epochs:
            raise ValueError(
                f"--head-epochs is part of --epochs, so it can be at most {self.epochs}"
            )
        if not 0 <= (self.label_smoothing or 0) < 1:
            raise ValueError(f"--label-smoothing must be in [0, 1), got {self.label_smoothing}")
        if self.resume and self.overwrite:
            raise ValueError("pass --resume or --overwrite, not both")

    @property
    def keep_statistics(self) -> bool:
        return self.pretrained and not self.update_statistics

    @property
    def size(self) -> list[int] | None:
        """`input_size` as height and width."""
        size = self.input_size
        return [size, size] if isinstance(size, int) else None if size is None else list(size)

    def continuing(self, earlier: Mapping[str, Any]) -> "TrainingOptions":
        """What is left open here stays as the run chose it, whatever the defaults are now."""
        names = ("task", "backbone_lr", "label_smoothing", "mirror")
        return replace(self, **{n: earlier[n] for n in names if getattr(self, n) is None})

    def configure(self, task: Task) -> Task:
        """`task` with the options that it declares. One that is meant for another is refused."""
        declared = {field.name for field in fields(task)}  # type: ignore[arg-type]
        given: dict[str, Any] = {"balance": True} if self.balance else {}
        for name in ("label_smoothing", "loss"):
            if getattr(self, name) is not None:
                given[name] = getattr(self, name)
        if unused := given.keys() - declared:
            raise ValueError(f"{flag(min(unused))} does not apply to the task {task.name}")
        defaults = {"label_smoothing": LABEL_SMOOTHING} if "label_smoothing" in declared else {}
        return replace(task, **(defaults | given))  # type: ignore[type-var]

    def settled(self, model: Model, task: Task) -> "TrainingOptions":
        """With every open choice made."""
        transformer = any(backbone.is_transformer for _, backbone in model.backbones())
        backbone_lr = TRANSFORMER_LR if transformer else task.backbone_lr
        return replace(
            self,
            task=task.name,
            head_epochs=self._head_epochs(model),
            backbone_lr=backbone_lr if self.backbone_lr is None else self.backbone_lr,
            label_smoothing=getattr(task, "label_smoothing", None),
            mirror=task.mirror if self.mirror is None else self.mirror,
        )

    def record(self) -> dict[str, Any]:
        """What must not change between a run and its continuation, as plain values."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _FREE}
        del values["update_statistics"]
        loss = self.loss if isinstance(self.loss, str | None) else type(self.loss).__name__
        return values | {
            "keep_statistics": self.keep_statistics,
            "input_size": self.size,
            "loss": loss,
        }

    def _head_epochs(self, model: Model) -> int:
        parts = {group["name"].removesuffix("_no_decay") for group in model.param_groups(self.lr)}
        if "head" not in parts and ("backbone" not in parts or self.head_epochs):
            raise ValueError(
                f"the head of {model.spec!r} has no weights to train; add a block that has some, "
                "such as linear, or fine-tune the backbone alone with --head-epochs 0"
            )
        if "backbone" not in parts:
            return self.epochs
        if self.head_epochs is not None:
            return self.head_epochs
        return max(1, self.epochs // 4) if "head" in parts else 0


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
