"""Each example, at a small size and without pretrained weights."""

import re
import runpy
import sys

import pytest

from tests.helpers import ROOT, TINY
from tests.photos import write_places


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, folder, options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        small = ["--no-pretrained", "--backbone", TINY, "--size", "48", *options.split()]
        monkeypatch.setattr(sys, "argv", [name, str(folder), *small])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output, name):
    return [float(value) for value in re.findall(rf"{name} ([\d.]+\d)", output)]


@pytest.mark.parametrize("head", ["(stage=layer2)+aken", "(stage=layer2)+acnet"])
def test_classify(run, photos, head):
    assert figures(run("classify", photos, f"--epochs 12 --head {head}"), "top-1")[0] >= 75


def test_fused_streams_learn_what_neither_can_alone(run, photos):
    *fused, rgb, flow = figures(
        run("actionvlad", photos, "--epochs 3 --clips 2 --clusters 4 --stage layer2"), "top-1"
    )
    assert len(fused) == 3
    assert max(fused) > max(rgb, flow)


def test_ghostvlad(run, photos):
    output = run("ghostvlad", photos, "--epochs 2 --sets 8")
    assert len(scores := figures(output, "identification")) == 3
    assert min(scores) > 25
    assert 0 < figures(output, "degraded")[0] <= 1


def test_tcnn(run, photos):
    output = run("tcnn", photos, "--epochs 10 --unseen 2")
    assert len(figures(output, "top-1")) == 2
    assert figures(output, "overlap")[0] > 0.3


def test_places(run, tmp_path):
    places = write_places(tmp_path / "places", alike=2)  # so that there are hard negatives
    output = run("places", places, "--epochs 1 --clusters 2 --whiten 3")
    assert re.search(r" [1-9]\d* tuples", output)
    assert len(recalls := figures(output, "recall@1")) == 3
    assert recalls[0] > 50
