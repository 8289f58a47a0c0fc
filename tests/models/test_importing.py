"""What the core does for every importer: reading files, choosing, loading strictly, the command."""

import huggingface_hub
import numpy as np
import pytest
import scipy.io
import timm
import torch
import torchvision
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file
from typer.testing import CliRunner

import fgblocks
from fgblocks.backbones.weights import read_state
from fgblocks.cli.app import app
from fgblocks.saving import importing
from fgblocks.spec import registry
from tests.helpers import TINY, assert_equal_to

STATE = {"fc.weight": torch.arange(6.0).view(2, 3)}


def gem_net(state, input_size):
    if "pool.p" not in state:
        return None
    keys = [key for key in state if key.startswith("net.")]
    return fgblocks.Imported(
        backbone=TINY,
        backbone_weights={key.removeprefix("net."): state.pop(key) for key in keys},
        head="fgblocks:gem",
        head_weights={"gem.p": state.pop("pool.p")},
        input_size=input_size or (32, 48),
        preprocessing={"interpolation": "bicubic"},
    )


def missing():
    raise ModuleNotFoundError("No module named 'gone'")


@pytest.fixture
def install(monkeypatch):
    """`install(name=load, ...)` makes those the only importers, of a distribution `theirs`."""

    def only(**loads):
        entries = [registry.Entry("theirs", name, load) for name, load in loads.items()]
        installed = registry.installed
        monkeypatch.setattr(
            registry, "installed", lambda g: entries if g == importing.GROUP else installed(g)
        )

    only(gem=lambda: gem_net)
    return only


@pytest.fixture
def net():
    return timm.create_model(TINY, num_classes=0).eval()


@pytest.fixture
def state(net):
    return net.state_dict(prefix="net.") | {"pool.p": torch.tensor([2.0])}


@pytest.fixture
def file(tmp_path, state):
    torch.save(state, tmp_path / "theirs.pth")
    return tmp_path / "theirs.pth"


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(STATE, path),
        lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
        lambda path: save_file(STATE, path),
        lambda path: torch.save({"state_dict": {"module.fc.weight": STATE["fc.weight"]}}, path),
        lambda path: torch.save({"model_state_dict": STATE, "recalls": np.float32([80, 90])}, path),
        lambda path: torch.save({"state_dict": STATE, "a": np.ones(0), "b": np.array(["x"])}, path),
    ],
)
@pytest.mark.parametrize("name", ["weights", "weights.safetensors"])
def test_a_container_is_known_by_its_content(tmp_path, save, name):
    save(tmp_path / name)
    assert_equal_to(read_state(tmp_path / name), STATE)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: scipy.io.savemat(path, {"net": 1}), "no checkpoint"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "holds a torch.nn.*Linear"),
        (lambda path: torch.save({"a": np.array([{}])}, path), "holds a numpy.*not unpickled"),
        (lambda path: torch.save([1, 2], path), "holds no state dict"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, save, message):
    save(tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=message):
        fgblocks.import_checkpoint(tmp_path / "weights.pth")


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_truncated_file_is_named(tmp_path, save):
    save({"a": torch.ones(9999)}, path := tmp_path / "weights")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(ValueError, match="truncated or no checkpoint"):
        fgblocks.import_checkpoint(path)


@pytest.mark.parametrize(
    ("files", "source", "chosen"),
    [
        (["old.pth", "model.safetensors"], "", ("model.safetensors", None)),
        (["README.md", "best.ckpt"], "@v2", ("best.ckpt", "v2")),
        (["a.pth", "runs/b.pth"], "/runs/b.pth@v2", ("runs/b.pth", "v2")),
        (["a.pth", "b.pth"], "", None),
        (["a.pth"], "/b.pth", None),
    ],
)
def test_a_file_on_the_hub(tmp_path, monkeypatch, files, source, chosen):
    fetched = []

    def download(repository, name, revision):
        if name not in files:
            raise EntryNotFoundError(name)
        fetched.append((repository, name, revision))
        torch.save(STATE, tmp_path / "cached")
        return tmp_path / "cached"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    if chosen:
        assert_equal_to(read_state(f"hf-hub:owner/name{source}"), STATE)
        assert fetched == [("owner/name", *chosen)]
    else:
        with pytest.raises(ValueError, match=f"owner/name/FILE.*{', '.join(files)}"):
            read_state(f"hf-hub:owner/name{source}")


def test_a_wrapper_around_the_whole_model_is_taken_off_and_named(install, file, state, caplog):
    expected = fgblocks.import_checkpoint(file).fingerprint()
    torch.save({"state_dict": {f"wrapped.{key}": value for key, value in state.items()}}, file)
    assert fgblocks.import_checkpoint(file).fingerprint() == expected
    assert "'wrapped.'" in caplog.text


def test_an_importer_only_translates(install, file, net):
    stream = torch.get_rng_state()
    model = fgblocks.import_checkpoint(file)
    assert torch.equal(torch.get_rng_state(), stream)
    x = torch.randn(2, 3, 32, 48)
    assert_equal_to(model(x), net.forward_features(x).square().mean((2, 3)).sqrt(), 1e-5)
    config = model.pretrained_cfg
    assert config["input_size"] == (3, 32, 48)
    assert (config["crop_mode"], config["interpolation"]) == ("squash", "bicubic")
    assert (config["mean"], config["std"]) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert fgblocks.import_checkpoint(file, input_size=40).config.input_shape == [3, 40, 40]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"fc.bias": torch.ones(1), "epoch": 3}, "does not explain: fc.bias, epoch"),
        ({"net.fc.bias": torch.ones(1)}, "fc.bias is unexpected"),
        ({"pool.p": torch.ones(2)}, r"gem.p has shape \(2,\)"),
        ({"pool.p": torch.tensor([torch.nan])}, "NaN or infinity.*gem.p"),
    ],
)
def test_loading_is_strict(install, file, state, extra, message):
    torch.save(state | extra, file)
    with pytest.raises(ValueError, match=message):
        fgblocks.import_checkpoint(file)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (missing, "failed: ModuleNotFoundError.*gone"),
        (lambda: lambda state, size: 1 / 0, "failed: ZeroDivisionError"),
        (lambda: lambda state, size: state, "failed: .*gave a dict"),
    ],
)
def test_a_broken_importer_is_named_and_stops_no_other(install, file, caplog, load, message):
    install(bad=load, gem=lambda: gem_net)
    assert fgblocks.import_checkpoint(file).output_shape == (96,)
    assert "'bad' of the distribution theirs" in caplog.text
    install(bad=load)
    with pytest.raises(
        ValueError, match=f"unknown layout.*'bad' of the distribution theirs {message}"
    ):
        fgblocks.import_checkpoint(file)


def test_two_importers_of_one_file_are_named(install, file):
    install(first=lambda: gem_net, second=lambda: gem_net)
    with pytest.raises(ValueError, match="theirs:first and theirs:second both import"):
        fgblocks.import_checkpoint(file)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("head.weight", "unknown layout.*head.weight.*theirs:gem"),
        ("aggregator.boqs.0.queries", "BoQ.*the plugin fgblocks-places"),
        ("aggregation.1.p", "CosPlace.*the plugin fgblocks-places"),
    ],
)
def test_an_unknown_layout_and_a_missing_plugin_are_named(install, tmp_path, key, message):
    torch.save({key: torch.ones(1)}, tmp_path / "a")
    with pytest.raises(ValueError, match=message):
        fgblocks.import_checkpoint(tmp_path / "a")


def command(*arguments):
    return CliRunner().invoke(app, ["import", *map(str, arguments)])


def test_the_command_replaces_a_model_only_when_told_to(install, file, tmp_path):
    out = tmp_path / "model"
    assert "32x48 and gives 96 values" in command(file, "--out", out).output
    refused = command(file, "--out", out, "--input-size", "64x40")
    assert refused.exit_code == 1 and "--overwrite" in refused.output
    assert fgblocks.load_model(out).config.input_shape == [3, 32, 48]
    assert command(file, "--out", out, "--input-size", "64x40", "--overwrite").exit_code == 0
    assert fgblocks.load_model(out).config.input_shape == [3, 64, 40]
    assert "is an input" in command(out / "model.safetensors", "--out", out, "--overwrite").output


def test_the_command_takes_hlocs_mean_pixel(tmp_path):
    trunk = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:7])
    state = {"netvlad.centers": torch.ones(256, 2), "netvlad.score_proj.weight": torch.ones(2, 256)}
    torch.save(state | trunk.state_dict(prefix="backbone."), tmp_path / "hloc.pth")
    arguments = tmp_path / "hloc.pth", "--out", tmp_path / "model", "--input-size", 32
    assert "--pixel-mean R G B" in command(*arguments).output
    assert command(*arguments, "--pixel-mean", 51, 102, 255).exit_code == 0
    assert fgblocks.load_model(tmp_path / "model").pretrained_cfg["mean"] == (0.2, 0.4, 1.0)
