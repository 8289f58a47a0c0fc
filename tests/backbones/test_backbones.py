import copy
import json
import pickle

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.optim import create_optimizer_v2

import fgblocks
from fgblocks import SpecError, build_model
from tests.backbones.networks import hooked, pair
from tests.helpers import TINY, assert_equal_to


@pytest.mark.parametrize(
    ("name", "stage", "path"),
    [
        (TINY, "layer3", "layer3"),
        (TINY, 3, "layer3"),
        (TINY, -1, "layer4"),
        (TINY, "bn1", "bn1"),  # before an in-place ReLU
        ("torchvision:squeezenet1_1", "features.0", "features.0"),
        ("torchvision:resnet18", 3, "layer3"),
        ("torchvision:resnet18", "layer2.0", "layer2.0"),
        ("torchvision:densenet121", "features.denseblock1", "features.denseblock1"),
        ("test_efficientnet", "blocks.2", "blocks.2"),
        ("test_convnext", 1, "stages.1"),
        ("vgg11", "features.18", "features.18"),
    ],
)
def test_a_cut_gives_that_modules_output(name, stage, path):
    model, whole = pair(name, f"(stage={stage})")
    x = torch.randn(2, 3, 64, 64)
    assert_equal_to(model(x), hooked(whole, path, x))
    model.train()(x).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{TINY}(stage=layer3.0.conv1)", "inside a residual block"),
        (f"{TINY}(stage=layer3.0.downsample)", "inside a residual block"),  # its sibling is zero
        ("test_vit(stage=blocks.1.attn)", "inside a residual block"),
        ("torchvision:swin_t(stage=features.0.0)", "cannot be cut"),
        ("torchvision:resnet18(stage=layer1.0.relu)", "runs 2 times"),
        (f"{TINY}(stage=fc)", "runs 0 times"),
        (f"{TINY}(stage=layer_3)", "Did you mean 'layer3'"),
        (f"{TINY}(stage=5)", "no stage 5, only 5. Its stages are act1, layer1"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        build_model(spec, input_size=64)


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({"class_token": False}, 0),
        ({}, 1),
        ({"reg_tokens": 1}, 2),
        ({"reg_tokens": 4}, 5),
    ],
)
@pytest.mark.parametrize("stage", ["", ",stage=blocks.2"])
def test_a_head_sees_exactly_the_patch_grid(options, prefix, stage):
    # This network pools by its mean, so it needs no class token, and has no norm before the pool.
    name, options = "test_vit2", {"class_token": True, "reg_tokens": 0, **options}
    text = ",".join(f"{key}={value}".lower() for key, value in options.items())
    model, whole = pair(name, f"({text}{stage})", (32, 48), img_size=(32, 48), **options)
    x = torch.randn(2, 3, 32, 48)
    tokens = hooked(whole, "blocks.2", x) if stage else whole.forward_features(x)
    assert_equal_to(model(x), tokens[:, prefix:].transpose(1, 2).unflatten(2, (2, 3)))


def test_channels_last_networks_give_channels_first():
    model, whole = pair("test_mambaout", size=(64, 96))
    x = torch.randn(1, 3, 64, 96)
    assert_equal_to(model(x), whole.forward_features(x).permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("name", "path", "arguments"),
    [
        ("googlenet", "inception5b", {"transform_input": True, "init_weights": False}),
        ("shufflenet_v2_x0_5", "conv5", {}),
        ("swin_t", "permute", {}),
    ],
)
def test_torchvision_maps_are_what_their_pools_see(name, path, arguments):
    options = "(transform_input=true)" if arguments else ""
    model, whole = pair(f"torchvision:{name}", options, (64, 96), **arguments)
    x = torch.randn(1, 3, 64, 96)
    assert_equal_to(model(x), hooked(whole, path, x), 1e-5)


@pytest.mark.slow
def test_a_torchvision_vit_gives_its_patches_at_any_grid():
    model, whole = pair("torchvision:vit_b_32", size=224)
    x = torch.randn(1, 3, 224, 224)
    assert_equal_to(model(x).flatten(2).transpose(1, 2), hooked(whole, "encoder", x)[:, 1:], 1e-5)
    wide = build_model("torchvision:vit_b_32(stage=2)", input_size=(64, 96))
    assert wide(torch.randn(1, 3, 64, 96)).shape == (1, 768, 2, 3)


def test_a_size_error_names_input_size():
    model = build_model("test_vit2(dynamic_img_size=false)+avg", input_size=(32, 48))
    with pytest.raises(ValueError, match=r"built for input_size=\(32, 48\)"):
        model(torch.zeros(1, 3, 64, 64))
    with pytest.raises(SpecError, match=r"Its own size is input_size=\(224, 224\)"):
        build_model("torchvision:alexnet", input_size=16)


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "test_vit", "test_convnext"])
@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels(name, channels):
    model = build_model(f"{name}+avg", input_size=(32, 64), in_chans=channels)
    assert model(torch.randn(2, channels, 32, 64)).shape == (2, *model.output_shape)
    assert len(timm.data.resolve_model_data_config(model)["mean"]) == channels


@pytest.mark.parametrize("name", ["vgg11", "test_convnext", "lcnet_035", "crossvit_tiny_240"])
def test_dead_parameters_are_gone_for_good(name):
    if "crossvit" in name and not hasattr(timm.models.CrossVit, "forward_intermediates"):
        pytest.skip("this timm gives no map of CrossViT")
    model = build_model(f"{name}+avg", input_size=64).requires_grad_(True)
    model(torch.randn(2, 3, 64, 64)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    assert sum(t.numel() for t in model.state_dict().values()) < 10e6


@pytest.mark.parametrize("name", [TINY, "torchvision:shufflenet_v2_x0_5", "levit_128s"])
def test_freezing_covers_weights_and_statistics(name):
    model = build_model(f"{name}+avg", num_classes=2, input_size=64)
    objective, x = fgblocks.Objective(model), torch.randn(2, 3, 64, 64)
    optimizer = torch.optim.AdamW(model.param_groups(0.1, weight_decay=0.1))

    def changes():
        before = copy.deepcopy(model.state_dict())
        objective.train()(x, torch.tensor([0, 1])).loss.backward()
        optimizer.step()
        after = model.state_dict()
        return [key for key in after if not torch.equal(before[key], after[key])]

    assert any("backbone" in key and "running_mean" in key for key in changes())
    model.freeze_backbone()
    assert {key.split(".")[1] for key in changes()} == {"classifier"}
    for keep in (True, False):
        model.freeze_backbone(False, keep_statistics=keep)
        changed = [key for key in changes() if "backbone" in key]
        assert any("weight" in key for key in changed)
        assert any("running_mean" in key for key in changed) != keep


def test_batchnorm_on_one_value_names_the_way_out():
    model = build_model(f"{TINY}+avg", input_size=32)
    with pytest.raises(ValueError, match=r"backbone test_resnet.*freeze_backbone"):
        model(torch.randn(1, 3, 32, 32))


def test_parameter_groups_and_layer_decay():
    model = build_model("test_vit+avg", num_classes=3, input_size=32)
    groups = {g["name"]: g for g in model.param_groups(1.0, backbone_lr=0.1, weight_decay=0.5)}
    assert {name: (g["lr"], g["weight_decay"]) for name, g in groups.items()} == {
        "backbone": (0.1, 0.5),
        "backbone_no_decay": (0.1, 0),
        "head": (1, 0.5),
        "head_no_decay": (1, 0),
    }
    assert sum(len(g["params"]) for g in groups.values()) == len(list(model.parameters()))
    net = model.steps.backbone.net
    assert any(p is net.pos_embed for p in groups["backbone_no_decay"]["params"])
    optimizer = create_optimizer_v2(model, "adamw", lr=1.0, weight_decay=0.1, layer_decay=0.5)
    scale = {id(p): g["lr_scale"] for g in optimizer.param_groups for p in g["params"]}
    chain = [net.pos_embed, net.blocks[0].attn.qkv.weight, net.blocks[1].attn.qkv.weight]
    assert [scale[id(p)] / scale[id(chain[0])] for p in chain] == [1, 2, 4]
    assert scale[id(model.steps.classifier.fc.weight)] == 1


def test_each_backbone_gets_its_own_preprocessing():
    names = ["torchvision:squeezenet1_1", "test_vit"]
    model = build_model(f"concat({names[0]}+avg,{names[1]}+avg)", input_size=32).eval()
    alone = [build_model(f"{name}+avg", input_size=32).eval() for name in names]
    pixels, outputs = torch.rand(1, 3, 32, 32), []

    def normalized(model):
        return torchvision.transforms.Normalize(*map(model.pretrained_cfg.get, ("mean", "std")))(
            pixels
        )

    for single, branch in zip(alone, model.steps.concat.children(), strict=True):
        single.steps.backbone.net.load_state_dict(branch.backbone.net.state_dict())
        outputs.append(single(normalized(single)))
    assert alone[0].pretrained_cfg["mean"] != alone[1].pretrained_cfg["mean"]
    assert_equal_to(model(normalized(model)), torch.cat(outputs, 1), 1e-5)


def test_pretrained_weights_arrive_unchanged_and_the_folder_is_not_needed_again(tmp_path):
    whole, source = timm.create_model(TINY, act_layer="gelu"), tmp_path / "source"
    whole(torch.randn(4, 3, 64, 64))
    source.mkdir()
    save_file(whole.state_dict(), source / "model.safetensors")
    cfg = {
        "first_conv": "conv1.0",
        "input_size": [3, 48, 48],
        "mean": [0.1, 0.2, 0.3],
        "std": [1, 1, 1],
        "classifier": "fc",
    }
    config = {"architecture": TINY, "pretrained_cfg": cfg, "model_args": {"act_layer": "gelu"}}
    (source / "config.json").write_text(json.dumps(config))
    model = build_model(f'"local-dir:{source}"', pretrained=True)
    for key, value in model.steps.backbone.net.state_dict().items():
        assert torch.equal(value, whole.state_dict()[key])
    streams = build_model(f'channels("local-dir:{source}",start=3)', pretrained=True, in_chans=9)
    flow = streams.steps.channels.backbone.net.conv1[0].weight
    assert_equal_to(flow, whole.conv1[0].weight.repeat(1, 2, 1, 1) / 2)
    model.save_pretrained(tmp_path / "run")
    source.rename(tmp_path / "gone")
    loaded, x = fgblocks.load_model(tmp_path / "run"), torch.randn(1, 3, 48, 48)
    assert torch.equal(loaded(x), whole.eval().forward_features(x))
    config = timm.data.resolve_model_data_config(loaded)
    assert (config["input_size"], config["mean"]) == ((3, 48, 48), (0.1, 0.2, 0.3))


@pytest.mark.filterwarnings("ignore:auxiliary heads")
def test_pretrained_torchvision_keeps_transform_input_and_adapts_channels(tmp_path, monkeypatch):
    whole = torchvision.models.googlenet(init_weights=False, transform_input=True).eval()
    weights = torchvision.models.GoogLeNet_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: whole.state_dict())
    build_model("torchvision:googlenet", pretrained=True, input_size=64).save_pretrained(tmp_path)
    x = torch.randn(1, 3, 64, 64)
    assert_equal_to(fgblocks.load_model(tmp_path)(x), hooked(whole, "inception5b", x))
    grey = build_model("torchvision:googlenet", pretrained=True, input_size=64, in_chans=1)
    first = grey.steps.backbone.net.conv1.conv.weight
    assert_equal_to(first, whole.conv1.conv.weight.sum(1, keepdim=True))


@pytest.mark.parametrize("name", [f"{TINY}(stage=2)", "torchvision:squeezenet1_1", "test_vit"])
def test_a_model_pickles_as_spawned_workers_need(name):
    model, x = build_model(f"{name}+aken", input_size=32).eval(), torch.randn(1, 3, 32, 32)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("name", [TINY, "test_vit"])
def test_a_checkpoint_as_timm_saves_it(name, tmp_path):
    """Its stored `global_pool` decides where a ViT's last norm is, so it must reach the save."""
    net = timm.create_model(name, global_pool="avg", num_classes=7).eval()
    arguments = {"global_pool": "avg", "num_classes": 7}
    timm.models._hub.save_for_hf(net, tmp_path, model_args=arguments, safe_serialization=True)
    model = build_model(f'"local-dir:{tmp_path}"', pretrained=True)
    model.save_pretrained(tmp_path / "run")
    x = torch.randn(1, *model.pretrained_cfg["input_size"])
    expected = net.forward_intermediates(x, 1, norm=True, intermediates_only=True)[0]
    assert torch.equal(fgblocks.load_model(tmp_path / "run")(x), expected)


@pytest.mark.parametrize("name", ["test_vit", "hiera_tiny_224"])
def test_patch_dropout_cannot_change_a_map(name):
    with pytest.warns(UserWarning, match="patch_drop_rate is turned off"):
        model = build_model(f"{name}(patch_drop_rate=0.5,drop_path_rate=0.0)+avg", input_size=64)
    x = torch.randn(2, 3, 64, 64)
    assert_equal_to(model.train()(x), model.eval()(x))


@pytest.mark.filterwarnings("error")
def test_patch_dropout_stays_where_no_map_is_read():
    model = build_model("test_vit(patch_drop_rate=0.5)+cls", input_size=64)
    x = torch.randn(2, 3, 64, 64)
    trained, evaluated = model.train()(x), model.eval()(x)
    assert trained.shape == evaluated.shape and not torch.allclose(trained, evaluated)


def test_global_pool_points_to_the_taps(recwarn):
    build_model("test_vit(global_pool=avg)+pooled", input_size=32)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"global_pool=token.*\+pooled.*\+cls"):
        build_model("test_vit(global_pool=token)+avg", input_size=32)


@pytest.mark.parametrize("frozen", [True, False])
def test_update_bn_estimates_held_statistics_anew(frozen):
    model, batches = build_model(f"{TINY}+avg", input_size=32), [torch.randn(8, 3, 32, 32) + 3]
    free = copy.deepcopy(model)
    model.freeze_backbone(frozen, keep_statistics=not frozen)
    for each in (model, free):
        torch.optim.swa_utils.update_bn(batches, each)
    model(torch.randn(8, 3, 32, 32))  # They are held again afterwards.
    assert_equal_to(model.state_dict(), free.state_dict())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("test_vit(depth=1000000)", "depth is limited to 2,000"),
        ("test_vit(depth=2000)", "limited to 10,000 modules"),
        ("test_vit(embed_dim=40000)", "limited to 8,000,000,000 parameters"),
        ("test_convnext(dims=[8,8,8,90000])", "limited to 8,000,000,000 parameters"),
        ("torchvision:mobilenet_v2(width_mult=9000.0)", "limited to 8,000,000,000 parameters"),
    ],
)
def test_an_absurd_network_is_refused_before_it_is_made(spec, message):
    with pytest.raises(SpecError, match=message):
        build_model(spec)


@pytest.mark.parametrize("surviving_calls", [0, 1, 2, 3])
def test_running_out_of_memory_is_not_blamed_on_the_spec(surviving_calls, monkeypatch):
    forward, calls = timm.models.ResNet.forward_features, iter(range(surviving_calls))

    def failing(net, x):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return forward(net, x)

    monkeypatch.setattr(timm.models.ResNet, "forward_features", failing)
    with pytest.raises(torch.OutOfMemoryError):
        build_model(f"{TINY}(stage=layer2)", input_size=32)(torch.zeros(2, 3, 48, 48))


def test_a_cut_does_not_depend_on_the_devices_own_random_stream():
    stream = torch.Generator()

    class OwnStream(torch.overrides.TorchFunctionMode):
        """As on a GPU, which the CPU's seed does not reach."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.randn and "device" not in kwargs:
                kwargs["generator"] = stream
            return function(*args, **kwargs)

    with OwnStream():
        assert build_model(f"{TINY}(stage=layer2)", input_size=32).output_shape == (48, 4, 4)


@pytest.mark.parametrize(
    ("spec", "count", "trained"),
    [
        (f"{TINY}+avg", 2, ("layer3.", "layer4.")),
        (f"{TINY}(stage=layer2)+avg", 1, ("layer2.",)),
        ("test_vit+cls", 2, ("blocks.4.", "blocks.5.", "norm.")),
        ("test_vit3+pooled", 1, ("blocks.8.", "norm.", "attn_pool.")),
        ("torchvision:squeezenet1_1+avg", 1, ("features.12.",)),
    ],
)
def test_the_last_blocks_and_what_follows_them(spec, count, trained):
    backbone = build_model(spec, input_size=32).steps.backbone
    expected = {p for name, p in backbone.net.named_parameters() if name.startswith(trained)}
    assert set(backbone.last_blocks(count)) == expected
    assert set(backbone.last_blocks(99)) == set(backbone.parameters())
    assert backbone.is_transformer == ("vit" in spec)
