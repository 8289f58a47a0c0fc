"""What each release promised. The records were written by that release, and are never redone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fgblocks.spec.parser import parse
from tests.helpers import assert_equal_to, run
from tests.release import surface

HERE = Path(__file__).parent
RELEASES = [json.loads(path.read_text()) for path in sorted(HERE.glob("*/surface.json"))]
# A fixed rate damaged transformers, so the default now follows the backbone.
CORRECTED_DEFAULTS = {("train", "--backbone-lr")}


def recorded(part):
    return [
        pytest.param(name, value, id=f"{release['version']}-{name}")
        for release in RELEASES
        for name, value in release[part].items()
    ]


@pytest.mark.parametrize(("name", "then"), recorded("signatures"))
def test_every_call_of_a_release_still_binds_alike(name, then):
    now = surface.signature(name)
    assert [parameter for parameter in now if parameter in then] == then
    positional = [parameter for parameter in then if parameter[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [p[0] for p in now if p not in then and p[2] is None] == [], "new, with no default"


@pytest.mark.parametrize(("block", "factory"), recorded("factories"))
def test_blocks_stay_where_installed_entry_points_look(block, factory):
    assert surface.factories()[block] == factory


@pytest.mark.parametrize(("command", "then"), recorded("flags"))
def test_flags_keep_their_defaults(command, then):
    now = surface.flags()[command]
    for flag, facts in then.items():
        assert flag in now
        assert now[flag] == facts or (command, flag) in CORRECTED_DEFAULTS, flag
    assert [flag for flag in now if flag not in then and now[flag].get("required")] == []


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


@pytest.mark.parametrize("killed", sorted(HERE.glob("*/killed-*/")), ids=lambda path: path.name)
def test_a_killed_run_ends_as_it_would_have_in_its_release(killed, tmp_path):
    out, release = shutil.copytree(killed, tmp_path / "run"), killed.parent
    arguments = (release / "train-arguments.txt").read_text().split()
    output = run("train", *arguments, "--data", release / "photos", "--out", out, "--resume")
    assert "Epoch 1/" not in output
    ended = torch.load(out / "checkpoint.pt")["model"]
    assert_equal_to(dict(ended), load_file(release / "unbroken.safetensors"), 2e-4)
