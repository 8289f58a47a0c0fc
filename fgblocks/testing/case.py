"""One drawn example: a built block, an input for it, and the ways to compare results."""

import random
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..graph.chain import Chain
from ..graph.combinators import Site
from ..graph.step import MAP, Step
from ..models.build import build_head
from ..models.builder import Builder, DryRunError, NoBackboneError
from ..models.model import Model
from ..models.objective import Objective
from ..saving.config import ModelConfig
from ..spec.contract import Flow
from ..spec.errors import SpecError
from ..spec.parser import Term, parse

CLASSES = 3
Targets = Callable[[int], Mapping[str, Any]]


class Unsuitable(Exception):
    """The block refuses this example with a clear error, as it may."""


class StandInBackbone(nn.Module):
    """Feeds a head that taps: gives its input, and a smooth function of it for each tap."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.kinds: list[str] = []

    def add_tap(
        self, kind: str, stage: int | str | None = None, norm: bool = True
    ) -> tuple[str, tuple[int, ...]]:
        self.kinds.append(kind)
        return str(len(self.kinds)), self.shape if kind == "tap" else self.shape[:1]

    def finish(self, map_used: bool) -> None:
        pass

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = {MAP: x}
        for number, kind in enumerate(self.kinds, 1):
            # The first tap is the input itself, so that a block which changes it is caught.
            own = x if number == 1 else x.roll(number, 1)
            features[str(number)] = own if kind == "tap" else own[:, :, 0, 0]
        return features


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@dataclass(frozen=True)
class Case:
    spec: str
    shape: tuple[int, ...]
    batch: int
    seed: int
    extra_targets: Targets | None

    def __str__(self) -> str:
        kind = ("vector", "set", "map")[len(self.shape) - 1]
        return f"a {kind} input of shape {(self.batch, *self.shape)}, seed {self.seed}"

    def build(self, dtype: torch.dtype = torch.float32) -> Model:
        """Build the block in eval mode, with jittered weights: initial zeros can hide a fault."""
        seed_everything(self.seed)
        model = self.untouched()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    size = parameter.abs() if parameter.any() else 1.0
                    parameter.add_(0.1 * size * torch.randn_like(parameter))
        return model.to(dtype).eval()

    def input(self, dtype: torch.dtype = torch.float32, batch: int | None = None) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed + 1)
        return torch.randn(batch or self.batch, *self.shape, generator=generator).to(dtype)

    def masks(self, device: torch.device | None = None) -> list[Tensor | None]:
        """Return no mask and, for a set, one that hides the second member."""
        mask = torch.arange(self.shape[0], device=device).expand(self.batch, -1) != 1
        return [None, mask] if len(self.shape) == 2 else [None]

    def scalar(self, model: Model, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return a loss that depends on the whole output, and on every loss of the block."""

        def project(y: Tensor, _: object) -> Tensor:
            weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(self.seed + 2))
            if mask is not None and y.ndim == 3:
                y = torch.where(mask[..., None], y, 0.0)
            return (y * weights.to(x.device)).sum()

        boxes = torch.linspace(0.2, 0.8, 4 * len(x)).view(-1, 4)
        targets = {"label": torch.arange(len(x)) % CLASSES, "box": boxes}
        targets |= self.extra_targets(len(x)) if self.extra_targets else {}
        targets = tree_map_only(Tensor, lambda target: target.to(x.device), targets)
        with warnings.catch_warnings(action="ignore"):
            objective = Objective(model, project)
        result = objective(x, targets, mask)
        for name, term in result.terms.items():
            what = "output" if name == "criterion" else f"loss {name!r}"
            require(bool(term.isfinite()), f"its {what} is not finite")
            if torch.is_grad_enabled() and name != "criterion":
                require(term.requires_grad, f"its {what} has no gradient")
        return result.loss

    def backward(self, model: Model, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Require finite gradients, and return the input's."""
        leaf = x.detach().requires_grad_()
        model.zero_grad()
        self.scalar(model, leaf.clone(), mask).backward()
        for name, tensor in [("the input", leaf), *parameters(model)]:
            if tensor.grad is not None:
                require(bool(tensor.grad.isfinite().all()), f"the gradient of {name} is not finite")
        require(leaf.grad is not None, "its input gets no gradient")
        assert leaf.grad is not None
        return leaf.grad

    def untouched(self) -> Model:
        """Build the block as its factory makes it, with classes only if it needs them."""
        # With classes, a vector would get a classifier. Without, ctx.num_classes is None.
        with suppress(SpecError, TypeError, AssertionError):
            return self._build(None)
        try:
            return self._build(CLASSES)
        except DryRunError:
            raise
        except SpecError as error:
            raise Unsuitable(str(error)) from error

    def _build(self, classes: int | None) -> Model:
        try:
            return build_head(self.spec, self.shape, num_classes=classes)
        except NoBackboneError:
            if len(self.shape) != 3:
                raise
        flow, stand_in = Flow("map", self.shape), StandInBackbone(self.shape)
        head = Builder(classes).steps_to_scores(parse(self.spec), Site(flow, stand_in))
        chain = Chain([Step("backbone", stand_in, Term("backbone"), flow, flow), *head])
        config = ModelConfig(self.spec, self.spec, "map", list(self.shape), classes, None, None, {})
        return Model(chain, config)


def parameters(model: Model) -> list[tuple[str, Tensor]]:
    return [(name, p) for name, p in model.steps.named_parameters() if p.requires_grad]


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def require_close(actual: Tensor, expected: Tensor, fault: str, tolerance: float = 1e-3) -> None:
    """Require an error of at most `tolerance` times the norm of `expected`."""
    shapes = f"shape {tuple(actual.shape)} in place of {tuple(expected.shape)}"
    require(actual.shape == expected.shape, f"{fault} ({shapes})")
    error = float((actual.detach().double() - expected.detach().double()).norm())
    size = float(expected.detach().double().norm())
    require(error <= tolerance * (size + 0.01), f"{fault} (off by {error:.3g} in {size:.3g})")
