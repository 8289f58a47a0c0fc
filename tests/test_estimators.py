import inspect
import pickle

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import fgblocks
from fgblocks.estimators import ImageClassifier
from tests.helpers import TINY

STEM = f"{TINY}(stage=layer1)"
# As text these sort in another order.
NUMBERS = {"blue": 10, "green": 2, "red": -1, "yellow": 33}


@pytest.fixture
def classifier():
    return ImageClassifier(f"{STEM}+avg", pretrained=False, input_size=32)


def rows(folder):
    paths = sorted(folder.glob("*/*.jpg"), reverse=True)
    return paths, np.array([NUMBERS[path.parent.name] for path in paths], "int16")


def test_it_has_the_options_and_defaults_of_fit():
    theirs = {n: p.default for n, p in inspect.signature(fgblocks.fit).parameters.items()}
    for name in ("specs", "data", "out", "overwrite", "json", "report", "csv", "task"):
        del theirs[name]
    del theirs["radius"], theirs["tolerance"]  # Only places have these.
    assert ImageClassifier().get_params() == theirs | {"spec": "resnet18"}


def test_outputs_follow_the_rows_and_the_classes(classifier, photos):
    X, y = rows(photos / "test")
    with pytest.raises(NotFittedError):
        classifier.predict(X)
    classifier = pickle.loads(pickle.dumps(clone(classifier).fit(*rows(photos / "train"))))
    assert classifier.classes_.tolist() == [-1, 2, 10, 33]
    assert (found := classifier.predict(X)).dtype == y.dtype and found.tolist() == y.tolist()
    expected = [row["probability"] for row in fgblocks.predict(classifier.model_, X)]
    assert np.allclose(classifier.predict_proba(X).max(1), expected)
    assert np.array_equal(classifier.transform(X), fgblocks.embed(classifier.model_, X))
    with pytest.raises(ValueError, match="a row for every photo"):
        classifier.predict([*X, __file__])


def test_an_entry_that_is_not_one_photo_is_named(classifier, photos):
    X, y = rows(photos / "train")
    classifier.fit(X, y)
    for entry, message in [("", "entry 1 .* is empty"), (photos / "test/red", "red is a folder")]:
        with pytest.raises(ValueError, match=message):
            classifier.predict([X[0], entry, X[1]])
        with pytest.raises(ValueError, match=message):
            clone(classifier).fit([X[0], entry, *X[2:]], y)
    with pytest.raises(ValueError, match=r"images\.csv is not"):
        classifier.transform([X[0], photos / "images.csv"])


def test_it_works_in_scikit_learns_tools(classifier, photos, tmp_path):
    paths, y = rows(photos / "train")
    images = [Image.open(path) for path in paths]
    assert cross_val_score(classifier, np.stack(images), y, cv=2).tolist() == [1, 1]
    assert make_pipeline(classifier, RidgeClassifier(1e-3)).fit(images, y).score(images, y) == 1
    grid = {"spec": [f"{STEM}+avg", f"{STEM}+gem"], "cache": [tmp_path]}
    search = GridSearchCV(classifier, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    assert search.fit(paths, y).predict(paths).tolist() == y.tolist()


def test_groups_stay_in_one_fold(classifier):
    rng = np.random.default_rng(0)
    shots = rng.integers(0, 200, (24, 4, 4, 3)).repeat(8, 1).repeat(8, 2).repeat(4, 0)
    X = (shots + rng.integers(0, 4, shots.shape)).astype("uint8")
    groups = np.arange(24).repeat(4)
    leaky = clone(classifier).set_params(groups="none").fit(X, groups % 2)
    # One group for all would leave no fold, so this shows that they are not merely found.
    assert classifier.fit(X, groups % 2, 0 * groups).ranking_[0]["top1"] is None
    assert (
        classifier.fit(X, groups % 2, groups).ranking_[0]["top1"] < leaky.ranking_[0]["top1"] - 15
    )


def test_rows_with_no_label_are_left_out_and_odd_labels_are_refused(classifier, photos):
    X, y = rows(photos / "train")
    assert classifier.fit(X, np.where(y == 33, np.nan, y)).classes_.tolist() == [-1, 2, 10]
    texts = [np.nan if number == 33 else f"n{number}" for number in y]
    assert classifier.fit(X, texts).classes_.tolist() == ["n-1", "n10", "n2"]
    with pytest.raises(ValueError, match="the label 'nan'; if it means no label"):
        classifier.fit(X, np.array(texts))
    for labels, message in [(y / 7, "continuous"), (["a", "a ", "b"] * 8, "3 classes, but 2")]:
        with pytest.raises(ValueError, match=message):
            classifier.fit(X, labels)
