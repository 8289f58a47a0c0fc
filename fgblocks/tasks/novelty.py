"""Which photos are like none that a model knows: those with low scores, and blank frames.

A network's scores say nothing sure about a blank frame, so that is told by its pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from ..data.checking import CONTRAST_SIDE as SIDE
from ..data.inputs import Inputs
from ..models.model import Model
from ..photos.preprocessing import Preprocessing
from .sampling import spread_over_classes
from .score import Row
from .task import Task

KNOWN_SHARE = 0.95  # of held-out photos, which pass the novelty threshold
BLANK_NOVELTY = 1000.0  # added to that of a blank frame, which takes it past any threshold
MOST_BLANK_CONTRAST = 8.0  # grey levels
SAMPLE = 300  # training examples, among which the plainest is sought


class OpenSetTask(Task):
    """A task whose model calls an example unknown if its novelty is above a threshold."""

    novelty_threshold: float | None = None
    least_contrast: float | None = None

    def for_model(self, model: Model) -> Self:
        task, config, threshold = super().for_model(model), model.config, self.novelty_threshold
        if threshold is not None and math.isnan(threshold):
            raise ValueError("the novelty threshold must be a number, got nan")
        return task.changed(
            novelty_threshold=config.novelty_threshold if threshold is None else threshold,
            least_contrast=config.least_contrast,
        )

    def note_pixels(self, model: Model, inputs: Inputs) -> None:
        """Set what is blank: under 8 grey levels of contrast, and half the plainest example's.

        So a model that has learned from blank frames, such as an empty class, still knows them.
        """
        model.config.least_contrast = None
        if inputs and _has_pixels(inputs):
            size = max(SAMPLE, 3 * len(self.names))
            sample = inputs.take(spread_over_classes(self.strata(inputs.examples), size, seed=0))
            plainest = float(_contrasts(sample).min())
            model.config.least_contrast = min(plainest / 2, MOST_BLANK_CONTRAST)

    def blank(self, inputs: Inputs) -> Tensor:
        if self.least_contrast and _has_pixels(inputs):
            return _contrasts(inputs) < self.least_contrast
        return super().blank(inputs)

    def is_unknown(self, outputs: Tensor, blank: Tensor | bool = False) -> Tensor:
        threshold = self.novelty_threshold
        return novelty(outputs, blank) > (math.inf if threshold is None else threshold)

    def doubts(self, outputs: Tensor, blank: Tensor | bool) -> list[Row]:
        """Return the `novelty` and `unknown` of each row of outputs."""
        columns = novelty(outputs, blank).tolist(), self.is_unknown(outputs, blank).tolist()
        return [{"novelty": n, "unknown": unknown} for n, unknown in zip(*columns, strict=True)]

    def present(self, outputs: Tensor, thumbnails: Tensor | None = None) -> dict[str, Tensor]:
        if self.novelty_threshold is None:
            return {}
        blank: Tensor | bool = False
        if self.least_contrast and thumbnails is not None:
            blank = contrast(thumbnails) < self.least_contrast
        return {"novelty": novelty(outputs, blank), "unknown": self.is_unknown(outputs, blank)}

    def summary(self, predictions: Sequence[Row]) -> list[str]:
        if self.novelty_threshold is None:
            return [
                "This model has no novelty threshold, so it calls no photo unknown. `fgblocks fit` "
                "and `fgblocks train` set one; or pass --novelty-threshold."
            ]
        unknown = sum(each["unknown"] for each in predictions)
        return [
            f"Unknown, with a novelty above {self.novelty_threshold:.2f}: "
            f"{unknown:,} of {len(predictions):,}."
        ]


def novelty(scores: Tensor, blank: Tensor | bool = False) -> Tensor:
    """(n, classes) -> (n,): minus the largest score, and far more for a blank frame."""
    return BLANK_NOVELTY * blank - scores.amax(1)


def fit_threshold(scores: Tensor) -> float:
    """Return the novelty that 95% of these held-out scores do not exceed."""
    return float(novelty(scores).quantile(KNOWN_SHARE))


def for_thumbnails(config: Preprocessing) -> Preprocessing:
    """Return the preprocessing that squashes a whole photo to a thumbnail of grey levels."""
    channels = config["input_size"][0]
    return config | {
        "input_size": (channels, SIDE, SIDE),
        "crop_mode": "squash",
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "mean": (0.0,) * channels,
        "std": (1 / 255,) * channels,
    }


def contrast(thumbnails: Tensor) -> Tensor:
    """(B, ..., SIDE, SIDE) -> (B,): the largest standard deviation of any channel or member."""
    return thumbnails.flatten(-2).std(-1).flatten(1).amax(1)


def _has_pixels(inputs: Inputs) -> bool:
    """Whether the examples are pictures, and neither ready-made tensors nor optical flow."""
    return not inputs.views.ready_made and inputs.views.config["input_size"][0] in (1, 3)


def _contrasts(inputs: Inputs) -> Tensor:
    checked = [None if e.cropped or e.members else e.contrast for e in inputs.examples]
    if None not in checked and inputs.views.config["input_size"][0] == 3:
        return torch.tensor(checked)
    views = replace(inputs.views, config=for_thumbnails(inputs.views.config))
    views.at_least = 2 * SIDE  # A JPEG is then decoded at a fraction of its size.
    threads = replace(inputs.runtime, workers=0)
    batches = replace(inputs, views=views, cache=None, runtime=threads).batches(inputs.model)
    return torch.cat([contrast(batch["input"]) for batch in batches]).cpu()
