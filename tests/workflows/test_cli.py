import csv
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from typer.testing import CliRunner

import fgblocks
from fgblocks.cli.app import app
from fgblocks.workflows import engine, features, train
from fgblocks.workflows.data import read_splits
from fgblocks.workflows.views import Views
from tests.helpers import TINY, assert_equal_to, python
from tests.photos import write_places

SMALL = ["--no-pretrained", "--input-size", 48, "--batch-size", 8]
STEM = f"{TINY}(stage=layer2)"
HOSTILE = "=1+1 [bold]<img src=x>$"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    root = shutil.copytree(photos, tmp_path_factory.mktemp("cli") / "data")
    for split in ("train", "test"):
        (root / split / "red").rename(root / split / HOSTILE)
    return root


@pytest.fixture(scope="module")
def trained(data):
    out = data.parent / "run"
    run(
        "train",
        f"{STEM}+cas+netvlad(clusters=4)",
        "--data",
        data,
        "--out",
        out,
        "--epochs",
        10,
        *SMALL,
    )
    return out


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["train", "--help"]])
def test_help_and_names_need_no_torch(arguments):
    program = f"""
import sys
from fgblocks.cli.app import app
app({arguments}, standalone_mode=False)
print([name for name in sys.modules if name == "torch" or name.startswith("fgblocks_")])"""
    assert python("-c", program).endswith("[]\n")


def test_list_show_and_check(register):
    @register("vector", "vector")
    def changes(ctx):
        return torch.nn.ReLU(inplace=True)

    assert "clusters=64" in run("list", "--options")
    assert "map (96, 2, 2)" in run("show", f"{TINY}+acnet", "--input-size", 64)
    assert "Did you mean 'netvlad'" in run("show", f"{TINY}+netvald", status=1)
    assert "passed  gradcheck" in run("check", "l2", "--skip", "compile")
    assert "FAILED  input_unchanged" in run("check", "changes", "--skip", "compile", status=1)


def test_compare_ranks_heads_and_keeps_names_as_text(data, tmp_path):
    specs = [f"{STEM} + avg", f"{STEM}+template_pool", f"concat({STEM}+max,{TINY}+avg)"]
    files = ["--json", tmp_path / "a/r.json", "--report", tmp_path / "r.html"]
    run("compare", *specs, "--data", data, *files, *SMALL)
    records = json.loads((tmp_path / "a/r.json").read_text())
    assert {r["spec"] for r in records} == set(specs)
    scores = [r["top1"] for r in records]
    assert scores == sorted(scores, reverse=True)
    assert scores[-1] >= 75
    run("compare", specs[0], "--data", data, *files, *SMALL, "--lr", 0)
    page = (tmp_path / "r.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page


@pytest.mark.parametrize("flags", [[], ["--update-statistics"]])
def test_train_keeps_pretrained_statistics_unless_asked(photos, tmp_path, flags):
    net = timm.create_model(TINY)
    timm.models._hub.save_for_hf(net, tmp_path / "net", safe_serialization=True)
    options = ["--out", tmp_path / "run", "--epochs", 1, "--head-epochs", 0, "--input-size", 48]
    run("train", f"local-dir:{tmp_path / 'net'}+avg", "--data", photos, *options, *flags)
    tuned = fgblocks.load_model(tmp_path / "run").steps.backbone.net
    assert not torch.equal(tuned.bn1.weight, net.bn1.weight)
    assert torch.equal(tuned.bn1.running_mean, net.bn1.running_mean) == (not flags)


def test_compare_takes_boxes_and_class_embeddings(photos, tmp_path):
    options = ["--class-embeddings", photos / "class_attributes.csv", "--json", tmp_path / "r"]
    spec, table = f"{STEM}+avg+box+semantic(dims=[3])", photos / "images.csv"
    run("compare", spec, "--data", table, *options, *SMALL)
    assert json.loads((tmp_path / "r").read_text())[0]["box_overlap"] > 0.3
    wrong = run("compare", f"{STEM}+avg+semantic", "--data", table, *options, *SMALL, status=1)
    assert "set dims" in wrong


def test_cuts_of_one_backbone_share_its_pass(photos):
    backbones = []
    for spec in (STEM, TINY):
        torch.manual_seed(0)
        backbones.append(fgblocks.build_model(spec, input_size=48).eval())
    views = Views(read_splits(photos, needs_test=True).test, backbones[0].pretrained_cfg)
    keys, calls = [(i, 1) for i in range(len(views))], []
    backbones[0].register_forward_hook(lambda *_: calls.append(1))
    stores = features.extract(engine.start(), backbones, views, keys, 0)
    assert len(calls) == 1  # the probe
    for store, backbone in zip(stores, backbones, strict=True):
        assert_equal_to(store[9, 1]["input"], backbone(views[9, 1]["input"][None])[0], 1e-5)


def test_a_trained_model_predicts_and_explains(trained, data, tmp_path):
    assert "top1: 100.00" in run("evaluate", trained, "--data", data)
    files = [
        "--json",
        tmp_path / "p.json",
        "--csv",
        tmp_path / "p.csv",
        "--explain",
        tmp_path / "e",
    ]
    photo = data / "test" / HOSTILE / "0.jpg"
    assert HOSTILE in run("predict", trained, photo, data / "test/blue", "--top", 9, *files)
    records = json.loads((tmp_path / "p.json").read_text())
    assert [r["label"] for r in records] == [HOSTILE, "blue", "blue", "blue"]
    model = fgblocks.load_model(trained)
    expected = model(model.create_transform()(Image.open(photo))[None]).softmax(1).max().item()
    assert (records[0]["path"], records[0]["probability"]) == (
        str(photo),
        pytest.approx(expected, abs=1e-5),
    )
    with (tmp_path / "p.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["label"] == f"'{HOSTILE}"
    assert [Image.open(path).width for path in (tmp_path / "e").iterdir()] == [1120] * 4
    assert any((trained / "logs").iterdir())


def test_descriptors_come_with_their_paths(trained, data, tmp_path):
    run("embed", trained, data / "test", "--out", tmp_path / "d.npy")
    rows, paths = np.load(tmp_path / "d.npy"), (tmp_path / "d.txt").read_text().splitlines()
    model = fgblocks.load_model(trained)
    x = model.create_transform()(Image.open(paths[7]))[None]
    assert (len(rows), rows.dtype) == (12, np.float32)
    expected = model.steps.netvlad(model.steps.cas(model.steps.backbone(x)))[0]
    assert_equal_to(torch.tensor(rows[7]), expected, 1e-4)


def test_descriptors_are_scored_by_recall(photos, tmp_path):
    model = fgblocks.build_model(f"{STEM}+netvlad(clusters=2)", input_size=48)
    model.save_pretrained(tmp_path)
    assert "recall@1: 100.00" in run("evaluate", tmp_path, "--data", photos)
    table = write_places(tmp_path / "places") / "images.csv"
    assert "photos: 10\nrecall@1: 100.00" in run("evaluate", tmp_path, "--data", table)
    assert "recall@10: 0.00" in run("evaluate", tmp_path, "--data", table, "--radius", 1)
    assert "no class scores" in run("predict", tmp_path, photos, status=1)


def test_a_run_is_never_overwritten_unasked(trained, data):
    before = (trained / "model.safetensors").read_bytes()
    arguments = ["train", f"{STEM}+avg", "--data", data, "--out", trained, *SMALL]
    assert "already holds a run" in run(*arguments, status=1)
    assert "began with spec=" in run(*arguments, "--resume", status=1)
    assert (trained / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("renames", [0, 2, 3, 5, 9])
def test_a_stopped_run_resumes_to_the_same_weights(photos, tmp_path, monkeypatch, renames):
    def go(out, *more, status=0):
        options = ["--epochs", 4, "--head-epochs", 2, "--accumulate", 2, *SMALL, *more]
        run(
            "train",
            f"{STEM}+gem+dropout",
            "--data",
            photos,
            "--out",
            tmp_path / out,
            *options,
            status=status,
        )

    replace, calls = train.os.replace, iter(range(999))

    def failing(source, target):
        if next(calls) >= renames:
            raise OSError("stopped")
        replace(source, target)

    go("whole")
    with monkeypatch.context() as patch:
        patch.setattr(train.os, "replace", failing)
        go("broken", status=1)
    go("broken", "--resume")
    for read in (
        lambda f: fgblocks.load_model(f).state_dict(),
        lambda f: torch.load(f / "checkpoint.pt")["model"],
    ):
        assert_equal_to(read(tmp_path / "broken"), read(tmp_path / "whole"), 0)


def test_mixed_precision(photos, tmp_path):
    options = ["--epochs", 2, "--precision", "bf16", *SMALL]
    # accelerate fixes the precision once per process.
    output = python(
        "-m", "fgblocks", "train", f"{STEM}+gem", "--data", photos, "--out", tmp_path, *options
    )
    assert "Epoch 2/2 (fine-tuning)" in output
    assert all(p.dtype == torch.float32 for p in fgblocks.load_model(tmp_path).parameters())
