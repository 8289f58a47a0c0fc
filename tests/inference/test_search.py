import shutil

import numpy as np
import pytest
import torch

import fgblocks
from tests.helpers import TINY, run
from tests.inference.models import HOSTILE, STEM, embedded, fitted, read_csv, run_json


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
    assert "ranked by cosine" in run(*arguments)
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
