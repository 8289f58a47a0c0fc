"""Checks of what a block computes."""

import torch

from .case import Case, check, require, require_close


@check()
def output(case: Case) -> None:
    """The builder sizes the next block from the declared kind and the width of one dry run."""
    model = case.build()
    for training in (False, True):
        y = model.train(training)(case.input(batch=case.batch + 1))
        expected = (case.batch + 1, *model.output_shape)
        require(y.shape == expected, f"it gives shape {tuple(y.shape)} in place of {expected}")
        require(y.is_floating_point(), f"it gives {y.dtype}")
        require(bool(y.isfinite().all()), "its output is not finite on normal, signed values")


@check()
def batch_independence(case: Case) -> None:
    """A prediction must not change with the batch size or with the other images in the batch."""
    model, x = case.build(), case.input()
    alone = torch.cat([model(row.clone()) for row in x.split(1)])
    require_close(alone, model(x.clone()), "in eval mode, a sample's output depends on its batch")


@check()
def input_unchanged(case: Case) -> None:
    """Other branches, and stored features, go on to use the same tensor."""
    model, x = case.build(), case.input()
    masks = [None, torch.arange(x.shape[1]).expand(len(x), -1) != 1] if x.ndim == 3 else [None]
    for training in (False, True):
        for mask in masks:
            given, given_mask = x.clone(), None if mask is None else mask.clone()
            with torch.no_grad():
                model.train(training)(given, given_mask)
            require(torch.equal(given, x), "it changes its input in place")
            if mask is not None and given_mask is not None:
                require(torch.equal(given_mask, mask), "it changes its mask in place")


@check()
def memory_layout(case: Case) -> None:
    """Backbones give channels-last maps, and a map reaches a set block as a transposed view."""
    model, x = case.build(), case.input()
    layouts = {
        "strided": torch.stack([x, x], -1)[..., 0],
        "transposed": x.transpose(-1, -2).contiguous().transpose(-1, -2),
    }
    if x.ndim == 4:
        layouts["channels-last"] = x.contiguous(memory_format=torch.channels_last)
    expected = model(x.clone())
    for name, same_values in layouts.items():
        require_close(model(same_values), expected, f"a {name} input changes its output")


@check()
def extreme_values(case: Case) -> None:
    """ReLU features are often zero, those of transformers signed, and some in the thousands."""
    model, x = case.build(), case.input()
    inputs = {"zeros": 0 * x, "sparse": x.relu(), "negative": -x.abs(), "large": 1e3 * x}
    for name, values in {**inputs, "tiny": 1e-12 * x}.items():
        try:
            case.backward(model, values)
        except AssertionError as error:
            raise AssertionError(f"on {name} input, {error}") from None


@check()
def autocast(case: Case) -> None:
    """Under mixed precision a block gets bfloat16 or float32 input, with float32 parameters."""
    model, x = case.build(), case.input(batch=case.batch + 6).bfloat16()
    expected = model(x.float())
    for given in (x, x.float()):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            require_close(model(given.clone()), expected, "bfloat16 changes its output", 0.2)
            case.backward(model, given)


@check()
def forward_aux(case: Case) -> None:
    """Training calls forward_aux and inference calls forward: they must be one function."""
    model, x = case.build(), case.input()
    expected = model(x.clone())
    y, aux = model.forward_aux(x.clone())
    require_close(y, expected, "forward_aux gives another output than forward")
    for name, value in aux.items():
        require(isinstance(value, torch.Tensor), f"{name} of forward_aux is no tensor")


@check(examples=0)
def compile(case: Case) -> None:
    """A graph break, as from branching on a tensor's value, stops full compilation and export."""
    model, x = case.build(), case.input()
    mask = torch.arange(x.shape[1]).expand(len(x), -1) != 1 if x.ndim == 3 else None
    expected = model(x.clone(), mask)
    torch.compiler.reset()
    y = torch.compile(model, fullgraph=True, backend="aot_eager")(x.clone(), mask)
    require_close(y, expected, "compiling changes its output")
