import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fgblocks
from fgblocks.data import cache
from fgblocks.data.examples import Example
from fgblocks.data.reading import read_data
from fgblocks.models.extractor import Extractor
from fgblocks.tasks.retrieval import Retrieval
from fgblocks.training import screening, streaming
from tests.helpers import TINY, assert_equal_to, one_batch, python, recall_by_label, run
from tests.photos import write_photos, write_places

OPTIONS = {"pretrained": False, "input_size": 32, "precision": "no"}
FLAGS = ["--no-pretrained", "--input-size", 32, "--precision", "no"]


@pytest.fixture
def few_pools(monkeypatch):
    """The search over every installed pool runs once, in the first test."""
    monkeypatch.setattr(screening, "searched_pools", lambda _: ["avg", "netvlad(clusters=2)"])


@pytest.fixture
def passes(monkeypatch):
    """How many photos each pass of a backbone saw."""
    seen, extract = [], Extractor.__call__
    counting = lambda self, x: seen.append(len(x)) or extract(self, x)  # noqa: E731
    monkeypatch.setattr(Extractor, "__call__", counting)
    return seen


def test_the_search_tries_every_pool_and_saves_the_winner(photos, tmp_path, register, passes):
    class Unstable(nn.Module):
        def forward(self, x, mask=None):
            return x.mean(1) / 0

    @register("set", "vector")
    def mine(ctx):
        return ctx.build("concat(avg,max)")

    @register("set", "vector")
    def unstable(ctx):
        return Unstable()

    files = ["--out", tmp_path / "m", "--json", tmp_path / "f", "--report", tmp_path / "r.html"]
    output = run("fit", TINY, "--data", photos, *files, *FLAGS)
    found = json.loads((tmp_path / "f").read_text())
    pools = {record["spec"].rpartition("+")[2] for record in found["screened"]}
    assert pools >= {"mine", "pooled", "gem", "netvlad", "aken", "isqrt_cov"}
    assert sum(passes) == 3 * 24 + 12  # the photos cropped, squashed and mirrored; the test photos
    assert "+unstable: it gives values that are not finite" in output
    assert any('+acnet" --data' in each["command"] for each in found["needs_training"])
    losses = [record["held_out_loss"] for record in found["ranking"]]
    assert losses == sorted(losses)
    assert any("concat" in record["spec"] for record in found["ranking"])
    assert f"Spec: {found['spec']}" in output
    assert found["spec"] in (tmp_path / "r.html").read_text()

    run("evaluate", tmp_path / "m", "--data", photos, "--json", tmp_path / "e")
    evaluated = json.loads((tmp_path / "e").read_text())
    assert found["test"]["top1"] == evaluated["top1"] == 100
    assert found["test"]["calibration_error"] == pytest.approx(
        evaluated["calibration_error"], abs=1e-4
    )
    again = fgblocks.fit(found["spec"], photos, **OPTIONS).model
    assert_equal_to(again.state_dict(), fgblocks.load_model(tmp_path / "m").state_dict(), 1e-4)
    assert "--overwrite" in run("fit", TINY, "--data", photos, *files, *FLAGS, status=1)


@pytest.mark.parametrize(
    "spec",
    [
        f"{TINY}(stage=layer2)+gem",
        f"{TINY}+concat(tap(stage=layer1)+max,pooled)",
        f"concat({TINY}+avg,{TINY}(stage=layer1)+avg)",
    ],
)
def test_a_spec_gets_the_fit_that_calibrate_gives(photos, spec):
    fitted = fgblocks.fit(spec, photos, **OPTIONS).model
    torch.manual_seed(0)
    model = fgblocks.build_model(spec, class_names=fitted.class_names, input_size=32).eval()
    data = read_data(photos)
    batches = [one_batch(model, data.split("train"), view=view) for view in (0, 1)]
    fgblocks.calibrate(model, batches, supervised=True)
    x = one_batch(model, data.split("test"))["input"]
    assert_equal_to(fitted(x), model(x), 1e-2)
    assert fitted.config.novelty_threshold < 0


@pytest.mark.parametrize("task", ["classify", "retrieval"])
def test_the_test_photos_change_nothing(photos, tmp_path, few_pools, task):
    other = shutil.copytree(photos, tmp_path / "other")
    for number, path in enumerate(other.glob("test/*/*.jpg")):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (40, 40), "uint8")).save(
            path
        )
    first, second = (fgblocks.fit(TINY, data, task=task, **OPTIONS) for data in (photos, other))
    assert first.model.spec == second.model.spec
    assert_equal_to(first.model.state_dict(), second.model.state_dict(), 0)
    assert first.test[first.score.measure] == 100 > second.test[first.score.measure]
    assert any("within_class" in r["spec"] for r in first.ranking) == (task == "retrieval")


@pytest.mark.parametrize("spec", [TINY, f"{TINY}(stage=layer1)+netvlad(clusters=2)+whiten(dim=9)"])
def test_queries_are_scored_and_never_fitted_on(tmp_path, few_pools, spec):
    table = write_places(tmp_path / "places") / "images.csv"
    first = fgblocks.fit(spec, table, **OPTIONS)
    for path in table.parent.glob("*-2.png"):
        Image.open(path).rotate(180).save(path)
    second = fgblocks.fit(spec, table, **OPTIONS)
    assert_equal_to(first.model.state_dict(), second.model.state_dict(), 0)
    assert first.test["photos"] == 10
    assert first.test["recall@1"] > second.test["recall@1"]


def test_unlabelled_photos_give_an_embedder(photos):
    fitted = fgblocks.fit(f"{TINY}+avg+unit", photos / "train/red", **OPTIONS)
    x = one_batch(fitted.model, read_data(photos / "train/red"))["input"]
    mean = fitted.model.forward_features(x).mean((0, 2, 3))
    assert_equal_to(fitted.model.steps.unit.mean, mean, 1e-5)
    assert fitted.test is None
    with pytest.raises(ValueError, match="heads cannot be told apart"):
        fgblocks.fit(TINY, photos / "train/red", **OPTIONS)


def test_val_is_scored_where_there_is_no_test_and_is_not_fitted_on(photos, tmp_path):
    other = shutil.copytree(photos, tmp_path / "other")
    (other / "test").rename(other / "val")
    first, second = (fgblocks.fit(f"{TINY}+avg", data, **OPTIONS) for data in (photos, other))
    assert_equal_to(first.model.state_dict(), second.model.state_dict(), 0)
    assert first.test == second.test


def test_a_swapped_label_is_the_first_suspect(tmp_path):
    data = write_photos(tmp_path, train=12)
    swapped = (data / "train/red/0.jpg").rename(data / "train/blue/red.jpg")
    suspect = fgblocks.fit(f"{TINY}(stage=layer1)+avg", data, **OPTIONS).mislabelled[0]
    assert [suspect[key] for key in ("path", "label", "likelier")] == [str(swapped), "blue", "red"]


def test_specs_are_ranked_and_one_that_cannot_be_fitted_is_named(photos):
    specs = [f"{TINY}+avg", f"{TINY}+netvlad(clusters=999)", f"{TINY}+acnet"]
    fitted = fgblocks.fit(specs, photos, **OPTIONS)
    assert [record["spec"] for record in fitted.ranking] == specs[:1]
    assert "999 distinct" in fitted.details["failed"][0]["error"]
    assert fitted.details["needs_training"] == specs[2:]
    with pytest.raises(ValueError, match=r'fgblocks train "test_resnet\+acnet"'):
        fgblocks.fit(specs[2], photos, **OPTIONS)


def test_the_cache_serves_only_what_is_whole_and_current(photos, tmp_path, passes):
    data, cache = shutil.copytree(photos, tmp_path / "data"), tmp_path / "cache"

    def fit(**changed):
        passes.clear()
        options = OPTIONS | {"resize": "crop"} | changed
        return fgblocks.fit(f"{TINY}+avg", data, cache=cache, **options), sum(passes)

    for split in ("train", "test"):
        (data / split / "red").rename(tmp_path / split)
    assert [fit()[1], fit()[1]] == [45, 0]
    for split in ("train", "test"):
        (tmp_path / split).rename(data / split / "red")
    whole, count = fit()
    assert count == 15

    first, second = sorted(cache.glob("*.features"), key=lambda file: file.stat().st_mtime)
    content = first.read_bytes()
    first.write_bytes(content[:100] + bytes([content[100] ^ 1]) + content[101:])
    second.write_bytes(second.read_bytes()[:-1])
    (cache / "junk.features").write_bytes(b"\xff" * 99)
    mended, count = fit()
    assert (count, fit()[1]) == (2, 0)
    assert_equal_to(mended.model.state_dict(), whole.model.state_dict(), 1e-3)
    Image.new("RGB", (40, 40), "red").save(data / "test/red/0.jpg")
    assert fit()[1] == 1
    assert [fit(seed=1)[1], fit(resize="pad")[1], fit(precision="bf16")[1]] == [60] * 3


def test_too_little_disk_or_memory_is_refused_before_the_work(photos, monkeypatch, passes):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="point TMPDIR"):
        patch.setattr(cache, "MEMORY_SHARE", 0)
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Room", "free")(100))
        fgblocks.fit(TINY, photos, **OPTIONS)
    with (
        monkeypatch.context() as patch,
        pytest.raises(ValueError, match="kB of memory, and 100B are free"),
    ):
        patch.setattr(streaming, "host_memory", lambda: 100)
        fgblocks.fit(f"{TINY}+avg", photos, resize="crop", **OPTIONS)
    assert passes == []


def test_features_past_the_budget_give_the_same_model_and_leave_no_file(
    photos, tmp_path, monkeypatch, few_pools
):
    held = fgblocks.fit(TINY, photos, **OPTIONS).model
    put, spilled = cache.Store.put, []

    def spy(spill, name, row):
        put(spill, name, row)
        spilled.append(list(tmp_path.iterdir()))

    monkeypatch.setattr(cache, "MEMORY_SHARE", 0)
    monkeypatch.setattr(cache.Store, "put", spy)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_equal_to(fgblocks.fit(TINY, photos, **OPTIONS).model.state_dict(), held.state_dict(), 0)
    assert spilled and not any(spilled), "a run that is killed now would leave nothing behind"


def test_only_a_steady_gap_is_more_than_noise():
    def score(losses, groups=100):
        examples = [Example(None, group=str(row % groups)) for row in range(100)]
        return fgblocks.Score("loss", examples, losses)

    best, noise = torch.rand(100), torch.tensor([0.5, -0.5]).repeat(50)
    assert score(best + 0.01 + noise).is_within_noise_of(score(best))
    assert not score(best + 0.01).is_within_noise_of(score(best))
    assert not score(best + 0.1 + noise).is_within_noise_of(score(best))
    assert score(best + 0.1 + noise, groups=4).is_within_noise_of(score(best, groups=4))


def test_the_search_judges_descriptors_as_evaluate_does(photos):
    examples = read_data(photos).split("train").take(range(18))
    vectors = nn.functional.normalize(torch.randn(18, 5))
    judged = Retrieval().cross_validate_gram(vectors @ vectors.T, examples)
    expected = recall_by_label(vectors, examples)
    assert torch.equal(judged.right, expected.right)
    assert 100 * (1 - judged.loss) == pytest.approx(expected.figures["map@r"])


@pytest.mark.slow
def test_two_processes_fit_the_same_model(photos, tmp_path):
    command = ["-m", "fgblocks", "fit", f"{TINY}(stage=layer2)", "--data", photos, *FLAGS]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = python(*launcher, "--nproc-per-node", 2, *command, "--out", tmp_path / "two")
    assert output.count("Spec: ") == 1
    run(*command[2:], "--out", tmp_path / "one")
    one, two = (fgblocks.load_model(tmp_path / name) for name in ("one", "two"))
    assert one.spec == two.spec
    assert_equal_to(one.state_dict(), two.state_dict(), 1e-4)


def test_a_block_with_a_fixed_scale_gets_a_temperature(photos):
    tempered = fgblocks.fit(f"{TINY}+avg+semantic(scale=0.01)", photos, **OPTIONS)
    assert tempered.model.config.temperature < 0.1
    assert tempered.test["calibration_error"] < 0.1
