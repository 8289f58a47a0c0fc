"""Each example, at a small size and without pretrained weights, must show what it claims."""

import itertools
import re
import runpy
import sys

import pytest

from tests.helpers import ROOT, TINY
from tests.photos import write_photos

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, photos):
    def run(name, options, folder=photos):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        small = ["--no-pretrained", "--backbone", TINY, "--size", "48", *options.split()]
        monkeypatch.setattr(sys, "argv", [name, str(folder), *small])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output, name):
    return [float(value) for value in re.findall(rf"{name} ([\d.]+\d)", output)]


def test_every_fusion_learns_what_neither_stream_can_alone(run):
    output = run("actionvlad", "--epochs 1 --clips 4 --clusters 4 --stage layer2")
    *fused, rgb, flow = figures(output, "top-1")
    assert len(fused) == 3
    assert min(rgb, flow) > 2 * 100 / 16  # twice chance
    assert min(fused) > max(rgb, flow)


def test_ghosts_take_the_weight_off_degraded_photos(run):
    output = run("ghostvlad", "--epochs 2 --sets 60")
    assert len(scores := figures(output, "identification")) == 3
    assert min(scores) > 60  # 25 by chance
    assert figures(output, "degraded")[0] < figures(output, "clean")[0]


def test_tcnn_finds_boxes_and_names_classes_that_it_never_saw(run, tmp_path, monkeypatch):
    # Zero-shot prediction needs enough classes to learn what each attribute looks like.
    _, *colours = itertools.product((30, 130, 230), repeat=3)
    monkeypatch.setattr("tests.photos.COLOURS", {"c{}x{}x{}".format(*c): c for c in colours})
    folder = write_photos(tmp_path / "colours", train=4, test=2)
    start, trained = (run("tcnn", f"--epochs {n} --unseen 4", folder) for n in (1, 12))
    assert figures(trained, "top-1")[1] >= 62.5  # 25 by chance
    assert figures(trained, "overlap")[0] > 0.3
    assert figures(trained, "overlap")[0] > figures(start, "overlap")[0] + 0.02
