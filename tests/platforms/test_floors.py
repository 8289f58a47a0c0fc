"""The commands run on the oldest versions that pyproject.toml allows."""

import os
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, python

TOO_LARGE = {"torch", "torchvision"}
# These come with whatever pip picks for them, as they would for a user. The rest come alone.
WITH_DEPENDENCIES = {"rich", "typer"}
# The oldest SciPy, scikit-learn and Matplotlib were built for it.
OLD_NUMPY = "numpy<2"


def declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["cli"]
    return {
        requirement.name: bound.version
        for requirement in map(Requirement, lines)
        for bound in requirement.specifier
        if bound.operator == ">=" and requirement.name not in TOO_LARGE
    }


@pytest.mark.slow
@pytest.mark.skipif("sys.version_info >= (3, 12)", reason="the oldest wheels need Python 3.11")
def test_the_commands_run_on_the_oldest_declared_versions(photos, tmp_path):
    pins = {name: f"{name}=={version}" for name, version in declared_floors().items()}
    install = ("-m", "pip", "install", "--no-compile", "--only-binary", ":all:", "--target", "site")
    python(*install, *(pins[name] for name in WITH_DEPENDENCIES), cwd=tmp_path)
    alone = [pins[name] for name in pins.keys() - WITH_DEPENDENCIES]
    python(*install, "--no-deps", OLD_NUMPY, *alone, cwd=tmp_path)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    python("-m", "tests.platforms.on_floors", photos, *pins.values(), cwd=tmp_path, env=env)
