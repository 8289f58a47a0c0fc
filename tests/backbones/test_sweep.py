"""The smallest model of every family that timm and torchvision list."""

import re
from collections import defaultdict

import pytest
import timm
import torch
import torchvision

import fgblocks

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
    model = fgblocks.build_model(name)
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


@pytest.mark.parametrize("family", [m for m in timm.list_modules() if timm.list_models(module=m)])
def test_timm(family):
    assert len(check_backbone(smallest_timm(family))) == 3


@pytest.mark.parametrize("family", sorted(torchvision_families()))
def test_torchvision(family):
    assert len(check_backbone(smallest_torchvision(family))) == 3
