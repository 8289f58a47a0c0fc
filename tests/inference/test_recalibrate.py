"""Calibrating on fresh photos, the answers that follow, and new classes in a test set."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import fgblocks
from tests.helpers import TINY, run

SPEC, SMALL = f"{TINY}(stage=layer1)+avg", {"pretrained": False, "input_size": 32}
TINTS = {"blue": (0, 0, 40), "green": (0, 40, 0), "red": (40, 0, 0)}


def write(folder, count, noise, seed, tints=TINTS):
    """Textures with their class's tint, and a random one as strong as `noise`."""
    rng = np.random.default_rng(seed)
    for name, tint in tints.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(110, 25, (32, 32, 3)) + tint + rng.normal(0, noise, 3)
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
                folder / name / f"{index}.png"
            )
    return folder


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A model of clean photos, and two sets of another day, when the light varies."""
    root = tmp_path_factory.mktemp("line")
    write(root / "data/train", 20, 3, seed=0)
    write(root / "data/test", 100, 16, seed=1)
    write(root / "fresh", 100, 16, seed=2)
    said = run(
        *("fit", SPEC, "--data", root / "data", "--out", root / "model", "--no-pretrained"),
        *("--input-size", 32, "--json", root / "fit.json", "--report", root / "fit.html"),
    )
    (root / "said.txt").write_text(said)
    fgblocks.recalibrate(root / "model", root / "fresh", root / "sure", accuracy=0.85)
    return root


def test_fit_says_first_that_the_test_contradicts_the_folds(line, photos):
    said, facts = (line / "said.txt").read_text(), json.loads((line / "fit.json").read_text())
    assert said.index("contradict the folds: top-1") < said.index("Spec:")
    assert f"fgblocks recalibrate {line / 'model'} --data" in facts["contradiction"]
    assert "contradict the folds" in (line / "fit.html").read_text()
    assert fgblocks.fit(SPEC, photos, **SMALL).details["contradiction"] is None


def test_a_large_val_split_calibrates_and_the_test_split_sets_nothing(line, tmp_path):
    before = fgblocks.load_model(line / "model")
    alone = fgblocks.fit(SPEC, line / "data/train", **SMALL).model
    assert alone.config.novelty_threshold == before.config.novelty_threshold
    shutil.copytree(line / "data", tmp_path / "data")
    shutil.copytree(line / "fresh", tmp_path / "data/val")
    fitted = fgblocks.fit(SPEC, tmp_path / "data", **SMALL)
    assert fitted.model.fingerprint() == before.fingerprint()
    sure = fgblocks.load_model(line / "sure").config
    assert fitted.model.config.temperature == pytest.approx(sure.temperature, 0.05)
    assert fitted.test["calibration_error"] < 0.08 and sure.temperature > 1.2
    unknown = [row["unknown"] for row in fgblocks.predict(fitted.model, line / "fresh")]
    assert np.mean(unknown) == pytest.approx(0.05, abs=0.015)


def test_photos_that_the_backbone_was_tuned_on_do_not_calibrate(line, tmp_path):
    data = {"train": line / "data/train", "val": line / "fresh"}
    for split, folder in data.items():
        shutil.copytree(folder, tmp_path / "data" / split)
    model = fgblocks.fit(SPEC, data["val"], **SMALL).model
    model.config.tuned_on = model.config.fitted_on
    model.save_pretrained(tmp_path / "tuned")
    alone, both = (
        fgblocks.fit(f"{tmp_path / 'tuned'}+avg", one).model.config
        for one in (data["train"], tmp_path / "data")
    )
    assert both.novelty_threshold == pytest.approx(alone.novelty_threshold, abs=0.01)


def test_train_heeds_a_large_val_split_and_doubts_itself_without_one(line, tmp_path, caplog):
    """No epoch beats the start, which is fitted again. Folds of all would be mostly clean."""
    write(tmp_path / "train", 150, 3, seed=6)
    shutil.copytree(line / "data/test", tmp_path / "test")
    idle = {"recipe": "two-phase", "epochs": 1, "lr": 1e-9, "backbone_lr": 1e-9, **SMALL}
    fgblocks.train(SPEC, tmp_path, **idle)
    assert "fgblocks recalibrate" in caplog.text
    caplog.clear()
    val = write(tmp_path / "val", 30, 16, seed=7)
    trained = fgblocks.train(SPEC, tmp_path, **idle)
    assert trained.epoch == 0 and "fgblocks recalibrate" not in caplog.text
    assert np.mean([row["unknown"] for row in fgblocks.predict(trained.model, val)]) < 0.08


def test_the_saved_threshold_holds_on_other_photos(line):
    before, after = (fgblocks.evaluate(line / name, line / "data") for name in ("model", "sure"))
    assert after["top1"] == before["top1"] < 88
    assert after["calibration_error"] < before["calibration_error"]
    assert after["answers_right"] >= 85 and after["answered"] > 30
    rows = fgblocks.predict(line / "sure", line / "data/test")
    answered = [row for row in rows if row["answer"]]
    assert 100 * len(answered) / len(rows) == pytest.approx(after["answered"])
    assert "answers are right" in (line / "sure/README.md").read_text()


def test_new_scores_drop_the_threshold(line, caplog):
    assert fgblocks.recalibrate(line / "sure", line / "fresh").model.config.min_probability is None
    assert "promised accuracy is dropped" in caplog.text
    batches = [(torch.randn(9, 3, 32, 32), torch.arange(9) % 3)]
    for options in ({"supervised": True}, {"only": "whiten"}):
        model = fgblocks.build_model(f"{SPEC}+whiten(dim=4)", num_classes=3, **SMALL)
        model.config.min_probability = 0.9
        fgblocks.calibrate(model, batches, **options)
        assert model.config.min_probability is None


def test_a_model_is_recalibrated_in_its_own_folder(line, tmp_path):
    own = shutil.copytree(line / "model", tmp_path / "own")
    with pytest.raises(ValueError, match="--overwrite"):
        fgblocks.recalibrate(own, line / "fresh", own, accuracy=0.85)
    fgblocks.recalibrate(own, line / "fresh", own, accuracy=0.85, overwrite=True)
    assert (own / "config.json").read_text() == (line / "sure/config.json").read_text()


def test_photos_that_prove_nothing_are_refused(line, tmp_path):
    few = write(tmp_path / "few", 4, 3, seed=3)
    others = write(tmp_path / "others", 30, 3, seed=3, tints={"a": (0, 0, 0), "b": (9, 9, 9)})
    for data, accuracy, message in [
        (line / "data/train", None, "not to have learned from"),
        (others, None, "none of the model's, which are blue, green, red"),
        (few, None, "label 8 more"),
        (few, 0.98, "more like them.* 149 independent"),
        (few, 1, "between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fgblocks.recalibrate(line / "model", data, tmp_path / "out", accuracy=accuracy)
    assert not (tmp_path / "out/config.json").exists()


def test_strangers_count_against_the_promise(line, tmp_path):
    """These look like a known class, so no threshold can keep them out."""
    write(tmp_path, 40, 3, seed=4, tints=TINTS | {"crimson": TINTS["red"], "navy": TINTS["blue"]})
    with pytest.raises(ValueError, match="cannot promise"):
        fgblocks.recalibrate(line / "model", tmp_path, accuracy=0.97)


def test_new_classes_are_scored_as_an_open_set(line, tmp_path):
    tints = TINTS | {"crimson": TINTS["red"], "grey": (13, 13, 13)}
    data, page = write(tmp_path / "data", 10, 3, seed=5, tints=tints), tmp_path / "page.html"
    rows = fgblocks.predict(line / "model", files := sorted(data.glob("*/*")))
    copy = shutil.copy(line / "data/train/red/0.png", data / "crimson/seen.png")
    figures = fgblocks.evaluate(line / "model", data, report=page, csv=tmp_path / "rows.csv")
    is_new = np.array([file.parent.name not in TINTS for file in files])
    unknown = 100 * np.array([row["unknown"] for row in rows])
    assert figures["photos"] == 30 and figures["top1"] == 100
    assert figures["open_set"] == pytest.approx(
        {
            "known_photos": 30,
            "new_photos": 20,
            "known_called_unknown": unknown[~is_new].mean(),
            "new_called_unknown": unknown[is_new].mean(),
            "auroc": roc_auc_score(is_new, [row["novelty"] for row in rows]),
        }
    )
    passed = page.read_text().partition("Strangers that passed")[2]
    assert "crimson" in passed and "grey" not in passed
    lines = (tmp_path / "rows.csv").read_text(encoding="utf-8-sig").splitlines()
    table = {row["path"]: row for row in csv.DictReader(lines)}
    assert [path for path, row in table.items() if row["duplicate"] == "true"] == [str(copy)]
    assert [table[str(file)]["answer"] or None for file in files] == [r["answer"] for r in rows]
    assert [table[str(file)]["right"] == "false" for file in files] == is_new.tolist()
    (data / "red").rename(data / "Red")
    with pytest.raises(ValueError, match="spell it 'red'"):
        fgblocks.evaluate(line / "model", data)


@pytest.mark.slow
def test_onnx_gives_the_answers_of_predict(line, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = fgblocks.load_model(line / "sure")
    model.config.taxonomy = {"levels": ["kind"], "kinds": {name: ["tint"] for name in TINTS}}
    path = fgblocks.export(model, tmp_path / "model.onnx", self_contained=True)
    Image.new("RGB", (32, 32), (150, 110, 110)).save(tmp_path / "blank.png")
    files = [*sorted(line.glob("data/test/*/*")), tmp_path / "blank.png"]
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    (found,) = onnxruntime.InferenceSession(path).run(["answer"], {"image": pixels})
    expected = [row["answer"] for row in fgblocks.predict(model, files)]
    assert [[*TINTS, None][index] for index in found] == expected
    assert {*expected} == {*TINTS, None}
