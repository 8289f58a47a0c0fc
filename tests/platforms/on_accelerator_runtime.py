"""On the stand-in accelerator, no batch waits for a result, and the random state is left alone."""

from unittest import mock

import pytest
import torch

import fgblocks
from fgblocks.data.inputs import Inputs
from fgblocks.data.reading import read_data
from fgblocks.runtime import Runtime
from fgblocks.training.trainer import Trainer
from tests.helpers import TINY
from tests.photos import write_sets
from tests.platforms import accelerator
from tests.platforms.accelerator import NAME
from tests.platforms.on_accelerator import saved  # noqa: F401 (the import installs the device)


@pytest.fixture
def added_waits(monkeypatch):
    """Copies as on CUDA, and gives the waits that a job gains when its batches are halved."""
    monkeypatch.setattr(Runtime, "_pins", True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())

    def count(job, size):
        accelerator.waits.clear()
        job(size)
        return accelerator.waits.copy()

    return lambda job: count(job, 4) - count(job, 8)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: torch.ones(2).to(NAME),
        lambda x: torch.tensor([1.0], device=NAME),
    ],
)
def test_the_stand_in_counts_a_wait_in_each_batch(added_waits, read):
    waits = added_waits(lambda size: [read(x) for x in torch.ones(16, device=NAME).split(size)])
    assert waits.total() == 2


@pytest.mark.parametrize("memory", [0, 1 << 30], ids=["to disk", "held"])
@pytest.mark.parametrize("sets", [False, True])
def test_no_batch_of_the_frozen_pass_waits(
    added_waits, photos, tmp_path, monkeypatch, sets, memory
):
    monkeypatch.setattr("fgblocks.data.cache.host_memory", lambda: memory)
    examples = read_data(write_sets(tmp_path) if sets else photos, multi_image=sets)
    spec = f"each({TINY}+avg)+ghostvlad" if sets else f"{TINY}+gem"
    model = fgblocks.build_model(spec, input_size=32).to(NAME)

    def job(size):
        inputs = Inputs.of(examples, model, Runtime.create(NAME, batch_size=size))
        inputs.with_frozen_backbone(model).keep(views=2)

    assert not added_waits(job)
    assert accelerator.waits.total() < 4  # nor does each photo


def test_no_batch_of_predicting_waits(added_waits, saved, photos):  # noqa: F811
    assert not added_waits(lambda n: fgblocks.predict(saved, photos / "train", batch_size=n))


@pytest.mark.parametrize("head", ["gem", "netvlad(clusters=2)", "aken", "acnet"])
def test_no_step_of_a_classifier_waits(added_waits, photos, monkeypatch, head):
    def only_the_steps(trainer, *arguments, run_batches=Trainer._run_batches):
        accelerator.waits.clear()
        run_batches(trainer, *arguments)
        raise InterruptedError

    def job(size):
        options = {"pretrained": False, "input_size": 32, "head_epochs": 0, "batch_size": size}
        with pytest.raises(InterruptedError):
            fgblocks.train(f"{TINY}+{head}", photos, **options)

    monkeypatch.setattr(Trainer, "_run_batches", only_the_steps)
    assert not added_waits(job)


def random_states():
    return torch.get_rng_state().tolist(), accelerator.stream.get_state().tolist()


@pytest.mark.parametrize("device", ["cpu", NAME])
def test_a_runtime_seeds_its_own_device_and_gives_the_random_state_back(device):
    runtime, before, draws = Runtime.create(device), random_states(), []
    with runtime.keeping_random_state():
        for seed in (1, 1, 2):
            runtime.seed(seed)
            draws.append(torch.rand(3, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert random_states() == before


@pytest.mark.parametrize("device", ["cpu", NAME])
def test_commands_leave_the_users_random_state(photos, device):
    before, options = random_states(), {"pretrained": False, "input_size": 32, "device": device}
    fgblocks.fit(f"{TINY}+avg", photos, **options)
    fgblocks.compare(f"{TINY}+avg", photos, epochs=1, **options)
    fgblocks.train(f"{TINY}+avg", photos, epochs=1, **options)
    assert random_states() == before
