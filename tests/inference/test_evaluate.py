import shutil

import pytest
import torch

import fgblocks
from fgblocks.backbones.backbone import Backbone
from tests.helpers import run
from tests.inference.models import HOSTILE, STEM, embedded, fitted, read_csv, run_json
from tests.photos import write_clips, write_rows, write_sets


def test_a_classifier_gets_figures_a_table_and_a_page(classifier, data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "test/blue/0.jpg").rename(data / "test" / HOSTILE / "blue.jpg")
    files = ["--csv", tmp_path / "a/e.csv", "--report", tmp_path / "e.html"]
    figures, printed = run_json(tmp_path, "evaluate", classifier, "--data", data, *files)
    assert [figures[key] for key in ("task", "split", "photos")] == ["classify", "test", 12]
    assert (figures["top1"], figures["top5"]) == pytest.approx((1100 / 12, 100))
    assert figures["balanced_accuracy"] == (75 + 300) / 4
    assert figures["per_class"][HOSTILE] == {"precision": 100, "recall": 75, "photos": 4}
    assert "Task: classify" in printed
    assert "the test split" in printed
    assert "top1: 91.67\ninterval: 64.61 to 98.51" in printed
    rows = read_csv(tmp_path / "a/e.csv")
    wrong = [(row["label"], row["predicted"]) for row in rows if row["right"] == "false"]
    assert (len(rows), wrong) == (12, [(f"'{HOSTILE}", "blue")])
    assert "&lt;img src=x&gt;" in (tmp_path / "e.html").read_text()


def test_a_class_that_was_rare_in_training_is_pointed_out(classifier, data, tmp_path):
    rows = [(path, "blue", "train") for path in sorted(data.glob("train/blue/*"))]
    rows += [(data / "train/green/0.jpg", "green", "train")]
    rows += [(data / "test/blue/0.jpg", "blue", "val"), (data / "test/blue/1.jpg", "green", "val")]
    write_rows(tmp_path / "t.csv", [("file", "species", "split"), *rows])
    columns = ["--column", "path=file", "--column", "label=species"]
    printed = run("evaluate", classifier, "--data", tmp_path / "t.csv", *columns)
    assert "split: val" in printed
    assert "rare classes do much worse than the whole: 0.0%" in printed


def test_a_box_is_scored_by_its_overlap(photos, tmp_path):
    model = fitted(f"{STEM}+avg+box", photos, tmp_path / "m")
    with_boxes, _ = run_json(tmp_path, "evaluate", model, "--data", photos / "images.csv")
    assert 0 < with_boxes["box_overlap"] < 1
    assert "box_overlap" not in run("evaluate", model, "--data", photos)


def test_descriptors_are_scored_by_recall(photos, places, tmp_path):
    fgblocks.build_model(f"{STEM}+netvlad(clusters=2)", input_size=48).save_pretrained(tmp_path)
    table = places / "images.csv"
    assert "recall@1: 100.00" in run("evaluate", tmp_path, "--data", photos)
    assert "query\nphotos: 10\nrecall@1: 100.00" in run("evaluate", tmp_path, "--data", table)
    printed = run("evaluate", tmp_path, "--data", table, "--radius", 1)
    assert "recall@10: 0.00" in printed
    assert "10 of 10 queries have no positive" in printed
    assert "of the database is within" in run(
        "evaluate", tmp_path, "--data", table, "--radius", 900
    )
    assert "no class scores" in run("predict", tmp_path, photos, status=1)
    classify = ["--data", photos, "--task", "classify"]
    assert "no class scores" in run("evaluate", tmp_path, *classify, status=1)


def test_folders_of_places_score_as_their_table(embedder, places, tmp_path):
    rows = [["path", "role", "easting", "northing"]]
    for row in read_csv(places / "images.csv"):
        is_query = row["role"] == "query"
        east = int(row["easting"]) + 100 * (is_query and row["path"] < "4")  # four are misplaced
        path = f"{'queries' if is_query else 'database'}/@{east}@{row['northing']}@.png"
        (tmp_path / "city" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(places / row["path"], tmp_path / "city" / path.replace("@.", f"@{len(rows)}@."))
        rows.append([places / row["path"], row["role"], east, row["northing"]])
    write_rows(tmp_path / "t.csv", rows)
    options = ["--csv", tmp_path / "q.csv", "--report", tmp_path / "q.html"]
    folders, _ = run_json(tmp_path, "evaluate", embedder, "--data", tmp_path / "city", *options)
    table, _ = run_json(tmp_path, "evaluate", embedder, "--data", tmp_path / "t.csv")
    assert folders == table
    assert table["recall@1"] == 60
    assert [row["right"] for row in read_csv(tmp_path / "q.csv")].count("false") == 4


@pytest.mark.parametrize(("tolerance", "recall"), [(0, 0), (1, 75), (3, 100)])
def test_sequences_are_scored_within_a_tolerance(embedder, places, tmp_path, tolerance, recall):
    for role, view, shift in (("database", 0, 0), ("queries", 2, 1)):
        (tmp_path / "s" / role).mkdir(parents=True)
        for frame in range(4):
            source = places / f"{(frame + shift) % 4}-{view}.png"
            shutil.copy(source, tmp_path / "s" / role / f"{frame}.png")
    printed = run("evaluate", embedder, "--data", tmp_path / "s", "--tolerance", tolerance)
    assert f"recall@1: {recall}.00" in printed


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_queries_search_only_the_database(request, kind, data, tmp_path):
    # The blue queries would find each other, but the database calls its blue photos green.
    rows = [(path, "blue", "query") for path in data.glob("test/blue/*")]
    rows += [(path, "green", "database") for path in data.glob("train/blue/*")]
    rows += [(data / "train/yellow/0.jpg", "blue", "database")]
    write_rows(tmp_path / "t.csv", [("path", "label", "role"), *rows])
    model = request.getfixturevalue(kind)
    figures, _ = run_json(tmp_path, "evaluate", model, "--data", tmp_path / "t.csv")
    assert [figures[key] for key in ("photos", "recall@5", "recall@10", "map@r")] == [3, 0, 100, 0]


def test_rank_adds_recall_to_a_classifier(classifier, data, tmp_path):
    figures, _ = run_json(tmp_path, "evaluate", classifier, "--data", data, "--rank", 5)
    assert [figures[key] for key in ("top1", "recall@5", "map@r")] == [100, 100, 100]
    assert "recall@1" not in figures


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_new_classes_are_scored_by_recall(request, kind, places, tmp_path):
    model, paths = request.getfixturevalue(kind), sorted(places.glob("*.png"))
    labels = torch.randint(3, (len(paths),))
    write_rows(tmp_path / "t.csv", [("path", "label"), *zip(paths, labels.tolist(), strict=True)])
    figures, printed = run_json(tmp_path, "evaluate", model, "--data", tmp_path / "t.csv")
    rows = embedded(model, paths)
    if kind == "classifier":
        rows = torch.nn.functional.normalize(rows)
        assert "does not know 3 of the 3 classes" in printed
    order = torch.cdist(rows, rows).argsort(1)[:, 1:6]
    expected = 100 * (labels[order] == labels[:, None]).any(1).double().mean().item()
    assert (figures["split"], figures["recall@5"]) == ("all", pytest.approx(expected))


def test_a_few_new_classes_are_named_and_may_be_searched(classifier, data, tmp_path):
    test = shutil.copytree(data / "test", tmp_path / "photos")
    (test / "blue").rename(test / "bleu")
    assert "as an open set: bleu" in run("evaluate", classifier, "--data", test)
    for flags in (("--task", "retrieval"), ("--rank", 1)):
        assert "photos: 12\nrecall@1: 100.00" in run("evaluate", classifier, "--data", test, *flags)


@pytest.mark.parametrize("write", [write_sets, write_clips])
def test_sets_and_clips_score_alike_whole_and_by_chunks(write, tmp_path):
    if write is write_clips:
        pytest.importorskip("av")
    data = write(tmp_path / "data", train=2, test=1)
    model = fitted(f"each({STEM})+actionvlad(clusters=2)", data, tmp_path / "m")
    assert "photos: 4\ntop1: 100.00" in run("evaluate", model, "--data", data)
    whole, chunked = (
        run_json(tmp_path, "predict", model, data / "train", "--batch-size", size)[0]
        for size in (64, 2)
    )
    assert len(whole) == 8
    assert [r["novelty"] for r in chunked] == pytest.approx([r["novelty"] for r in whole], abs=1e-3)
    found = fgblocks.search(model, data / "train", data / "test/blue", top=2)
    assert ["blue" in match["path"] for match in found[0]["matches"]] == [True, True]


def test_labels_beside_positions_need_a_task(embedder, places, tmp_path):
    rows = [[*row.values(), "street"] for row in read_csv(places / "images.csv")]
    rows = [[places / path, *rest] for path, *rest in rows]
    write_rows(tmp_path / "both.csv", [["path", "role", "easting", "northing", "label"], *rows])
    command = ["evaluate", embedder, "--data", tmp_path / "both.csv"]
    assert "both labels and positions; pass --task" in run(*command, status=1)
    assert "Task: places" in run(*command, "--task", "places")


@pytest.mark.parametrize("pool", ["gem", "actionvlad(clusters=2)"])
def test_a_long_set_meets_the_backbone_a_batch_at_a_time(pool, tmp_path, monkeypatch):
    data = write_sets(tmp_path / "data", train=3, test=1) / "train"
    model = fitted(f"each({STEM})+{pool}", data.parent, tmp_path / "m")
    whole, sizes, forward = fgblocks.embed(model, data), [], Backbone.forward
    loaded = fgblocks.load_model(model)
    monkeypatch.setattr(Backbone, "forward", lambda b, x: sizes.append(len(x)) or forward(b, x))
    assert fgblocks.embed(loaded, data, batch_size=2) == pytest.approx(whole, abs=1e-4)
    assert (max(sizes), sum(sizes)) == (2, 4 * (2 + 3 + 4))
