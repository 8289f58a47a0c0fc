import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Workers already fill the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def register(monkeypatch):
    """`register(takes, gives)` decorates a factory into a block that lasts for one test."""
    import fgblocks
    from fgblocks.backbones import registered
    from fgblocks.spec import registry

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registered, "_registered", {})

    def declare(takes, gives):
        def decorate(factory):
            fgblocks.register(factory.__name__, fgblocks.block(takes=takes, gives=gives)(factory))
            return factory

        return decorate

    return declare


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    from tests.photos import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"))
