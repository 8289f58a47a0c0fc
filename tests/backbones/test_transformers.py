import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import fgblocks
from fgblocks import SpecError, build_model
from tests.backbones.networks import hooked, trains_every_parameter
from tests.helpers import TINY, assert_equal_to

transformers = pytest.importorskip("transformers")

TOKENS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKENS |= {"image_size": 32, "patch_size": 8}
MAPS = {"hidden_sizes": [8, 16], "depths": [1, 2]}
SETTINGS = {
    "ViT": {**TOKENS, "intermediate_size": 16},
    "Dinov2": TOKENS,
    "Dinov2WithRegisters": TOKENS,
    "ResNet": {**MAPS, "embedding_size": 8},
    "RegNet": {**MAPS, "embedding_size": 8, "groups_width": 8},
    "ConvNext": {**MAPS, "num_stages": 2},
    "ConvNextV2": {**MAPS, "num_stages": 2},
}


def save(family, folder, kind="ForImageClassification"):
    """A tiny random checkpoint, and its name in a spec."""
    config = getattr(transformers, f"{family}Config")(**SETTINGS[family])
    whole = getattr(transformers, family + kind)(config).eval()
    with torch.no_grad():
        for parameter in whole.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    whole.save_pretrained(folder)
    return whole, f'"transformers:{folder}"'


def photo():
    noise = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC)


def as_map(hidden, rows, columns):
    if hidden.ndim == 4:
        return hidden
    return hidden[:, -rows * columns :].mT.unflatten(2, (rows, columns))


@pytest.mark.parametrize("size", [(32, 32), (48, 64)])
@pytest.mark.parametrize("family", SETTINGS)
def test_every_feature_is_the_librarys_own(family, size, tmp_path):
    whole, name = save(family, tmp_path)
    has_tokens, x = "patch_size" in SETTINGS[family], torch.randn(2, 3, *size)
    head = f"concat(tap(stage=1)+avg,pooled,{'cls,' * has_tokens}avg)"
    model = build_model(f"{name}+{head}", pretrained=True, input_size=size).eval()
    arguments = {"interpolate_pos_encoding": True} if family == "ViT" else {}
    own = whole.base_model(x, output_hidden_states=True, **arguments)
    found, grid = model.forward_features(x), (size[0] // 8, size[1] // 8)
    stage = as_map(own.hidden_states[1 + has_tokens], *grid)
    assert_equal_to(found["map"], as_map(own.last_hidden_state, *grid), 1e-5)
    assert_equal_to(next(iter(found.values())), stage, 1e-5)
    assert_equal_to(whole.classifier(found["pooled"]), whole(x, **arguments).logits, 1e-5)
    if has_tokens:
        assert_equal_to(found["cls"], own.last_hidden_state[:, 0], 1e-5)
    cut = build_model(f"{name}(stage=1)", pretrained=True, input_size=size).eval()
    assert_equal_to(cut(x), stage, 1e-5)
    assert trains_every_parameter(model, x) and trains_every_parameter(cut, x)


def test_pooled_is_the_pooler_where_a_checkpoint_has_no_classifier(tmp_path):
    (whole, name), x = save("Dinov2", tmp_path, "Model"), torch.randn(2, 3, 32, 32)
    assert_equal_to(build_model(f"{name}+pooled", pretrained=True)(x), whole(x).pooler_output)


@pytest.mark.parametrize("family", ["ViT", "Dinov2WithRegisters", "ResNet"])
def test_a_saved_model_needs_only_its_folder(family, tmp_path, capfd):
    _, name = save(family, tmp_path / "source")
    capfd.readouterr()
    spec, x = f"{name}+concat(pooled,gem)", torch.randn(2, 1, 32, 48)
    model = build_model(spec, pretrained=True, in_chans=1, input_size=(32, 48)).eval()
    assert not {"Loading", "REPORT"} & set("".join(capfd.readouterr()).split())
    model.save_pretrained(tmp_path / "run")
    shutil.rmtree(tmp_path / "source")
    loaded = fgblocks.load_model(tmp_path / "run")
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(x), model(x))
    assert loaded.pretrained_cfg == model.pretrained_cfg


def test_a_saved_model_names_the_missing_library(tmp_path, monkeypatch):
    _, name = save("ResNet", tmp_path / "source")
    build_model(name, pretrained=True, input_size=32).save_pretrained(tmp_path / "run")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "fgblocks.backbones.from_transformers")
    with pytest.raises(SpecError, match=r"pip install .fgblocks\[transformers\]"):
        fgblocks.load_model(tmp_path / "run")


def test_other_weights_channels_and_options(tmp_path):
    _, name = save("ViT", tmp_path / "source")
    (other, _), x = save("ViT", tmp_path / "other"), torch.randn(2, 1, 32, 32)
    torch.save(other.state_dict(), tmp_path / "w.pt")
    for path in (tmp_path / "w.pt", tmp_path / "other/model.safetensors"):
        grey = build_model(f"{name}+cls", weights=path, in_chans=1)
        assert_equal_to(grey(x), hooked(other, "classifier", x.expand(2, 3, 32, 32), "input"), 1e-5)
    faults = {
        "num_hidden_layers=4": r"missing \(layers.3",
        "num_hidden_layers=2": r"unexpected \(.*layers.2",
        "intermediate_size=8": "of another shape",
        "hidden_size=100000": "limited to 8,000,000,000 parameters",
        "attn_implementation=eager": "no option 'attn_implementation'",
    }
    for option, message in faults.items():
        with pytest.raises(SpecError, match=message):
            build_model(f"{name}({option})", pretrained=True)
    with pytest.warns(UserWarning, match="random weights"):
        build_model(name)


def test_a_checkpoint_cannot_ask_for_code_or_any_size(tmp_path):
    whole, name = save("Dinov2", tmp_path, "Model")
    (tmp_path / "evil.py").write_text("raise SystemExit('remote code ran')")
    config, x = json.loads((tmp_path / "config.json").read_text()), torch.randn(1, 3, 32, 32)

    def build(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return build_model(f"{name}+cls", pretrained=True)

    code = {"AutoConfig": "evil.Config", "AutoModel": "evil.Model"}
    model = build(auto_map=code, attn_implementation="no-such-kernel")
    assert_equal_to(model(x), whole(x).pooler_output)
    with pytest.raises(SpecError, match="model_type is 'evil', and fgblocks reads vit"):
        build(auto_map=code, model_type="evil")
    with pytest.raises(SpecError, match="num_hidden_layers is limited to 2,000"):
        build(num_hidden_layers=10**9)
    build_model(TINY, input_size=32).save_pretrained(tmp_path)
    with pytest.raises(SpecError, match="load_model"):
        build_model(name)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}, "image_mean": [0.1, 0.2, 0.3]}),
        ("ViT", {"size": 32, "do_normalize": False}),
        ("Bit", {"size": {"shortest_edge": 48}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 2 / 3}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_preprocessing_is_the_checkpoints_own(kind, settings, tmp_path):
    _, name = save("ResNet", tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    ours = build_model(name, pretrained=True).create_transform()(photo())
    # The two libraries round resized pixels differently, by a level or two.
    assert_equal_to(ours, processor(photo(), return_tensors="pt").pixel_values[0], 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "Dinov2WithRegisters", "ResNet"])
def test_it_compiles_checkpoints_and_exports(family, tmp_path):
    spec = f"{save(family, tmp_path)[1]}+concat(tap(stage=1)+avg,pooled)"
    model, x = build_model(spec, pretrained=True, input_size=48).eval(), torch.randn(2, 3, 48, 48)
    exported = torch.onnx.export(model, (torch.zeros_like(x),), verbose=False)
    assert_equal_to(exported(x)[0], model(x), 1e-4)
    torch.compiler.reset()
    model.set_grad_checkpointing()
    model.freeze_backbone(False, keep_statistics=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_equal_to(compiled(x), model(x))
    assert trains_every_parameter(compiled, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_published_checkpoints(name):
    whole = transformers.AutoModel.from_pretrained(name, use_kernels=False).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = build_model(f"transformers:{name}+concat(pooled,avg)", pretrained=True).eval()
    x = processor(photo(), return_tensors="pt").pixel_values
    assert_equal_to(model.create_transform()(photo()), x[0], 0.04)
    with torch.no_grad():
        found, own = model.forward_features(x), whole(x)
    pooled = own.last_hidden_state[:, 0] if "vit" in name else own.pooler_output.flatten(1)
    assert_equal_to(found["pooled"], pooled, 1e-4)
    assert_equal_to(found["map"], as_map(own.last_hidden_state, *found["map"].shape[2:]), 1e-4)
