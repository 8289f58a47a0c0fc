"""The localiser's box regression in T-CNN: Xu et al., IJCAI 2018."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

from ..ops.numerics import is_traced, widen
from ._checks import positive


class BoxRegression(nn.Module):
    """Pass the input on, and add the loss of regressing the object's box from it.

    (B, D) -> (B, D). The box is t′ = ½ + (Wx + b)/√D. Boxes vary by tenths around the middle, and
    without the √D each optimiser step would overshoot.
    """

    needs_training = True

    def __init__(self, dim: int, *, weight: float = 0.85) -> None:
        super().__init__()
        positive(weight=weight)
        self.loss_weight = weight
        self.fc = nn.Linear(dim, 4)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def forward_aux(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `box`, (B, 4): centre x, centre y, width, height, as fractions."""
        return x, {"box": 0.5 + widen(self.fc(x)) / self.fc.in_features**0.5}

    def loss(
        self, output: Tensor, aux: Mapping[str, Tensor], targets: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        predicted, box = aux["box"], targets["box"]
        if box.shape != predicted.shape:
            raise ValueError(
                f"the box target must have shape {tuple(predicted.shape)}, got {tuple(box.shape)}"
            )
        # Twice the image leaves room for a box that a crop cuts through.
        if not is_traced() and not bool((box.abs() <= 2).all()):
            raise ValueError(
                "the box target must hold centre x, centre y, width and height as fractions of the "
                f"image, got a value of {float(box.abs().max()):g}; divide pixels by the image size"
            )
        return {"box": self.loss_weight * (predicted - box).square().sum(1).mean()}

    def metrics(
        self, output: Tensor, aux: Mapping[str, Tensor], targets: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return `box_overlap`, (B,), the intersection over union with the true box, if given."""
        if "box" not in targets:
            return {}
        overlaps = box_iou(_corners(aux["box"]), _corners(targets["box"])).diagonal()
        return {"box_overlap": overlaps.nan_to_num(0.0)}  # Two empty boxes give 0 / 0.


def _corners(boxes: Tensor) -> Tensor:
    """Convert centres and sizes to corners. A negative size counts as zero."""
    centres, sizes = widen(boxes).chunk(2, 1)
    return box_convert(torch.cat([centres, sizes.clamp_min(0)], 1), "cxcywh", "xyxy")
