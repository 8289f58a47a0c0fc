"""Every part of a model runs through an ordinary module call."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn import functional as F

import fgblocks
from fgblocks import Objective, build_head, calibrate
from tests.helpers import assert_equal_to

pytestmark = pytest.mark.filterwarnings("ignore:Not calibrated")

X = torch.arange(6 * 4 * 9.0).view(6, 4, 3, 3).sin()
TARGETS = {"label": torch.arange(6) % 3, "box": torch.linspace(0.2, 0.8, 24).view(6, 4)}
WRAPPERS = {"compiled": partial(torch.compile, backend="eager"), "checkpointed": checkpoint_wrapper}


def terms_and_gradients(model):
    result = Objective(model)(X, TARGETS)
    return result.terms, torch.autograd.grad(result.loss, list(model.parameters()))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("path", ["concat", "concat.branch1", "concat.branch1.box", "classifier"])
def test_a_wrapped_part_gives_the_same_losses(wrapper, path, tmp_path):
    model = build_head("concat(avg+box,max)", (4, 3, 3), num_classes=3).eval()
    expected = terms_and_gradients(model)
    assert list(expected[0]) == ["box", "cross_entropy"]
    model.steps.set_submodule(path, WRAPPERS[wrapper](model.steps.get_submodule(path)))
    assert_equal_to(terms_and_gradients(model), expected)
    model.save_pretrained(tmp_path)
    assert_equal_to(terms_and_gradients(fgblocks.load_model(tmp_path)), expected)


def test_a_checkpoint_keeps_no_graph_alive():
    model = build_head("concat(avg+box,max)", (4, 3, 3), num_classes=3)
    model.steps.concat = checkpoint_wrapper(model.steps.concat)
    x = X.clone().requires_grad_()
    Objective(model)(x * 2, TARGETS)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_a_loss_that_cannot_arrive_is_an_error():
    model = build_head("concat(avg+box,max)", (4, 3, 3), num_classes=3)
    objective, concat = Objective(model), model.steps.concat
    model.steps.concat = checkpoint_wrapper(concat, CheckpointImpl.REENTRANT)
    with pytest.raises(ValueError, match="no gradient"):
        objective(X.clone().requires_grad_(), TARGETS)

    class Forgetful(nn.Sequential):
        def forward(self, x, **_):
            return super().forward(x)

    model.steps.concat = Forgetful(concat)
    with pytest.raises(ValueError, match=r"branch1\.box owns a loss, but did not run"):
        objective(X, TARGETS)


@pytest.mark.parametrize("spec", ["concat(cas,cas)+tree(width=4)", "concat(netvlad,avg+box)"])
@pytest.mark.parametrize("run", ["objective", "aux"])
def test_hooks_fire_once(spec, run):
    model, calls = build_head(spec, (4, 3, 3), num_classes=3), Counter()
    parts = {"model": model, "steps": model.steps, **{p: s.module for p, s in model.named_steps()}}
    for path, module in parts.items():
        module.register_forward_pre_hook(lambda *_, key=f"before {path}": calls.update([key]))
        module.register_forward_hook(lambda *_, key=f"after {path}": calls.update([key]))
    Objective(model)(X, TARGETS) if run == "objective" else model.forward_aux(X)
    assert list(calls.values()) == [1] * 2 * len(parts)


def test_a_hook_fires_once_though_forward_aux_calls_the_module(register):
    class Twice(nn.Identity):
        def forward_aux(self, x):
            return self(x), {"seen": x}

    register("vector", "vector")(partial_block(Twice))
    model = build_head("made", (2,))
    model.steps.made.register_forward_pre_hook(lambda _, args: args[0] + 1)
    output, aux = model.forward_aux(torch.zeros(1, 2))
    assert output.tolist() == aux["made.seen"].tolist() == [[1, 1]]


def partial_block(kind):
    def made(ctx):
        return kind()

    return made


def test_a_child_named_loss_makes_no_loss_owner(register):
    class Plain(nn.Identity):
        def __init__(self):
            super().__init__()
            self.loss = nn.MSELoss()

    register("vector", "vector")(partial_block(Plain))
    model = build_head("avg+made", (4, 3, 3), num_classes=3)
    assert list(Objective(model)(X, TARGETS).terms) == ["cross_entropy"]


def test_a_replaced_step_has_its_own_abilities():
    model = build_head("avg+box", (4, 3, 3), num_classes=3)
    model.steps.box, model.steps.classifier = nn.Identity(), nn.Linear(4, 3)
    result = Objective(model)(X, TARGETS["label"])
    assert_equal_to(result.loss, F.cross_entropy(model(X), TARGETS["label"]))


@pytest.mark.parametrize("built", [True, False])
def test_the_objective_takes_a_module_that_holds_a_head(built):
    head = build_head("tree(width=4)", (4, 3, 3), num_classes=3).eval()
    stem = nn.Conv2d(4, 4, 1)
    expected = Objective(head)(stem(X), TARGETS)
    found = Objective(nn.Sequential(stem, head if built else head.steps.tree))(X, TARGETS)
    assert_equal_to(tuple(found), tuple(expected))
    assert torch.autograd.grad(found.loss, stem.weight)[0].any()


def test_calibrate_calls_a_module_of_other_arguments():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = fgblocks.NetVLADPool(2, clusters=1, normalize_input=False)

        def forward(self, x, lengths):
            return self.pool(x, torch.arange(x.shape[1]) < lengths[:, None])

    model, batch = Padded(), (torch.arange(12.0).view(2, 3, 2), torch.tensor([1, 2]))
    with pytest.raises(TypeError, match="required positional argument"):
        calibrate(model, [batch])
    calibrate(model, [batch], forward=lambda batch: model(*batch))
    assert_equal_to(model.pool.centroids[0], torch.tensor([14 / 3, 17 / 3]))


def test_members_get_the_labels_of_their_sets(register):
    class Probe(nn.Identity):
        def calibrate(self, data):
            self.seen = data.labelled(100)

    register("vector", "vector")(partial_block(Probe))
    model = build_head("each(made)+avg", (3, 1))
    batch = fgblocks.collate_sets([(torch.full((n, 1), float(n)), n + 10) for n in (2, 1, 3)])
    calibrate(model, [batch], supervised=True)
    rows, labels, groups = model.steps.each.made.seen
    assert rows[:, 0].tolist() == (labels - 10).tolist() == [2, 2, 1, 3, 3, 3]
    assert groups.tolist() == [0, 0, 1, 2, 2, 2]
    with pytest.raises(ValueError, match=r"\(x, labels\)"):
        calibrate(model, [batch["input"]], supervised=True)


def test_blocks_bring_their_own_metrics(register):
    class Length(nn.Identity):
        def metrics(self, output, aux, targets):
            return {"length": output.norm(dim=1)}

    assert isinstance(Length(), fgblocks.HasMetrics)
    register("vector", "vector")(partial_block(Length))
    model = build_head("avg+made+l2+made", (4, 3, 3))
    found = model.metrics(model.record(X), TARGETS)
    expected = {"length": X.mean((2, 3)).norm(dim=1), "made_2.length": torch.ones(6)}
    assert_equal_to(found, expected)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_steps_of_its_own(twin):
    model = build_head("cas+tree(width=4)", (4, 3, 3), num_classes=3).eval()
    other = twin(model)
    assert isinstance(other.steps.tree, fgblocks.BinaryNeuralTree)
    assert_equal_to(terms_and_gradients(other), terms_and_gradients(model))
