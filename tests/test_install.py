"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, python

BUILT = shutil.ignore_patterns("*.pyc", "*.egg-info", "build", "dist")
PROGRAM = """
import fgblocks, pathlib, torch
home = pathlib.Path(fgblocks.__file__).parent
model = fgblocks.build_model("vgg16+aken", input_size=64)
print(home.parent.name, (home / "py.typed").exists(), *model(torch.randn(1, 3, 64, 64)).shape)"""
PLUGIN_PROGRAM = """
import fgblocks, fgblocks_places, pathlib, torch
from fgblocks.spec import registry
model = fgblocks.build_head("salad", (8, 3, 3))
importers = [entry.qualified for entry in registry.installed("fgblocks.importers")]
home = pathlib.Path(fgblocks_places.__file__).parent
print(home.parent.name, "fgblocks-places:megaloc" in importers, *model.output_shape)"""


def run_installed(program, source, repository, subdirectory=""):
    """Install from a wheel or a git URL beside `repository`, and run `program` on that copy."""
    if source == "wheel":
        python("-m", "build", "--no-isolation", repository / subdirectory)
        (target,) = (repository / subdirectory / "dist").glob("*.whl")
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        target = f"git+{repository.as_uri()}" + (subdirectory and f"#subdirectory={subdirectory}")
    options = ["--no-deps", "--no-build-isolation", "--target", repository.parent / "site"]
    python("-m", "pip", "install", *options, target)
    return python("-c", program, cwd=repository.parent, env={**os.environ, "PYTHONPATH": "site"})


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_builds_and_runs_a_model(tmp_path, source):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "fgblocks", project / "fgblocks", ignore=BUILT)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    assert run_installed(PROGRAM, source, project) == "site True 1 2304\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_places_plugin_installs_on_its_own(tmp_path, source):
    project, plugin = tmp_path / "project", "plugins/fgblocks-places"
    shutil.copytree(ROOT / plugin, project / plugin, ignore=BUILT)
    assert run_installed(PLUGIN_PROGRAM, source, project, plugin) == "site True 8448\n"
