import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fgblocks.data.examples import Example
from fgblocks.ops import nearest as blocks
from fgblocks.ops.nearest import nearest
from fgblocks.tasks import recall
from fgblocks.tasks.task import check_outputs
from fgblocks.workflows.places import recall_at
from tests.helpers import LargestTensor, accuracy, assert_equal_to, recall_by_label, recall_by_place


def labelled(labels, roles=None):
    return [
        Example(Path(f"{row}.jpg"), str(label), role=roles[row] if roles else "")
        for row, label in enumerate(labels)
    ]


def placed(role, *positions):
    return [Example(Path(f"{role}{p}.jpg"), role=role, position=p) for p in positions]


def along(*metres):
    return [(695_000.0, 5_711_000.0 + m) for m in metres]


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "QUERY_BLOCK", 4)
    monkeypatch.setattr(blocks, "DATABASE_BLOCK", 7)
    monkeypatch.setattr(recall, "HELD", 100)


@pytest.mark.parametrize("count", [1, 9, 99])
@pytest.mark.parametrize("cosine", [False, True])
def test_the_nearest_rows_are_those_of_a_full_sort(small_blocks, count, cosine):
    queries, database = torch.randn(10, 5).double(), torch.randn(50, 5).double()
    if cosine:
        table = torch.cosine_similarity(queries[:, None], database, dim=2)
    else:
        table = 1 - (queries[:, None] - database).square().sum(2) / 2
    found, expected = nearest(queries, database, count, cosine=cosine), table.topk(min(count, 50))
    assert torch.equal(found.indices, expected.indices)
    assert_equal_to(found.similarities, expected.values, 1e-12)


@pytest.mark.parametrize("shift", [30, 3000, -1e5])
def test_a_common_shift_changes_no_neighbour(small_blocks, shift):
    rows, positions = torch.randn(200, 64) + shift, along(*range(0, 20_000, 100))
    rows[0] = 0  # a stray
    assert recall_at(rows, rows, positions, positions, ranks=(1,)) == {1: 100}
    queries = torch.randn(10, 64) + shift
    expected = (1 - (queries.double()[:, None] - rows).square().sum(2) / 2).topk(3)
    found = nearest(queries, rows, 3)
    assert torch.equal(found.indices, expected.indices)
    assert_equal_to(found.similarities.double(), expected.values, 1e-5)


def test_a_search_holds_one_block_of_products():
    queries, database = torch.randn(600, 2), torch.randn(20_000, 2).half()
    with LargestTensor() as largest:
        recall_at(queries, database, 1e4 * torch.rand(600, 2), 1e4 * torch.rand(20_000, 2))
    assert largest.elements <= blocks.QUERY_BLOCK * blocks.DATABASE_BLOCK


def test_recall_counts_results_within_the_radius():
    arguments = column(0.0, 1.0, 2.0), column(0.1, 0.8, 2.0), along(0, 0, 999), along(25, 25.2, 60)
    assert recall_at(*arguments, ranks=(1, 2, 9)) == pytest.approx(
        {1: 100 / 3, 2: 200 / 3, 9: 200 / 3}
    )
    with pytest.raises(ValueError, match="one per position"):
        recall_at(column(0.0), *arguments[1:])
    with pytest.raises(ValueError, match="ranks must be 1 or more"):
        recall_at(*arguments, ranks=(0, 1))
    with pytest.raises(ValueError, match="radius must be 0 or more"):
        recall_at(*arguments, radius=math.nan)


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_row_that_is_not_finite_is_named(small_blocks, value):
    rows, positions = torch.randn(20, 3), along(*range(0, 2000, 100))
    broken = rows.clone()
    broken[16, 1] = value
    with pytest.raises(ValueError, match="database row 16 is not finite"):
        recall_at(rows, broken, positions, positions)
    with pytest.raises(ValueError, match="query row 16 is not finite"):
        recall_at(broken, rows, positions, positions)
    with pytest.raises(ValueError, match=r"descriptor of 16\.jpg is not finite"):
        recall_by_label(broken, labelled([0, 1] * 10))


def test_degrees_in_place_of_metres_are_pointed_out(caplog):
    degrees = [(-0.12 + n / 100, 51.5) for n in range(9)]
    assert recall_at(torch.randn(9, 2), torch.randn(9, 2), degrees, degrees)[1] == 100
    assert "100% of the database is within the radius of 25 m" in caplog.text


def test_queries_without_a_positive_are_counted_as_misses():
    examples = placed("query", *along(0, 500)) + placed("database", *along(25, 100, 200))
    score = recall_by_place(column(0.0, 1.0, 0.0, 1.0, 2.0), examples, (1, 3), 25)
    assert (score.value, score.figures["recall@3"]) == (50, 50)
    assert score.figures["without_positive"] == 1
    assert [note[:31] for note in score.notes] == ["1 of 2 queries have no positive"]
    assert "map@r" not in score.figures


def test_a_sequence_is_scored_in_frames():
    examples = placed("database", *zip(range(9))) + placed("query", (0,), (4,))
    descriptors = column(*map(float, range(9)), 1.0, 6.0)
    assert recall_by_place(descriptors, examples, (1,), 1).right.tolist() == [True, False]
    assert recall_by_place(descriptors, examples, (1,), 2).right.tolist() == [True, True]


def literal_retrieval(rows, labels, queries, database):
    hits, precisions = [], []
    for q in queries:
        others = sorted(set(database) - {q}, key=lambda d: math.dist(rows[q], rows[d]))
        right = [labels[d] == labels[q] for d in others]
        hits.append([any(right[:n]) for n in (1, 5)])
        if r := sum(right):
            precisions.append(sum(sum(right[: i + 1]) / (i + 1) for i in range(r) if right[i]) / r)
    return [*(100 * np.mean(hits, 0)), 100 * np.mean(precisions)]


@pytest.mark.parametrize("has_roles", [False, True])
def test_recall_and_map_at_r_equal_their_definitions(small_blocks, has_roles):
    labels = [9, *torch.tensor([0, 0, 0, 1, 1, 2, 3])[torch.randint(7, (59,))].tolist()]
    rows = torch.randn(60, 3).double() + column(*labels)
    roles = ["query", "database", "database"] * 20 if has_roles else None
    queries = range(0, 60, 3) if has_roles else range(60)
    database = set(range(60)) - set(queries) if has_roles else range(60)
    figures = recall_by_label(rows, labelled(labels, roles), (1, 5)).figures
    expected = literal_retrieval(rows.tolist(), labels, queries, database)
    assert [figures[key] for key in ("recall@1", "recall@5", "map@r")] == pytest.approx(expected)
    assert figures["without_positive"] == 1


def test_a_photo_never_finds_itself_among_its_copies():
    score = recall_by_label(torch.ones(30, 2), labelled(range(30)), (1, 10))
    assert (score.matches != torch.arange(30)[:, None]).all()
    assert score.figures["recall@10"] == 0


def test_photos_without_a_label_match_nothing():
    score = recall_by_label(column(0.0, 0.1, 5.0, 5.1), labelled(["", "", "a", "a"]))
    assert score.right.tolist() == [False, False, True, True]


def test_a_classifier_is_scored_as_the_definitions_say():
    labels, names = torch.randint(7, (200,)), list("01234567")
    scores = 2 * torch.randn(200, 8).double() + 2 * torch.eye(8)[labels]
    overlaps = {"box_overlap": torch.linspace(0, 1, 200)}
    figures = replace(accuracy(scores, labelled(labels.tolist()), names), metrics=overlaps).figures

    confidence, predicted = scores.softmax(1).max(1)
    right = (predicted == labels).double()
    bins = [(n / 10 < confidence) & (confidence <= (n + 1) / 10) for n in range(10)]
    error = sum(b.sum() * (right[b].mean() - confidence[b].mean()).abs() for b in bins if b.any())
    beaten_by = (scores > scores.gather(1, labels[:, None])).sum(1)
    recalls = [100 * right[labels == c].mean().item() for c in range(7)]
    p, z = right.mean().item(), 1.959964
    spread = z * math.sqrt(p * (1 - p) / 200 + z**2 / 400**2)
    wilson = [100 * (p + z**2 / 400 + s) / (1 + z**2 / 200) for s in (-spread, spread)]

    assert figures.pop("interval") == pytest.approx(wilson)
    per_class = figures.pop("per_class")
    assert list(per_class) == names[:7]
    assert per_class["3"] == pytest.approx(
        {
            "precision": 100 * right[predicted == 3].mean().item(),
            "recall": recalls[3],
            "photos": (labels == 3).sum().item(),
        }
    )
    assert figures == pytest.approx(
        {
            "top1": 100 * p,
            "top5": (beaten_by < 5).sum().item() / 2,
            "balanced_accuracy": np.mean(recalls),
            "calibration_error": error.item() / 200,
            "box_overlap": 0.5,
        }
    )


def test_rare_classes_that_do_much_worse_are_pointed_out():
    def always_a(labels):
        return accuracy(torch.tensor([[1.0, 0]] * len(labels)), labelled(labels), "ab")

    assert "0.0% of their 2 photos are right, against 90.0%" in always_a("a" * 18 + "bb").notes[0]
    assert always_a("aabb").notes == []
    assert "b (0%)" in replace(always_a("aabb"), training=labelled("a" * 9 + "b")).notes[0]


def test_broken_scores_and_unknown_classes_are_refused():
    with pytest.raises(ValueError, match=r"scores of 1\.jpg are not finite"):
        check_outputs(torch.tensor([[0, -math.inf], [0, math.nan]]), labelled("ab"))
    with pytest.raises(ValueError, match="does not know these classes: 'c'"):
        accuracy(torch.eye(2), labelled("ac"), "ab")
