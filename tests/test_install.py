"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, python

PROGRAM = """
import fgblocks, pathlib, torch
home = pathlib.Path(fgblocks.__file__).parent
model = fgblocks.build_model("vgg16+aken", input_size=64)
print(home.parent.name, (home / "py.typed").exists(), *model(torch.randn(1, 3, 64, 64)).shape)"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_builds_and_runs_a_model(tmp_path, source):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "fgblocks", project / "fgblocks", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--no-isolation", project)
        (target,) = (project / "dist").glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        target = f"git+{project.as_uri()}"
    options = ["--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    python("-m", "pip", "install", *options, target)
    output = python("-c", PROGRAM, cwd=tmp_path, env={**os.environ, "PYTHONPATH": "site"})
    assert output == "site True 1 2304\n"
