"""What each release promised. The records were written by that release, and are never redone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fgblocks
from fgblocks.spec.parser import parse
from tests.helpers import assert_equal_to, run
from tests.release import surface

HERE = Path(__file__).parent
RELEASES = [json.loads(path.read_text()) for path in sorted(HERE.glob("*/surface.json"))]


def recorded(part):
    return [
        pytest.param(name, value, id=f"{release['version']}-{name}")
        for release in RELEASES
        for name, value in release.get(part, {}).items()
    ]


def saved(pattern):
    paths = sorted(HERE.glob(f"[0-9]*/{pattern}"))
    assert paths
    return [pytest.param(path, id=path.relative_to(HERE).as_posix()) for path in paths]


def enter_release(path, monkeypatch):
    """Go to the release's folder, to which its recorded commands are relative."""
    monkeypatch.chdir(HERE / path.relative_to(HERE).parts[0])


def assert_resolves_alike(now, then):
    """The same terms with the same options; a block may have gained some."""
    for new, old in zip(now, then, strict=True):
        assert new.name == old.name
        assert {key: new.options[key] for key in old.options} == old.options
        for chains in zip(new.chains, old.chains, strict=True):
            assert_resolves_alike(*chains)


@pytest.mark.parametrize(("name", "then"), recorded("systems"))
def test_systems_keep_their_specs_and_state_keys(name, then):
    now = surface.saved_shape(name)
    assert now["state"] == then["state"]
    assert_resolves_alike(parse(now["resolved_spec"]), parse(then["resolved_spec"]))


@pytest.mark.parametrize(("name", "then"), recorded("results"))
def test_results_keep_their_attributes(name, then, monkeypatch):
    monkeypatch.chdir(HERE / then["release"])
    result = getattr(fgblocks, name)(*then["arguments"], **then["options"])
    assert [each for each in then["attributes"] if not hasattr(result, each)] == []


@pytest.mark.parametrize(("name", "then"), recorded("files"))
def test_commands_keep_their_json_keys_and_csv_columns(name, then, tmp_path, monkeypatch):
    monkeypatch.chdir(HERE / then["release"])
    now = surface.written(then["command"], tmp_path)
    assert [key for key in then["json"] if key not in now["json"]] == []
    assert now["csv"][: len(then["csv"])] == then["csv"]


def assert_holds(now, then):
    """The same JSON up to rounding, although objects may have gained keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then, abs=1e-3) if isinstance(then, float) else then)


@pytest.mark.parametrize(("command", "then"), recorded("answers"))
def test_saved_models_and_descriptors_give_the_same_answers(command, then, tmp_path, monkeypatch):
    monkeypatch.chdir(HERE / then["release"])
    output = run(*command.split(), "--json", tmp_path / "now.json")
    assert "Warning" not in output
    assert_holds(json.loads((tmp_path / "now.json").read_text()), then["json"])


@pytest.mark.parametrize("expected", saved("*/expected.safetensors"))
def test_a_fitted_model_opens_whole_and_gives_the_same_outputs(expected):
    model, then = fgblocks.load_model(expected.parent), load_file(expected)
    state = load_file(expected.with_name("model.safetensors"))
    if (digests := state.pop("photos.fitted_on", None)) is not None:
        assert model.config.fitted_on == [row.numpy().tobytes().hex() for row in digests]
    assert_equal_to(dict(model.state_dict()), state, 0)
    assert_equal_to(model(then["input"]), then["output"], 1e-3)
    assert_equal_to(model.embed(then["input"]), then["embedding"], 1e-3)


@pytest.mark.parametrize("stored", saved("stored.npy"))
def test_embed_writes_what_it_wrote_and_may_replace_it(stored, tmp_path, monkeypatch):
    enter_release(stored, monkeypatch)
    for file in stored.parent.glob("stored.*"):
        shutil.copy(file, tmp_path)
    run("embed", "embedder", "photos", "--out", out := tmp_path / stored.name)
    assert_equal_to(np.load(out), np.load(stored), 1e-3)
    assert out.with_suffix(".txt").read_text() == stored.with_suffix(".txt").read_text()


@pytest.mark.parametrize("killed", saved("**/killed-*/"))
def test_a_killed_run_ends_as_it_would_have_in_its_release(killed, tmp_path, monkeypatch):
    enter_release(killed, monkeypatch)
    out = shutil.copytree(killed, tmp_path / "run")
    arguments = (killed.parent / "train-arguments.txt").read_text().split()
    data = [] if "--data" in arguments else ["--data", "photos"]
    output = run("train", *arguments, *data, "--out", out, "--resume")
    assert "Epoch 1/" not in output
    ended = torch.load(out / "checkpoint.pt")["model"]
    assert_equal_to(dict(ended), load_file(killed.parent / "unbroken.safetensors"), 2e-4)
