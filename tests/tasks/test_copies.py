"""Scored photos that copy training photos: every task leaves them out of its score."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fgblocks
from fgblocks.data.examples import Example, Examples
from fgblocks.tasks import splitting
from fgblocks.tasks.classification import Classification
from tests.helpers import TINY
from tests.inference.models import read_csv
from tests.photos import write_rows

SPEC = f"{TINY}(stage=layer1)+gem"
SMALL = {"pretrained": False, "input_size": 32, "precision": "no"}
TRAIN, NEW, COPIES = range(24), range(24, 36), range(100, 116)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Textures with arbitrary labels. Number 100 + n is the mirror image of number n."""
    folder = tmp_path_factory.mktemp("copies")
    for number in (*TRAIN, *NEW, *COPIES):
        cells = np.random.default_rng(number % 100).integers(0, 255, (8, 8, 3), "uint8")
        image = Image.fromarray(cells).resize((48, 48))
        (ImageOps.mirror(image) if number in COPIES else image).save(folder / f"{number}.png")
    return folder


def table(folder, **splits):
    rows = [[f"{n}.png", "abcd"[n % 4], name] for name, own in splits.items() for n in own]
    path = folder / f"{'-'.join(f'{name}{len(own)}' for name, own in splits.items())}.csv"
    write_rows(path, [["path", "label", "split"], *rows])
    return path


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_every_figure_is_that_of_the_new_photos(folder, tmp_path, task):
    mixed = table(folder, train=TRAIN, test=[*COPIES, *NEW])
    fitted = fgblocks.fit(SPEC, mixed, tmp_path / "m", task=task, **SMALL)
    clean = fgblocks.evaluate(fitted.model, table(folder, train=TRAIN, test=NEW))
    scored = fgblocks.evaluate(fitted.model, mixed, csv=tmp_path / "e.csv")
    whole = fgblocks.evaluate(fitted.model, table(folder, test=[*COPIES, *NEW]))
    measure = fitted.score.measure
    assert whole[measure] > clean[measure]
    for figures in (fitted.test, scored):
        for key in (measure, "interval", "photos"):
            assert figures[key] == pytest.approx(clean[key])
        assert figures["without_duplicates"] == {"photos": 12, measure: figures[measure]}
        assert figures["with_duplicates"] == pytest.approx({"photos": 28, measure: whole[measure]})
    assert f"{clean[measure]:.1f} (95%" in (tmp_path / "m/README.md").read_text().split("Test")[1]
    marks = {Path(row["path"]).stem: row["duplicate"] for row in read_csv(tmp_path / "e.csv")}
    assert marks == {str(n): str(n in COPIES).lower() for n in (*COPIES, *NEW)}


def test_a_copy_asks_no_query_but_can_be_found(folder, tmp_path):
    model = fgblocks.build_model(SPEC, input_size=32)
    mixed = table(folder, train=TRAIN, test=[*COPIES, *NEW])
    figures = fgblocks.evaluate(model, mixed, csv=tmp_path / "e.csv")
    rows = read_csv(tmp_path / "e.csv")
    right = [row["right"] == "true" for row in rows if int(Path(row["path"]).stem) in NEW]
    assert (len(rows), figures["photos"], figures["database"]) == (28, 12, 28)
    assert figures["recall@1"] == pytest.approx(100 * np.mean(right))


def test_a_score_of_nothing_but_copies_says_so(folder):
    fitted = fgblocks.fit(SPEC, table(folder, train=TRAIN, test=COPIES), **SMALL)
    assert fitted.test["without_duplicates"] == {"photos": 0, "top1": None}
    assert "16 photos, all of them copies" in str(fitted.score)


def rows(count, **fields):
    return [Example(Path(str(n)), "ab"[n % 2], **fields) for n in range(count)]


def copies_of(examples, **fields):
    return [replace(e, path=Path(f"copy{e.path}"), copy_of=e.path, **fields) for e in examples]


def test_a_copy_shares_the_fold_of_its_original_unless_that_was_trained_on():
    originals = rows(20)
    folds = Classification().folds([*originals, *copies_of(originals)])
    assert [len(fold) for fold in folds] == [8] * 5
    assert all({row + 20 for row in fold[:4].tolist()} == set(fold[4:].tolist()) for fold in folds)
    trained = [*rows(10, trained_on=True), *originals[10:], *copies_of(originals[:10])]
    assert sorted(torch.cat(Classification().folds(trained)).tolist()) == list(range(10, 20))


def test_copies_choose_no_temperature_or_threshold():
    task, new, found = Classification().changed(names=["a", "b"]), rows(20), []
    outputs = torch.cat([torch.randn(20, 2), 9 * torch.eye(2).repeat(10, 1)])
    for examples in (new, [*new, *copies_of(new)]):
        model = fgblocks.build_model(SPEC, input_size=32, num_classes=2)
        task.set_confidence(model, outputs[: len(examples)], examples)
        found.append((model.config.temperature, model.config.novelty_threshold))
    assert found[0] == found[1]


def test_a_val_split_of_copies_gives_way_to_held_out_photos():
    train = rows(20, split="train")
    examples = Examples([*train, *copies_of(train, split="val")])
    parts = splitting.split(Classification(), examples, needs_test=False, val_share=0.2)
    assert len(parts) == 20
    assert [example.copy_of for example in parts.split("val")] == [None] * 4


def test_one_copy_is_told_in_the_singular(folder):
    fitted = fgblocks.fit(SPEC, table(folder, train=TRAIN, test=[COPIES[0], *NEW]), **SMALL)
    (note,) = fitted.score.notes
    assert note.startswith("1 of the 13 photos repeats") and "leaves it out. With it," in note
