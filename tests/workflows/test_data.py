import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fgblocks.workflows import features, images
from fgblocks.workflows.data import Photo, read_photos, read_splits
from fgblocks.workflows.views import Views, box_overlap
from tests.helpers import assert_equal_to


@pytest.fixture
def root(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.JPG", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("cmyk.jpeg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("palette.gif", Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), (0, 0, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 100 * 257, "uint16")), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((8, 8), 100 * 257, "uint16")), (100, 100, 100)),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("鳥.WebP", Image.new("RGB", (8, 8), (10, 200, 30)), (10, 200, 30)),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    (path,) = images.find_images(tmp_path)
    assert images.fault(path) is None
    assert images.open_image(path).getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_exif_rotation(tmp_path):
    upright, exif = Image.new("RGB", (16, 32)), Image.Exif()
    upright.paste("white", (0, 0, 16, 16))
    exif[274] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    assert np.allclose(images.open_image(tmp_path / "a.jpg"), upright, atol=8)


def test_stray_entries_change_nothing(root):
    clean = read_splits(root, needs_test=True)
    for stray in (
        ".DS_Store",
        "train/red/._0.jpg",
        "train/.ipynb_checkpoints/a.jpg",
        "train/red/Thumbs.db",
    ):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("stray")
    assert read_splits(root, needs_test=True) == clean


def test_bad_images_are_named_and_counted(root, caplog, monkeypatch):
    (root / "train/red/cut.jpg").write_bytes((root / "train/red/0.jpg").read_bytes()[:-200])
    (root / "train/red/empty.png").touch()
    Image.new("L", (200, 100)).save(root / "train/red/huge.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    assert len(read_photos(root)["train"]) == 24
    for text in ("cut.jpg", "empty.png", "huge.png: 200×100 is over the limit", "3 of 27"):
        assert text in caplog.text


@pytest.mark.parametrize(("source", "sizes"), [(".", (20, 4, 12)), ("train", (16, 4, 4))])
def test_splits_are_disjoint(root, source, sizes):
    splits = read_splits(root / source, needs_test=True)
    assert (len(splits.train), len(splits.val), len(splits.test)) == sizes
    assert len({*splits.train, *splits.val, *splits.test}) == sum(sizes)


def test_a_table_reads_as_spreadsheets_save_it(root):
    clean, table = read_splits(root / "images.csv", needs_test=True), root / "saved.csv"
    header, *rows = (root / "images.csv").read_text().replace(",", ";").splitlines()
    rows = [row.replace("/", "\\").replace(";train", ";Train") + ",0" for row in reversed(rows)]
    table.write_text("\r\n".join(["My photos;;", "", header.upper(), *rows, ";;;"]), "utf-8-sig")
    assert read_splits(table, needs_test=True) == clean
    assert [p.path for p in clean.val] == [p.path for p in read_splits(root, needs_test=True).val]


@pytest.mark.parametrize(
    ("change", "source", "message"),
    [
        (lambda r: (r / "test/red").rename(r / "test/pink"), ".", "no training image: 'pink'"),
        (lambda r: (r / "train/pink").mkdir(), ".", "pink has no images"),
        (lambda r: (r / "test/red").rename(r / "test/Red"), ".", "'Red' and 'red'"),
        (lambda r: (r / "new").mkdir(), "new", "no class folders"),
        (lambda r: None, "class_attributes.csv", "needs a header with the columns path, label"),
        (lambda r: (r / "t").write_text("path,label,split\na,b,c"), "t", "line 2: split must be"),
    ],
)
def test_bad_data(root, change, source, message):
    change(root)
    with pytest.raises(ValueError, match=message):
        read_splits(root / source, needs_test=True)


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("view", range(6))
def test_a_box_follows_its_object(tmp_path, mode, view):
    image = Image.new("RGB", (300, 200))
    image.paste("white", (70, 50, 170, 170))
    image.save(tmp_path / "a.png")
    config = {"input_size": (3, 96, 128), "crop_pct": 0.9, "crop_mode": mode, "mean": (0,) * 3}
    views = Views([Photo(tmp_path / "a.png", box=(70, 50, 100, 120))], config | {"std": (1,) * 3})
    sample = views[0, view]
    lit = (sample["input"][0] > 0.5).nonzero().flip(1)
    low, high = lit.amin(0) / torch.tensor([128, 96]), (lit.amax(0) + 1) / torch.tensor([128, 96])
    assert box_overlap(torch.cat([(low + high) / 2, high - low])[None], sample["box"][None]) > 0.93
    assert torch.equal(views[0, view]["input"], sample["input"])


def test_features_on_disk_come_back_whole(monkeypatch):
    monkeypatch.setattr(features, "IN_MEMORY_BYTES", 100)
    store, maps = features.Features((3, 2, 4)), torch.randn(2, 3, 2, 4)
    store.append([(0, 0), (7, 1)], maps, {"label": torch.tensor([4, 5])})
    assert store.file.name is not None
    assert_equal_to(store[7, 1], {"input": maps[1], "label": torch.tensor(5)}, 0)
    store.file.close()
