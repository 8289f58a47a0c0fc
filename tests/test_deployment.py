"""Compilation, torch.export and ONNX, each run at sizes other than the traced one."""

import onnxruntime
import pytest
import torch
from torch.export import Dim
from typer.testing import CliRunner

import fgblocks
from fgblocks.cli.app import app
from fgblocks.spec import registry
from fgblocks.workflows import export
from tests.helpers import TINY, assert_equal_to, python

# Between them, these hold every built-in block.
HEADS = [
    "concat(avg,max,gem)+box+linear(dim=8)+bn+dropout+l2+classifier",
    "concat(netvlad(clusters=3),ghostvlad,actionvlad(clusters=2))+whiten(dim=4)+semantic",
    "aken",
    "acnet(width=8)",
]
SETS = f"each({TINY})+concat(ghostvlad,max,gem,fourier(features=8),avg)"
slow = pytest.mark.slow


def test_the_heads_here_cover_the_built_ins():
    built = [fgblocks.build_head(spec, (4, 2, 2), num_classes=3) for spec in HEADS]
    ours = {e.qualified for e in registry.entries() if e.distribution == "fgblocks"}
    used = {name for model in built for name in model.recipe.blocks}
    assert ours - used == {"fgblocks:aken", "fgblocks:acnet"}  # presets


def test_the_vlad_pools_import_nothing_heavy():
    program = """
import sys, torch
before = set(sys.modules)
from fgblocks import ActionVLADPool, GhostVLADPool, NetVLADPool
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    assert python("-c", program) == "{'fgblocks'}\n"


@slow
@pytest.mark.filterwarnings("ignore:Not calibrated")
@pytest.mark.parametrize("spec", HEADS)
def test_a_whole_objective_compiles_as_one_graph(spec):
    model = fgblocks.build_model(
        f"{TINY}+{spec}".replace("+dropout", ""), num_classes=3, input_size=64
    )
    objective, x = fgblocks.Objective(model), torch.randn(4, 3, 64, 64)
    targets = {"label": torch.tensor([0, 1, 2, 0]), "box": torch.rand(4, 4)}
    torch.compiler.reset()
    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    losses = [each(x, targets).loss for each in (compiled, objective)]
    assert_equal_to(*losses, 1e-4)
    assert_equal_to(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), 1e-2)


@slow
@pytest.mark.parametrize("spec", HEADS)
def test_torch_export(spec):
    model = fgblocks.build_head(spec, (6, 3, 3), num_classes=3).eval()
    free = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    program = torch.export.export(model, (torch.randn(2, 6, 3, 3),), dynamic_shapes=[free])
    x = torch.randn(3, 6, 5, 4)
    assert_equal_to(program.module()(x), model(x), 1e-4)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        *(pytest.param(f"{TINY}+{head}", (5, 3, 80, 112), marks=slow) for head in HEADS),
        pytest.param(SETS, (3, 4, 3, 80, 48), marks=slow),
        pytest.param("test_vit2(dynamic_img_size=false)+gem", (5, 3, 64, 64), marks=slow),
        (f"{TINY}(stage=layer1)+netvlad(clusters=2)", (5, 3, 80, 112)),
    ],
)
def test_onnx(spec, shape, tmp_path):
    model = fgblocks.build_model(spec, num_classes=3, input_size=64).eval()
    model.save_pretrained(tmp_path)
    result = CliRunner().invoke(
        app, ["export", str(tmp_path), "--onnx", str(tmp_path / "m.onnx")], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    assert ("image size is fixed" in result.output) == ("vit" in spec), result.output
    inputs = {"input": torch.randn(shape)}
    if len(shape) == 5:
        inputs["mask"] = torch.arange(4) < torch.tensor([4, 1, 0])[:, None]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_equal_to(torch.tensor(found), model(*inputs.values()), 1e-4)


@slow
def test_an_export_that_disagrees_leaves_no_file(tmp_path, register):
    class Sly(torch.nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    @register("vector", "vector")
    def sly(ctx):
        return Sly()

    with pytest.raises(ValueError, match="differs from PyTorch"):
        export.export_onnx(fgblocks.build_head("sly", (3,)), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
