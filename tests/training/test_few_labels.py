"""`fit` from the names of the classes, from a teacher, and from its own guesses."""

import csv
import json
import shutil

import pytest
import torch
from PIL import Image

import fgblocks
from fgblocks.estimators import ImageClassifier
from tests.helpers import TINY, run
from tests.photos import COLOURS, write_photos, write_rows, write_sets
from tests.training.towers import save_tower, zero_shot

NAMES = list(COLOURS)
SMALL = {"pretrained": False, "input_size": 32}
STUDENT = f"{TINY}(stage=layer1)+avg"


@pytest.fixture(scope="module")
def clip(tmp_path_factory, photos):
    return save_tower(tmp_path_factory.mktemp("clip"), photos=photos)


@pytest.fixture(scope="module")
def teacher(clip, photos):
    return fgblocks.fit(clip, files_of(photos), classes=NAMES).model


def files_of(photos, split="train"):
    return sorted(photos.glob(f"{split}/*/*.jpg"))


def table(photos, path, labels=0, test=True):
    """Keep so many training labels of each class."""
    rows = [[f, f.parent.name * (int(f.stem) < labels), "train"] for f in files_of(photos)]
    rows += [[f, f.parent.name, "test"] for f in files_of(photos, "test") if test]
    write_rows(path, [["path", "label", "split"], *rows])
    return path


def right(model, photos):
    found = fgblocks.predict(model, files := files_of(photos, "test"))
    return sum(row["label"] == file.parent.name for row, file in zip(found, files, strict=True))


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_plain_names_score_as_the_library_does(family, photos, tmp_path):
    spec, files = save_tower(tmp_path, family), files_of(photos)
    model = fgblocks.fit(spec, files, classes=NAMES, self_train=False, precision="no").model
    cosines, _ = zero_shot(tmp_path, files, NAMES)
    with torch.no_grad():
        found = model(torch.stack([model.create_transform()(Image.open(f)) for f in files]))
    expected = cosines - cosines.mean(1, keepdim=True)
    # CLIP's projection changes each photo's length, and so the scale of its row alone.
    assert torch.cosine_similarity(found.double(), expected).min() > 0.999
    assert family == "CLIP" or torch.allclose(found.double(), 100 * expected, atol=0.1)


def test_a_folder_with_no_labels_gives_an_ordinary_model(clip, photos, tmp_path):
    (loose := tmp_path / "loose").mkdir()
    for number, file in enumerate(files_of(photos)):
        shutil.copy(file, loose / f"{number}.jpg")
    (names := tmp_path / "names.txt").write_text("\n".join(NAMES))
    out, facts, page = tmp_path / "model", tmp_path / "fit.json", tmp_path / "fit.html"
    said = run(
        *("fit", clip, "--data", loose, "--classes", names, "--out", out),
        *("--json", facts, "--report", page),
    )
    found = json.loads(facts.read_text())
    assert found["test"] is found["cross_validation"] is found["ranking"][0]["top1"] is None
    assert len(found["to_label"]) == 24 and not found["mislabelled"]
    assert "8 in all, give a score" in said and "Cross-validated" not in said
    card = (out / "README.md").read_text()
    assert "24 photos were model-labelled" in card and str(tmp_path) not in card
    assert "To label next" in page.read_text()
    model = fgblocks.load_model(out)
    assert right(model, photos) == 12 and not any("text" in key for key in model.state_dict())
    assert model.config.novelty_threshold is not None and model.config.fitted_on == []
    assert fgblocks.train(model, photos, epochs=1).test["top1"] == 100


def test_the_test_photos_are_not_learned_from(clip, photos, tmp_path):
    def weights(data):
        return fgblocks.fit(clip, data, classes=NAMES).model.get_classifier().fc.weight

    alone = weights(table(photos, tmp_path / "alone.csv", test=False))
    with table(photos, tmp_path / "more.csv").open("a") as file:
        Image.open(files_of(photos, "test")[0]).save(copy := tmp_path / "copy.png")
        Image.new("RGB", (40, 40), "red").save(other := tmp_path / "other.png")
        file.write(f"{copy},,train\n{other},,test\n")
    assert torch.equal(weights(tmp_path / "more.csv"), alone)


def test_only_labels_are_scored(clip, photos, tmp_path):
    fitted = fgblocks.fit(clip, table(photos, tmp_path / "rows.csv", 2), classes=NAMES)
    assert fitted.details["cross_validation"]["photos"] == 8 and fitted.test["top1"] == 100
    assert len(fitted.to_label) == 16 and len(fitted.model.config.fitted_on) == 8
    assert "names of the classes make" in fitted.details["labels"]


@pytest.mark.parametrize("texts", [[*NAMES[1:], NAMES[0]], ["001", "002", "class_a", "class_b"]])
def test_wrong_or_meaningless_names_change_nothing(texts, clip, photos, tmp_path):
    data, spec = table(photos, tmp_path / "rows.csv", 3), f"{clip}+pooled"
    named = fgblocks.fit(spec, data, classes=dict(zip(NAMES, texts, strict=True)))
    assert named.model.fingerprint() == fgblocks.fit(spec, data).model.fingerprint()


def test_sets_are_scored_by_their_mean(clip, tmp_path):
    write_sets(tmp_path)
    rows = list(csv.reader((tmp_path / "sets.csv").read_text().splitlines()))
    write_rows(tmp_path / "sets.csv", [[p, n * (s != "train"), s, i] for p, n, s, i in rows])
    fitted = fgblocks.fit(clip, tmp_path / "sets.csv", classes=NAMES, csv=tmp_path / "next.csv")
    spec = f"each({clip}+pooled)+avg"  # as the first fit reports it
    again = fgblocks.fit(spec, tmp_path / "next.csv", classes=NAMES)
    assert fitted.test["top1"] == again.test["top1"] == 100 and len(again.to_label) == 12


def test_a_table_of_paths_and_an_empty_class_folder_will_do(clip, photos, tmp_path):
    write_rows(paths := tmp_path / "paths.csv", [["path"], *([file] for file in files_of(photos))])
    begun = shutil.copytree(photos / "train", tmp_path / "begun")
    (begun / "red").rename(begun / "unlabelled")
    (begun / "red").mkdir()
    for data, waiting in [(paths, 24), (begun, 6)]:
        fitted = fgblocks.fit(clip, data, classes=NAMES)
        assert len(fitted.to_label) == waiting and right(fitted.model, photos) == 12


def test_a_teacher_labels_for_a_search(teacher, photos, tmp_path):
    data, page = table(photos, tmp_path / "rows.csv"), tmp_path / "fit.html"
    fitted = fgblocks.fit(TINY, data, teacher=teacher, max_width=100, report=page, **SMALL)
    assert fitted.test["top1"] == 100 and fitted.details["cross_validation"] is None
    for record in [*fitted.ranking, *fitted.details["screened"]]:
        assert record["top1"] is record["interval"] is record["held_out_loss"] is None
    assert fitted.ranking[0]["agreement"] == 100 and len(fitted.to_label) == 24
    assert "agreement with the teacher" in page.read_text()


def test_a_wrong_teacher_shows_in_the_labels_alone(photos, tmp_path):
    """Its guesses agree with each other, so counting them would give a high score."""
    files = files_of(photos)
    shifted = [NAMES[NAMES.index(file.parent.name) - 1] for file in files]
    fgblocks.fit(STUDENT, (files, shifted), tmp_path / "wrong", **SMALL)
    data = table(photos, tmp_path / "rows.csv", 1)
    fitted = fgblocks.fit(STUDENT, data, teacher=tmp_path / "wrong", **SMALL)
    assert fitted.details["cross_validation"]["photos"] == 4 and fitted.folds.value == 0
    assert {row["path"][-5:] for row in fitted.mislabelled} <= {"0.jpg"}
    assert "teacher has learned from these labels" in fitted.details["labels"]


def test_self_training_takes_loose_photos_beside_class_folders(tmp_path):
    photos = write_photos(tmp_path / "photos")
    for file in files_of(photos):
        if int(file.stem) > 1:
            file.rename(photos / "train" / f"{file.parent.name}{file.name}")
    fitted = fgblocks.fit(STUDENT, photos, self_train=True, **SMALL)
    assert "16 photos were model-labelled" in fitted.details["labels"]
    assert fitted.details["cross_validation"]["photos"] == 8 and fitted.test["top1"] == 100
    assert all(row["label"] in row["path"] for row in fitted.to_label)


def test_what_cannot_be_learned_is_refused(clip, teacher, photos, tmp_path):
    data = table(photos, tmp_path / "rows.csv")
    for spec, options, message in [
        (STUDENT, {"classes": NAMES, **SMALL}, "text tower.*google/siglip"),
        (f"{clip}+gem", {"classes": NAMES}, "text tower and no head"),
        (STUDENT, {"self_train": True, **SMALL}, "no training labels to learn from"),
        (STUDENT, SMALL, "no training photo .* has a label"),
        (clip, {"classes": NAMES[:3]}, "not among the 3 classes: 'yellow'"),
        (clip, {"classes": dict.fromkeys(NAMES, "square")}, "'blue' and 'green' read the same"),
        (clip, {"classes": NAMES, "task": "retrieval"}, "one class a photo"),
        (STUDENT, {"teacher": teacher, "classes": [*NAMES, "pink"], **SMALL}, "know.*'pink'"),
        (STUDENT, {"teacher": teacher, "self_train": True, **SMALL}, "not both"),
        (STUDENT, {"teacher": fgblocks.build_model(STUDENT), **SMALL}, "must name one class"),
    ]:
        with pytest.raises(ValueError, match=message):
            fgblocks.fit(spec, data, **options)


def test_there_must_be_something_to_guess(teacher, photos, tmp_path):
    for options in ({"teacher": teacher}, {"self_train": True}):
        with pytest.raises(ValueError, match="no unlabelled training photo"):
            fgblocks.fit(STUDENT, photos, **options, **SMALL)
    (write_sets(tmp_path) / "train/red").rename(tmp_path / "train/unlabelled")
    with pytest.raises(ValueError, match="teacher takes single photos, but the data has 3 sets"):
        fgblocks.fit(f"each({STUDENT})+avg", tmp_path, teacher=teacher, **SMALL)


def test_the_estimator_needs_no_labels(clip, photos):
    classifier = ImageClassifier(clip, classes=NAMES[::-1]).fit(files_of(photos), None)
    files = files_of(photos, "test")
    assert classifier.predict(files).tolist() == [file.parent.name for file in files]
    numbered = ImageClassifier(clip, classes=dict(enumerate(NAMES, 8))).fit(files_of(photos), None)
    assert numbered.score(files, [8 + NAMES.index(file.parent.name) for file in files]) == 1


def test_the_texts_serve_semantic(photos, tmp_path):
    spec = save_tower(tmp_path / "clip")
    write_rows(texts := tmp_path / "texts.csv", [["label", "text"], *((n, n[1:]) for n in NAMES)])
    spec += "+pooled+semantic(dims=[12])"
    model = fgblocks.fit(spec, photos, class_embeddings=[f"text:{texts}"]).model
    _, expected = zero_shot(tmp_path / "clip", files_of(photos)[:1], [n[1:] for n in NAMES])
    assert torch.allclose(model.get_classifier().embeddings.double(), expected, atol=1e-5)
