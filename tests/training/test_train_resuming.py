import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch

import fgblocks
from fgblocks.files import locked
from fgblocks.training.trainer import Trainer
from tests.helpers import ROOT, TINY, assert_equal_to, run
from tests.photos import write_places

STEM = f"{TINY}(stage=layer1)"
SPEC = f"{STEM}+gem+dropout"
FLAGS = ["--no-pretrained", "--input-size", 32, "--batch-size", 8, "--accumulate", 2]
FLAGS += ["--epochs", 4, "--head-epochs", 2]
RELEASE = ROOT / "tests/release/0.1.0"


def train(data, out, *more, spec=SPEC, status=0):
    return run("train", spec, "--data", data, "--out", out, *FLAGS, *more, status=status)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def assert_same_run(first, second):
    models = [fgblocks.load_model(folder) for folder in (first, second)]
    assert models[0].config == models[1].config
    assert_equal_to(*(model.state_dict() for model in models), 0)
    # This covers the last weights, the optimiser, the miner and the loss.
    assert plain(torch.load(first / "checkpoint.pt")) == plain(torch.load(second / "checkpoint.pt"))


def interrupted(trainer, epoch, run_epoch=Trainer.run_epoch):
    if (trainer.phase.name, epoch) == ("fine-tuning", 1):
        raise KeyboardInterrupt
    return run_epoch(trainer, epoch)


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    train(photos, out := tmp_path_factory.mktemp("whole"))
    return out


@pytest.fixture
def copied(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.mark.parametrize("renames", [0, 1, 2, 4])
def test_a_run_stopped_at_any_write_resumes_exactly(photos, whole, tmp_path, monkeypatch, renames):
    replace, calls = os.replace, itertools.count()

    def failing(source, target):
        if tmp_path in Path(target).parents and next(calls) >= renames:
            raise OSError("stopped")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        train(photos, tmp_path, status=1)
    output = train(photos, tmp_path, "--resume")
    assert ("Resuming after epoch" if renames else "starts from the beginning") in output
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("task", ["retrieval", "places"])
def test_ctrl_c_loses_neither_the_miner_nor_the_loss(photos, tmp_path, monkeypatch, task):
    spec, flags, data = f"{STEM}+netvlad(clusters=2)", ["--loss", "arcface"], photos
    if task == "places":
        flags, data = [], write_places(tmp_path / "places", alike=3) / "images.csv"
    flags += ["--task", task]
    train(data, tmp_path / "whole", *flags, spec=spec)
    state = torch.load(tmp_path / "whole/checkpoint.pt")["trainer"]
    assert state["sampler"]["remembered"] if task == "places" else state["loss"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupted)
        output = train(data, tmp_path / "broken", *flags, spec=spec, status=130)
    assert "add --resume to go on after epoch 3" in output
    train(data, tmp_path / "broken", *flags, "--resume", spec=spec)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_run_on_stored_blocks_resumes_exactly(photos, tmp_path, monkeypatch):
    flags = ["--unfreeze", 1, "--cache", tmp_path / "features"]
    train(photos, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupted)
        train(photos, tmp_path / "broken", *flags, status=130)
    output = train(photos, tmp_path / "broken", *flags[:2], "--resume", status=1)
    assert "began with" in output
    train(photos, tmp_path / "broken", *flags, "--resume")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    card = (tmp_path / "broken/README.md").read_text()
    assert "--unfreeze 1" in card and "--cache FEATURES" in card and "refits" not in card


def test_a_run_is_never_overwritten_unasked(photos, whole, copied):
    assert "already holds a run" in train(photos, copied, status=1)
    assert "began with spec=" in train(photos, copied, "--resume", spec=f"{STEM}+avg", status=1)
    assert "began with balance=False" in train(photos, copied, "--resume", "--balance", status=1)
    with locked(copied):
        assert "another run is writing" in train(photos, copied, "--overwrite", status=1)
    assert "already finished its 4 epochs" in train(photos, copied, "--resume")
    assert_same_run(copied, whole)


def test_data_may_move_but_not_change(photos, copied, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    train(moved, copied, "--resume")
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        (moved / "train" / old).rename(moved / "train" / new)
    assert "photos or their labels have changed" in train(moved, copied, "--resume", status=1)


@pytest.mark.parametrize("place", [0, 0.3, 0.7, 0.99])
@pytest.mark.parametrize("released", [False, True])
def test_a_damaged_checkpoint_is_named(photos, copied, released, place):
    path = copied / "checkpoint.pt"
    data = bytearray(
        (RELEASE / "killed-fine-tuning" / path.name if released else path).read_bytes()
    )
    start = int(place * (len(data) - 4096))
    data[start : start + 4096] = bytes(4096)
    path.write_bytes(data)
    assert "checkpoint.pt is damaged" in train(photos, copied, "--resume", status=1)


def test_a_newer_checkpoint_is_refused(photos, copied):
    path = copied / "checkpoint.pt"
    torch.save(torch.load(path, weights_only=True) | {"format": 9}, path)
    assert "newer" in train(photos, copied, "--resume", status=1)


def test_a_resumed_run_keeps_its_recipe_when_the_defaults_change(
    photos, whole, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupted)
        train(photos, tmp_path, status=130)
    monkeypatch.setattr("fgblocks.training.recipe.RELATIVE_RATE", 1.0)
    train(photos, tmp_path, "--resume")
    assert_same_run(tmp_path, whole)


def test_a_run_of_format_3_keeps_a_val_split_that_only_copies_its_training_photos(tmp_path):
    """Version 0.2.0 wrote the checkpoint after epoch 1. A new run would hold out other photos."""
    data, out = tmp_path / "data", tmp_path / "run"
    shutil.copytree(RELEASE / "photos", data / "train")
    shutil.copytree(RELEASE / "photos", data / "val", ignore=shutil.ignore_patterns("[234].png"))
    shutil.copytree(ROOT / "tests/checkpoints/run-3", out)
    command = ["train", "test_efficientnet(stage=blocks.0)+gem", "--data", data, "--out", out]
    command += ["--no-pretrained", "--input-size", 32, "--epochs", 2, "--resume"]
    for progress in ("Resuming after epoch 1 of 2", "already finished"):  # in formats 3 and 4
        output = run(*command)
        assert progress in output and "15 photos for training, 6 for validation" in output
