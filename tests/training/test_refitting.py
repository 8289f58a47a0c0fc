"""Fine-tuning under a throwaway classifier, and on stored blocks."""

import copy
import logging
import re
import shutil

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.data import TensorDataset

import fgblocks
from fgblocks.data.inputs import Inputs
from fgblocks.data.reading import read_data
from fgblocks.models.extractor import Extractor
from fgblocks.options.commands import TrainOptions
from fgblocks.photos import preprocessing
from fgblocks.runtime import Runtime
from fgblocks.tasks.registry import choose_task
from fgblocks.tasks.score import Score
from fgblocks.training import throwaway
from fgblocks.training.closed_form import ClosedForm
from fgblocks.training.recipe import (
    RELATIVE_RATE,
    Phase,
    Recipe,
    default_recipe,
    relative_rate,
    resolve_recipe,
)
from fgblocks.training.run import Run
from fgblocks.training.trainer import Trainer
from tests.helpers import TINY, assert_equal_to, run

SMALL = {"pretrained": False, "input_size": 32, "batch_size": 8}


def hidden_classes(each):
    """Four classes in 4 of 32 values. A random projection to 4 mixes them with the noise."""
    labels = torch.arange(4).repeat(each)
    return TensorDataset(torch.randn(len(labels), 32) + 4 * torch.eye(4, 32)[labels], labels)


def prepared(model, data):
    examples = read_data(data, multi_image=False)
    task = choose_task(examples, "classify", None, 25).for_data(examples)
    return task, Inputs.of(examples, model, Runtime.create(), targets=task.targets, mirror=False)


def test_tuning_pays_and_leaves_a_closed_form_classifier_of_all_the_photos():
    data = {"train": hidden_classes(40), "val": hidden_classes(15), "test": hidden_classes(100)}
    head = fgblocks.build_head("linear(dim=4)", (32,), num_classes=4)
    start, tuned = (fgblocks.train(head, data, epochs=4, batch_size=8, lr=lr) for lr in (0, 0.03))
    assert start.epoch == 0
    assert tuned.test["top1"] > start.test["top1"] + 15
    vectors = tuned.model.embed(torch.cat([data[name].tensors[0] for name in ("train", "val")]))
    assert_equal_to(tuned.model.steps.classifier.center.mean, vectors.mean(0), 1e-4)


def test_the_throwaway_classifier_starts_from_cosines_to_the_class_means():
    data = hidden_classes(10)
    head = fgblocks.build_head("linear(dim=8)", (32,), num_classes=4).eval()
    throwaway.start(head, *prepared(head, data))
    x, labels = data.tensors
    vectors = head.embed(x).double()
    z = normalize(vectors - vectors.mean(0))
    means = normalize(torch.stack([z[labels == label].mean(0) for label in range(4)]))
    assert_equal_to(head(x).double(), 16 * z @ means.T, 1e-4)
    assert_equal_to(head.train()(x + 1), head(x), 1e-3)  # The centre follows the batch.


def test_confidence_comes_from_photos_that_tuning_never_saw():
    """The layer learns the noise by heart, so folds over its photos would be sure and right."""
    data = {
        name: TensorDataset(torch.randn(size, 256), torch.arange(size) % 4)
        for name, size in (("train", 80), ("val", 80))
    }
    head = fgblocks.build_head("linear(dim=16)", (256,), num_classes=4)
    task, inputs = prepared(head, data)
    throwaway.start(head, task, inputs.split("train"))
    phase = Phase(epochs=8, train="head", lr=0.02, backbone_lr=0)
    recipe = Recipe(phase=(phase,), batch_size=8, temporary_classifier=True, validations=1)
    training = Run(head, inputs, recipe, ClosedForm(task))
    score = list(training.epochs())[-1]
    x, labels = data["train"].tensors
    assert (head.eval()(x).argmax(1) == labels).float().mean() > 0.9
    assert len(score.examples) == 80
    assert score.value < 45
    model = training.kept.model
    scores = model(torch.randn(500, 256))
    assert scores.softmax(1).amax(1).mean() < 0.45
    assert (-scores.amax(1) > model.config.novelty_threshold).float().mean() < 0.25


@pytest.mark.parametrize(
    ("keep", "losses", "epoch"),
    [
        ("best", [1, 0.5, 0.55], 1),
        ("best", [1, 0.5, 0.5], 2),
        ("best", [1, 1, 1.01], 0),
        ("last", [1, 0.5, 2], 2),
    ],
)
def test_the_best_epoch_has_the_lowest_loss(keep, losses, epoch):
    head = fgblocks.build_head("linear(dim=4)", (32,), num_classes=4)
    task, inputs = prepared(head, {"train": hidden_classes(2), "val": hidden_classes(4)})
    training = Run(head, inputs, Recipe(phase=(), keep=keep, monitor="loss"), ClosedForm(task))
    spread = 0.4 * torch.tensor([1, -1]).repeat(8)
    for number, loss in enumerate(losses):
        training.offer(head, number, Score("loss", inputs.split("val").examples, loss + spread))
    assert training.kept.epoch == epoch


@pytest.mark.parametrize("seen", ["all", "train"])
def test_a_run_that_does_harm_gives_back_the_model_that_it_was_given(photos, tmp_path, seen):
    data = shutil.copytree(photos, tmp_path / "data")
    if seen == "train":  # With no test split, `fit` keeps val out.
        (data / "test").rename(data / "val")
    given = fgblocks.fit(f"{TINY}(stage=layer1)+gem", data, **SMALL).model
    given.config.temperature = 0.05  # Sure and right, and unlike any refit.
    trained = fgblocks.train(given, data, epochs=1, backbone_lr=3, batch_size=8)
    assert trained.epoch == 0
    assert trained.model.config == given.config
    assert_equal_to(trained.model.state_dict(), given.state_dict(), 0)


@pytest.mark.parametrize(
    ("head", "options", "refits"),
    [
        ("avg", {}, True),
        ("avg+box", {"head_epochs": 1}, True),
        ("avg", {"head_epochs": 8}, False),
        ("acnet", {}, False),
        ("avg+semantic(dims=[5])", {}, False),
    ],
)
def test_only_a_closed_form_classifier_is_thrown_away(head, options, refits):
    model = fgblocks.build_model(f"{TINY}+{head}", num_classes=4, input_size=32)
    task, _ = prepared(fgblocks.build_head("l2", (32,)), hidden_classes(2))
    given = TrainOptions(model, None, epochs=8, **options)
    recipe = resolve_recipe(given, default_recipe(given, model, task), model, task)
    assert (recipe.temporary_classifier, recipe.epochs) == (refits, 8)
    head_epochs = sum(phase.epochs for phase in recipe.phase if phase.train == "head")
    assert head_epochs == options.get("head_epochs", 0 if refits else 2)
    assert refits or head_epochs == 8 or recipe.phase[-1].backbone_lr == 1e-4


def test_the_rate_follows_the_size_of_the_weights_and_the_blocks_of_a_transformer():
    model = fgblocks.build_model("test_vit+avg", num_classes=4, input_size=32)
    for size in (0.25, 0.02):
        for parameter in model.parameters():
            parameter.data = size * torch.randn_like(parameter).sign()
        assert relative_rate(model, 2) == pytest.approx(size * RELATIVE_RATE)
    assert relative_rate(model, 6) == pytest.approx(0.01 * RELATIVE_RATE)
    assert relative_rate(model, None) < relative_rate(model, 6)


@pytest.mark.parametrize(
    ("spec", "renewed"),
    [
        ("concat(netvlad(clusters=2)+unit,avg+unit)", ["classifier", "unit", "unit"]),
        ("avg+whiten(dim=4)", ["classifier", "whiten"]),
        ("avg+whiten(dim=4)+linear(dim=4)", ["classifier"]),
    ],
)
def test_a_refit_spares_trained_steps_and_those_that_feed_them(spec, renewed):
    head = fgblocks.build_head(spec, (8, 3, 3), num_classes=2)
    assert [path.split(".")[-1] for path in throwaway._renewed(head)] == renewed


def test_a_run_is_validated_at_each_quarter(caplog):
    head = fgblocks.build_head("linear(dim=4)", (32,), num_classes=4)
    recipe = {"validations": 4, "phase": [{"epochs": 1, "lr": 1e-3}]}
    for epochs, validated in ((2, [1, 2]), (6, [2, 3, 5, 6])):
        caplog.clear()
        with caplog.at_level(logging.INFO, "fgblocks"):
            fgblocks.train(head, hidden_classes(10), epochs=epochs, recipe=recipe)
        assert list(map(int, re.findall(r"Epoch (\d)/.*validation", caplog.text))) == validated


@pytest.mark.parametrize(
    ("spec", "stored"),
    [
        ("test_vit+cls", 1),
        ("test_vit+concat(tap(stage=1)+avg,avg)", 2),
        (f"{TINY}+concat(tap(stage=layer1)+gem,avg)", 2),
        ("test_convnext+avg", 1),
    ],
)
def test_stored_blocks_give_the_outputs_and_gradients_of_the_whole_model(spec, stored):
    model = fgblocks.build_model(spec, num_classes=3, input_size=32).eval()
    model.freeze_backbone(False, last_blocks=1)
    prefix, x = Extractor.before(model, 1), torch.randn(3, 3, 32, 32)
    assert len(prefix.shapes) == stored
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    outputs = prefix.head_of(model)(torch.cat(list(prefix(x).values()), 1)), model(x)
    assert_equal_to(*outputs, 1e-5)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), trained) for y in outputs), strict=True
    ):
        assert_equal_to(*pair, 1e-4)


def test_frozen_blocks_run_once_a_view_and_never_in_a_later_run(photos, tmp_path, caplog):
    model = fgblocks.build_model("test_vit+cls", num_classes=4, input_size=32)
    images = []
    model.steps.backbone.net.blocks[0].mlp.register_forward_hook(
        lambda _, inputs, output: images.append(len(output))
    )
    options = {"epochs": 4, "unfreeze": 2, "cache": tmp_path / "cache", "backbone_lr": 1e-3}
    with caplog.at_level(logging.INFO, "fgblocks"):
        first = fgblocks.train(model, photos, tmp_path / "run", **options)
    assert sum(images) == 2 + 2 * 24 + 12  # a dry run, both views of train and val, and the test
    losses = [float(loss) for loss in re.findall(r"\): loss ([\d.]+)", caplog.text)]
    assert losses[-1] < losses[0]
    tuned = torch.load(tmp_path / "run/checkpoint.pt")["model"]
    moved = " ".join(
        key for key, value in model.state_dict().items() if not tuned[key].equal(value)
    )
    assert set(re.findall(r"net\.(blocks\.\d|\w+)", moved)) == {"blocks.4", "blocks.5", "norm"}
    images.clear()
    second = fgblocks.train(model, photos, **options)
    assert sum(images) == 2
    assert_equal_to(second.model.state_dict(), first.model.state_dict(), 1e-5)
    assert fgblocks.evaluate(tmp_path / "run", photos)["top1"] == first.test["top1"]


@pytest.mark.parametrize(
    ("head", "flags", "message"),
    [
        ("avg", [], "needs --unfreeze"),
        ("avg", ["--unfreeze", 1, "--update-statistics"], "cannot go with --update-statistics"),
        ("avg", ["--unfreeze", 99], "leaves none"),
        ("concat(tap(stage=0)+avg,avg)", ["--unfreeze", 1], "cannot be stored"),
        ("concat(tap(stage=layer1.0.act2)+avg,avg)", ["--unfreeze", 1], "cannot be stored"),
    ],
)
def test_blocks_that_cannot_be_stored_are_refused(photos, tmp_path, head, flags, message):
    flags = [*flags, "--cache", tmp_path / "cache", "--no-pretrained", "--input-size", 32]
    assert message in run(
        "train", f"resnet18+{head}", "--data", photos, "--out", tmp_path / "run", *flags, status=1
    )


def test_moments_of_another_device_take_the_layout_of_their_weights(photos):
    model = fgblocks.build_model(f"{TINY}(stage=layer1)+avg", num_classes=4, input_size=32)
    task, inputs = prepared(model, photos / "train")
    phase = Phase(epochs=2, train="all", lr=2e-3, backbone_lr=2e-4)
    trainer = Trainer(task, model, inputs, Recipe(phase=(phase,)), seed=0)
    trainer.begin_phase(0)
    trainer.run_epoch(0)
    saved, ends = copy.deepcopy((model.state_dict(), trainer.state_dict())), []
    for layout in (torch.Tensor.clone, torch.Tensor.contiguous):
        weights, state = copy.deepcopy(saved)
        for moments in state["optimizer"]["state"].values():
            moments.update({name: layout(value) for name, value in moments.items()})
        model.load_state_dict(weights)
        trainer.load_state_dict(state, same_phase=True)
        trainer.run_epoch(1)
        ends.append(copy.deepcopy(model.state_dict()))
    assert_equal_to(*ends, 0)


@pytest.mark.parametrize(
    ("options", "size", "trim"),
    [
        ({}, 16, 0.3),
        ({"batch_size": 5}, 5, 0.3),
        ({"recipe": "two-phase", "head_epochs": 0}, 32, 0.1),
    ],
)
def test_the_batches_and_the_crops_follow_the_recipe(photos, monkeypatch, options, size, trim):
    sizes, trims, begin = set(), set(), Trainer.begin_phase

    def begin_phase(trainer, *arguments):
        sizes.add(trainer.runtime.batch_size)
        begin(trainer, *arguments)

    monkeypatch.setattr(Trainer, "begin_phase", begin_phase)
    monkeypatch.setattr(
        preprocessing,
        "random_trim",
        lambda at, _, scale: trims.add(round(1 - scale[0] ** 0.5, 6)) or (0, 0, *at),
    )
    small = {"pretrained": False, "input_size": 32, "resize": "squash", "epochs": 1}
    fgblocks.train(f"{TINY}+gem", photos, **small, **options)
    assert (sizes, trims) == ({size}, {trim})
