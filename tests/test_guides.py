"""The commands of the guides, on generated data and with a tiny backbone."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import fgblocks
from tests.data.test_stored import write as write_features
from tests.helpers import ROOT, TINY, python, run
from tests.photos import COLOURS, write_clips, write_pairs, write_photos, write_places, write_sets
from tests.training.towers import save_tower

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores_of(name, backbone, measure, clip=""):
    """Run every command of the page, and return the last score of each that gives one."""
    page = (ROOT / "docs" / name).read_text().replace("\\\n", "")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S))
    commands = re.sub(r"resnet18(\(stage=\w+\))?", backbone, commands)
    commands = commands.replace("240x320", "48x64").replace("dim=900", "dim=15")
    commands, scores = re.sub(r"transformers:google/\S+", clip, commands), []
    for line in commands.splitlines():
        _, command, *arguments = shlex.split(line)
        builds = backbone in line
        sized = (builds or command == "import") and "--input-size" not in line
        output = run(
            command, *arguments, *["--no-pretrained"] * builds, *["--input-size=32"] * sized
        )
        if command in ("fit", "train", "evaluate") and "Two labels a class" not in output:
            scores.append(float(re.findall(rf"{measure}:? ([\d.]+\d)", output)[-1]))
    return scores


def test_from_photos_to_a_tuned_model(tmp_path):
    shutil.copytree(write_photos(tmp_path / "birds") / "test/red", "new-photos")
    write_photos(tmp_path / "fruit")
    (more := write_photos(tmp_path / "more", train=9, test=40) / "test").rename("fresh")
    Path("photos").mkdir()
    for number, file in enumerate(sorted(more.parent.glob("train/*/*"))):
        file.rename(f"photos/{number}.jpg")
    Path("names.txt").write_text("\n".join(COLOURS))
    clip = save_tower(tmp_path / "clip", photos=tmp_path / "birds")
    assert scores_of("guide.md", f"{TINY}(stage=layer2)", "top-?1", clip) == [100] * 5
    named = fgblocks.predict("small", "new-photos")
    assert [row["label"] for row in named] == ["red"] * 3 and Path("small.onnx").exists()
    assert (tmp_path / "names.csv").read_text().count(",1,red,") == 3
    assert (tmp_path / "birds.onnx").exists()


def test_from_a_script_to_a_table(tmp_path):
    page = (ROOT / "docs/comparing.md").read_text().replace("\\\n", "")
    for name, text in re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', page, re.M | re.S):
        Path(name).write_text(text.replace("epochs = 6", "epochs = 2"))
    write_photos(tmp_path / "cars")
    for line in "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)).splitlines():
        arguments = shlex.split(line.replace("resnet18", TINY).replace("size 128", "size 32"))
        python("-m", *arguments, *["--no-pretrained", "--input-size=32"] * ("compare" in line))
    assert Path("table.tex").read_text().count("& 2, 2, 2 &") == 2
    assert len(list(Path("runs").glob("*/seed-*/recipe.toml"))) == 6


def test_from_a_detectors_boxes_to_labelled_crops(tmp_path):
    def boxes_in(table):
        rows = csv.DictReader(table.read_text("utf-8-sig").splitlines())
        return [(Path(row["path"]).name, float(row["x"]), row["label"]) for row in rows]

    truth = boxes_in(write_pairs(tmp_path / "birds") / "boxes.csv")
    detections = {
        "images": [{"id": name, "file_name": name} for name, _, _ in truth[::2]],
        "annotations": [{"image_id": name, "bbox": [x, 20, 20, 20]} for name, x, _ in truth],
    }
    (tmp_path / "birds/detections.json").write_text(json.dumps(detections))
    write_features(tmp_path / "bags", "set")
    write_features(tmp_path / "new-bags", "set", 3)
    assert scores_of("data.md", f"{TINY}(stage=layer1)", "top-?1") == [100] * 3
    assert boxes_in(tmp_path / "named.csv") == truth
    assert len(np.load("crops.npy")) == len(truth)


def test_searching_and_places(tmp_path):
    write_photos(tmp_path / "birds")
    street = write_places(tmp_path / "street", alike=2)
    (street / "database").mkdir()
    table = (street / "images.csv").read_text()
    for path in street.glob("*-[01].png"):
        path.rename(street / "database" / path.name)
        table = table.replace(path.name, f"database/{path.name}")
    (street / "images.csv").write_text(table)
    shutil.copy(street / "5-2.png", "query.jpg")
    # CosPlace's layout, which is the smallest that the plugin knows.
    trunk = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
    state = {f"backbone.{key}": value for key, value in trunk.state_dict().items()}
    state |= {"aggregation.1.p": torch.tensor([3.0]), "aggregation.3.bias": torch.zeros(64)}
    torch.save(state | {"aggregation.3.weight": torch.randn(64, 512)}, "dino_salad.ckpt")

    assert min(scores_of("searching.md", f"{TINY}(stage=layer1)", "recall@1")) >= 50
    (found,) = json.loads((tmp_path / "matches.json").read_text())
    assert "database/5-" in found["matches"][0]["path"]


def test_sets_and_video(tmp_path):
    write_sets(tmp_path / "sets")
    write_clips(tmp_path / "clips")
    assert min(scores_of("sets-and-video.md", f"{TINY}(stage=layer1)", "top-?1")) >= 75
    assert len(np.load("clips.npy")) == 8
