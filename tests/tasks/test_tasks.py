import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

import fgblocks
from fgblocks.data.examples import Data, Example
from fgblocks.runtime import Runtime
from fgblocks.tasks.choosing import choose_task, has_ground_truth
from fgblocks.tasks.classification import Classification, fit_temperature
from fgblocks.tasks.places import Places
from fgblocks.tasks.retrieval import Retrieval
from fgblocks.tasks.task import fitting_rows
from tests.helpers import assert_equal_to


def labelled(labels, **more):
    return [Example(Path(f"{i}.jpg"), label, **more) for i, label in enumerate(labels)]


def street(label=""):
    """A database photo every 5 m to the north, and a query beside every fourth."""
    spots = [("database", y) for y in range(0, 1000, 5)] + [
        ("query", y) for y in range(0, 1000, 20)
    ]
    return [Example(Path(f"{r}{y}.jpg"), label, role=r, position=(y % 7, y)) for r, y in spots]


def data(**splits):
    return Data(Path("photos"), "a table", splits)


def epoch(task, examples, batch_size, seed="0", **ranks):
    runtime = replace(Runtime.create("cpu", batch_size=batch_size), **ranks)
    sampler = task.sampler(SimpleNamespace(examples=examples), range(len(examples)), runtime, 0)
    return [batch.rows for batch in sampler.epoch(None, seed)]


@pytest.mark.parametrize(
    ("found", "gives_scores", "name"),
    [
        (data(all=labelled("aabb")), None, "classify"),
        (data(train=labelled("aabb"), test=labelled("a")), True, "classify"),
        (data(train=labelled("aabb"), test=labelled("ab")), False, "retrieval"),
        (data(train=labelled("aabb"), test=labelled("ccdd")), None, "retrieval"),
        (
            data(all=labelled("ab", role="query") + labelled("ab", role="database")),
            None,
            "retrieval",
        ),
        (data(all=street()), True, "places"),
    ],
)
def test_the_task_follows_from_the_data_and_the_model(found, gives_scores, name):
    assert choose_task(found, gives_scores=gives_scores).name == name


@pytest.mark.parametrize(
    ("found", "asked", "message"),
    [
        (data(all=street("a")), None, "both labels and positions; pass --task"),
        (data(train=labelled("aabb"), test=labelled("ac")), None, "'c'.*--task retrieval"),
        (data(all=labelled(["", ""])), None, "no class folders or labels"),
        (data(all=labelled("ab")), "places", "needs a position"),
        (data(all=street()), "classify", "needs labels"),
        (data(all=street()), "segment", "one of classify, retrieval, places"),
    ],
)
def test_no_reading_is_guessed(found, asked, message):
    with pytest.raises(ValueError, match=message):
        choose_task(found, asked)


def test_a_plain_folder_has_no_ground_truth():
    assert not has_ground_truth(data(all=labelled(["", ""])))
    assert has_ground_truth(data(all=street()))


def test_missing_splits_come_from_the_training_photos():
    found = data(all=labelled("a" * 25 + "b" * 25))
    splits = Classification().split(found, needs_test=True, val_share=0.1)
    assert [len(part) for part in (splits.train, splits.val, splits.test)] == [36, 4, 10]
    assert {*splits.train, *splits.val, *splits.test} == set(found.examples)
    assert Classification().split(found, needs_test=False, val_share=0).train == found.examples


def test_retrieval_holds_out_whole_classes_that_have_matches():
    splits = Retrieval().split(data(all=labelled("aabbccddeefg")), needs_test=False, val_share=0.2)
    seen, held = ({example.label for example in part} for part in (splits.train, splits.val))
    assert (len(held), held & {*seen, "f", "g"}) == (2, set())
    assert splits.class_names == sorted(seen) + sorted(held)
    with pytest.raises(ValueError, match="at least 4"):
        Retrieval().split(data(all=labelled("aabbcc")), needs_test=False, val_share=0.2)


def test_no_place_is_on_both_sides():
    examples = street()
    splits = Places().split(data(all=examples), needs_test=True, val_share=0.2)
    parts = [splits.train, splits.val, splits.test]
    for first, second in torch.combinations(torch.arange(3)):
        gap = min(math.dist(a.position, b.position) for a in parts[first] for b in parts[second])
        assert gap > 25
    queries = [example for example in splits.test if example.role == "query"]
    assert len(queries) == 10
    for match in (e for e in examples if e.role == "database"):
        if any(math.dist(match.position, query.position) <= 25 for query in queries):
            assert match in splits.test
    assert len(fitting_rows(examples, range(len(examples)))) == 200
    with pytest.raises(ValueError, match="no area can be held out"):
        Places(radius=500).split(data(all=examples), needs_test=False, val_share=0.2)


@pytest.mark.parametrize("task", [Classification(), Classification(balance=True), Retrieval()])
def test_every_process_takes_as_many_steps(task):
    examples = labelled("a" * 9 + "b" * 8)
    parts = [epoch(task, examples, 4, rank=rank, processes=2) for rank in (0, 1)]
    assert len(parts[0]) == len(parts[1]) == 3
    assert parts[0] != parts[1]


def test_an_epoch_shows_each_photo_once_or_each_class_alike():
    examples = labelled("a" * 950 + "b" * 50)
    plain, balanced = (
        [row for batch in epoch(Classification(balance), examples, 32) for row in batch]
        for balance in (False, True)
    )
    assert sorted(plain) == list(range(1000))
    assert sum(row >= 950 for row in balanced) == pytest.approx(500, abs=50)


def test_retrieval_batches_hold_four_photos_of_each_class_and_follow_the_seed():
    examples = labelled("abcde" * 6)
    batches = epoch(Retrieval(), examples, 12)
    for rows in batches:
        assert list(Counter(examples[row].label for row in set(rows)).values()) == [4, 4, 4]
    assert batches == epoch(Retrieval(), examples, 12) != epoch(Retrieval(), examples, 12, "1")


def test_label_smoothing_equals_its_equation():
    model = fgblocks.build_head("classifier", (6,), num_classes=3).double().eval()
    x, labels = 9 * torch.randn(5, 6).double(), torch.tensor([0, 1, 2, 0, 1])
    loss = Classification(label_smoothing=0.2).objective(model, [])(x, labels).loss
    assert_equal_to(loss, cross_entropy(model(x), labels, label_smoothing=0.2))


def test_the_temperature_undoes_overconfidence_and_does_not_run_away():
    scores = 2 * torch.randn(4000, 5).double()
    labels = torch.multinomial(scores.softmax(1), 1)[:, 0]
    assert fit_temperature(3 * scores, labels) == pytest.approx(3, rel=0.06)
    perfect = torch.eye(2).double().repeat(9, 1)
    confidence = (perfect / fit_temperature(perfect, perfect.argmax(1))).softmax(1).max()
    assert confidence.item() == pytest.approx(1 - 1 / 20 / 2, abs=1e-3)


def test_95_of_100_held_out_photos_pass_the_novelty_threshold():
    model = fgblocks.build_head("classifier", (6,), class_names=["a", "b"]).eval()
    x = torch.randn(100, 6)
    examples = labelled(["ab"[label] for label in model(x).argmax(1)])
    Classification().set_confidence(model, model(x).detach(), examples)
    assert model.recipe.temperature < 1
    assert (-model(x).amax(1) <= model.recipe.novelty_threshold).sum() == 95
