import shutil

import pytest

from tests.inference.models import HOSTILE, STEM, fitted
from tests.photos import write_places


@pytest.fixture(scope="package")
def data(photos, tmp_path_factory):
    """Class folders, one of which has a name that a spreadsheet, Rich or a browser might obey."""
    root = tmp_path_factory.mktemp("inference") / "data"
    for split in ("train", "test"):
        shutil.copytree(photos / split, root / split)
        (root / split / "red").rename(root / split / HOSTILE)
    return root


@pytest.fixture(scope="package")
def places(tmp_path_factory):
    return write_places(tmp_path_factory.mktemp("places"))


@pytest.fixture(scope="package")
def classifier(data):
    return fitted(f"{STEM}+cas+netvlad(clusters=4)", data, data.parent / "classifier")


@pytest.fixture(scope="package")
def embedder(data):
    """Its descriptors differ in length, so that cosine and distance rank them differently."""
    return fitted(f"{STEM}+max", data, data.parent / "embedder", classify=False)
