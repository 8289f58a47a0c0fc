import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fgblocks
from fgblocks.ops.nearest import nearest
from fgblocks.saving.descriptors import map_rows
from tests.helpers import TINY, run
from tests.inference.models import HOSTILE, STEM, embedded, fitted, read_csv, run_json
from tests.photos import write_clip, write_rows


def column(results, key):
    return [[match[key] for match in result["matches"]] for result in results]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("cosine", [False, True])
def test_the_matches_are_those_of_a_full_sort(embedder, data, places, tmp_path, cosine, stored):
    model = fitted(f"{STEM}+max", data, tmp_path / "m") if cosine else embedder
    database, queries = sorted(places.glob("*.png")), sorted(data.glob("test/blue/*"))
    if stored:
        run("embed", model, places, "--out", tmp_path / "d.npy")
    source = tmp_path / "d.npy" if stored else places
    results, _ = run_json(tmp_path, "search", model, "--database", source, *queries, "--top", 4)
    here, there = embedded(model, queries), embedded(model, database)
    if cosine:
        best = torch.cosine_similarity(here[:, None], there, dim=2).topk(4)
    else:
        best = (1 - torch.cdist(here, there) ** 2 / 2).topk(4)
    assert [result["query"] for result in results] == list(map(str, queries))
    assert column(results, "path") == [[str(database[i]) for i in row] for row in best.indices]
    assert np.array(column(results, "score")) == pytest.approx(best.values.numpy(), abs=1e-4)
    assert list(results[0]["matches"][0]) == ["path", "score"]
    assert fgblocks.search(model, source, queries, top=4) == results


def test_a_table_gives_its_own_queries_and_marks_their_matches(embedder, places, tmp_path):
    table, files = places / "images.csv", ["--csv", tmp_path / "s.csv", "--report", tmp_path / "s"]
    results, printed = run_json(tmp_path, "search", embedder, "--database", table, *files)
    assert column(results, "right") == [[True, True, False, False, False]] * 10
    assert not any(path.endswith("-2.png") for row in column(results, "path") for path in row)
    assert "Right" in printed
    assert "9-2.png" in (tmp_path / "s").read_text()
    run("evaluate", embedder, "--data", table, "--csv", tmp_path / "e.csv")
    firsts = [(r["query"], r["path"], r["score"]) for r in read_csv(tmp_path / "s.csv")[::5]]
    assert firsts == [(r["path"], r["match"], r["score"]) for r in read_csv(tmp_path / "e.csv")]
    named = fgblocks.search(embedder, table, places / "3-2.png", top=99, radius=4)
    assert (len(named[0]["matches"]), sum(column(named, "right")[0])) == (20, 1)


def test_a_folder_is_searched_whole(embedder, data, tmp_path):
    folder, query = shutil.copytree(data / "test", tmp_path / "all"), data / "train/blue/0.jpg"
    shutil.copy(query, folder / "loose.jpg")
    results, printed = run_json(
        tmp_path, "search", embedder, "--database", folder, query, "--top", 99
    )
    assert len(results[0]["matches"]) == 13
    assert results[0]["matches"][0] == {
        "path": str(folder / "loose.jpg"),
        "score": pytest.approx(1, abs=1e-4),
    }
    assert HOSTILE in printed
    assert "holds no queries" in run("search", embedder, "--database", folder, status=1)


def test_a_model_in_memory_is_left_as_it_was(embedder, data, tmp_path):
    run("embed", embedder, data / "test", "--out", tmp_path / "d.npy")
    model, arguments = fgblocks.load_model(embedder).train(), (tmp_path / "d.npy", data / "test")
    assert fgblocks.search(model, *arguments) == fgblocks.search(embedder, *arguments)
    assert model.training


@pytest.mark.parametrize("by_release", [False, True])
@pytest.mark.parametrize("spec", [f"{STEM}+max", f"{STEM}+avg", f"{TINY}+max"])
def test_descriptors_of_another_model_are_refused(embedder, data, tmp_path, spec, by_release):
    run("embed", embedder, data / "test", "--out", tmp_path / "d.npy")
    if by_release:
        (tmp_path / "d.fgblocks.json").unlink()
    other = fitted(spec, data, tmp_path / "m", classify=False, seed=spec == f"{STEM}+max")
    with pytest.raises(ValueError, match="descriptors of another model"):
        fgblocks.search(other, tmp_path / "d.npy", data / "test/blue/0.jpg")
    assert fgblocks.search(embedder, tmp_path / "d.npy", data / "test/blue/0.jpg")


def test_what_could_mislead_about_stored_rows_is_said(embedder, data, tmp_path):
    npy, paths = tmp_path / "d.npy", tmp_path / "d.txt"
    arguments = ["search", embedder, "--database", npy, data / "test/blue/0.jpg"]
    run("embed", embedder, data / "test", "--out", npy, "--normalize")
    ((first, *_),) = column(fgblocks.search(embedder, npy, arguments[-1]), "score")
    assert first == pytest.approx(1, abs=1e-4)  # The query gets unit length too.
    paths.write_text("".join(f"moved/{n}.jpg\n" for n in range(12)))
    assert "has changed since" in run(*arguments)
    rows = np.load(npy)
    np.save(npy, rows[::-1])
    assert "Nothing tells which model" in run(*arguments)
    rows[7, 0] = np.nan
    np.save(npy, rows)
    assert f"row 7 of {npy}" in run(*arguments, status=1)
    np.save(npy, rows[1:])
    assert "11 rows, but" in run(*arguments, status=1)
    npy.write_bytes(npy.read_bytes()[:-9])
    assert "is damaged" in run(*arguments, status=1)


def test_stored_paths_are_found_from_another_folder(embedder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    run("embed", embedder, "test", "--out", tmp_path / "d.npy")
    arguments = embedder, tmp_path / "d.npy", data / "test/blue/1.jpg"
    assert column(fgblocks.search(*arguments, top=1), "path") == [["test/blue/1.jpg"]]
    monkeypatch.chdir(tmp_path)
    assert column(fgblocks.search(*arguments, top=1), "path") == [[str(arguments[2])]]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_match_that_is_gone_or_changed_is_named(embedder, data, tmp_path, version):
    folder, npy = shutil.copytree(data / "test/blue", tmp_path / "blue"), tmp_path / "d.npy"
    shutil.copy(data / "train/blue/0.jpg", folder / "3.jpg")
    run("embed", embedder, folder, "--out", npy)
    if version == 1:
        about = json.loads((file := tmp_path / "d.fgblocks.json").read_text())
        del about["photos"]
        file.write_text(json.dumps(about | {"format": "fgblocks descriptors 1"}))
    (folder / "0.jpg").unlink()
    shutil.copy2(data / "test/yellow/0.jpg", folder / "1.jpg")
    (folder / "2.jpg").touch()
    (folder / "3.jpg").write_text("no photo")
    arguments = ["search", embedder, "--database", npy, data / "train/blue/1.jpg"]
    (result,), printed = run_json(tmp_path, *arguments, "--report", tmp_path / "s.html")
    states = {match["path"][-5]: match.get("stale") for match in result["matches"]}
    assert states == {"0": "gone", "1": "changed", "2": None, "3": "changed"}
    assert "0.jpg (gone)" in " ".join(printed.split())
    assert "1.jpg is changed" in (tmp_path / "s.html").read_text()


def test_stored_descriptors_of_format_2_keep_opening(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "release/0.2.0")
    saved = Path("../../checkpoints/descriptors-2")
    expected = json.loads((saved / "expected.json").read_text())
    results = fgblocks.search("embedder", saved / "d.npy", expected[0]["query"], rerank=3)
    assert column(results, "path") == column(expected, "path")
    # The expected scores are the literal form's in float64, and the query's patches are half.
    assert column(results, "score")[0] == pytest.approx(column(expected, "score")[0], abs=3e-2)
    assert not any("stale" in match for match in results[0]["matches"])


def test_float64_rows_are_searched_on_the_cpu_where_the_device_has_none(embedder, data, tmp_path):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

        def to(self, *arguments):
            raise TypeError("MPS has no float64")

    rows = fgblocks.embed(embedder, data / "test", out=tmp_path / "d.npy").astype("float64")
    arguments = embedder, tmp_path / "d.npy", data / "test/blue/0.jpg"
    expected = column(fgblocks.search(*arguments), "path")
    np.save(tmp_path / "d.npy", rows)
    assert column(fgblocks.search(*arguments), "path") == expected
    found = nearest(torch.tensor(rows).float().as_subclass(OnMps), map_rows(tmp_path / "d.npy"), 1)
    assert found.indices[:, 0].tolist() == list(range(12))


def test_matches_that_a_score_ignores_are_not_marked(embedder, places, tmp_path):
    rows = [["path", "role", "label", "camera"], [places / "0-2.png", "query", "7", "1"]]
    truth = [("7", "1", None), ("7", "2", True), ("-1", "2", None), ("8", "1", False)]
    rows += [[places / f"{n}-0.png", "database", *row[:2]] for n, row in enumerate(truth)]
    write_rows(tmp_path / "t.csv", rows)
    for queries in ((), places / "0-2.png"):
        (result,) = fgblocks.search(embedder, tmp_path / "t.csv", queries)
        matches = sorted(result["matches"], key=lambda match: match["path"])
        assert [match.get("right") for match in matches] == [row[2] for row in truth]


@pytest.mark.parametrize("stored", [False, True])
def test_a_model_of_crops_searches_crops(embedder, places, tmp_path, stored):
    model, header = fgblocks.load_model(embedder), ["path", "x", "y", "width", "height"]
    model.config.crop_to_box = True
    rows = [[places / "0-0.png", x, 0, 20, 30] for x in (0, 20, 40)]
    write_rows(database := tmp_path / "d.csv", [header, *rows])
    write_rows(tmp_path / "q.csv", [header, rows[1]])
    if stored:
        fgblocks.embed(model, tmp_path / "d.csv", out=(database := tmp_path / "d.npy"))
    (result,) = fgblocks.search(model, database, tmp_path / "q.csv", csv=tmp_path / "s.csv")
    assert result["query_box"] == result["matches"][0]["box"] == [20, 0, 20, 30]
    assert result["matches"][0]["score"] == pytest.approx(1, abs=1e-4)
    assert result["matches"][1]["score"] < 0.999
    (result,) = fgblocks.search(embedder, database, places / "0-0.png", crop_to_box=True)
    assert "query_box" not in result
    assert sorted(match["box"][0] for match in result["matches"]) == [0, 20, 40]


def test_clips_are_searched_with_the_saved_number_of_frames(tmp_path):
    for seed in range(3):
        write_clip(tmp_path / f"{seed}.mp4", 9, seed=seed)
    model = fgblocks.build_model(f"each({STEM})+max", pretrained=False, input_size=32)
    arguments = model, tmp_path, tmp_path / "0.mp4"
    every, two = fgblocks.search(*arguments), fgblocks.search(*arguments, frames=2)
    model.config.frames = 2
    assert fgblocks.search(*arguments) == two != every


def test_photos_in_memory_match_as_their_files_do(embedder, places, tmp_path):
    files, asked = sorted(places.glob("*-0.png")), sorted(places.glob("[34]-2.png"))
    photos, queries = [Image.open(f) for f in files], [np.array(Image.open(f)) for f in asked]
    expected = fgblocks.search(embedder, files, asked, rerank=3)
    for database in (photos, np.stack(photos), (photos, list("abcdefghij"))):
        results = fgblocks.search(embedder, database, queries, rerank=3, report=tmp_path / "s.html")
        assert column(results, "score") == column(expected, "score")
        assert [Path(row[0]).name for row in column(results, "path")] == ["3", "4"]
        assert "Cannot be read" not in (tmp_path / "s.html").read_text()
    labelled = {"database": (photos, list("abcdefghij")), "query": (queries, ["d", "a"])}
    assert column(fgblocks.search(embedder, labelled, top=1), "right") == [[True], [False]]
