import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch

import fgblocks
from fgblocks import SpecError, build_model
from fgblocks.catalog.taps import Tap
from tests.backbones.networks import hooked, pair, trains_every_parameter
from tests.helpers import TINY, assert_equal_to, kept_for_backward

RESNET = f"{TINY}+concat(tap(stage=layer2)+avg,pooled,max)"
VIT = "test_vit+concat(cls,cls(stage=blocks.2),tap(stage=1)+avg,pooled,avg)"
TORCHVISION = "torchvision:shufflenet_v2_x0_5+concat(tap(stage=stage2)+avg,pooled)"


def grid(tokens, rows, columns):
    return tokens[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        (TINY, "layer2"),
        (TINY, "bn1"),  # before an in-place ReLU
        (TINY, -2),
        ("test_efficientnet", "blocks.2"),
        ("test_mambaout", 1),  # channels last
        ("test_vit", "blocks.2"),
        ("torchvision:squeezenet1_1", "features.0"),
        pytest.param("hiera_tiny_224", 1, marks=pytest.mark.slow),  # no module's output
        pytest.param("twins_pcpvt_small", 1, marks=pytest.mark.slow),  # tokens, on a finer grid
    ],
)
def test_a_tap_is_what_the_cut_gives_and_leaves_the_map_alone(name, stage):
    def seeded(rest):
        torch.manual_seed(1)
        return build_model(name + rest, input_size=(64, 96)).eval()

    x = torch.randn(2, 3, 64, 96)
    cut, plain = seeded(f"(stage={stage})"), seeded("")
    both, alone = seeded(f"+concat(tap(stage={stage})+avg,avg)"), seeded(f"+tap(stage={stage})")
    tapped, own = both.forward_features(x).values()
    assert_equal_to(tapped, cut(x))
    assert_equal_to(own, plain(x))
    assert_equal_to(alone(x), cut(x))
    assert alone.state_dict().keys() == cut.state_dict().keys()
    assert both.state_dict().keys() == plain.state_dict().keys()
    assert trains_every_parameter(both, x) and trains_every_parameter(alone, x)


@pytest.mark.parametrize("registers", [0, 3])
def test_the_class_token_at_the_end_and_at_a_stage(registers):
    head = "concat(cls,cls(norm=false),cls(stage=2),cls(stage=blocks.2,norm=false))"
    model, whole = pair(
        "test_vit", f"(reg_tokens={registers})+{head}", img_size=64, reg_tokens=registers
    )
    x = torch.randn(2, 3, 64, 64)
    last, middle = (hooked(whole, f"blocks.{index}", x)[:, 0] for index in (5, 2))
    expected = [whole.forward_features(x)[:, 0], last, whole.norm(middle), middle]
    assert_equal_to(model(x), torch.cat(expected, 1), 1e-5)
    assert trains_every_parameter(model, x)


def test_a_cut_network_keeps_its_final_norm_for_the_class_token_only():
    model, whole = pair("test_vit", "(stage=blocks.2)+concat(cls,max)", img_size=64)
    x = torch.randn(2, 3, 64, 64)
    tokens = hooked(whole, "blocks.2", x)
    expected = [whole.norm(tokens[:, 0]), tokens[:, 1:].amax(1)]
    assert_equal_to(model(x), torch.cat(expected, 1), 1e-5)
    assert not any("blocks.3" in key for key in model.state_dict())
    assert trains_every_parameter(model, x)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1}),
        ("cait_xxs24_224", {"depth": 1}),  # Its class token comes after the last stage.
        ("xcit_nano_12_p16_224", {"depth": 1}),
        ("pit_ti_distilled_224", {}),  # It keeps both tokens beside the map.
    ],
)
def test_no_other_token_is_taken_for_the_class_token(name, options):
    rest = "(depth=1)" * bool(options) + "+concat(cls,pooled,avg)"
    model, whole = pair(name, rest, img_size=64, **options)
    x = torch.randn(2, 3, 64, 64)
    found, features = model.forward_features(x), whole.forward_features(x)
    assert_equal_to(found["cls"], features[:, 0], 1e-5)
    assert_equal_to(found["pooled"], whole.forward_head(features, pre_logits=True), 1e-5)
    assert trains_every_parameter(model, x)


@pytest.mark.parametrize("name", [TINY, "test_vit", "test_vit2", "test_vit3", "test_mambaout"])
def test_pooled_is_timms_pre_logits(name):
    model, whole = pair(name, "+pooled", 160)
    x = torch.randn(2, 3, 160, 160)
    assert_equal_to(model(x), whole.forward_head(whole.forward_features(x), pre_logits=True))
    assert trains_every_parameter(model, x)


def test_pooled_is_what_torchvisions_last_layer_gets():
    model, whole = pair("torchvision:mobilenet_v3_small", "+pooled")
    x = torch.randn(2, 3, 64, 64)
    assert_equal_to(model(x), hooked(whole, "classifier.3", x, "input"))
    assert trains_every_parameter(model, x)
    assert model.group_matcher()("steps.backbone.net.classifier.0.weight") == 13


@pytest.mark.slow
def test_taps_of_a_torchvision_vit():
    model, whole = pair("torchvision:vit_b_32", "+concat(cls,pooled,tap(stage=3)+avg)", 224)
    x = torch.randn(1, 3, 224, 224)
    token, pooled, tapped = model.forward_features(x).values()
    assert_equal_to(token, hooked(whole, "heads", x, "input"), 1e-5)
    assert_equal_to(pooled, token)
    assert_equal_to(tapped, grid(hooked(whole, "encoder.layers.encoder_layer_3", x), 7, 7), 1e-5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{TINY}+cls", "no class token. Use pooled"),
        ("test_vit(class_token=false,reg_tokens=2,global_pool=avg)+cls", "no class token.*pooled"),
        ("cait_xxs24_224(depth=2)+cls(stage=1)", "does not hold its class token"),
        (f"{TINY}(stage=layer2)+tap(stage=layer3)", "past its cut at layer2"),
        (f"{TINY}(stage=layer2.0.act2)+tap(stage=layer3.0)", "past its cut"),
        ("test_vit(stage=2)+cls(stage=3)", "past its cut at blocks.2"),
        (f"{TINY}(stage=layer2)+pooled", "past its cut at layer2"),
        (f"{TINY}+tap(stage=layer3.0.conv1)", "inside a residual block"),
        (f"{TINY}+tap(stage=layer_3)", "Did you mean 'layer3'"),
        ("torchvision:squeezenet1_1+pooled", "gets no vector.*avg"),
    ],
)
def test_a_tap_that_cannot_be_made_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        build_model(spec, input_size=64)


def test_a_tap_that_the_pass_would_get_wrong_is_refused(monkeypatch):
    honest = timm.models.VisionTransformer.forward_intermediates

    def skewed(net, x, **options):
        result = honest(net, x, **options)
        return result if options["intermediates_only"] else (2 * result[0], result[1])

    monkeypatch.setattr(timm.models.VisionTransformer, "forward_intermediates", skewed)
    with pytest.raises(ValueError, match="does not give pooled and map as the network itself"):
        build_model("test_vit+concat(pooled,avg)", input_size=32)


def test_all_taps_come_from_one_pass_at_any_size():
    model, whole = pair("test_vit", VIT.removeprefix("test_vit"), img_size=64)
    calls, x = [], torch.randn(1, 3, 32, 80)
    model.steps.backbone.net.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    found = model.forward_features(x)["tap@blocks.1"]
    assert calls == [1]
    assert_equal_to(found, grid(hooked(whole, "blocks.1", x), 2, 5))


@pytest.mark.parametrize("spec", [RESNET, VIT, TORCHVISION])
def test_copies_and_saves_give_the_same(spec, tmp_path):
    model, x = build_model(spec, input_size=32).eval(), torch.randn(2, 3, 32, 32)
    expected = model(x)
    model.save_pretrained(tmp_path)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fgblocks.load_model(tmp_path)
    for parameter in model.parameters():
        parameter.data.zero_()
    for other in copies:
        assert torch.equal(other(x), expected)


def test_threads_can_share_a_model():
    model, inputs = build_model(RESNET, input_size=32).eval(), torch.randn(2, 1, 3, 32, 32)
    expected, barrier = [model(x) for x in inputs], threading.Barrier(2, timeout=30)

    def meet(*_):
        barrier.wait()  # Both have passed the tapped stage, and neither has read it.

    model.steps.backbone.net.layer3.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        assert_equal_to(list(pool.map(model, inputs)), expected)


@pytest.mark.parametrize("spec", [RESNET, VIT, TORCHVISION])
def test_checkpointing_saves_memory_and_keeps_the_gradients(spec):
    model, x = build_model(spec, input_size=64), torch.randn(2, 3, 64, 64)
    thrifty = copy.deepcopy(model)
    thrifty.set_grad_checkpointing()
    thrifty = copy.deepcopy(thrifty)
    assert trains_every_parameter(model, x) and trains_every_parameter(thrifty, x)
    assert_equal_to([p.grad for p in thrifty.parameters()], [p.grad for p in model.parameters()])
    assert kept_for_backward(thrifty, x) < 0.8 * kept_for_backward(model, x)
    thrifty.set_grad_checkpointing(False)
    assert kept_for_backward(thrifty, x) == kept_for_backward(model, x)


@pytest.mark.parametrize(
    "spec", ["densenet121(block_config=[2,2])+tap(stage=1)", "hrnet_w18_small"]
)
def test_checkpointing_blocks_whose_input_is_a_list_that_changes(spec):
    model, x = build_model(spec, input_size=64), torch.randn(2, 3, 64, 64)
    thrifty = copy.deepcopy(model)
    thrifty.set_grad_checkpointing()
    assert trains_every_parameter(model, x) and trains_every_parameter(thrifty, x)
    assert_equal_to([p.grad for p in thrifty.parameters()], [p.grad for p in model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "checkpointing"), [(RESNET, False), (RESNET, True), (VIT, True)])
def test_taps_compile_to_one_graph(spec, checkpointing):
    torch.compiler.reset()
    model = build_model(spec, input_size=32).eval()
    model.set_grad_checkpointing(checkpointing)
    # The eager backend, used for its speed, cannot checkpoint a BatchNorm that counts batches.
    model.freeze_backbone(False, keep_statistics=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for x in torch.randn(2, 2, 3, 32, 32):
        assert_equal_to(compiled(x), model(x))
    assert trains_every_parameter(compiled, x)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [RESNET, VIT])
def test_taps_export_to_onnx(spec):
    model, x = build_model(spec, input_size=32).eval(), torch.randn(2, 3, 32, 32)
    exported = torch.onnx.export(model, (torch.zeros_like(x),), verbose=False)
    assert_equal_to(exported(x)[0], model(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [VIT, "test_vit+cls(stage=1,norm=false)", TORCHVISION])
def test_ddp_finds_no_unused_parameter(spec):
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(build_model(spec, input_size=32))
        for x in torch.randn(2, 2, 3, 32, 32):  # The second step is the one that would raise.
            assert trains_every_parameter(model, x)
    finally:
        distributed.destroy_process_group()


def test_a_tap_of_an_unknown_kind_is_refused(register):
    @register("map", "vector")
    def odd(ctx):
        return Tap("average")

    with pytest.raises(SpecError, match="but no 'average'"):
        build_model(f"{TINY}+odd", input_size=32)
