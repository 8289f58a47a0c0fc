import itertools
import shutil

import pytest
from PIL import Image


@pytest.fixture
def root(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "data")


@pytest.fixture
def lay_out(tmp_path):
    """`lay_out("a/0.png b/0.png")` writes a new photo at each path, and gives their folder."""
    colours = itertools.count()

    def write(names):
        for name in names.split():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), next(colours)).save(path, "PNG")
        return tmp_path

    return write
