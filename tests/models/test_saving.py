import hashlib
import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fgblocks
from fgblocks import build_head, build_model, load_model
from fgblocks.saving.format import FORMAT
from fgblocks.spec import registry
from tests.helpers import ROOT, TINY, LargestTensor, assert_equal_to, python

X = torch.arange(8.0).view(2, 4)


@pytest.fixture
def saved(tmp_path):
    model = build_head("linear(dim=3)", (4,), class_names=["a", "ü"]).eval()
    model.save_pretrained(tmp_path)
    return model


def test_a_new_offline_process_with_another_seed_gives_identical_output(tmp_path):
    model = build_model(f"{TINY}(stage=3)+concat(aken,netvlad)", num_classes=3, input_size=(48, 64))
    x = torch.randn(8, 3, 48, 64)
    fgblocks.calibrate(model, [x])
    model(x)
    model.save_pretrained(tmp_path / "run")
    save_file({"x": x, "y": model.eval()(x).detach()}, tmp_path / "io")
    program = f"""
import fgblocks, safetensors.torch, torch
torch.manual_seed(99); torch.set_num_threads({torch.get_num_threads()})
model, io = fgblocks.load_model("run"), safetensors.torch.load_file("io")
print(model.training, torch.equal(model(io["x"]), io["y"]))"""
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    assert python("-c", program, cwd=tmp_path, env=offline) == "False True\n"
    assert sorted(os.listdir(tmp_path / "run")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/checkpoints").glob("*/*/")), ids=lambda path: path.name
)
def test_committed_checkpoints_give_their_recorded_output(folder):
    io = load_file(folder / "expected.safetensors")
    assert_equal_to(load_model(folder)(io["input"], io.get("mask")), io["output"], 1e-4)


def test_names_preprocessing_and_random_state_survive(tmp_path):
    model = build_model(f"{TINY}+avg", class_names=["b", "ä"], input_size=(32, 48), in_chans=2)
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = load_model(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.spec, loaded.class_names) == (f"{TINY}+avg", ["b", "ä"])
    assert loaded.pretrained_cfg == model.pretrained_cfg
    blocks = json.loads((tmp_path / "config.json").read_text())["blocks"]
    assert blocks["fgblocks:avg"] == {"distribution": "fgblocks", "version": fgblocks.__version__}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_precision_survives(tmp_path, saved, dtype):
    saved.to(dtype).save_pretrained(tmp_path)
    assert torch.equal(load_model(tmp_path)(X.to(dtype)), saved(X.to(dtype)))


def test_wrappers_do_not_rename_keys(tmp_path, saved):
    expected = saved(X)
    saved.steps.linear = torch.compile(saved.steps.linear, backend="eager")
    torch.compile(saved, backend="eager").save_pretrained(tmp_path)
    assert torch.equal(load_model(tmp_path)(X), expected)


def test_line_endings_and_indentation_are_no_alteration(tmp_path, saved):
    path = tmp_path / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(load_model(tmp_path)(X), saved(X))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda b: b[:-9], "safetensors is .*checksum"),
        ("model.safetensors", lambda b: b"", "safetensors is .*checksum"),
        ("model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "safetensors is .*checksum"),
        (
            "model.safetensors",
            lambda b: b.replace(b"linear.bias", b"linear.bia5"),
            "safetensors is .*checksum",
        ),
        ("config.json", lambda b: b[:-20], "truncated"),
        ("config.json", lambda b: b"[" * 10**5, "no JSON"),
        ("config.json", lambda b: b'{"architecture": "resnet18"}', "did not save it"),
        ("config.json", lambda b: b.replace(b'"format": ', b'"format": 9'), "Upgrade fgblocks"),
        ("config.json", lambda b: b.replace(b'"a"', b'"z"'), "config.json is .*checksum"),
        ("config.json", lambda b: b.replace(b"dim=3", b"dim=5"), "config.json is .*checksum"),
        ("config.json", lambda b: b.replace(b'"vector"', b"7"), "altered"),
        ("config.json", lambda b: b.replace(b"input_shape", b"other"), "config.json is .*checksum"),
        (
            "config.json",
            lambda b: b.replace(b"fgblocks:linear", b"os:system"),
            "config.json is .*checksum",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, saved, name, change, message):
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(tmp_path, saved, name):
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TINY, "local-dir:elsewhere", "never a place"),
        ("fgblocks:linear", "os:system", "pip install os"),
        ("dim=3", "dim=5", "do not fit .* has shape"),
    ],
)
def test_a_config_with_a_right_checksum_is_still_checked(tmp_path, old, new, message):
    build_model(f"{TINY}+avg+linear(dim=3)", input_size=32).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    values = json.loads(path.read_text().replace(old, new))
    del values["config_sha256"]
    checksum = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(values | {"config_sha256": checksum}))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_registered_block_must_be_registered_again(tmp_path, register):
    @register("vector", "vector")
    def mine(ctx):
        return nn.Identity()

    build_head("mine", (4,)).save_pretrained(tmp_path)
    registry._registered.clear()
    with pytest.raises(fgblocks.SpecError, match=r"call register\('mine'"):
        load_model(tmp_path)


@pytest.mark.parametrize("survived", range(3))
def test_a_save_that_fails_or_is_killed_leaves_the_earlier_one(tmp_path, monkeypatch, survived):
    run, killed = tmp_path / "run", tmp_path / "killed"
    earlier, later = (build_head(f"linear(dim={dim})", (4,)) for dim in (2, 3))
    earlier.save_pretrained(run)
    (run / "notes.txt").write_text("mine")
    replace, calls = os.replace, iter(range(9))

    def failing(source, target):
        if next(calls) == survived:
            shutil.copytree(run, killed)  # what a kill would leave, with no clean-up
            raise OSError("disk full")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(os, "replace", failing)
        later.save_pretrained(run)
    for folder in (run, killed):
        assert torch.equal(load_model(folder)(X), earlier(X))
        for draft in folder.glob(".new-*"):
            os.utime(draft, (0, 0))
        later.save_pretrained(folder)
        assert torch.equal(load_model(folder)(X), later(X))
        assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors", "notes.txt"]


def test_the_hub_gives_both_files_from_one_commit(tmp_path, saved, monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(load_model("hf-hub:owner/birds@v2")(X), saved(X))
    assert asked == [
        ("owner/birds", "config.json", "v2"),
        ("owner/birds", "model.safetensors", tmp_path.name),
    ]


def test_an_edited_config_is_refused_before_it_allocates(tmp_path, saved):
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("dim=3", "dim=9000000"))
    with LargestTensor() as largest, pytest.raises(ValueError, match="altered"):
        load_model(tmp_path)
    assert largest.elements < 100


def test_format_1_saves_again_as_the_present_format(tmp_path):
    model = load_model(ROOT / "tests/checkpoints/format-1/heads")
    assert (model.config.temperature, model.config.novelty_threshold) == (1, None)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format"] == FORMAT
    assert load_model(tmp_path).fingerprint() == model.fingerprint()


def test_format_5_keeps_the_least_probability_of_an_answer():
    config = load_model(ROOT / "tests/checkpoints/format-5/answers").config
    assert config.min_probability == pytest.approx(0.545939, abs=1e-6)
    assert load_model(ROOT / "tests/checkpoints/format-4/digests").config.min_probability is None


def test_format_4_keeps_the_digests_of_its_photos_out_of_the_config(tmp_path):
    model = load_model(ROOT / "tests/checkpoints/format-4/digests")
    digests = model.config.fitted_on
    assert (len(digests), digests[0]) == (24, "12bdad3ae233f68f")
    assert model.config.tuned_on == digests[:5]
    for tuned_on in (None, [], ["00" * 8]):
        model.config.tuned_on = tuned_on
        model.save_pretrained(tmp_path)
        assert digests[0] not in (tmp_path / "config.json").read_text()
        config = load_model(tmp_path).config
        assert (config.fitted_on, config.tuned_on) == (digests, tuned_on)
        (tmp_path / "config.json").unlink()  # as a kill in a first save leaves the folder


def test_format_3_keeps_what_it_knows_of_its_data():
    config = load_model(ROOT / "tests/checkpoints/format-3/crops").config
    assert (config.task, config.crop_to_box, len(config.fitted_on)) == ("classify", True, 24)
    assert config.taxonomy["kinds"]["red"] == ["warm"]
