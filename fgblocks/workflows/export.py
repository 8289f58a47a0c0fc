"""Write a model as ONNX, and check it in ONNX Runtime at sizes that the export never saw."""

import copy
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..models.model import Model
from ..spec.contract import AXES

TOLERANCE = 1e-4
_DYNAMIC = {"B": "batch", "T": "members", "N": "members", "H": "height", "W": "width"}


@dataclass(frozen=True)
class Exported:
    axes: list[str | int]  # of the input: a name where it is dynamic, else its size
    checked: tuple[int, ...]
    error: float
    fixed_because: str  # why the image size is fixed, if it is


def export_onnx(model: Model, path: Path) -> Exported:
    """`path` appears only once the check has passed."""
    model = copy.deepcopy(model).float().cpu().eval()
    axes = ["B", *AXES[model.recipe.input_kind]]
    # The exporter warns about its own internals.
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        draft = Path(folder, path.name)
        try:
            result = _attempt(model, draft, [axis for axis in axes if axis in _DYNAMIC], "")
        except (RuntimeError, ValueError) as error:
            if "H" not in axes:
                raise ValueError(f"the export failed: {_headline(error)}") from error
            free = [axis for axis in axes if axis in "BT"]
            try:
                result = _attempt(model, draft, free, _headline(error))
            except RuntimeError as again:
                raise ValueError(f"the export failed: {_headline(again)}") from again
        for file in Path(folder).iterdir():  # Weights over 2 GB lie in a second file.
            os.replace(file, path.with_name(file.name))
    return result


def _attempt(model: Model, path: Path, free: list[str], fixed_because: str) -> Exported:
    import onnxruntime

    axes = ["B", *AXES[model.recipe.input_kind]]
    built = {"B": 2, "T": 3} | dict(zip(axes[::-1], model.recipe.input_shape[::-1], strict=False))
    # Tracing would take a size of 1 as fixed.
    traced = {axis: max(2, built[axis]) if axis in free else built[axis] for axis in axes}
    step = 32 if model.pretrained_cfg else 1  # backbones often need multiples of their stride
    growth = {"B": 1, "T": 2, "N": 3, "H": step, "W": 2 * step}
    other = {axis: size + growth[axis] if axis in free else size for axis, size in traced.items()}
    examples = [_example(sizes) for sizes in (other, traced | {"B": 1})]
    with torch.no_grad():
        expected = [model(*example.values()) for example in examples]

    example = _example(traced)
    dynamic = {index: _DYNAMIC[axis] for index, axis in enumerate(axes) if axis in free}
    program = torch.onnx.export(
        model,
        tuple(example.values()),
        input_names=list(example),
        output_names=["output"],
        dynamic_shapes=[dynamic, {0: "batch", 1: "members"}][: len(example)],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.save(path)
    errors = []
    for example, wanted in zip(examples, expected, strict=True):
        try:
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            (found,) = session.run(None, {name: x.numpy() for name, x in example.items()})
        except Exception as error:  # Its errors share no narrower base class.
            raise RuntimeError(f"ONNX Runtime cannot run it: {error}") from error
        size = wanted.abs().max().clamp_min(1)
        errors.append(float((torch.from_numpy(found) - wanted).abs().max() / size))
        if not errors[-1] <= TOLERANCE:
            raise RuntimeError(f"ONNX Runtime differs from PyTorch by {errors[-1]:.1e}")
    shown = [dynamic.get(index, traced[axis]) for index, axis in enumerate(axes)]
    return Exported(shown, tuple(other.values()), max(errors), fixed_because)


def _example(sizes: dict[str, int]) -> dict[str, Tensor]:
    x = torch.randn(*sizes.values(), generator=torch.Generator().manual_seed(0))
    if not {"T", "N"} & set(sizes):
        return {"input": x}
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    mask[0, -1], x[0, -1] = False, torch.nan
    return {"input": x, "mask": mask}


def _headline(error: BaseException) -> str:
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
