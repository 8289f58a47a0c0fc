import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import fgblocks
from fgblocks.backbones.backbone import Backbone
from fgblocks.data import patches
from fgblocks.tasks import reranking
from tests.helpers import TINY, run
from tests.inference.models import STEM, inputs, read_csv, run_json
from tests.photos import write_rows, write_sets

VIT = "test_vit"


def built(spec, **options):
    torch.manual_seed(0)
    return fgblocks.build_model(spec, pretrained=False, input_size=(64, 96), **options).eval()


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """Unrelated photos, so that descriptors and patches rank them differently."""
    root, rng = tmp_path_factory.mktemp("street"), np.random.default_rng(0)
    rows = [["path", "role", "label", "camera"]]
    for role, count in (("query", 4), ("database", 12)):
        (root / role).mkdir()
        for n in range(count):
            pixels = rng.integers(0, 255, (8, 12, 3), "uint8").repeat(8, 0).repeat(8, 1)
            Image.fromarray(pixels).save(root / role / f"{n:02}.png")
            rows.append([f"{role}/{n:02}.png", role, "ab"[n % 2], n % 3])
    write_rows(root / "cameras.csv", rows)
    write_rows(root / "images.csv", [row[:3] for row in rows])
    return root


@torch.no_grad()
def literal(model, read_map, street, count, sampled=slice(None), ignored=lambda query, row: False):
    """Each query's whole ranking, as (path, score), with its first `count` ordered again."""
    paths = [sorted(street.glob(f"{role}/*")) for role in ("query", "database")]
    x = [inputs(model, own) for own in paths]
    here, there = (model.embed(own).double().numpy() for own in x)
    maps = [read_map(model, own).flatten(2).mT.double().numpy() for own in x]
    points = np.concatenate(maps[1][sampled])
    directions = np.linalg.svd(points - points.mean(0), full_matrices=False)[2][:64]
    reduced = [(own - points.mean(0)) @ directions.T for own in maps]
    asked, held = (own / np.linalg.norm(own, axis=2, keepdims=True) for own in reduced)

    def lead(a, b, rivals):
        table, usual = a @ b.T, np.mean([(a @ rival.T).max(1) for rival in rivals], 0)
        mutual = [i for i, row in enumerate(table) if table[:, row.argmax()].argmax() == i]
        return sum(max(0, table[i].max() - usual[i]) for i in mutual)

    rankings = []
    for query, (vector, own) in enumerate(zip(here, asked, strict=True)):
        scores = 1 - ((there - vector) ** 2).sum(1) / 2
        order = [row for row in np.argsort(-scores) if not ignored(query, row)]
        first = order[:count]
        leads = np.array([lead(own, held[row], held[first]) for row in first])
        gains = 2 * max(scores[first].std(ddof=1), 1e-3) * (leads - leads.min()) / leads.std(ddof=1)
        firsts = sorted(zip(scores[first] + gains, first, strict=True), reverse=True)
        ranking = [*firsts, *((scores[row], row) for row in order[count:])]
        rankings.append([(str(paths[1][row]), score) for score, row in ranking])
    return rankings


def assert_ranks_as(results, rankings):
    for result, ranking in zip(results, rankings, strict=True):
        paths, scores = zip(*ranking[: len(result["matches"])], strict=True)
        assert tuple(match["path"] for match in result["matches"]) == paths
        # The patches' half precision is scaled by the spread of the descriptors' scores.
        close = pytest.approx(scores, abs=5e-3 * max(1, np.std(scores)))
        assert [match["score"] for match in result["matches"]] == close


def own_map(model, x):
    return model.forward_features(x)


def tokens(model, x):
    return next(model.backbones())[1].net.forward_features(x)[:, 1:].mT


def last_tap(model, x):
    return model.forward_features(x)["tap@layer3"]


def before_the_pool(model, x):
    return next(model.backbones())[1].net.forward_features(x)


@pytest.mark.parametrize(
    ("spec", "read_map"),
    [
        (f"{TINY}(stage=layer3)+avg", own_map),
        (f"{VIT}+cls", tokens),
        (f"{TINY}+pooled", before_the_pool),
        (f"{TINY}+concat(tap(stage=layer2)+avg,tap(stage=layer3)+avg)", last_tap),
    ],
)
def test_the_order_is_that_of_the_literal_form(street, monkeypatch, spec, read_map):
    monkeypatch.setattr(reranking, "HELD", 1200)
    model, table = built(spec), street / "images.csv"
    results = fgblocks.search(model, table, top=9, rerank=6, batch_size=5)
    assert_ranks_as(results, literal(model, read_map, street, 6))
    plain = fgblocks.search(model, table, top=9)
    paths = [[m["path"] for one in own for m in one["matches"]] for own in (results, plain)]
    assert paths[0] != paths[1]


def test_each_photo_runs_once_and_the_pca_sees_only_the_database(street, tmp_path, monkeypatch):
    model, seen, forward = built(f"{TINY}(stage=layer3)+avg"), [], Backbone.forward
    expected = literal(model, own_map, street, 99, slice(None, None, 3))
    monkeypatch.setattr(patches, "PCA_PHOTOS", 4)
    monkeypatch.setattr(Backbone, "forward", lambda *x: seen.append(len(x[1])) or forward(*x))
    assert_ranks_as(fgblocks.search(model, street / "images.csv", top=2, rerank=99), expected)
    figures = fgblocks.evaluate(model, street / "images.csv", rerank=99, csv=tmp_path / "e.csv")
    assert sum(seen) == 2 * 16
    firsts = [
        {"matches": [{"path": row["match"], "score": float(row["score"])}]}
        for row in read_csv(tmp_path / "e.csv")
    ]
    assert_ranks_as(firsts, expected)
    right = [int(Path(ranking[0][0]).stem) % 2 == n % 2 for n, ranking in enumerate(expected)]
    assert figures["recall@1"] == pytest.approx(100 * np.mean(right))


@pytest.mark.parametrize("count", [3, 99])
def test_ignored_matches_are_not_ordered_again(street, tmp_path, count):
    model = built(f"{TINY}(stage=layer3)+avg")
    fgblocks.evaluate(model, street / "cameras.csv", rerank=count, csv=tmp_path / "e.csv")
    rankings = literal(model, own_map, street, count, ignored=lambda query, row: row % 6 == query)
    assert [row["match"] for row in read_csv(tmp_path / "e.csv")] == [r[0][0] for r in rankings]


def test_patches_that_every_photo_has_do_not_decide():
    sky, door, other = torch.eye(64)[:8], torch.eye(64)[8:9], torch.eye(64)[9:]
    hazy = torch.nn.functional.normalize(sky + 0.5 * other[:8])
    photos = [torch.cat([sky, other[n, None]]) for n in range(9, 18)] + [
        torch.cat([hazy, door * 0.7])
    ]
    photos = torch.stack([torch.cat([sky, door]), *photos])[:, None]
    reranker = reranking.Reranker(10, photos[:1], photos[1:], Mock(**{"runtime.device": "cpu"}))
    rows, scores = torch.arange(10), torch.ones(10)
    reranker.reorder(0, rows, scores)
    assert rows[0] == 9  # Its cosines sum to 7.9, and the others' to 8.


def test_stored_patches_take_the_place_of_the_photos(street, tmp_path):
    model, npy = built(f"{TINY}(stage=layer3)+avg"), tmp_path / "d.npy"
    model.save_pretrained(saved := tmp_path / "model")
    street = shutil.copytree(street, tmp_path / "street")
    expected = literal(model, own_map, street, 6)
    run("embed", saved, street / "database", "--out", npy, "--local")
    stored = np.load(tmp_path / "d.patches.npy")
    assert (stored.shape, stored.dtype) == ((12, 4, 6, 64), np.half)
    shutil.rmtree(street / "database")
    arguments = ["search", saved, "--database", npy, street / "query", "--rerank", 6]
    assert_ranks_as(run_json(tmp_path, *arguments, "--report", tmp_path / "s.html")[0], expected)

    np.save(tmp_path / "d.patches.npy", stored[::-1])
    assert "embed --local" in run(*arguments, status=1)
    again = ["embed", saved, street / "query", "--out", npy]
    assert "d.patches.npy would be replaced" in run(*again, "--local", status=1)
    run(*again)
    assert (tmp_path / "d.patches.npy").exists()  # It is the user's now.
    assert not (tmp_path / "d.pca.npy").exists()
    assert "embed --local" in run(*arguments, status=1)


def test_only_the_first_matches_patches_are_read(street, monkeypatch):
    read, match = [], reranking.Reranker._match
    monkeypatch.setattr(
        reranking.Reranker, "_match", lambda *x: read.append(len(x[2])) or match(*x)
    )
    fgblocks.search(built(f"{STEM}+avg"), street / "images.csv", top=9, rerank=3)
    assert sum(read) == 4 * 3


def test_a_fine_map_is_averaged_down(street, tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "MOST_PATCHES", 30)
    fgblocks.embed(built(f"{STEM}+avg"), street / "query", out=tmp_path / "d.npy", local=True)
    assert np.load(tmp_path / "d.patches.npy").shape == (4, 4, 6, 64)


@pytest.mark.parametrize("command", ["search", "evaluate"])
def test_the_page_joins_the_same_spots_of_a_shifted_photo(street, tmp_path, command):
    pixels = np.array(Image.open(street / "query/00.png"))
    Image.fromarray(pixels).save(tmp_path / "q.png")
    Image.fromarray(np.roll(pixels, 16, 1)).save(tmp_path / "d.png")
    rows = [["path", "role", "label"], ["q.png", "query", "a"], ["d.png", "database", "a"]]
    write_rows(tmp_path / "t.csv", rows)
    model = built(f"{STEM}+avg")
    model.config.preprocessing["crop_pct"] = 1.0
    getattr(fgblocks, command)(model, tmp_path / "t.csv", rerank=1, report=tmp_path / "p.html")
    lines = re.findall(r'd="M(\d+) (\d+)L(\d+) (\d+)"', (tmp_path / "p.html").read_text())
    ends = np.array(lines, int)
    # Each photo is drawn 300 wide, with a gap of 12, so the shift is 50.
    assert np.median(ends[:, 2:] - ends[:, :2], 0).tolist() == [362, 0]


def test_what_cannot_be_reranked_is_refused(classifier, data, street, tmp_path):
    printed = run("evaluate", classifier, "--data", data, "--rerank", 5, status=1)
    assert "--rerank does not apply to the task classify" in printed
    assert "recall@1" in fgblocks.evaluate(classifier, data, rerank=5, ranks=[1])
    with pytest.raises(ValueError, match="whole number of 0 or more, got True"):
        fgblocks.search(classifier, street / "images.csv", rerank=True)
    with pytest.raises(ValueError, match="needs out"):
        fgblocks.embed(classifier, street / "query", local=True)
    with pytest.raises(ValueError, match="a backbone on single photos"):
        fgblocks.evaluate(built(f"each({STEM})+avg"), write_sets(tmp_path), rerank=5)
