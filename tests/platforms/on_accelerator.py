"""Heads and commands give the CPU's values on the stand-in accelerator.

test_devices.py runs these tests in a process of their own. To run one, name this file to pytest.
"""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

import fgblocks
from fgblocks.ops.nearest import nearest
from fgblocks.ops.solver import Scatter
from fgblocks.testing.case import CLASSES, Case, Unsuitable
from fgblocks.training.trainer import Trainer
from tests.helpers import TINY, assert_equal_to, run
from tests.photos import COLOURS, write_places, write_sets
from tests.platforms import accelerator
from tests.platforms.accelerator import NAME, DeviceTensor
from tests.training.test_large_fits import stream

accelerator.install()

SMALL = ("--no-pretrained", "--input-size", 32)
ONE_OF_EACH_PHASE = ("--epochs", 2, "--head-epochs", 1, *SMALL)
# Their defaults are too large for these inputs, or they have none.
OPTIONS = {
    "boq": "(width=8,queries=3,blocks=1,rows=2)",
    "semantic": f"(dims=[{CLASSES}])",
    "tap": "(stage=0)",
    "whiten": "(dim=4)",
}
HEADS = [
    *(name + OPTIONS.get(name, "") for name in fgblocks.list_blocks()),
    "concat(avg,cas+max)+l2",
    "each(linear(dim=4))+ghostvlad",
    "aken(features=32,reduce=3)",
    "changes(linear(dim=4))+ghostvlad",
    "avg+whiten(dim=4,within_class=true)",
]


def assert_alike(actual, expected):
    """For JSON values, in which only times may differ by more than rounding."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - {"milliseconds", "seconds"}:
            assert_alike(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3)
    else:
        assert actual == expected


def read_json(folder):
    return json.loads((folder / "out.json").read_text())


def weights(folder):
    return load_file(folder / "model/model.safetensors")


@pytest.fixture
def on_both(tmp_path, monkeypatch):
    """Runs a command on the device and on the CPU, and gives the folder that each ran in."""
    # The CPU's faster layout and attention round otherwise, which Adam and near ties magnify.
    monkeypatch.setattr("fgblocks.runtime.CHANNELS_LAST", ())

    def run_twice(*arguments):
        for device in (NAME, "cpu"):
            (tmp_path / device).mkdir(exist_ok=True)
            monkeypatch.chdir(tmp_path / device)
            DeviceTensor.operations = 0
            run(*arguments, "--device", device, "--precision", "no", "--batch-size", 12)
            assert DeviceTensor.operations > 100 if device == NAME else not DeviceTensor.operations
        return tmp_path / NAME, tmp_path / "cpu"

    with sdpa_kernel(SDPBackend.MATH):
        yield run_twice


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    return write_places(tmp_path_factory.mktemp("places")) / "images.csv"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("saved")
    spec = f"{TINY}(stage=layer2)+concat(cas+avg+box,netvlad(clusters=2),attention_pool)"
    flags = ("--data", photos / "images.csv", "--out", folder, "--epochs", 1, *SMALL)
    run("train", spec, *flags, "--device", "cpu")
    return folder


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + torch.ones(2), "both on the device and on the CPU"),
        (lambda x: torch.ones(3)[x.long()], "both on the device and on the CPU"),
        (lambda x: x.double(), "no torch.float64"),
        (lambda x: x.normal_(generator=torch.Generator()), "CPU generator"),
        (lambda x: x.numpy(), "no NumPy array"),
    ],
)
def test_the_stand_in_refuses_what_a_gpu_would(misuse, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse(torch.ones(2, device=NAME))


def build_for_any_input(spec):
    for shape in ((16, 4, 4), (6, 16), (16,)):
        try:
            return Case(spec, shape, 12, 0, None).build(), torch.randn(12, *shape)
        except Unsuitable:
            continue
    raise AssertionError(f"{spec} takes none of these inputs")


def calibrated_step(model, x, device):
    """The calibrated state, and a training pass's output, losses and gradients."""
    model, x = copy.deepcopy(model).to(device), x.to(device, copy=True)
    boxes, labels = torch.linspace(0.2, 0.8, 4 * len(x)).view(-1, 4), torch.arange(len(x)) % CLASSES
    batch = {"input": x, "label": labels.to(device), "box": boxes.to(device)}
    if x.ndim == 3:
        batch["mask"] = (torch.arange(x.shape[1]) < 3 + labels[:, None]).to(device)
    resources = {"class_embeddings": [torch.eye(CLASSES, device=device)]}
    fgblocks.calibrate(model, [batch], supervised=True, resources=resources)
    found = {name: value.clone() for name, value in model.state_dict().items()}
    torch.manual_seed(0)
    objective = fgblocks.Objective(model.train(), lambda y, _: y.sin().mean())
    result = objective(x.requires_grad_().clone(), batch, batch.get("mask"))
    result.loss.backward()
    found |= {f"gradient of {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    found |= {"output": model.eval()(x, batch.get("mask")), "gradient": x.grad, **result.terms}
    assert {value.device.type for value in found.values()} == {device}
    return {name: value.detach().cpu() for name, value in found.items()}


@pytest.mark.parametrize("spec", HEADS)
def test_head(spec):
    model, x = build_for_any_input(spec)
    assert_equal_to(calibrated_step(model, x, NAME), calibrated_step(model, x, "cpu"), 1e-3)


@pytest.mark.parametrize(
    "spec",
    [
        f"{TINY}(stage=layer2)+netvlad(clusters=2)+whiten(dim=4)",
        "test_vit(stage=blocks.2)+concat(cls,tap(stage=blocks.0)+gem)",
    ],
)
def test_building_loading_and_calibrating_with_the_device_as_default(spec, tmp_path):
    x, labels = torch.randn(12, 3, 64, 64), torch.arange(12) % CLASSES
    with torch.device(NAME):
        built = fgblocks.build_model(spec, num_classes=CLASSES, input_size=64)
        built.save_pretrained(tmp_path)
        loaded = fgblocks.load_model(tmp_path).to(NAME)
        fgblocks.calibrate(loaded, [(x, labels)], supervised=True)
    assert {parameter.device.type for parameter in built.parameters()} == {NAME}
    expected = fgblocks.load_model(tmp_path)
    assert_equal_to(built.eval()(x.to(NAME)).cpu(), expected(x), 1e-4)
    fgblocks.calibrate(expected, [(x, labels)], supervised=True)
    assert_equal_to(loaded(x.to(NAME)).cpu(), expected(x), 1e-3)


@pytest.mark.parametrize("task", ["classify", "retrieval"])
@pytest.mark.parametrize("spec", ["test_vit", f"{TINY}(stage=layer2)+netvlad(clusters=2)"])
def test_fit(on_both, photos, spec, task):
    flags = ("--data", photos, "--task", task, "--out", "model", "--json", "out.json")
    device, cpu = on_both("fit", spec, *flags, *SMALL)
    assert_alike(read_json(device), read_json(cpu))
    assert_equal_to(weights(device), weights(cpu), 1e-3)


def test_compare(on_both, photos):
    specs = (f"{TINY}+gem+box", f"{TINY}(stage=layer2)+aken")
    flags = ("--data", photos / "images.csv", "--epochs", 2, "--json", "out.json")
    device, cpu = on_both("compare", *specs, *flags, *SMALL)
    assert_alike(read_json(device), read_json(cpu))


def assert_trains_alike(on_both, spec, *flags):
    """By the last epoch's checkpoint, since the saved model may be the untrained start."""
    folders = on_both("train", spec, "--out", "model", *flags, *ONE_OF_EACH_PHASE)
    device, cpu = (torch.load(folder / "model/checkpoint.pt") for folder in folders)
    assert_equal_to(device["model"], cpu["model"], 1e-3)
    assert_equal_to(*map(weights, folders), 1e-3)


def test_train_a_classifier(on_both, photos):
    tables = (
        "--data",
        photos / "images.csv",
        "--class-embeddings",
        photos / "class_attributes.csv",
    )
    assert_trains_alike(on_both, f"{TINY}+avg+box+semantic(dims=[3])", *tables, "--balance")


def test_train_on_stored_blocks(on_both, photos):
    flags = ("--data", photos, "--unfreeze", 1, "--cache", "features")
    assert_trains_alike(on_both, f"{TINY}+avg", *flags)


@pytest.mark.parametrize("loss", ["multi-similarity", "arcface"])
def test_train_for_retrieval(on_both, photos, loss):
    flags = ("--data", photos, "--task", "retrieval", "--loss", loss)
    assert_trains_alike(on_both, "test_vit+cls+linear(dim=8)+l2", *flags)


def test_train_for_places(on_both, places):
    assert_trains_alike(on_both, f"{TINY}(stage=layer2)+netvlad(clusters=2)", "--data", places)


def test_train_on_sets(on_both, tmp_path):
    spec = f"each({TINY}+avg)+ghostvlad(clusters=2)"
    assert_trains_alike(on_both, spec, "--data", write_sets(tmp_path / "sets"))


def test_a_run_resumes_on_the_default_device(photos, tmp_path, monkeypatch):
    def train(out, *flags, status=0):
        spec = f"{TINY}(stage=layer2)+netvlad(clusters=2)+dropout"
        flags = (*flags, "--epochs", 2, "--head-epochs", 0, *SMALL)
        run("train", spec, "--data", photos, "--out", tmp_path / out, *flags, status=status)
        return torch.load(tmp_path / out / "checkpoint.pt")["model"]

    def only_the_first(trainer, epoch, run_epoch=Trainer.run_epoch):
        assert trainer.runtime.device.type == NAME
        if epoch:
            raise OSError("stopped")
        return run_epoch(trainer, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", only_the_first)
        train("resumed", status=1)
    assert_equal_to(train("resumed", "--resume"), train("unbroken"))


@pytest.mark.parametrize("task", ["classify", "retrieval"])
def test_evaluate(on_both, saved, photos, task):
    flags = ("--data", photos / "images.csv", "--task", task, "--report", "out.html")
    device, cpu = on_both("evaluate", saved, *flags, "--json", "out.json")
    assert_alike(read_json(device), read_json(cpu))


def test_predict_and_explain(on_both, saved, photos):
    photo, top = photos / "test/red/0.jpg", ("--top", len(COLOURS))
    device, cpu = on_both("predict", saved, photo, *top, "--json", "out.json", "--explain", ".")
    assert_alike(read_json(device), read_json(cpu))
    assert (device / "0001-0.png").is_file()


def test_float64_rows_are_searched_from_a_device_without_float64():
    database = torch.randn(9, 4, dtype=torch.float64)
    assert nearest(database[3:5].float().to(NAME), database, 1).indices.tolist() == [[3], [4]]


def test_embed_and_search(on_both, saved, photos, places):
    device, cpu = on_both("embed", saved, photos / "train", "--out", "rows.npy")
    assert_equal_to(np.load(device / "rows.npy"), np.load(cpu / "rows.npy"), 1e-4)
    for searched in (("--database", "rows.npy", photos / "test"), ("--database", places)):
        on_both("search", saved, *searched, "--top", 1, "--json", "out.json")
        assert_alike(read_json(device), read_json(cpu))


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_conjugate_gradients_run_on_the_device(photos, monkeypatch, task):
    stream(monkeypatch.setattr)
    devices, times = set(), Scatter.times
    monkeypatch.setattr(Scatter, "times", lambda *a: devices.add(a[1].device.type) or times(*a))
    options = {"task": task, "pretrained": False, "input_size": 32, "precision": "no"}
    there, here = (
        fgblocks.fit(f"{TINY}(stage=layer1)+gem", photos, device=device, **options).model
        for device in (NAME, "cpu")
    )
    assert devices == {NAME, "cpu"}
    x = torch.randn(4, 3, 32, 32)
    assert_equal_to(there(x), here(x), 1e-2)
