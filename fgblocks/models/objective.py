"""A model's whole training loss, as one module."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.step import Pass, accept_record, can, join, names_step, unwrap
from ..ops.numerics import widen
from ..spec.errors import suggest
from ..spec.protocols import HasAux, HasLoss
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
        model: A built model, or any module that holds built heads or standalone blocks.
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
        self.model, self.criterion, self.weights = unwrap(model), criterion, dict(weights or {})
        self._heads = dict(_heads(self.model))
        # By path: the blocks that own a loss, and None for scores that train by cross-entropy.
        self._owners: dict[str, Any] = {}
        for prefix, head in self._heads.items():
            if isinstance(head, Model):
                _warn_if_uncalibrated(head)
                for path, step in head.blocks():
                    if step.has_loss or (step.gives.kind == "scores" and criterion is None):
                        self._owners[join(prefix, path)] = step.module if step.has_loss else None
            else:
                self._owners[prefix] = head
                if can(head, HasAux):
                    accept_record(head)

    def forward(
        self, x: Tensor, targets: Tensor | Mapping[str, Any], mask: Tensor | None = None
    ) -> Result:
        """Compute the loss. `targets` is the labels, or a mapping: `{"label": y, "box": b}`."""
        if not self._owners and self.criterion is None:
            name = self.model.spec if isinstance(self.model, Model) else type(self.model).__name__
            raise ValueError(
                f"{name!r} gives no scores and owns no loss; "
                "build it with num_classes, or pass a criterion to the Objective"
            )
        given = targets if isinstance(targets, Mapping) else {"label": targets}
        record = Pass(tuple(self._owners))
        if isinstance(self.model, Model):
            output = self.model(x, mask, record=record)
        else:
            output = self._run_with_hooks(x, mask, record)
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
        if (
            detached
            and torch.is_grad_enabled()
            and any(p.requires_grad for p in block.parameters())
        ):
            raise ValueError(
                f"the loss of {path} has no gradient; a checkpoint around it needs "
                "use_reentrant=False"
            )
        return losses

    def _run_with_hooks(self, x: Tensor, mask: Tensor | None, record: Pass) -> Tensor:
        """Run a module of the user's, with hooks that pass `record` to the heads inside it."""

        def before(path: str, head: nn.Module, args: Any, kwargs: Any) -> Any:
            if path in ran and any(names_step(path, owner) for owner in self._owners):
                raise ValueError(f"{path} runs twice, so its loss has no single value")
            ran.add(path)
            if isinstance(head, Model) or can(head, HasAux):
                return args, {**kwargs, "record": record.at(path)}

        def after(path: str, head: nn.Module, args: Any, output: Tensor) -> None:
            record.outputs[path] = output

        ran: set[str] = set()
        with ExitStack() as hooks:
            for path, head in self._heads.items():
                hook = partial(before, path)
                hooks.enter_context(head.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(head.register_forward_hook(partial(after, path)))
            return self.model(x) if mask is None else self.model(x, mask=mask)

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


def _heads(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost built models, and the blocks with a loss that stand outside any."""
    module = unwrap(module)
    if isinstance(module, Model) or _is_block_with_loss(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _heads(child, join(path, name))


def _is_block_with_loss(module: nn.Module) -> bool:
    # A module around a built head may have a `loss` method of another meaning.
    return can(module, HasLoss) and not any(isinstance(m, Model) for m in module.modules())


def _warn_if_uncalibrated(model: Model) -> None:
    if waiting := uncalibrated(model):
        warnings.warn(
            f"Not calibrated: {', '.join(waiting)}. Training starts from random values, which is "
            "usually worse. Call fgblocks.calibrate(model, batches) first; class embeddings go "
            "in its resources.",
            stacklevel=3,
        )
