"""What `fit` prints and publishes is true of the model that it saves."""

import json
import shutil

import numpy as np
import pytest
import torch

import fgblocks
from fgblocks.models.extractor import Extractor
from fgblocks.training import screening, selection
from tests.helpers import TINY, run

STEM = f"{TINY}(stage=layer1)"
SMALL = {"pretrained": False, "input_size": 32, "precision": "no"}
FLAGS = ["--no-pretrained", "--input-size", 32, "--precision", "no"]


def test_the_headline_is_over_all_classes_and_the_ranking_says_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MOST_COMPARED", 24)
    monkeypatch.setattr("fgblocks.tasks.sampling.SAMPLED_CLASSES", 4)
    rng, labels = np.random.default_rng(0), np.arange(40).repeat(6)
    colours = rng.integers(60, 190, (40, 3))

    def draw():
        shades = colours[labels] + rng.integers(-30, 31, (240, 3))
        return (shades[:, None, None] + rng.integers(-20, 21, (240, 16, 16, 3))).astype("uint8")

    data = {"train": (draw(), labels), "test": (draw(), labels)}
    fitted = fgblocks.fit([f"{STEM}+avg", f"{STEM}+max"], data, tmp_path, groups="none", **SMALL)
    folds = fitted.details["cross_validation"]
    assert folds["photos"] == 240
    assert abs(folds["top1"] - fitted.test["top1"]) < 10 < fitted.ranking[0]["top1"] - folds["top1"]
    assert f"Cross-validation: top-1 {folds['top1']:.1f}" in (tmp_path / "README.md").read_text()
    assert fitted.details["ranked_on"] == "24 photos from 4 of the 40 classes"


@pytest.mark.parametrize("command", ["fit", "train"])
def test_the_classes_that_a_saved_model_loses_are_named(photos, tmp_path, caplog, command):
    model = fgblocks.fit(f"{STEM}+avg", photos, **SMALL).model
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("red", "blue"))
    if command == "fit":
        fgblocks.fit([model], data, max_width=40)
    else:
        fgblocks.train(model, data, epochs=1)
    assert "never name them: blue, red. To keep them, give their photos" in caplog.text


def test_a_test_photo_that_vanishes_leaves_the_model_and_a_status_of_1(
    photos, tmp_path, monkeypatch
):
    data, extract = shutil.copytree(photos, tmp_path / "data"), Extractor.__call__
    gone = data / "test/red/0.jpg"
    monkeypatch.setattr(
        Extractor, "__call__", lambda *a: gone.unlink(missing_ok=True) or extract(*a)
    )
    files = ["--data", data, "--out", tmp_path / "m", "--json", tmp_path / "r.json"]
    assert "The model is saved in" in run("fit", f"{STEM}+avg", *files, *FLAGS, status=1)
    (failure,) = json.loads((tmp_path / "r.json").read_text())["failed"]
    assert "0.jpg" in failure["error"]
    assert fgblocks.evaluate(tmp_path / "m", photos)["top1"] == 100


def test_each_backbone_has_a_row_and_wide_heads_have_no_line(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "searched_pools", lambda _: ["avg", "max", "netvlad"])
    monkeypatch.setattr(screening, "WIDEST", 200)
    monkeypatch.setattr(selection, "ALTERNATIVES", 0)
    backbones = [TINY, "test_efficientnet"]
    files = ["--data", photos, "--out", tmp_path / "m", "--json", tmp_path / "r.json"]
    output = run("fit", *backbones, *files, *FLAGS)
    table = output.partition("Heads ranked on")[2].partition("Spec: ")[0]
    assert all(backbone in table for backbone in backbones)
    assert "too many for the search" not in output
    assert "too many for the search" in (tmp_path / "r.json").read_text()


def test_photos_that_a_saved_backbone_trained_on_are_in_no_fold(photos, tmp_path):
    fgblocks.train(f"{STEM}+avg", photos, tmp_path, epochs=1, **SMALL)
    tuned = fgblocks.load_model(tmp_path)
    tuned.config.tuned_on = torch.load(tmp_path / "checkpoint.pt")["config"]["tuned_on"]
    assert len(tuned.config.tuned_on) == 20
    assert fgblocks.fit([tuned], photos, max_width=40).details["cross_validation"]["photos"] == 4


def test_a_lone_spec_is_held_to_the_limit_on_width(photos):
    with pytest.raises(ValueError, match="its 128 values are more than --max-width 127"):
        fgblocks.fit(f"{STEM}+netvlad(clusters=4)", photos, max_width=127, **SMALL)
