"""A model's whole training loss, as one module."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.step import Pass, names_step, unwrap
from ..ops.numerics import widen
from ..spec.errors import suggest
from .calibration import uncalibrated
from .model import Model


class Result(NamedTuple):
    loss: Tensor
    terms: dict[str, Tensor]  # before their weights
    output: Tensor


class MissingTargetError(ValueError):
    def __init__(self, asker: str, key: str, given: list[str]) -> None:
        super().__init__(asker, key, given)
        self.asker, self.key, self.given = asker, key, given

    def __str__(self) -> str:
        return (
            f"{self.asker} needs the target {self.key!r}, but got only {self.given}; "
            f"pass the targets as a mapping, such as {{'label': y, {self.key!r}: ...}}"
        )


class Objective(nn.Module):
    """Run a model and sum the losses that its blocks own. Wrap this in DDP or `torch.compile`.

    Args:
        model: A built model or head.
        criterion: A further loss, `criterion(output, labels)`, such as a metric-learning one.
        weights: Factors for the terms, by the name of a term or of its step. The default is 1.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise TypeError("wrap the Objective for data parallelism, not the model inside it")
        if not isinstance(model := unwrap(model), Model):
            raise TypeError(
                f"an Objective needs a built model or head, got {type(model).__name__}; "
                "register_backbone puts your own network in one"
            )
        if waiting := uncalibrated(model):
            warnings.warn(
                f"Not calibrated: {', '.join(waiting)}. Training starts from random values, which "
                "is usually worse. Call fgblocks.calibrate(model, batches) first; class embeddings "
                "go in its resources.",
                stacklevel=2,
            )
        self.model, self.criterion, self.weights = model, criterion, dict(weights or {})
        # By path: the blocks that own a loss, and None for scores that train by cross-entropy.
        self._owners = {
            path: step.module if step.has_loss else None
            for path, step in model.blocks()
            if step.has_loss or (step.gives.kind == "scores" and criterion is None)
        }

    def forward(
        self, x: Tensor, targets: Tensor | Mapping[str, Any], mask: Tensor | None = None
    ) -> Result:
        """Compute the loss. `targets` is the labels, or a mapping: `{"label": y, "box": b}`."""
        if not self._owners and self.criterion is None:
            raise ValueError(
                f"{self.model.spec!r} gives no scores and owns no loss; "
                "build it with num_classes, or pass a criterion to the Objective"
            )
        given = targets if isinstance(targets, Mapping) else {"label": targets}
        record = Pass(tuple(self._owners))
        output = self.model(x, mask, record=record)
        found = [
            (path, name, value)
            for path in self._owners
            for name, value in self._losses(path, record, _Targets(given, path)).items()
        ]
        if self.criterion is not None:
            value = self.criterion(output, _Targets(given, "the criterion")["label"])
            found.append(("criterion", "criterion", value))
        return Result(*self._total(found), output)

    def _losses(self, path: str, record: Pass, targets: Mapping[str, Any]) -> Mapping[str, Tensor]:
        if path not in record.outputs:
            raise ValueError(f"{path} owns a loss, but did not run; was its container replaced?")
        # Taken out, since a checkpoint keeps the pass, which would then keep the whole graph.
        output, aux = record.outputs.pop(path), record.aux.pop(path, {})
        block = self._owners[path]
        if block is None:
            return {"cross_entropy": nn.functional.cross_entropy(widen(output), targets["label"])}
        losses = block.loss(output, aux, targets)
        detached = losses and not any(value.requires_grad for value in losses.values())
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in block.parameters())
        if detached and learns:
            raise ValueError(
                f"the loss of {path} has no gradient; a checkpoint around it needs "
                "use_reentrant=False"
            )
        return losses

    def _total(self, found: list[tuple[str, str, Tensor]]) -> tuple[Tensor, dict[str, Tensor]]:
        counts = Counter(name for _, name, _ in found)
        terms, parts = {}, []
        for path, name, value in found:
            if value.ndim:
                raise ValueError(f"the loss {name!r} of {path} must be a scalar, got {value.shape}")
            terms[name if counts[name] == 1 else f"{path}.{name}"] = value
            for key, weight in self.weights.items():
                if names_step(key, f"{path}.{name}"):
                    value = value * weight
            parts.append(value)
        for key in self.weights:
            if not any(names_step(key, f"{path}.{name}") for path, name, _ in found):
                raise ValueError(
                    f"weights names {key!r}, which is no term.{suggest(key, terms)} "
                    f"The terms are {', '.join(terms)}."
                )
        return sum(parts[1:], parts[0]), terms


class _Targets(dict[str, Any]):
    """Targets whose absence is an error that says who asked."""

    def __init__(self, given: Mapping[str, Any], asker: str) -> None:
        super().__init__({key: value for key, value in given.items() if value is not None})
        self.asker = asker

    def __missing__(self, key: str) -> Any:
        raise MissingTargetError(self.asker, key, list(self))
