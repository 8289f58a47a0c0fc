"""Workers as Windows and macOS start them, layouts of weights, and what processes send."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

from fgblocks.data.inputs import Outputs
from fgblocks.runtime import Runtime
from tests.helpers import ROOT, TINY, assert_equal_to, python, run

SMALL = ("--no-pretrained", "--input-size", 32, "--device", "cpu")
COUNTING_SPAWNS = """
import multiprocessing, sys
from unittest import mock
from fgblocks.cli.app import app

multiprocessing.set_start_method("spawn")
Process = multiprocessing.Process
with mock.patch.object(Process, "start", autospec=True, side_effect=Process.start) as start:
    app(sys.argv[1:], standalone_mode=False)
print(start.call_count)"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [["fit"], ["train", "--epochs", 3]], ids=["fit", "train"])
def test_spawned_workers_start_once_and_change_nothing(photos, tmp_path, command):
    # Without test photos, for which train starts workers of their own.
    arguments = (*command, f"{TINY}+gem", "--data", photos / "train", *SMALL)
    run(*arguments, "--out", tmp_path / "threads")
    flags = ("--out", tmp_path / "workers", "--workers", 2)
    assert python("-c", COUNTING_SPAWNS, *arguments, *flags, cwd=ROOT).endswith("\n2\n")
    folders = tmp_path / "workers", tmp_path / "threads"
    assert_equal_to(*(load_file(folder / "model.safetensors") for folder in folders))
    if "train" in command:  # The saved model may be the untrained start.
        assert_equal_to(*(torch.load(folder / "checkpoint.pt")["model"] for folder in folders))


@pytest.mark.slow
def test_a_backbone_with_five_dimensional_weights_trains(photos, tmp_path):
    spec = "lambda_resnet26t+avg"
    run("train", spec, "--data", photos, "--out", tmp_path, "--epochs", 1, *SMALL)
    assert 5 in {value.ndim for value in load_file(tmp_path / "model.safetensors").values()}
    assert "red" in run("predict", tmp_path, photos / "test/red/0.jpg", "--top", 4)


def test_gathering_a_view_sends_the_view_alone(monkeypatch):
    sent = []

    def all_gather_object(parts, items):
        sent.append(len(pickle.dumps(items)))
        parts[:] = [items] * len(parts)

    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather_object)
    row = torch.randn(64, 1000)[3]
    runtime = Runtime(torch.device("cpu"), None, 8, 0, processes=2)
    for item in (row, ([(0, 1)], {"map": [row]}, None), Outputs(row, {})):
        gathered = runtime.gather([item])
        assert repr(gathered) == repr([item, item])
        assert sent.pop() < 1.5 * row.nbytes


def test_a_narrow_strided_projection_trains_on_a_cpu():
    """Channels last, its backward pass would crash the process on some processors."""
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 48, 1, 2), torch.nn.Conv2d(48, 8, 3))
    x, runtime = torch.randn(2, 3, 224, 224), Runtime.create("cpu")
    (expected,) = torch.autograd.grad(net(x).square().mean(), net[0].weight)
    runtime.place(runtime.place(net))
    output = net(x.contiguous(memory_format=torch.channels_last))
    (found,) = torch.autograd.grad(output.square().mean(), net[0].weight)
    torch.testing.assert_close(found, expected)
    assert output.is_contiguous(memory_format=torch.channels_last)
