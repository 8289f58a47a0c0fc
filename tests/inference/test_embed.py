import errno
import os

import numpy as np
import pytest
import torch
from PIL import Image

import fgblocks
from tests.helpers import TINY, assert_equal_to, python, run
from tests.inference.models import inputs


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_descriptors_come_with_their_paths(classifier, data, tmp_path):
    run("embed", classifier, data / "test", "--out", tmp_path / "d.npy")
    rows, paths = np.load(tmp_path / "d.npy"), (tmp_path / "d.txt").read_text().splitlines()
    model, paths = fgblocks.load_model(classifier), [tmp_path / path for path in paths]
    assert (len(rows), rows.dtype) == (12, np.float32)
    expected = model.steps.netvlad(model.steps.cas(model.steps.backbone(inputs(model, paths))))
    assert_equal_to(torch.tensor(rows), expected, 1e-4)
    assert sorted(os.listdir(tmp_path)) == ["d.fgblocks.json", "d.npy", "d.txt"]


def test_an_earlier_output_is_replaced(embedder, data, tmp_path):
    run("embed", embedder, data / "test", "--out", tmp_path / "d.npy")
    (tmp_path / "d.json").write_text("mine")
    run("embed", embedder, data / "test/blue", "--out", tmp_path / "d.npy", "--normalize")
    assert np.linalg.norm(np.load(tmp_path / "d.npy"), axis=1) == pytest.approx([1] * 3)
    assert len((tmp_path / "d.txt").read_text().splitlines()) == 3
    assert (tmp_path / "d.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("earlier", "name", "text"),
    [
        (None, "d.txt", "a.jpg\nb.jpg\nc.jpg\n"),
        (None, "d.fgblocks.json", "[1]"),
        ("ours", "d.txt", "a.jpg\nb.jpg\nc.jpg\n"),
        ("the user's", "d.txt", "crow\ncrow\nraven\n"),
        ("the user's", "d.txt", "a.jpg\nb.jpg\nc.jpg\n"),
    ],
)
def test_a_file_of_the_user_is_kept(embedder, data, tmp_path, earlier, name, text):
    arguments = ["embed", embedder, data / "test/blue", "--out", tmp_path / "d.npy"]
    if earlier == "ours":
        run(*arguments)
    elif earlier:
        np.save(tmp_path / "d.npy", np.ones((3, 2), "float32"))
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    assert f"{name} would be replaced" in run(*arguments, status=1)
    assert contents(tmp_path) == before


def test_a_full_disk_keeps_the_earlier_output(embedder, data, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run("embed", embedder, data / "test/blue", "--out", tmp_path / "d.npy")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in run(
        "embed", embedder, data / "test", "--out", tmp_path / "d.npy", status=1
    )
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_two_processes_write_what_one_does(embedder, data, tmp_path):
    arguments = ["embed", embedder, data / "test", "--batch-size", 5, "--local", "--out"]
    run(*arguments, tmp_path / "one/d.npy")
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    printed = python(*launch, "-m", "--", "fgblocks", *arguments, tmp_path / "two/d.npy")
    assert printed.count("Wrote 12 ×") == 1
    assert contents(tmp_path / "two")["d.txt"] == contents(tmp_path / "one")["d.txt"]
    assert np.load(tmp_path / "two/d.npy") == pytest.approx(np.load(tmp_path / "one/d.npy"))
    one, two = (np.load(tmp_path / name / "d.patches.npy") for name in ("one", "two"))
    assert np.abs(one - two).max() < 0.01


def test_an_embedder_can_be_explained(photos, tmp_path):
    fgblocks.build_model(f"{TINY}+netvlad(clusters=2)", input_size=64).save_pretrained(tmp_path)
    run("embed", tmp_path, photos / "test/red", "--out", tmp_path / "a.npy", "--explain", tmp_path)
    # The photo, the backbone's activation and the assignment.
    assert [Image.open(path).width for path in tmp_path.glob("*.png")] == [3 * 280] * 3
