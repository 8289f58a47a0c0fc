"""What a block's module may do beyond `forward`. Each ability is optional, and is found at build.

A module has an ability when its class has the methods, so it need not inherit from anything here.
"""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


class CalibrationData(Protocol):
    """What a block's `calibrate` method receives.

    Attributes:
        generator: A seeded CPU generator, for every random choice.
        resources: The mapping passed to `fgblocks.calibrate`.
        class_names: The model's class names, if it has any.
        supervised: Whether the caller allows the labels to be used.
    """

    generator: torch.Generator
    resources: Mapping[str, Any]
    class_names: list[str] | None
    supervised: bool

    def sample(self, n: int) -> Tensor:
        """Return at most `n` valid descriptors from the block's input, (n, D), on the CPU."""

    def labelled(self, n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return at most `n` descriptors, with the label and the group of each, both (n,).

        Views of one photo, and photos of one burst, share a group. It must not be split.
        """

    def report_held_out(self, groups: Tensor, scores: Tensor) -> None:
        """Hand back the scores, (n, classes), that rows got from fits without their group."""


@runtime_checkable
class HasAux(Protocol):
    def forward_aux(self, x: Tensor, /) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the output of `forward`, and named tensors. A block on sets also takes `mask`."""


@runtime_checkable
class HasLoss(Protocol):
    def loss(
        self, output: Tensor, aux: Mapping[str, Tensor], targets: Mapping[str, Tensor], /
    ) -> Mapping[str, Tensor]:
        """Return named scalars, which `Objective` sums."""


@runtime_checkable
class HasMetrics(Protocol):
    def metrics(
        self, output: Tensor, aux: Mapping[str, Tensor], targets: Mapping[str, Tensor], /
    ) -> Mapping[str, Tensor]:
        """Return named values, (B,) each, whose means are reported; {} if a target is absent."""


@runtime_checkable
class Calibrates(Protocol):
    def calibrate(self, data: CalibrationData, /) -> bool | None:
        """Fit the block in place. False means that it could not be done."""


@runtime_checkable
class Accumulates(Protocol):
    def accumulate(self, x: Tensor, mask: Tensor | None, /) -> Tensor:
        """Return sums that add across the chunks of a set."""

    def finish(self, sums: Tensor, /) -> Tensor:
        """Return the output, from the total of those sums."""
