"""The Fourier kernel on descriptors that calibration centres and reduces."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fgblocks
from fgblocks.blocks.fourier import orthogonal_normal
from fgblocks.models.calibration import uncalibrated
from tests import reference
from tests.blocks.test_equations import check, normal, sets
from tests.helpers import assert_equal_to, randomize


def fitted(rows, **options):
    module = fgblocks.FourierKernelEncoder(rows.shape[1], **options)
    fgblocks.calibrate(module, [rows[:, None]])
    return module.requires_grad_(False)


@given(sets(), st.integers(1, 9), st.integers(2, 7), st.sampled_from([None, 3.0]))
def test_equation(data, features, reduce, sigma):
    x, mask, valid, dim = data
    module = fgblocks.FourierKernelEncoder(dim, features=features, reduce=reduce, sigma=sigma)
    assert module.sigma.item() == pytest.approx(sigma or 0.8)
    randomize(module).mean.copy_(normal(dim))
    check(module, x, (reference.fourier(module, v) for v in valid), mask=mask)


@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
def test_calibrated_features_give_the_gaussian_kernel_of_the_principal_parts(size):
    rows = size * (torch.randn(400, 6) * torch.tensor([1, 5, 1, 4, 3, 1]) + 20)
    centred = rows.double().numpy() - rows.double().numpy().mean(0)
    parts = centred[:30] @ np.linalg.svd(centred)[2][:3].T
    u = torch.stack([reference.unit(part) for part in torch.tensor(parts)])
    kernel = torch.exp(-(torch.cdist(u, u) ** 2) / (2 * 0.8**2))
    z = fitted(rows, features=16384, reduce=3)(rows[:30, None])
    assert (z @ z.T - kernel).square().mean().sqrt() < 1.5 / math.sqrt(16384)


def test_few_descriptors_use_the_axes_that_they_span():
    module = fitted(torch.randn(3, 6), features=8, reduce=5)
    assert_equal_to(module.axes.norm(dim=1), torch.tensor([1.0, 1, 0, 0, 0]), 1e-5)


@pytest.mark.parametrize(("rows", "width"), [(10, 4), (3, 8)])
def test_rows_are_orthogonal_by_runs(rows, width):
    weight = orthogonal_normal(rows, width)
    assert weight.shape == (rows, width)
    for run in weight.split(width):
        assert_equal_to(run @ run.T, run.square().sum(1).diag(), 1e-5)


def test_aken_tells_apart_classes_that_have_one_mean():
    labels = torch.arange(120) % 2
    maps = torch.randn(120, 4, 5, 5)
    maps[:, 1] = maps[:, 0] * (2 * labels - 1)[:, None, None]  # only a correlation differs
    maps -= maps.mean((2, 3), keepdim=True)
    model = fgblocks.build_head("aken(features=256,reduce=3)", (4, 5, 5), num_classes=2).eval()
    assert uncalibrated(model) == ["concat.branch1.fourier"]
    fgblocks.calibrate(model, [(maps[:60] + 9, labels[:60])], supervised=True)
    assert not any(weight.any() for weight in model.steps.cas.parameters())
    assert torch.equal(model(maps[60:] + 9).argmax(1), labels[60:])


@pytest.mark.parametrize("options", ["reduce=0", "reduce=2,normalize=false", "reduce=2,sigma=0"])
def test_bad_options_are_refused(options):
    with pytest.raises(fgblocks.SpecError, match=r"fourier: (reduce|sigma) "):
        fgblocks.build_head(f"fourier({options})", (4, 3, 3))
