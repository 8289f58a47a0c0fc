"""Photos in memory give what their files give."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import fgblocks
from fgblocks.data.reading import gather, read_data
from tests.helpers import TINY

SPEC, SMALL = f"{TINY}(stage=layer1)+avg", {"pretrained": False, "input_size": 32}


@pytest.fixture(scope="module")
def fitted(photos):
    return fgblocks.fit(SPEC, photos, **SMALL)


def files(folder):
    return sorted(folder.glob("*/*.jpg"))


def labels(folder):
    return [path.parent.name for path in files(folder)]


def arrays(folder):
    return np.stack([Image.open(path) for path in files(folder)])


def frame(folder):
    pandas = pytest.importorskip("pandas")
    rows = {"Path": files(folder), "label": labels(folder), "notes": "x"}
    return pandas.DataFrame(rows).sample(frac=1, random_state=0)


def hugging_face(folder):
    datasets = pytest.importorskip("datasets")
    names = ["yellow", "red", "unused", "blue", "green"]
    features = datasets.Features(img=datasets.Image(), labels=datasets.ClassLabel(names=names))
    rows = {"img": list(map(str, files(folder))), "labels": [*map(names.index, labels(folder))]}
    return datasets.Dataset.from_dict(rows, features)


KINDS = {
    "paths": lambda folder: (files(folder)[::-1], np.array(labels(folder))[::-1]),
    "PIL": lambda folder: ([*map(Image.open, files(folder))], labels(folder)),
    "array": lambda folder: (arrays(folder), labels(folder)),
    "uint8 tensor": lambda folder: (torch.tensor(arrays(folder)).movedim(3, 1), labels(folder)),
    "samples": lambda folder: list(zip(arrays(folder), labels(folder), strict=True)),
    "mappings": lambda folder: [
        {"path": "gone.jpg", "jpg": Image.open(path), "label": path.parent.name}
        for path in files(folder)
    ],
    "DataFrame": frame,
    "ImageFolder": ImageFolder,
    "transformed": lambda folder: ImageFolder(folder, transform=Image.Image.copy),
    "Hugging Face": hugging_face,
    "formatted": lambda folder: hugging_face(folder).with_format("torch"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_fits_the_model_that_the_files_do(photos, fitted, kind):
    data = {"train": KINDS[kind](photos / "train"), "validation": KINDS[kind](photos / "test")}
    found = fgblocks.fit(SPEC, data, **SMALL)
    assert found.model.class_names == fitted.model.class_names
    assert found.model.fingerprint() == fitted.model.fingerprint()
    assert found.test == fitted.test
    pickle.dumps(found.examples)  # as a loader's workers need


def test_every_function_takes_them(photos, fitted):
    data = {split: KINDS["array"](photos / split) for split in ("train", "test")}
    model, images = fitted.model, arrays(photos / "test")
    assert fgblocks.evaluate(model, data) == fgblocks.evaluate(model, photos)
    vectors = fgblocks.embed(model, photos / "test")
    assert np.array_equal(fgblocks.embed(model, images), vectors)
    for one in (images[3], Image.fromarray(images[3]), torch.tensor(images[3]).movedim(2, 0)):
        assert np.allclose(fgblocks.embed(model, one), vectors[3:4], atol=1e-5)
    trained = [fgblocks.train(SPEC, d, epochs=1, **SMALL).model for d in (data, photos)]
    assert trained[0].fingerprint() == trained[1].fingerprint()
    compared = [fgblocks.compare([SPEC], d, epochs=1, **SMALL) for d in (data, photos)]
    assert compared[0][0]["top1"] == compared[1][0]["top1"]


def test_results_name_the_row_and_a_bad_one_is_named(photos, fitted, caplog):
    images = [*arrays(photos / "test")[[0, 3]], np.zeros((8, 8, 3)), files(photos / "test")[6]]
    found = fgblocks.predict(fitted.model, images)
    expected = {"row/0": "blue", "row/1": "green", "row/2": None, str(images[3]): "red"}
    assert {row["path"]: row["label"] for row in found} == expected
    assert "Skipped row/2: it is float64 of shape (8, 8, 3)" in caplog.text
    with pytest.raises(ValueError, match="row/2"):
        fgblocks.embed(fitted.model, images)
    with Image.open(images[3]) as closed:
        pass
    with pytest.raises(ValueError, match="row/0: its file was closed"):
        fgblocks.predict(fitted.model, closed)


def test_a_dataset_of_tensors_keeps_the_names_that_a_run_resumes_by():
    data = TensorDataset(torch.zeros(12, 2), torch.arange(12) % 3)
    data.classes = ["z\u00a0", "a"]
    found = read_data(data)
    assert found.classes == [*data.classes, "2"]
    expected = [(str(row), found.classes[row % 3]) for row in range(12)]
    assert [(row.path.name, row.label) for row in found] == expected


def test_float_tensors_are_used_as_they_are(fitted):
    x = torch.randn(4, 3, 32, 32)
    expected = fitted.model.embed(x).detach().numpy()
    unlabelled = TensorDataset(x, -torch.ones(4))
    for given, rows in ((x, 4), (list(x), 4), (TensorDataset(x), 4), (unlabelled, 4), (x[0], 1)):
        assert np.allclose(fgblocks.embed(fitted.model, given), expected[:rows], atol=1e-5)
    found = read_data((x, [3, 0, 0, 1]), model=fitted.model)
    assert [row.label for row in found] == ["yellow", "blue", "blue", "green"]
    assert read_data(TensorDataset(x, torch.arange(4) > 1)).classes == ["0", "1"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([10, 2, None], ["10", "2", ""]),
        (np.array([1, np.nan, -1]), ["1", "", "-1"]),
        (torch.tensor([[1], [2], [3]]), ["1", "2", "3"]),
        ([["b", "a"], [], None], ["a;b", ";", ""]),
        (np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]]), ["0;2", ";", "1"]),
        (np.eye(3)[[2, 0, 1]], ["2", "0", "1"]),
    ],
)
def test_labels_become_text(photos, given, expected):
    found = read_data((arrays(photos / "test")[:3], given))
    assert [row.label for row in sorted(found, key=lambda row: row.path)] == expected
    assert found.several_labels == (";" in expected)
    assert len(found.split("unlabelled")) == expected.count("")


@pytest.mark.parametrize("dtype", ["float64", "Int64", "category"])
def test_a_dataframe_is_read_by_position_with_its_own_headers(photos, dtype):
    pandas = pytest.importorskip("pandas")
    images = list(arrays(photos / "test")[:3])
    rows = {"pixels": images, "kind": [1, 2, None], "group": [7, 7, None], "labels": "a;b"}
    table = pandas.DataFrame(rows, index=[2, 0, 9]).astype({"kind": dtype})
    found = read_data(table, columns={"path": "pixels", "label": "kind"})
    expected = [("row/0", "1", "7"), ("row/1", "2", "7"), ("row/2", "", "row/2")]
    assert [(str(row.path), row.label, row.group) for row in found] == expected
    assert np.array_equal([row.item() for row in gather(table.pixels)], images)


def test_a_dataframe_has_all_the_columns_of_a_table(photos, monkeypatch):
    monkeypatch.chdir(photos)
    table = pytest.importorskip("pandas").read_csv("images.csv")
    assert read_data(table, crop_to_box=True).rows == read_data("images.csv", crop_to_box=True).rows


def test_minus_one_is_unlabelled_where_the_classes_have_names(photos):
    test = hugging_face(photos / "test").map(lambda row: {"labels": -1})
    splits = pytest.importorskip("datasets").DatasetDict(train=hugging_face(photos / "train"))
    splits["test"] = test
    assert [len(read_data(splits).split(name)) for name in ("train", "unlabelled")] == [24, 12]


def test_a_part_of_an_image_folder_keeps_its_files_and_names(photos):
    found = read_data(Subset(ImageFolder(photos / "test"), [11, 0]))
    expected = [(files(photos / "test")[0], "blue"), (files(photos / "test")[11], "yellow")]
    assert [(row.path, row.label) for row in found] == expected
    merged = ImageFolder(photos / "test", target_transform=lambda label: label // 2)
    assert {row.label for row in read_data(merged)} == {"0", "1"}


def test_a_lazy_dataset_is_not_held_and_a_damaged_sample_is_skipped(caplog):
    alive, most = weakref.WeakValueDictionary(), []

    class Lazy:
        def __len__(self):
            return 80

        def __getitem__(self, row):
            if row == 5:
                raise OSError("it is truncated")
            pixels = np.random.default_rng(row).integers(0, 255, (32, 32, 3), "uint8")
            alive[len(most)] = pixels
            most.append(len(alive))
            return pixels, row % 2

    fitted = fgblocks.fit(SPEC, Lazy(), **SMALL)
    gc.collect()
    assert (len(fitted.examples), len(alive)) == (79, 0) and max(most) < 20
    assert "Skipped row/5: it is truncated" in caplog.text


GREY = np.zeros((2, 8, 8), "uint8")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((GREY, ["a"]), "one label for each of the 2 images"),
        ((GREY, "ab"), "one label for each"),
        (iter(GREY), "cannot read this"),
        ([], "is empty"),
        ({"images": GREY}, "splits go under 'train'"),
        ({"train": "birds"}, "is one path"),
        ([{"file": "a.jpg"}], "row 0 has no column for path, only file"),
        (([GREY[0], None], [1, 2]), r"row 1 of the data \(no photo\): each row needs a path"),
        ([{"image": GREY[0], "split": "x"}], r"row 0 of the data \(row/0\): split must be"),
        ((GREY.astype(float), [1, 2]), "float64"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        read_data(data)


def test_a_column_that_is_none_of_ours_is_refused():
    with pytest.raises(ValueError, match="no column 'class'; choose from"):
        read_data([{"image": GREY[0], "kind": "crow"}], columns={"class": "kind"})
