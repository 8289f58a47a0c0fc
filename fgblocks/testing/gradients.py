"""Checks of how a block learns."""

import torch
from torch import Tensor

from ..models.model import Model
from .case import Case, check, parameters, require


@check()
def gradients(case: Case) -> None:
    """A parameter with no gradient never learns, and stops distributed training."""
    model = case.build().train()
    case.backward(model, case.input())
    for name, parameter in parameters(model):
        require(parameter.grad is not None, f"the parameter {name} gets no gradient")


@check()
def gradcheck(case: Case) -> None:
    """A wrong backward pass trains silently towards the wrong place. This needs float64."""
    model, x = case.build(torch.float64), case.input(torch.float64)
    x.grad = case.backward(model, x)
    require(_slope_matches(case, model, x, [x]), "the input's gradient is not the output's slope")
    named = parameters(model)
    # All parameters at once, since blocks have many; one by one only to name the culprit.
    if not _slope_matches(case, model, x, [parameter for _, parameter in named]):
        wrong = (name for name, p in named if not _slope_matches(case, model, x, [p]))
        raise AssertionError(f"the gradient of {next(wrong, 'a parameter')} is not the slope")


@torch.no_grad()
def _slope_matches(case: Case, model: Model, x: Tensor, tensors: list[Tensor]) -> bool:
    """Compare with finite differences along a random direction."""
    origins = [tensor.clone() for tensor in tensors]
    for step in (1e-6, 1e-8):  # The first may straddle the corner of a ReLU or a max.
        directions = [torch.randn_like(tensor) for tensor in tensors]
        values = []
        for offset in (step, -step, 0):
            for tensor, origin, direction in zip(tensors, origins, directions, strict=True):
                tensor.copy_(origin + offset * direction)
            values.append(float(case.scalar(model, x.clone())))
        after, before, here = values
        # Where a corner lies within even the smaller step, one side of it is still smooth.
        slopes = [(after - before) / (2 * step), (after - here) / step, (here - before) / step]
        pairs = zip(tensors, directions, strict=True)
        claimed = sum(float((t.grad * d).sum()) for t, d in pairs if t.grad is not None)
        rounding = 1e-14 * (1 + abs(after)) / step
        if any(abs(claimed - slope) <= 1e-4 * abs(slope) + rounding for slope in slopes):
            return True
    return False
