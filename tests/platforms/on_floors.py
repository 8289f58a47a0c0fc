"""Reach each library through the commands. The arguments are the photos, then the pins in force."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.requirements import Requirement
from PIL import Image

import fgblocks
from fgblocks.data.examples import Example
from fgblocks.data.views import Views
from tests.helpers import TINY, run


def check_a_model_without_weights_opens():
    fgblocks.build_head("l2", (4,)).save_pretrained("empty")
    assert fgblocks.load_model("empty").spec == "l2"


def check_the_transform_gives_the_pixels_of_the_commands(photo):
    model = fgblocks.build_model(f"{TINY}+avg", input_size=(32, 56))
    seen = Views([Example(photo)], model.pretrained_cfg)[0, 0]["input"]
    assert torch.equal(model.create_transform()(Image.open(photo)), seen)


def check_the_commands(photos):
    assert "--batch-size" in run("train", "--help")
    assert "Missing option '--data'" in run("fit", TINY, status=2)
    assert "netvlad" in run("list", "--options")
    data = ("--data", photos, "--no-pretrained", "--input-size", 32)
    convolutional = f"{TINY}(stage=layer2)+concat(aken,netvlad(clusters=2))"
    transformer = "test_vit(stage=blocks.2)+concat(cls,tap(stage=blocks.0)+gem)+linear(dim=8)"
    run("fit", convolutional, *data, "--out", "fitted", "--report", "fit.html")
    run("compare", f"{TINY}+avg", f"{TINY}+acnet", *data, "--epochs", 1, "--report", "both.html")
    for loss in ("multi-similarity", "triplet", "contrastive", "arcface"):
        retrieval = ("--task", "retrieval", "--loss", loss, "--epochs", 1, "--resize", "pad")
        run("train", transformer, *data, *retrieval, "--out", loss)
    for model, measure in (("fitted", "top1"), ("triplet", "recall@1")):
        run("evaluate", model, "--data", photos, "--report", "page.html", "--json", "score.json")
        assert json.loads(Path("score.json").read_text())[measure] == 100
    assert "red" in run("predict", "fitted", Path(photos, "test/red/0.jpg"), "--explain", "drawn")


def main(photos, *pins):
    for pin in map(Requirement, pins):
        assert version(pin.name) in pin.specifier, f"{pin} is not the version in use"
    check_a_model_without_weights_opens()
    check_the_transform_gives_the_pixels_of_the_commands(Path(photos, "test/red/0.jpg"))
    check_the_commands(photos)


if __name__ == "__main__":
    main(*sys.argv[1:])
