"""A model's whole training loss, as one module."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..ops.numerics import widen
from ..spec.containers import links, plain_call
from ..spec.errors import suggest
from .calibration import calibratable, names_step
from .model import Model, call_with_aux, unwrap


class Result(NamedTuple):
    loss: Tensor
    terms: dict[str, Tensor]  # before their weights
    output: Tensor


class Objective(nn.Module):
    """Run a model and sum the losses that its blocks own. Wrap this in DDP or `torch.compile`.

    Args:
        model: A built model.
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
        model = unwrap(model)
        if not isinstance(model, Model):
            raise TypeError(
                f"Objective needs a model of build_model or build_head, got {type(model).__name__}"
            )
        self.model, self.criterion, self.weights = model, criterion, dict(weights or {})
        self._owners = {path for path, block, _ in model.blocks() if hasattr(block, "loss")}
        scorers = {path for path, _, link in model.blocks() if link.gives.kind == "scores"}
        # Scores that bring no loss of their own train by cross-entropy.
        self._plain = scorers - self._owners if criterion is None else set()
        self._kind = links(model.steps)[-1].gives.kind
        _warn_if_uncalibrated(model)

    def forward(
        self, x: Tensor, targets: Tensor | Mapping[str, Any], mask: Tensor | None = None
    ) -> Result:
        """`targets` is the labels, or a mapping such as `{"label": y, "box": b}`."""
        if not (self._owners or self._plain or self.criterion is not None):
            raise ValueError(
                f"{self.model.spec!r} gives a {self._kind} and owns no loss; "
                "build it with num_classes, or pass a criterion to the Objective"
            )
        given = targets if isinstance(targets, Mapping) else {"label": targets}
        found: list[tuple[str, str, Tensor]] = []

        def call(path: str, block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
            if path in self._owners:
                y, aux = call_with_aux(block, x, mask)
                losses = block.loss(y, aux, _Targets(given, path))
                found.extend((path, name, value) for name, value in losses.items())
                return y
            y = plain_call(path, block, x, mask)
            if path in self._plain:
                value = nn.functional.cross_entropy(widen(y), _Targets(given, path)["label"])
                found.append((path, "cross_entropy", value))
            return y

        output = self.model.run(x, mask, call)
        if self.criterion is not None:
            value = self.criterion(output, _Targets(given, "the criterion")["label"])
            found.append(("criterion", "criterion", value))
        return Result(*self._total(found), output)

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


class _Targets(Mapping[str, Any]):
    """Targets whose absence is an error that says who asked."""

    def __init__(self, given: Mapping[str, Any], asker: str) -> None:
        self.given, self.asker = given, asker

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ValueError(
                f"{self.asker} needs the target {key!r}, but got only {list(self.given)}; "
                f"pass the targets as a mapping, such as {{'label': y, {key!r}: ...}}"
            )
        return self.given[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.given.get(key, default)

    def __contains__(self, key: Any) -> bool:
        return self.given.get(key) is not None

    def __iter__(self) -> Any:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)


def _warn_if_uncalibrated(model: Model) -> None:
    waiting = [
        path
        for path, block in calibratable(model)
        if getattr(block, "needs_calibration", True) and path not in model.recipe.calibrated
    ]
    if waiting:
        warnings.warn(
            f"Not calibrated: {', '.join(waiting)}. Training starts from random values, which is "
            "usually worse. Call fgblocks.calibrate(model, batches) first; class embeddings go "
            "in its resources.",
            stacklevel=3,
        )
