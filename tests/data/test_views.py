import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from fgblocks.data.examples import Example
from fgblocks.data.reading import read_data
from fgblocks.data.views import Views
from fgblocks.photos.images import decode
from fgblocks.runtime import Runtime
from tests.data.configs import config
from tests.photos import write_sets

MODES = ["center", "squash", "border"]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def noise(path, width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), "uint8"))
    image.save(path)
    return image


def lit_box(x):
    """The corners of what is bright, in fractions of the input."""
    lit, size = (x[0] > 0.5).nonzero().flip(1), torch.tensor(x.shape[:0:-1])
    return torch.cat([lit.amin(0) / size, (lit.amax(0) + 1) / size])


def overlap(sample):
    box = box_convert(sample["box"], "cxcywh", "xyxy")
    return box_iou(lit_box(sample["input"])[None], box[None]).item()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(32, 32), (24, 41)])
def test_the_evaluation_view_has_timms_pixels(tmp_path, mode, shape):
    for size in [(64, 48), (37, 90), (33, 33), (20, 11), (201, 45)]:
        image = noise(tmp_path / "a.png", *size)
        for crop_pct in (0.875, 1.0, 1.15):
            settings = config(*shape, mode, crop_pct=crop_pct, **IMAGENET)
            views = Views([Example(tmp_path / "a.png")], settings)
            expected = timm.data.create_transform(**settings)(image)
            assert torch.equal(views[0, 0]["input"], expected)
            assert torch.equal(views[0, 1]["input"], expected.flip(-1))


@pytest.mark.parametrize("size", [(64, 48), (30, 200), (200, 30)])
def test_random_views_are_timms_crops_under_the_views_own_seed(tmp_path, size):
    image, settings = noise(tmp_path / "a.png", *size), config(**IMAGENET)
    views = Views([Example(tmp_path / "a.png")], settings, seed=5)
    crop = timm.data.RandomResizedCropAndInterpolation.get_params
    squash = timm.data.create_transform(**settings | {"crop_pct": 1.0, "crop_mode": "squash"})
    for view in range(2, 12):
        random.seed(f"5 0 {view}")
        top, left, height, width = crop(image, (0.35, 1.0), (3 / 4, 4 / 3))
        x = squash(image.crop((left, top, left + width, top + height)))
        assert torch.equal(views[0, view]["input"], x.flip(-1) if random.random() < 0.5 else x)


def test_threads_and_copies_see_the_same_views(photos):
    views = Views(read_data(photos), config(channels=1))
    keys, state = [(row, view) for row in range(12) for view in (0, 2, 3)], random.getstate()
    with ThreadPoolExecutor(4) as pool:
        batch = views.collate(list(pool.map(pickle.loads(pickle.dumps(views)).__getitem__, keys)))
    assert torch.equal(batch["input"], torch.stack([views[key]["input"] for key in keys]))
    assert batch["input"].shape == (36, 1, 32, 32) and random.getstate() == state


@pytest.mark.parametrize("channels", [1, 3])
def test_a_batch_travels_as_bytes_and_becomes_timms_input_with_channels_last(tmp_path, channels):
    image, runtime = noise(tmp_path / "a.png", 64, 48), Runtime.create("cpu")
    colours = {key: values[:channels] for key, values in IMAGENET.items()}
    settings = config(24, 41, "border", channels=channels, **colours)
    views, keys = Views([Example(tmp_path / "a.png")], settings), [[(0, 0), (0, 1)]]
    assert next(runtime.read(views, keys))["input"].dtype == torch.uint8
    x = next(views.load(runtime, keys))["input"]
    expected = timm.data.create_transform(**settings)(image if channels > 1 else image.convert("L"))
    assert torch.equal(x, torch.stack([expected, expected.flip(-1)]))
    assert x.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", MODES)
def test_a_box_follows_its_object(tmp_path, mode):
    image = Image.new("RGB", (300, 200))
    image.paste("white", (70, 50, 170, 170))
    image.save(tmp_path / "a.png")
    views = Views([Example(tmp_path / "a.png", box=(70, 50, 100, 120))], config(96, 128, mode))
    assert min(overlap(views[0, view]) for view in range(8)) > 0.93


@pytest.mark.parametrize("mode", ["squash", "border"])
def test_squashed_and_padded_views_keep_an_edge_on_its_side(tmp_path, mode):
    image = Image.new("RGB", (400, 200))
    image.paste("white", (10, 60, 60, 140))
    image.save(tmp_path / "a.png")
    views = Views([Example(tmp_path / "a.png")], config(64, 64, mode), mirror=False)
    inputs = [views[0, view]["input"] for view in range(20)]
    assert all(lit_box(x)[2] < 0.2 for x in inputs)
    assert len({x.sum().item() for x in inputs}) > 15


def test_random_crops_have_the_shape_of_the_input(tmp_path):
    image = Image.new("RGB", (400, 100))
    image.paste("white", (190, 40, 210, 60))
    image.save(tmp_path / "a.png")
    views = Views([Example(tmp_path / "a.png")], config(64, 256))
    for view in range(2, 12):
        left, top, right, bottom = lit_box(views[0, view]["input"])
        assert 0.65 < 256 * (right - left) / (64 * (bottom - top)) < 1.5


def test_a_large_jpeg_is_reduced_but_gives_the_same_input_and_box(tmp_path):
    upright, exif = Image.new("RGB", (1443, 2005)), Image.Exif()
    upright.paste("white", (300, 700, 900, 1500))
    exif[274] = 6
    upright.rotate(90, expand=True).save(path := tmp_path / "a.jpg", exif=exif)
    views = Views([Example(path, box=(300, 700, 600, 800))], config(96, 96))
    assert decode(path, views.at_least).image.size == (722, 1003)
    whole = timm.data.create_transform(**views.config)(decode(path).image)
    assert (views[0, 0]["input"] - whole).abs().mean() < 0.5 / 255
    assert min(overlap(views[0, view]) for view in range(4)) > 0.93


def test_a_set_gives_every_member_whole_or_in_chunks(tmp_path):
    examples = read_data(write_sets(tmp_path, 3, 0), multi_image=True)
    views = Views(examples, config(**IMAGENET), frames=3)
    singles = Views(examples[2].members, config(**IMAGENET))
    whole = torch.stack([singles[row, 0]["input"] for row in range(4)])
    assert torch.equal(views[2, 0]["input"], whole) and views.length(2) == 4
    chunks = list(views.chunks(2, Runtime.create("cpu", batch_size=3)))
    assert [chunk.shape[:2] for chunk in chunks] == [(1, 3), (1, 1)]
    assert torch.equal(torch.cat(chunks, 1)[0], whole)
    (batch,) = views.load(Runtime.create("cpu"), [[(0, 2), (2, 2)]])
    assert batch["mask"].tolist() == [[True, True, False], [True, True, True]]
    assert torch.equal(batch["input"][0, :2], views[0, 2]["input"])
    assert not batch["input"][0, 2].any()
    with pytest.raises(ValueError, match="only video files give optical flow"):
        Views(examples, config(channels=5))
