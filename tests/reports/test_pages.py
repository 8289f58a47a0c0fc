import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fgblocks.data.examples import Example
from fgblocks.reports import galleries, matches
from fgblocks.reports.charts import Axis
from fgblocks.reports.pages import (
    write_predictions_page,
    write_ranking_page,
    write_score_page,
    write_search_page,
)
from fgblocks.reports.thumbnails import Thumbnail, thumbnail
from fgblocks.tasks.classification import Classification
from fgblocks.tasks.multilabel import Multilabel
from fgblocks.tasks.score import Score
from tests.helpers import accuracy, recall_by_label
from tests.photos import write_clip
from tests.reports.page import HOSTILE, LONG, Page


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def result(query, *found):
    hits = [{"path": str(e.path), "score": 0.5, **more} for e, more in found]
    return {"query": str(query.path), "matches": hits}


def test_a_classifiers_page_shows_its_worst_first(classified, out):
    write_score_page(out, "Title", "Caption", classified)
    page = Page(out)
    assert "Top-1 50.0% 95% interval 18.8 to 81.2 · 3 of 6 right" in page.text
    assert "Balanced accuracy 55.6%" in page.text
    # Each pair's mistakes, surest first, and then the surest photo of the other class.
    assert page.levels("Most confused pairs") == [160, 120, 40, 80, 200]
    assert f"{HOSTILE} taken for cat 2×" in page.words["Most confused pairs"]
    assert page.levels("Most confident mistakes") == [160, 80, 120]
    assert f"Labelled {HOSTILE} Taken for (95%) cat" in page.words["Most confident mistakes"]
    table = f"{HOSTILE} 0% 0% 2 cat 67% 50% 3 {LONG} 100% 50% 1"
    assert page.words["Classes, weakest first"].endswith(table)
    assert "left out" not in page.text


def test_a_classifier_without_mistakes_has_a_page(grey, out):
    score = accuracy(torch.eye(2), [grey(0, "a"), grey(90, "b")], ["a", "b"])
    write_score_page(out, "", "", score)
    assert list(Page(out).words) == [
        "",
        "No mistakes",
        "Confusion matrix",
        "Reliability of the probabilities",
        "Classes, weakest first",
    ]


def test_the_matrix_has_true_classes_as_rows(classified, out):
    write_score_page(out, "", "", classified)
    assert Page(out).rows["Confusion matrix"][1:] == [
        ["cat", "2", "", "1"],
        [HOSTILE, "2", "", ""],
        [LONG, "", "", "1"],
    ]


def test_a_matrix_of_many_classes_keeps_the_most_confused_and_every_photo(grey, out, monkeypatch):
    monkeypatch.setattr(galleries, "MATRIX_CLASSES", 2)
    pairs = ["aa", "aa", "aa", "ab", "db", "db", "dc", "dd", "bb"]
    guesses = torch.eye(4)[["abcd".index(guess) for _, guess in pairs]]
    write_score_page(out, "", "", accuracy(guesses, [grey(0, a) for a, _ in pairs], list("abcd")))
    assert Page(out).rows["Confusion matrix"] == [
        ["", "b", "d", "All others"],
        ["b", "1", "", ""],
        ["d", "2", "1", "1"],
    ]


def test_reliability_and_answers_with_a_taxonomy(grey, out):
    names, kinds = ["a", "b", "c"], {"a": ["ab"], "b": ["ab"], "c": ["c"]}
    task = Classification().changed(names=names, _kinds={"levels": [HOSTILE], "kinds": kinds})
    chances = torch.tensor([[0.95, 0.04, 0.01], *[[0.55, 0.44, 0.01]] * 3])
    examples = [grey(0, label, group=group) for label, group in zip("aabc", "xxyz", strict=True)]
    write_score_page(out, "", "Caption", task.score(chances.log(), examples), ["Seen before."])
    page = Page(out)
    dots = [(c["cx"], c["cy"]) for c in page.attributes("circle") if "class" in c]
    assert dots == [("55.0%", "66.67%"), ("95.0%", "0.0%")]
    assert "Abstaining alone, at 0.9: 25.0% answered, 100.0% of them right" in page.text
    assert "With the taxonomy, at 0.9: 100.0% answered, 75.0% of them right" in page.text
    assert f"Top-1 by {HOSTILE} 75.0%" in page.text
    assert "counting 3 groups" in page.text
    assert '<p class="note">Seen before.</p>' in out.read_text("utf-8")


def test_several_labels_show_what_was_missed_and_added(grey, out):
    examples = [grey(0, "a"), grey(50, "a;b"), grey(100, "b")]
    chances = torch.tensor([[0.9, 0.1], [0.8, 0.4], [0.95, 0.2]])
    score = Multilabel().changed(names=["a", "b"]).score(chances.logit(), examples)
    write_score_page(out, "", "", score)
    page = Page(out)
    assert page.levels("Worst mistakes") == [100, 50]
    assert "Labelled b Missed b (20%) Wrongly added a (95%)" in page.text
    assert page.rows["Labels, weakest first"][1:] == [
        ["a", "58%", "80%", "100%", "67%", "2"],
        ["b", "100%", "0%", "0%", "0%", "2"],
    ]
    assert "mAP 79.2%" in page.text


def test_an_error_is_no_percentage_and_may_lack_an_interval(grey, records, out):
    examples = [grey(level, "3.5", group="one") for level in (0, 50, 100)]
    score = Score("mae", examples, torch.tensor([100.0, 400.0, 250.0]))
    ranking = [record | {"mae": 250.0, "interval": None} for record in records]
    write_ranking_page(out, "", "", "mae", ranking, score)
    page = Page(out)
    assert "MAE (lower is better) 250 3 photos" in page.text
    assert "Lower and further left is better" in page.text
    assert (
        "%" not in page.words["The best model, on the test photos"] + page.words["MAE against cost"]
    )
    assert page.levels("Largest losses") == [50, 100, 0]


def test_predictions_put_the_unknown_and_the_least_sure_first(grey, out):
    names, kinds = ["a", HOSTILE, "c"], {"a": ["ab"], HOSTILE: ["ab"], "c": ["c"]}
    task = Classification().changed(
        names=names,
        _kinds={"levels": ["kind"], "kinds": kinds},
        min_probability=0.9,
        novelty_threshold=2,
    )
    chances = torch.tensor(
        [[0.95, 0.04, 0.01], [0.3, 0.65, 0.05], [0.2, 0.3, 0.5], [0.1, 0.03, 0.01]]
    )
    write_predictions_page(
        out, "", [grey(50 * n) for n in range(4)], task.predictions(chances.log())
    )
    page = Page(out)
    assert page.levels("Unknown") == [150]
    assert page.levels("Predictions") == [100, 50, 0]
    assert "Likeliest (50%) c Answer Not sure" in page.text
    assert f"Likeliest (65%) {HOSTILE} Answer ab" in page.text
    assert page.rows["Photos by label"] == [["c", "1"], [HOSTILE, "1"], ["a", "1"]]


def test_predictions_of_several_labels_and_of_a_plugin(grey, out):
    in_memory = Example(Path("photo 1"), item=lambda: Image.new("L", (80, 60), 50))
    examples, chances = [grey(0), in_memory], torch.tensor([[0.9, 0.1], [0.99, 0.6]])
    predictions = Multilabel().changed(names=["a", "b"]).predictions(chances.logit(), top=2)
    write_predictions_page(out, "", examples, predictions)
    assert Page(out).levels("Predictions") == [50, 0]
    assert "Likely labels a (99%), b (60%)" in Page(out).text

    write_predictions_page(out, "", examples, [{"path": "x", "age": 31.4159}] * 2)
    assert Page(out).words["Predictions"].startswith("2 age 31.42")


def test_queries_that_fail_come_first_and_marks_are_words(located, out):
    write_score_page(out, "", "", located)
    page = Page(out)
    assert list(page.words) == ["", "Queries that fail", "Queries that succeed"]
    assert page.levels("Queries that fail") == [150, 10, 20, 0, 200, 20, 10, 0]
    assert page.levels("Queries that succeed") == [100, 0, 10, 20]
    failed = page.words["Queries that fail"]
    assert "First right at rank 2 Query ✗ Wrong 0.980 2.0 km away ✓ Right 0.697 0 m away" in failed
    assert "Nothing in the database is right" in failed
    assert located.notes[0] in page.text


def test_matches_of_a_retrieval_show_their_labels(grey, out):
    examples = [grey(0, "a"), grey(50, "b"), grey(100, "a")]
    write_score_page(out, "", "", recall_by_label(torch.tensor([[0.0], [1], [3]]), examples))
    assert "Query a ✗ Wrong" in Page(out).words["Queries that fail"]
    assert "MAP@R 0.0%" in Page(out).text


def test_a_search_is_marked_only_where_the_truth_is_known(grey, out):
    a, b, c, gone = grey(0), grey(50), grey(100), Example(Path("gone.jpg"))
    write_search_page(out, "", [result(a, (b, {}), (gone, {})), result(c, *[(a, {})] * 12)])
    page = Page(out)
    assert page.levels("Queries") == [0, 50, 100, *[0] * 10]
    assert "Cannot be read Match 2 0.500 gone.jpg" in page.text
    assert "2 more matches are left out" in page.text
    assert "Wrong" not in page.text

    write_search_page(out, "", [result(a, (b, {"right": True})), result(c, (b, {"right": False}))])
    assert Page(out).levels("Queries that fail") == [100, 50]


def test_a_ranking_has_intervals_costs_and_curves(records, classified, out):
    write_ranking_page(out, "", "", "top1", records, classified)
    page = Page(out)
    assert "10.0 ms · 1.00 GFLOPs · 1,000 values · 11.20 M parameters · p = 0.031" in page.text
    assert "55.0% 50.0 to 60.0" in page.text
    marks = [(float(c["cx"][:-1]), float(c["cy"][:-1])) for c in page.attributes("circle")]
    assert marks[:2] == [(16.67, 87.5), (83.33, 25)]  # on axes of 5 to 35 ms, and 90 to 50%
    assert [line["points"] for line in page.attributes("polyline")[:2]] == [
        "0.0,0.0 100.0,100.0 "
    ] * 2
    assert f"{HOSTILE} cat 17" in page.words["What each model confuses"]
    assert page.levels("Most confident mistakes") == [160, 80, 120]


def test_a_ranking_of_one_untrained_model_has_no_empty_sections(records, out):
    record = {**records[0], "loss": [], "recall@1": 75.0, "p_value": None}
    write_ranking_page(out, "", "", "recall@1", [record])
    assert list(Page(out).words) == ["", "Recall@1 of each model"]
    write_ranking_page(out, "", "", "recall@1", [{**record, "validation_recall@1": [3.0]}])
    assert "Validation score" in Page(out).words["Training"]
    write_ranking_page(out, "", "", "top1", [])
    assert list(Page(out).words) == [""]


@pytest.mark.parametrize("costs", [[0, 0], [5, 5], [0, 900], [0.01, 0.02], [3, 40], [1, 1e7]])
def test_every_cost_lies_on_its_axis(costs):
    axis = Axis.for_costs(costs)
    assert len(axis.ticks) >= 2
    assert all(0 <= axis.at(value) <= 100 for value in (*costs, *axis.ticks))


def test_names_stay_text_and_nothing_is_fetched(records, classified, out):
    write_ranking_page(out, HOSTILE, HOSTILE, "top1", records, classified)
    page = Page(out)
    assert page.attributes("script") == page.attributes("link") == page.attributes("a") == []
    assert not [name for _, attributes in page.tags for name in attributes if name.startswith("on")]
    assert all(image["src"].startswith("data:image/jpeg") for image in page.attributes("img"))
    assert page.attributes("img")[0]["title"] == classified.examples[4].path.name
    assert page.words[""].count(HOSTILE) == 3  # the title twice, and the caption


def test_a_name_that_is_not_utf8_is_spelled_out(out):
    gone = Example(Path("caf\udce9\x1b.jpg"))
    write_search_page(out, "\ud800", [result(gone)])
    assert r"caf\udce9\x1b.jpg" in Page(out).text


def test_a_full_disk_keeps_the_earlier_page(out, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    out.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"report\.html: No space"):
        write_search_page(out, "", [])
    assert [(file, file.read_text()) for file in out.parent.iterdir()] == [(out, "earlier")]


def test_sets_and_clips_show_a_member_or_a_frame(grey, tmp_path):
    members = grey(30).path, grey(90).path
    expected = thumbnail(Example(members[0])).address
    assert (
        thumbnail(Example(Path("a set"), members=tuple(map(Example, members)))).address == expected
    )
    assert thumbnail(Example(tmp_path)).address == expected
    write_clip(tmp_path / "clip.mp4", 3, colour=(200, 200, 200))
    write_search_page(tmp_path / "page", "", [result(Example(tmp_path / "clip.mp4"))])
    assert Page(tmp_path / "page").levels("Queries") == [100]  # noise from 0 to 200


def test_large_pages_stay_small_and_say_what_they_leave_out(records, tmp_path, out, monkeypatch):
    """Noise makes the largest thumbnails. One of each size stands in for all, to be quick."""
    noise = np.random.default_rng(0).integers(0, 2, (216, 288, 3), "uint8") * 255
    Image.fromarray(noise).save(tmp_path / "noise.png")
    for module, side in ((galleries, 288), (matches, matches.SIDE)):
        address = thumbnail(Example(tmp_path / "noise.png"), side).address
        monkeypatch.setattr(
            module, "thumbnail", lambda e, side=0, address=address: Thumbnail(str(e.path), address)
        )
    names = [f"{LONG}{n}" for n in range(1000)]
    examples = [Example(Path(names[n % 1000], f"{n}.jpg"), names[n % 1000]) for n in range(5000)]
    score = accuracy(torch.eye(1000).roll(1, 1).repeat(5, 1), examples, names)
    write_ranking_page(out, "", "", "top1", records, score)
    page = Page(out)
    assert out.stat().st_size < 20e6
    assert all(f"Showing {n};" in page.text for n in ("8 of 1,000", "36 of 5,000"))
    assert page.words["Classes, weakest first"].count(LONG) == 1000
    assert "the 30 most confused of 1,000 classes" in page.words["Confusion matrix"]

    guesses = [
        {"label": e.label, "probability": 0.5, "unknown": n < 500} for n, e in enumerate(examples)
    ]
    write_predictions_page(out, "", examples, guesses)
    assert out.stat().st_size < 20e6
    assert all(f"Showing {n};" in Page(out).text for n in ("96 of 500", "192 of 4,500"))

    found = [result(e, *[(e, {"right": n % 2 == 0})] * 10) for n, e in enumerate(examples)]
    write_search_page(out, "", found)
    page = Page(out)
    assert out.stat().st_size < 20e6
    for heading in ("Queries that fail", "Queries that succeed"):
        assert f"Showing {len(page.pictures[heading]) // 11} of 2,500;" in page.words[heading]
        assert page.pictures[heading]
