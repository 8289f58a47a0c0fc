"""Checks for blocks that take a set."""

import torch

from .case import Case, check, require, require_close


@check(takes=("set",))
def set_order(case: Case) -> None:
    """The members of a set come in no particular order."""
    model, x = case.build(), case.input()
    expected = model(x.clone())
    for order in (torch.arange(x.shape[1]).roll(1), torch.randperm(x.shape[1])):
        moved = expected[:, order] if expected.ndim == 3 else expected
        require_close(model(x[:, order]), moved, "reordering the members changes its output")


@check(takes=("set",))
def set_padding(case: Case) -> None:
    """Padding may hold anything, so select with torch.where: NaN times zero is still NaN."""
    model, x = case.build(), case.input()
    x = torch.cat([x[:, :1], x, x[:, :1]], 1)
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    mask[0, 0] = mask[:, -1] = False
    for filler in (100.0, torch.nan):
        padded = torch.where(mask[..., None], x, filler)
        for y, members, valid in zip(model(padded.clone(), mask), x, mask, strict=True):
            fault = f"masked padding that holds {filler} changes its output"
            require_close(y[valid] if y.ndim == 2 else y, model(members[valid][None])[0], fault)
        require(not case.backward(model, padded, mask)[~mask].any(), "padding gets a gradient")


@check(takes=("set",))
def empty_set(case: Case) -> None:
    """One set with no valid member must not turn a whole batch's loss into NaN."""
    model, x = case.build(), case.input()
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    mask[0] = False
    case.backward(model, x, mask)
