import pytest
import torch
from PIL import Image

from fgblocks.data.examples import Example
from tests.helpers import accuracy, recall_by_place
from tests.reports.page import HOSTILE, LONG


@pytest.fixture
def grey(tmp_path):
    """`grey(level, ...)` is an example whose picture is all of that level."""

    def write(level, label="", name="", **fields):
        path = tmp_path / f"{name or level}.png"
        Image.new("L", (80, 60), level).save(path)
        return Example(path, label, **fields)

    return write


@pytest.fixture
def classified(grey):
    """Three of six are right. Two of the hostile class are taken for cats, and a cat is long."""
    names = ["cat", HOSTILE, LONG]
    rows = [(0, 0, 0.7), (0, 0, 0.9), (0, 2, 0.8), (1, 0, 0.6), (1, 0, 0.95), (2, 2, 0.5)]
    examples, probabilities = [], torch.zeros(len(rows), 3)
    for row, (label, predicted, confidence) in enumerate(rows):
        examples.append(grey(40 * row, names[label], f"{row}{HOSTILE}"))
        probabilities[row] = (1 - confidence) / 2
        probabilities[row, predicted] = confidence
    return accuracy(probabilities.log(), examples, names)


@pytest.fixture
def located(grey):
    """The query of level 100 finds its place, 150 finds it second, and 200 has none."""
    database = [grey(10 * n, role="database", position=(2000.0 * n, 0.0)) for n in range(3)]
    places = {100: 7.0, 150: 4000.0, 200: 9000.0}
    queries = [grey(level, role="query", position=(x, 0.0)) for level, x in places.items()]
    angles = torch.tensor([0.0, 1.0, 2.0, 0.1, 1.2, 2.3])
    return recall_by_place(torch.stack([angles.cos(), angles.sin()], 1), database + queries)


@pytest.fixture
def records():
    common = {"total_parameters": 11_200_000, "loss": [2.0, float("nan"), 1.0]}
    first = {
        "spec": HOSTILE,
        "top1": 80.0,
        "interval": [70, 90],
        "width": 10,
        "gflops": 3,
        "milliseconds": 30,
    }
    second = {
        "spec": LONG,
        "top1": 55.0,
        "interval": [50, 60],
        "width": 1000,
        "gflops": 1,
        "milliseconds": 10,
    }
    confused = [{"label": HOSTILE, "predicted": "cat", "count": 17}]
    return [first | common, second | common | {"p_value": 0.0312, "confused": confused}]
