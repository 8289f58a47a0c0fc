"""The smallest model of every family that timm and torchvision list."""

import re
from collections import defaultdict

import pytest
import timm
import torch
import torchvision

import fgblocks
from fgblocks.runtime import Runtime
from tests.backbones.networks import hooked, pair

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore:Not calibrated")]

TRAINED_BELOW = 100e6


def torchvision_families():
    families = defaultdict(list)
    for name in torchvision.models.list_models(module=torchvision.models):
        module = torchvision.models.get_model_builder(name).__module__
        families[module.rpartition(".")[2]].append(name)
    return families


def smallest_timm(family):
    # Toy models and names without weights are not what users build.
    names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
    names = [name for name in names if timm.is_model_pretrained(name)] or names

    def size(name):
        with torch.device("meta"):
            return sum(p.numel() for p in timm.create_model(name, num_classes=0).parameters())

    # Counting every model would take longer than the sweep, so go by name first.
    ranks = ["atto|zepto|pico|femto|nano|xx", "tiny|_ti|_t$|xs|0", "small|_s|1", "base|_b", ""]
    names.sort(key=lambda name: next(i for i, r in enumerate(ranks) if re.search(r, name)))
    return min(names[:4], key=size)


def smallest_torchvision(family):
    def size(name):
        return torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]

    return "torchvision:" + min(torchvision_families()[family], key=size)


def check_backbone(name):
    """Returns the map's shape."""
    model = Runtime.create("cpu").place(fgblocks.build_model(name))
    channels, height, width = model.pretrained_cfg["input_size"]
    assert model.output_shape[1] == model.output_shape[2] or height != width
    if sum(p.numel() for p in model.parameters()) < TRAINED_BELOW:
        # Two images where that is cheap, since some networks normalise pooled values.
        features = model(torch.randn(2 if height < 500 else 1, channels, height, width))
        assert features.shape[1:] == model.output_shape
        # The three heads share one pass through the backbone, which is most of the time.
        spec = "mean(netvlad+classifier,aken+classifier,acnet)"
        head = fgblocks.build_head(spec, model.output_shape, num_classes=3)
        fgblocks.Objective(head)(features, torch.arange(len(features))).loss.backward()
        for key, parameter in (*model.named_parameters(), *head.named_parameters()):
            assert parameter.grad is not None, key
            assert parameter.grad.isfinite().all(), key
    return model.output_shape


def check_pooled(name, **arguments):
    """`pooled`, read beside the map, against the library's own network with its classifier."""
    model, whole = pair(name, "+concat(pooled,avg)", None, **arguments)
    x = torch.randn(1, *model.pretrained_cfg["input_size"])
    with torch.no_grad():
        if name.startswith("torchvision:"):
            linears = [p for p, m in whole.named_modules() if isinstance(m, torch.nn.Linear)]
            expected = hooked(whole, linears[-1], x, "input")
        else:
            expected = whole.forward_head(whole.forward_features(x), pre_logits=True).flatten(1)
        found = Runtime.create("cpu").place(model).forward_features(x)["pooled"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("family", [m for m in timm.list_modules() if timm.list_models(module=m)])
def test_timm(family):
    name = smallest_timm(family)
    assert len(check_backbone(name)) == 3
    check_pooled(name)


@pytest.mark.parametrize("family", sorted(torchvision_families()))
def test_torchvision(family):
    name = smallest_torchvision(family)
    assert len(check_backbone(name)) == 3
    if family == "squeezenet":  # It pools its scores, and so has no pre-logits.
        with pytest.raises(fgblocks.SpecError, match="gets no vector"):
            check_pooled(name)
    elif family in ("googlenet", "inception"):
        check_pooled(name, init_weights=True, aux_logits=False)
    else:
        check_pooled(name)
