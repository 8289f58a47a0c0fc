import re
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
from PIL import Image

import fgblocks
from fgblocks.data import cache
from fgblocks.data.examples import Example
from fgblocks.data.reading import read_data
from fgblocks.data.store import Store
from fgblocks.data.views import Views
from fgblocks.models.extractor import OWN_MAP, Extractor
from fgblocks.runtime import Runtime
from tests.helpers import TINY, assert_equal_to


def test_two_runs_with_one_process_id_share_a_folder(tmp_path):
    """Each container numbers its processes from 1."""
    rows = {f"row {number}": bytes([number] * 3) for number in range(6)}
    stores = [Store(tmp_path, lasting=True), Store(tmp_path, lasting=True)]
    for number, (name, row) in enumerate(rows.items()):
        stores[number % 2].put(name, row)
    later = Store(tmp_path, lasting=True)
    assert all(later.get(name) == row for name, row in rows.items())


def test_caches_share_one_budget_and_give_back_what_they_held(photos, monkeypatch):
    model = fgblocks.build_model(f"{TINY}+avg", input_size=32)
    views = Views([Example(path) for path in sorted(photos.rglob("*.jpg"))], model.pretrained_cfg)
    keys = [(row, 0) for row in range(4)]
    monkeypatch.setattr(cache, "_CACHES", type(cache._CACHES)())

    def filled(count):
        caches = [cache.FeatureCache(Extractor.of(model), Runtime.create("cpu")) for _ in count]
        for one in caches:
            one.keep(views, keys)
        return caches

    one_view = filled(range(1))[0]._bytes / len(keys)
    monkeypatch.setattr(cache, "host_memory", lambda: 6 * one_view / cache.MEMORY_SHARE)
    assert [len(one._held) for one in filled(range(3))] == [4, 2, 0]


def test_of_a_view_on_disk_only_what_is_asked_for_is_read(photos, monkeypatch):
    model = fgblocks.build_model(f"{TINY}+concat(tap(stage=layer1)+avg,avg)", input_size=32)
    views = Views([Example(path) for path in sorted(photos.rglob("*.jpg"))], model.pretrained_cfg)
    monkeypatch.setattr(cache, "MEMORY_SHARE", 0)
    features = cache.FeatureCache(Extractor.of(model), Runtime.create("cpu"))
    features.keep(views, keys := [(row, 0) for row in range(4)])
    read, get = [], Store.get
    monkeypatch.setattr(Store, "get", lambda *a: read.append(a[1]) or get(*a))
    assert len(list(features.rows(views, keys, [OWN_MAP], keep=True))) == len(read) == 4


def test_features_that_are_not_finite_name_their_photo(tmp_path):
    for number in range(7):
        Image.new("RGB", (32, 32), "white" if number == 4 else "black").save(
            tmp_path / f"{number}.png"
        )
    model = fgblocks.build_model(f"{TINY}+avg", input_size=32)
    backbone = next(model.backbones())[1]
    backbone.register_forward_pre_hook(lambda _, inputs: (-inputs[0]).sqrt())
    views = Views([Example(path) for path in sorted(tmp_path.iterdir())], model.pretrained_cfg)
    features = cache.FeatureCache(Extractor.of(model), Runtime.create("cpu", batch_size=3))
    with pytest.raises(ValueError, match=r"features of .*4\.png are not finite"):
        features.keep(views, [(row, 0) for row in range(7)])


def test_a_full_disk_is_told_in_sizes_that_are_not_zero(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500))
    with pytest.raises(OSError, match=re.escape("which has 1.50kB free")) as raised:
        fgblocks.fit(f"{TINY}+avg", photos, pretrained=False, input_size=32, cache=tmp_path)
    assert float(re.search(r"need about ([\d.]+)kB", str(raised.value))[1]) > 1.5


@pytest.fixture
def opened(monkeypatch):
    """The photos that Pillow has opened."""
    files, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: files.append(file) or real(file))
    return files


@pytest.mark.parametrize("head", ["gem", "netvlad(clusters=2)+whiten(dim=8)"])
def test_of_many_photos_only_vectors_are_kept_and_they_serve_later_runs(
    photos, tmp_path, monkeypatch, opened, head
):
    def fit(cache):
        options = {"pretrained": False, "input_size": 64, "resize": "crop", "precision": "no"}
        return fgblocks.fit(f"{TINY}(stage=1)+{head}", photos, cache=cache, **options).model

    def size(name):
        return sum(file.stat().st_size for file in (tmp_path / name).iterdir())

    expected = fit(tmp_path / "maps")
    monkeypatch.setattr(cache, "MOST_MAPPED", 30)
    cold = fit(tmp_path / "vectors")
    assert size("vectors") < size("maps") * (0.1 if head == "gem" else 0.9)
    assert_equal_to(cold.state_dict(), expected.state_dict(), 1e-4)
    cold.save_pretrained(tmp_path / "model")
    predict = partial(fgblocks.predict, tmp_path / "model", photos / "test", precision="no")
    uncached = predict()
    opened.clear()
    assert_equal_to(fit(tmp_path / "vectors").state_dict(), cold.state_dict(), 0)
    cached = predict(cache=tmp_path / "vectors")
    assert not opened
    assert [row["novelty"] for row in cached] == pytest.approx(
        [row["novelty"] for row in uncached], abs=1e-2
    )


def test_a_stored_vector_serves_only_the_head_that_pooled_it(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_MAPPED", 0)
    model = fgblocks.fit(
        f"{TINY}+netvlad(clusters=2)", photos, pretrained=False, input_size=32
    ).model
    found = []
    for folder in (tmp_path, tmp_path, None):
        found.append(
            [
                row["novelty"]
                for row in fgblocks.predict(model, photos, cache=folder, precision="no")
            ]
        )
        if len(found) == 1:
            model.steps.netvlad.centroids.data += 1
    assert found[0] != pytest.approx(found[1], abs=1e-2)
    assert found[1] == pytest.approx(found[2], abs=1e-2)


def test_a_stored_check_gives_the_same_examples_and_misses_no_damage(photos, tmp_path, opened):
    data = shutil.copytree(photos, tmp_path / "data")
    Image.effect_noise((60, 60), 60).save(data / "train/red/original.png")
    Image.open(data / "train/red/original.png").save(data / "test/red/copy.bmp")
    cold = read_data(data, cache=tmp_path / "cache")
    assert [e.path.name for e in cold if e.copy_of] == ["copy.bmp"]
    opened.clear()
    assert read_data(data, cache=tmp_path / "cache") == cold and not opened
    cold[0].path.write_bytes(cold[0].path.read_bytes()[:-200])
    assert len(read_data(data, cache=tmp_path / "cache")) == len(cold) - 1


def test_predict_finds_the_cache_of_fit_where_bfloat16_is_fast(
    photos, tmp_path, monkeypatch, opened
):
    monkeypatch.setattr("fgblocks.runtime._is_fast_at_bfloat16", lambda device: True)
    options = {"pretrained": False, "input_size": 32, "cache": tmp_path}
    model = fgblocks.fit(f"{TINY}+avg", photos, **options).model
    opened.clear()
    assert fgblocks.predict(model, photos / "test", cache=tmp_path) and not opened
