"""A recipe does what it says, or is refused."""

import copy
import json
import logging
import math
import random
import tomllib

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import fgblocks
from fgblocks.data.reading import read_data
from fgblocks.data.views import Views
from fgblocks.options.commands import TrainOptions
from fgblocks.runtime import Runtime
from fgblocks.tasks.classification import Classification
from fgblocks.training.recipe import SHIPPED, read_recipe, resolve_recipe
from fgblocks.training.setting_up import set_up
from fgblocks.training.trainer import Trainer
from tests.helpers import TINY, assert_equal_to, run

STEM = f"{TINY}(stage=layer1)"
SMALL = {"pretrained": False, "input_size": 32}
EXAMPLE = """
start = "calibrated"
keep = "last"
batch_size = 16
label_smoothing = 0.0

[augment]
scale = [0.5, 1.0]

[[phase]]
epochs = 10
train = "all"
optimizer = "momentum"
momentum = 0.9
lr = 0.006
backbone_lr = 0.0012
weight_decay = 0.001
schedule = "constant"
warmup_epochs = 0
"""


def plain(phase=(), **keys):
    phase = {"epochs": 4, "lr": 0.05, "schedule": "constant", **dict(phase)}
    return {"start": "given", "keep": "last", **keys, "phase": [phase]}


def vectors():
    return TensorDataset(torch.randn(12, 6), torch.arange(12) % 3)


def linear_head():
    return fgblocks.build_head("linear(dim=5)+classifier(scale=none)", (6,), num_classes=3)


@pytest.mark.parametrize(
    ("phase", "optimizer", "options", "rates"),
    [
        ({"optimizer": "momentum", "momentum": 0.8}, torch.optim.SGD, {"momentum": 0.8}, [1] * 4),
        (
            {"optimizer": "sgd", "schedule": "step", "decay_epochs": 2, "decay_rate": 0.5},
            torch.optim.SGD,
            {"momentum": 0.9, "nesterov": True},
            [1, 1, 0.5, 0.5],
        ),
        (
            {"schedule": "cosine", "warmup_epochs": 2},
            torch.optim.AdamW,
            {},
            [0.5, *((1 + math.cos(math.pi * step / 5)) / 2 for step in (2, 3, 4))],
        ),
    ],
)
def test_a_run_equals_a_plain_loop(phase, optimizer, options, rates):
    data, head = vectors(), linear_head()
    recipe = plain(phase | {"weight_decay": 0.1}, label_smoothing=0.2)
    trained = fgblocks.train(head, data, recipe=recipe)
    groups = [
        {"params": [p for p in head.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    stepper, (x, labels) = optimizer(groups, **options), data.tensors
    for rate in rates:
        for group in stepper.param_groups:
            group["lr"] = 0.05 * rate
        stepper.zero_grad()
        cross_entropy(head(x), labels, label_smoothing=0.2).backward()
        stepper.step()
    assert (trained.epoch, trained.validation) == (4, {})
    assert_equal_to(trained.model.state_dict(), head.state_dict(), 1e-4)


def first_epoch(head, data, recipe, tmp_path):
    fgblocks.train(head, data, recipe=recipe, epochs=1, lr=0, json=tmp_path / "run.json")
    return json.loads((tmp_path / "run.json").read_text())["epochs"][0]


@pytest.mark.filterwarnings("ignore:Not calibrated")
def test_smoothing_reaches_each_term_of_a_head_with_its_own_loss(tmp_path):
    head = fgblocks.build_head("tree(height=2)", (8, 3, 3), num_classes=3)
    x, labels = torch.randn(12, 8, 3, 3), torch.arange(12) % 3
    epoch = first_epoch(head, TensorDataset(x, labels), plain(label_smoothing=0.3), tmp_path)
    output, aux = head.train().forward_aux(x)
    leaves = aux["tree.leaf_log_probs"].unbind(1)
    losses = [cross_entropy(y, labels, label_smoothing=0.3).item() for y in (output, *leaves)]
    assert epoch["terms"] == pytest.approx({"mixture": losses[0], "leaves": sum(losses[1:])}, 1e-4)
    assert epoch["loss"] == pytest.approx(sum(losses), 1e-4)


def test_mixup_blends_the_inputs_and_the_labels_alike(tmp_path):
    labels, seen = torch.arange(12) % 3, []
    head = fgblocks.build_head("classifier(scale=none)", (3,), num_classes=3)
    head.steps.classifier.fc.weight.data.normal_()
    head.steps.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    data = TensorDataset(torch.eye(3)[labels], labels)  # Each input is its own soft label.
    epoch = first_epoch(head, data, plain(augment={"mixup": 5.0}), tmp_path)
    mixed = seen[-1]
    assert mixed.amax(1).min() < 0.9
    assert epoch["loss"] == pytest.approx(cross_entropy(head(mixed), mixed).item(), 1e-4)


def test_averaging_saves_a_share_of_the_starting_weights():
    data, head = vectors(), linear_head()
    tuned, mixed = (fgblocks.train(head, data, recipe=plain(average=a)).model for a in ([], [0.25]))
    for start, end, mean in zip(*(m.parameters() for m in (head, tuned, mixed)), strict=True):
        assert_equal_to(mean, 0.25 * start + 0.75 * end, 1e-5)


@pytest.mark.parametrize("shares", [[0.1, 0.9], [0.9, 0.1]])
def test_validation_chooses_among_the_averages(shares, tmp_path):
    data = vectors()
    recipe = plain({"epochs": 20}, keep="best", monitor="loss", validations=1, average=shares)
    fgblocks.train(linear_head(), {"train": data, "val": data}, tmp_path, recipe=recipe)
    assert "with 10% of the starting weights" in (tmp_path / "README.md").read_text()


def test_only_a_fitted_start_sees_the_labels():
    labels = torch.arange(60) % 3
    x = torch.randn(60, 6) + 6 * torch.eye(3, 6)[labels]
    head = fgblocks.build_head("whiten(dim=4)", (6,), num_classes=3)
    with pytest.warns(UserWarning, match="Not calibrated"):
        given, calibrated, fitted = (
            fgblocks.train(head, TensorDataset(x, labels), recipe=plain(start=start), lr=0).model
            for start in ("given", "calibrated", "fitted")
        )
    assert (given.config.calibrated, calibrated.config.calibrated) == ([], ["whiten"])
    assert calibrated.steps.classifier.fc.weight.equal(head.steps.classifier.fc.weight)
    assert fitted(x).argmax(1).equal(labels)


def test_the_saved_recipe_repeats_the_run_and_the_outputs_describe_it(photos, tmp_path):
    (mine := tmp_path / "mine.toml").write_text(EXAMPLE)
    first, second = tmp_path / "first", tmp_path / "second"
    command = ["train", f"{STEM}+gem", "--data", photos, "--no-pretrained", "--input-size", 32]
    outputs = ["--json", tmp_path / "run.json", "--report", tmp_path / "run.html"]
    assert "validation" not in run(
        *command, "--out", first, "--recipe", mine, "--epochs", 2, *outputs
    )
    saved = tomllib.loads((first / "recipe.toml").read_text())
    assert (saved["phase"][0]["epochs"], saved["update_statistics"]) == (2, True)
    run(*command, "--out", second, "--recipe", first / "recipe.toml")
    assert_equal_to(*(fgblocks.load_model(out).state_dict() for out in (first, second)), 0)
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["recipe"], record["epoch"], len(record["epochs"])) == (saved, 2, 2)
    assert f"{record['epochs'][1]['loss']:.3f}" in (tmp_path / "run.html").read_text()
    card = (first / "README.md").read_text()
    assert "--recipe RECIPE" in card and "epoch 2 of 2" in card and "Validation" not in card
    other = run(*command, "--out", second, "--recipe", "acnet", "--resume", status=1)
    assert "another recipe" in other
    (second / "recipe.toml").write_text(EXAMPLE)
    assert "was edited" in run(*command, "--out", second, "--overwrite", status=1)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_survives_toml(name, tmp_path):
    (recipe := read_recipe(name)).save(tmp_path)
    assert read_recipe(tmp_path / "recipe.toml") == recipe


def test_epochs_are_shared_and_a_phase_without_weights_is_skipped(caplog):
    def phases(head):
        model = fgblocks.build_model(f"{STEM}+{head}", input_size=32)
        options = TrainOptions(model, None, recipe="two-phase", epochs=8, lr=0.5)
        recipe = resolve_recipe(options, "head", model, Classification())
        return [(p.train, p.epochs, p.warmup_epochs, p.lr) for p in recipe.phase]

    assert phases("avg+linear") == [("head", 2, 0.1, 0.5), ("all", 6, 0.3, 0.5)]
    with caplog.at_level(logging.INFO, "fgblocks"):
        assert phases("avg") == [("all", 6, 0.3, 0.5)]
    assert "skipping 2 epochs" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("finetun", "Did you mean 'finetune'"),
        (plain(batchsize=4), "no key 'batchsize'. Did you mean 'batch_size'"),
        (plain({"schedule": "cosin"}), "Did you mean 'cosine'"),
        (plain({"optimizer": "adamww"}), "Did you mean 'adamw'"),
        (plain({"momentum": 0.5}), "adamw takes no momentum"),
        (plain({"decay_rate": 0.5}), 'need schedule = "step"'),
        (plain({"lr": "1e-3"}), "phase.lr must be a number"),
        (plain({"lr": math.nan}), "phase.lr must be a number"),
        (plain({"epochs": 1.5}), "epochs must be a whole number of 1 or more"),
        (plain(augment={"scale": 0.5}), "scale must be two numbers"),
        (plain(augment={"scale": [0.9, 0.5]}), "least area"),
        (plain(temporary_classifier=True), 'keep = "best"'),
        ({"phase": {"epochs": 1}}, r"\[\[phase\]\]"),
        ({"phase": [{"epochs": 1}]}, "needs the key 'lr'"),
        (__file__, "not valid TOML"),
    ],
)
def test_a_bad_recipe_is_named(recipe, message):
    with pytest.raises(ValueError, match=message):
        read_recipe(recipe)


@pytest.mark.filterwarnings("ignore:Not calibrated")
@pytest.mark.parametrize(
    ("head", "recipe", "task", "message"),
    [
        ("avg+semantic(dims=[5])", plain(label_smoothing=0.1), None, "soft labels"),
        ("avg+l2", plain(label_smoothing=0.1), "retrieval", "do not apply to the task retrieval"),
        ("acnet", "refit", None, "ordinary classifier"),
        ("avg+box", plain(augment={"mixup": 1}), None, "targets of box"),
        ("avg", plain(augment={"auto_augment": "best"}), None, "no auto_augment 'best'"),
        ("avg", plain(augment={"auto_augment": "rand", "views": 1}), None, "there are none"),
    ],
)
def test_what_a_head_cannot_do_is_refused(photos, head, recipe, task, message):
    with pytest.raises(ValueError, match=message):
        fgblocks.train(f"{STEM}+{head}", photos / "images.csv", recipe=recipe, task=task, **SMALL)


@pytest.mark.parametrize("resize", ["crop", "squash"])
def test_auto_augment_and_scale_change_a_view_repeatably(photos, resize):
    config = fgblocks.build_model(f"{STEM}+avg", input_size=32, resize=resize).pretrained_cfg
    examples, state = read_data(photos, multi_image=False), random.getstate()

    def seen(**augment):
        views = Views(examples, config, **augment)
        return torch.stack([views[row, 2]["input"] for row in range(8)])

    assert seen(auto_augment="rand-m9").equal(seen(auto_augment="rand-m9"))
    assert not seen(auto_augment="rand-m9").equal(seen())
    assert not seen(scale=(0.1, 0.2)).equal(seen())
    assert random.getstate() == state


def test_frozen_weights_stay_frozen_and_foreign_layers_are_refused(photos, tmp_path):
    model = fgblocks.build_model(f"{STEM}+avg", num_classes=4, input_size=32)
    model.steps.backbone.net.conv1.requires_grad_(False)
    net = fgblocks.train(model, photos, recipe=plain(), epochs=1).model.steps.backbone.net
    assert_equal_to(net.conv1.state_dict(), model.steps.backbone.net.conv1.state_dict(), 0)
    assert not any(p.requires_grad for p in net.conv1.parameters())
    assert not net.bn1.weight.equal(model.steps.backbone.net.bn1.weight)
    model.steps.backbone.net.bn1 = nn.Sequential(copy.deepcopy(net.bn1))
    with pytest.raises(ValueError, match="could not be loaded again"):
        fgblocks.train(model, photos, tmp_path, epochs=1)


def test_stored_blocks_train_in_the_precision_that_was_asked(photos, tmp_path):
    model, kinds = fgblocks.build_model("test_vit+cls", num_classes=4, input_size=32), set()
    model.steps.backbone.net.blocks[-1].mlp.register_forward_hook(
        lambda module, _, output: kinds.update([output.dtype] if module.training else [])
    )
    fgblocks.train(model, photos, epochs=1, unfreeze=1, cache=tmp_path, precision="bf16")
    assert kinds == {torch.bfloat16}


def test_photos_that_a_model_was_tuned_on_never_validate_it(photos):
    model = fgblocks.build_model(f"{STEM}+avg", num_classes=4, input_size=32)
    options = TrainOptions(model, photos, groups="none")

    def split():
        examples = set_up(model, options, Runtime.create(), None)[0].inputs.examples
        return [{e.short_digest for e in examples.split(name)} for name in ("train", "val")]

    train, val = split()
    model.config.tuned_on = sorted(val)
    new_train, new_val = split()
    assert len(new_val) == len(val) and new_val.isdisjoint(val)
    assert new_train == train - new_val | val
    model.config.tuned_on = sorted(train | val)
    with pytest.raises(ValueError, match="has learned from the photos"):
        split()


@pytest.mark.parametrize(("margin", "sizes"), [(0, [36, 36, 40]), (1000, [36, 36])])
def test_an_epoch_that_passes_the_margin_goes_on_with_every_example(monkeypatch, margin, sizes):
    seen, run_epoch = [], Trainer.run_epoch
    monkeypatch.setattr(
        Trainer, "run_epoch", lambda *a: seen.append(len(a[0].inputs)) or run_epoch(*a)
    )
    labels = torch.arange(40) % 2
    data = torch.utils.data.TensorDataset(torch.randn(40, 8) + 2 * labels[:, None], labels)
    recipe = {"start": "given", "monitor": "loss", "margin": margin, "go_on": 0.5}
    head = fgblocks.build_head("classifier", (8,), num_classes=2)
    trained = fgblocks.train(head, data, recipe=recipe | {"phase": [{"epochs": 2, "lr": 0.01}]})
    assert (seen, trained.epoch) == (sizes, 0 if margin else 2)
