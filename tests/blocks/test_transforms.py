"""Blocks under torch.func, torch.jit.trace and another default device."""

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap

from fgblocks.blocks import fourier
from tests.blocks.test_discriminant import photos
from tests.blocks.test_equations import block
from tests.blocks.test_fitting import Data
from tests.blocks.test_numerics import HEADS, SET_BLOCKS, head
from tests.helpers import assert_equal_to


@pytest.mark.parametrize("spec", [*SET_BLOCKS, "aken(features=8)"])
def test_per_sample_gradients_and_forward_slopes(spec, monkeypatch):
    monkeypatch.setattr(fourier, "KEPT_PHASES", 0)  # as on a large map
    model, x = head(spec, (4, 2, 3)).double(), torch.randn(3, 4, 2, 3).double()
    parameters = dict(model.named_parameters())

    def loss(values, sample):
        return functional_call(model, values, sample[None]).sin().sum()

    by_parameter, by_input = vmap(grad(loss, (0, 1)), (None, 0))(parameters, x)
    for i, sample in enumerate(x.clone().requires_grad_()):
        expected = torch.autograd.grad(loss(parameters, sample), [sample, *parameters.values()])
        assert_equal_to((by_input[i], *(each[i] for each in by_parameter.values())), expected)
    slope = jvp(lambda sample: loss(parameters, sample), (x[0],), (x[1],))[1]
    assert_equal_to(slope, (by_input[0] * x[1]).sum())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spec", HEADS)
def test_a_trace_holds_at_other_sizes(spec):
    model = head(spec, (8, 4, 4))
    traced = torch.jit.trace(model, torch.randn(2, 8, 4, 4), check_trace=False)
    for x in (torch.randn(2, 8, 2, 8), torch.randn(3, 8, 5, 3)):
        assert_equal_to(traced(x), model(x), 1e-5)


@pytest.mark.parametrize("width", [8, 100])
@pytest.mark.parametrize(
    "spec",
    [
        "ghostvlad",
        "unit",
        "whiten(dim=4)",
        "whiten(dim=7,within_class=true)",
        "classifier",
        "semantic",
    ],
)
def test_fits_ignore_the_default_device(spec, width):
    data, found = Data(*photos(width)), []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        data.generator.manual_seed(0)
        shape = (3, width) if spec == "ghostvlad" else (width,)
        module = block(spec, shape, num_classes=6).float()
        with torch.device(device), torch.no_grad():
            module.calibrate(data)
        found.append(dict(module.state_dict()))
    assert_equal_to(*found)
