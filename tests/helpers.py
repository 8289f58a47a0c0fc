import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from fgblocks.cli.app import app
from fgblocks.data.views import Views
from fgblocks.tasks.classification import Classification
from fgblocks.tasks.places import Places
from fgblocks.tasks.retrieval import Retrieval

ROOT = Path(__file__).parent.parent
# A real timm ResNet of 0.4 M parameters; its map has 96 channels, at stride 32.
TINY = "test_resnet"


def randomize(module, scale=0.5):
    """`module` in float64 with random parameters, since initial values can hide a term."""
    module.double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(scale * torch.randn_like(parameter))
    return module


def gradcheck(module, x, **kwargs):
    """float64 gradcheck for the input and for every parameter."""
    names = [name for name, _ in module.named_parameters()]

    def function(x, *parameters):
        values = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(module, values, (x,), kwargs)

    inputs = [t.detach().clone().requires_grad_() for t in (x, *module.parameters())]
    return torch.autograd.gradcheck(function, inputs, fast_mode=True)


def assert_equal_to(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class LargestTensor(TorchDispatchMode):
    """Records the most elements that any operation returned."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            held = result.untyped_storage().nbytes() // result.element_size()
            self.elements = max(self.elements, held)
        return result


def kept_for_backward(module, x):
    """Bytes that one forward saves for backward, its own parameters aside."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = module(x)
    for parameter in module.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    assert output.requires_grad
    return sum(storages.values())


def one_batch(model, examples, names=None, view=0):
    """These examples as the model takes them, with the numbers of their classes and rows."""
    views = Views(examples, model.pretrained_cfg)
    batch = views.collate([views[row, view] for row in range(len(views))])
    if names := names or model.class_names:
        batch["label"] = torch.tensor([names.index(example.label) for example in examples])
    return batch | {"group": torch.arange(len(examples))}


def accuracy(scores, examples, names):
    return Classification().changed(names=names).score(scores, examples)


def recall_by_label(descriptors, examples, ranks=(1, 5, 10)):
    return Retrieval().changed(ranks=ranks).score(descriptors, examples)


def recall_by_place(descriptors, examples, ranks=(1, 5, 10), radius=25):
    return Places().changed(ranks=ranks, radius=radius).score(descriptors, examples)


def run(*arguments, status=0):
    """What the command prints, in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
