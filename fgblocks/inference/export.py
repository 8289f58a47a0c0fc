"""Write a model as ONNX, and check it in ONNX Runtime at sizes that the export never saw."""

import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from math import ceil, floor, lcm
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.opening import open_model
from ..files import check_replaceable, writing
from ..models.model import Model
from ..options.commands import ExportOptions
from ..options.declaring import command
from ..spec.contract import AXES
from ..tasks.matching import Descriptors
from ..tasks.novelty import for_thumbnails
from ..tasks.registry import task_of

log = logging.getLogger("fgblocks")

TOLERANCE = 1e-4
# A few resized pixels lie so near to half a grey level that two runtimes round them apart.
RESIZED_TOLERANCE = 1e-2
_DYNAMIC = {"B": "batch", "T": "members", "N": "members", "H": "height", "W": "width"}

Feed = dict[str, Tensor]  # the inputs of a run, by name


@command(ExportOptions)
def export(options: ExportOptions) -> Path:
    """Write a model as an ONNX file, once ONNX Runtime agrees with it, and return the path.

    With `self_contained`, the file takes uint8 photos of any size, and gives probabilities.
    """
    path = Path(options.path)
    model = open_model(options.model)
    write = _export_for_photos if options.self_contained else _export_for_tensors
    # The exporter warns about its own internals.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            write(model.cpu().eval(), path)
        except RuntimeError as error:
            raise ValueError(f"the export failed: {_headline(error)}") from error
    return path


def _export_for_photos(model: Model, path: Path) -> None:
    whole, generator = PhotoModel(model).eval(), torch.Generator().manual_seed(0)

    def photos(*shape: int) -> Feed:
        return {"image": torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=generator)}

    height, width = whole.preprocess.scale_size  # at which nothing is resampled
    trials = [
        (photos(3, 2 * height + 3, 3 * width + 2), RESIZED_TOLERANCE),
        (photos(1, 2 * height // 3 + 2, width // 2 + 1), RESIZED_TOLERANCE),
        (photos(1, height, width), TOLERANCE),
    ]
    facts = {
        "class_names": whole.task.class_names,
        "novelty_threshold": model.config.novelty_threshold,
        "min_probability": model.config.min_probability,
        "value_range": (value_range := model.pretrained_cfg.get("value_range")),
    }
    metadata = {key: json.dumps(value) for key, value in facts.items() if value is not None}
    traced, dynamic = photos(2, height + 5, width + 8), {0: "batch", 1: "height", 2: "width"}
    _write(whole, path, traced, dynamic, whole.output_names, trials, metadata)
    if value_range:
        log.info(
            "It takes 8 bits. Scale deeper photos first, so that %g is 0 and %g is 255.",
            *value_range,
        )


def _export_for_tensors(model: Model, path: Path) -> None:
    axes = ["B", *AXES[model.config.input_kind]]
    built = {"B": 1, "T": 2} | dict(zip(axes[::-1], model.config.input_shape[::-1], strict=False))

    def attempt(step: int) -> None:
        """Export with the image size free to change by `step`, or with 0 fixed."""
        # Tracing takes a size of 1 as fixed, and at the built size it would follow shortcuts, such
        # as that of a position table which needs no resizing.
        growth = {"B": 1, "T": 1, "N": 1, "H": step, "W": 2 * step}
        unseen = {"B": 2, "T": 3, "N": 4, "H": 2 * step, "W": step}
        traced, *others = (
            _random_feed({axis: built[axis] + more.get(axis, 0) for axis in axes})
            for more in (growth, unseen, {})
        )
        dynamic = {index: _DYNAMIC[axis] for index, axis in enumerate(axes) if growth.get(axis)}
        _write(model, path, traced, dynamic, ["output"], [(x, TOLERANCE) for x in others], {})

    try:
        attempt(_size_step(model))
    except (RuntimeError, ValueError) as error:
        if "H" not in axes:
            raise
        attempt(0)
        log.info("The image size is fixed. At another size: %s", _headline(error))


def _size_step(model: Model) -> int:
    """A change of image size that the backbones take: many need multiples of their stride."""
    steps = [step for _, step in model.named_steps() if step.takes.kind == "image"]
    strides = [
        max(1, step.takes.shape[-1] // step.gives.shape[-1])
        for step in steps
        if step.gives.kind == "map"
    ]
    stride = lcm(*strides)
    return stride * ceil(32 / stride) if steps else 1


def _random_feed(sizes: dict[str, int]) -> Feed:
    x = torch.randn(*sizes.values(), generator=torch.Generator().manual_seed(0))
    if not {"T", "N"} & set(sizes):
        return {"input": x}
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    mask[0, -1], x[0, -1] = False, torch.nan
    return {"input": x, "mask": mask}


def _write(
    module: nn.Module,
    path: Path,
    traced: Feed,
    dynamic: dict[int, str],
    output_names: list[str],
    trials: Sequence[tuple[Feed, float]],
    metadata: Mapping[str, str],
) -> None:
    """Export `module`. `path` appears only once each trial is within its tolerance."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    expected = [module(*feed.values()) for feed, _ in trials]
    program = torch.onnx.export(
        module,
        tuple(traced.values()),
        input_names=list(traced),
        output_names=output_names,
        dynamic_shapes=[dynamic, {0: "batch", 1: "members"}][: len(traced)],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    # Each node holds a stack trace, with the paths of this machine.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(metadata)
    # Under its own name in a folder, since large weights go in a second file that it refers to.
    with tempfile.TemporaryDirectory() as folder:
        program.save(graph := Path(folder, path.name))
        error = _check(graph, trials, expected)
        with writing(path) as draft:
            shutil.copyfile(graph, draft)
            for weights in set(Path(folder).iterdir()) - {graph}:
                _copy_weights(weights, path)
    x, checked = (next(iter(feed.values())) for feed in (traced, trials[0][0]))
    axes = ", ".join(str(dynamic.get(index, size)) for index, size in enumerate(x.shape))
    log.info(
        "Wrote %s for input (%s); it gives %s. At %s, ONNX Runtime is within %.0e of PyTorch.",
        *(path, axes, ", ".join(output_names), tuple(checked.shape), error),
    )


def _copy_weights(weights: Path, graph: Path) -> None:
    """Put `weights` beside `graph`, replacing only those of an earlier export to that name."""
    target = graph.with_name(weights.name)
    check_replaceable(target)
    with writing(target) as draft:
        shutil.copyfile(weights, draft)


def _check(path: Path, trials: Sequence[tuple[Feed, float]], expected: list[Any]) -> float:
    """Run the file in ONNX Runtime, and return its largest error."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        results = [session.run(None, {k: x.numpy() for k, x in f.items()}) for f, _ in trials]
    except Exception as error:  # Its errors share no narrower base class.
        raise RuntimeError(f"ONNX Runtime cannot run it: {error}") from error
    errors = []
    for (_, tolerance), outputs, result in zip(trials, expected, results, strict=True):
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        for wanted, found in zip(outputs, map(torch.from_numpy, result), strict=True):
            if wanted.is_floating_point():  # A flag may flip within the tolerance.
                errors.append(float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1)))
                if not errors[-1] <= tolerance:
                    raise RuntimeError(f"ONNX Runtime differs from PyTorch by {errors[-1]:.1e}")
    return max(errors)


def _headline(error: BaseException) -> str:
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]


class PhotoModel(nn.Module):
    """uint8 RGB photos (B, H, W, 3) -> the tensors that `output_names` lists."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        if model.config.input_kind != "image" or model.config.input_shape[0] not in (1, 3):
            raise ValueError(
                f"{model.spec!r} does not take one RGB or grey photo, so its preprocessing "
                "cannot go in the file; export it without --self-contained"
            )
        self.preprocess, self.model = Preprocess(model.pretrained_cfg), model
        self.shrink = Preprocess(for_thumbnails(model.pretrained_cfg))
        self.task = (
            task_of(model).for_model(model) if model.output_kind == "scores" else Descriptors()
        )
        self.output_names = list(self.task.present(torch.zeros(1, *model.output_shape)))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(self.preprocess(image))
        return tuple(self.task.present(outputs, self.shrink(image)).values())


class Preprocess(nn.Module):
    """timm's evaluation transform: uint8 (B, H, W, 3) -> normalised (B, C, height, width).

    Resizing and cropping an axis is one matrix of Pillow's filter weights. That needs nothing of
    a runtime but a matrix product, and never makes the part of the photo that the crop discards.
    """

    mean: Tensor
    std: Tensor
    fill: Tensor

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        if config["interpolation"] not in _FILTERS:
            raise ValueError(
                f"{config['interpolation']} resizing cannot go in the file, only "
                f"{' or '.join(_FILTERS)}; export it without --self-contained"
            )
        self.filter, self.mode = _FILTERS[config["interpolation"]], config["crop_mode"]
        self.channels, *self.size = config["input_size"]
        self.scale_size = [floor(side / config["crop_pct"]) for side in self.size]
        # Where `crop_pct` is above 1, a crop is padded too, and timm does that with black.
        padding = [round(255 * value) * (self.mode == "border") for value in config["mean"]]
        for name, values in (("mean", config["mean"]), ("std", config["std"]), ("fill", padding)):
            self.register_buffer(name, torch.tensor(values).float()[:, None, None])

    def forward(self, image: Tensor) -> Tensor:
        # Sizes are float64, as in Python: one pixel's shift from another rounding changes labels.
        sides = torch.stack([torch.full((), side) for side in image.shape[1:3]]).double()
        resized = self._resized(sides)
        down, rows_inside = self._weights(image.shape[1], resized[0], self.size[0])
        across, columns_inside = self._weights(image.shape[2], resized[1], self.size[1])

        x = image.permute(0, 3, 1, 2).float()
        if self.channels == 1:  # Pillow's luma
            x = _to_levels((19595 * x[:, :1] + 38470 * x[:, 1:2] + 7471 * x[:, 2:]) / 65536)
        x = _to_levels(down @ _to_levels(x @ across.T))
        x = torch.where(rows_inside[:, None] & columns_inside, x, self.fill)
        return (x / 255 - self.mean) / self.std

    def _resized(self, sides: Tensor) -> Tensor:
        """Return the height and width that timm gives the whole photo, before it crops or pads."""
        target = sides.new_tensor(self.scale_size)
        if self.mode == "squash":
            return target
        if self.mode == "border":
            return (sides / (sides / target).max()).round().clamp_min(1)
        if self.scale_size[0] == self.scale_size[1]:
            return (target * sides / sides.min()).floor()
        return (sides / (sides / target).min()).round()

    def _weights(self, length: int, resized: Tensor, kept: int) -> tuple[Tensor, Tensor]:
        """(kept, length) weights along one axis, and which of the kept pixels are not padding."""
        spare = (resized - kept) / 2
        index = torch.arange(kept) + torch.where(spare < 0, -(-spare).floor(), spare.round())
        scale = torch.full((), length).double() / resized
        distance = torch.arange(length).double() + 0.5 - ((index + 0.5) * scale)[:, None]
        weights = self.filter((distance / scale.clamp_min(1)).abs().float())
        inside = (index >= 0) & (index < resized)
        return weights / torch.where(inside, weights.sum(1), 1)[:, None], inside


def _to_levels(x: Tensor) -> Tensor:
    """Round to 8 bits, as Pillow does after each pass."""
    return (x + 0.5).floor().clamp(0, 255)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' cubic convolution with a = −0.5."""
    d = distance.clamp_max(2)
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)


_FILTERS = {"bilinear": _triangle, "bicubic": _cubic}
