import math
from pathlib import Path

import numpy as np
import pytest
import torch

from fgblocks.data.examples import Example
from fgblocks.inference.search import is_right
from fgblocks.tasks import recall, retrieval
from tests.helpers import recall_by_label


def people(*rows):
    return [
        Example(Path(f"{n}.jpg"), label, camera=camera, role=role)
        for n, (label, camera, role) in enumerate(rows)
    ]


def market(rows, examples):
    """Rank-1, rank-5, MAP@R, mAP and the number of queries, by the protocol of Market-1501."""
    scores = []
    for q, query in enumerate(examples):
        if query.role == "database":
            continue
        gallery = [
            (math.dist(rows[q], rows[g]), photo.label == query.label)
            for g, photo in enumerate(examples)
            if photo.role != "query"
            and photo.label != "-1"
            and (photo.label, photo.camera) != (query.label, query.camera)
        ]
        good = [right for _, right in sorted(gallery)]
        if r := sum(good):
            terms = [sum(good[: i + 1]) / (i + 1) * good[i] for i in range(len(good))]
            scores.append([good[0], any(good[:5]), sum(terms[:r]) / r, sum(terms) / r])
    return [*(100 * np.mean(scores, 0)), len(scores)]


@pytest.mark.parametrize("roles", [("query", "database", "database"), ("",), ("both", "database")])
def test_the_figures_are_those_of_the_protocol(monkeypatch, roles):
    monkeypatch.setattr(recall, "HELD", 300)
    monkeypatch.setattr(retrieval, "LARGEST_RANKING", 10)
    rng = np.random.default_rng(0)
    labels, cameras = rng.integers(-1, 9, 90), rng.integers(0, 3, 90)
    labels[:2] = 8
    cameras[labels == 8] = 1  # one who is seen by a single camera
    # A person on one camera looks most alike, and junk lies among the rest.
    rows = rng.normal(size=(10, 4))[labels] + rng.normal(size=(10, 3, 4))[labels, cameras]
    rows += rng.normal(size=rows.shape) * np.where(labels < 0, 2, 0.4)[:, None]
    examples = people(*zip(map(str, labels), map(str, cameras), roles * 90, strict=False))
    score = recall_by_label(torch.tensor(rows), examples, (1, 5))
    figures = [score.figures[key] for key in ("recall@1", "recall@5", "map@r", "map")]
    assert [*figures, len(score.examples)] == pytest.approx(market(rows, examples))
    lone = sum(e.label == "8" and e.role != "database" for e in examples)
    assert score.figures["without_positive"] == lone > 0
    assert any("no match on another camera" in note for note in score.notes)


def test_a_ranking_by_hand():
    gallery = [("7", "1"), ("-1", "2"), ("0000", "2"), ("7", "2"), ("8", "1"), ("7", "3")]
    examples = people(("7", "1", "query"), *((*photo, "database") for photo in gallery))
    marks = [is_right(examples[0], match, 25) for match in examples[1:]]
    assert marks == [None, None, False, True, False, True]
    figures = recall_by_label(torch.arange(7.0)[:, None], examples, (1, 2)).figures
    keys = ("recall@1", "recall@2", "map@r", "map", "database")
    assert [figures[key] for key in keys] == [0, 100, 25, 50, 5]


def test_minus_one_is_a_class_like_any_other_without_cameras():
    examples = people(*((label, "", "") for label in ("-1", "-1", "1", "1")))
    assert (
        recall_by_label(torch.tensor([[0.0], [1], [5], [6]]), examples).right.tolist() == [True] * 4
    )
    assert is_right(examples[0], examples[1], 25) is True


@pytest.mark.parametrize("match", [("7", "1"), ("-1", "2")])
def test_data_with_nothing_to_find_is_refused(match):
    with pytest.raises(ValueError, match="no query has a match on another camera"):
        recall_by_label(torch.eye(2), people(("7", "1", "query"), (*match, "database")))
