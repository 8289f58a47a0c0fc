"""One descriptor for each photo, set or clip: in memory, or streamed to a file."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..data.examples import Example
from ..data.views import Views
from ..models.model import Model
from ..ops.nearest import finite_lengths
from ..runtime import Runtime
from ..tasks.running import outputs, run_model
from .stored import write_stored


def descriptors(model: Model, examples: Sequence[Example], runtime: Runtime) -> Tensor:
    """(n, D), ready to compare by Euclidean distance."""
    views = Views(examples, model.pretrained_cfg)
    rows = outputs(model, views, range(len(examples)), runtime, embed=True).values
    finite_lengths(rows, lambda row: f"the descriptor of {examples[row].path}")
    return rows


def embed(
    model: Model, examples: Sequence[Example], out: Path, runtime: Runtime, *, normalize: bool
) -> int:
    """Every process takes a share of the pass, and the first writes. Returns the rows' width."""
    paths = [example.path for example in examples]
    if odd := [path for path in paths if "\n" in str(path)]:
        raise ValueError(f"{str(odd[0])!r} has a line break, so it cannot be listed; rename it")
    batches = _batches(model, examples, out, runtime, normalize)
    if runtime.rank == 0:
        return write_stored(out, paths, batches, model)
    return max(rows.shape[1] for rows in batches)


def _batches(
    model: Model, examples: Sequence[Example], out: Path, runtime: Runtime, normalize: bool
) -> Iterator[Tensor]:
    views, done = Views(examples, model.pretrained_cfg), 0
    for rows, _ in run_model(model, views, range(len(examples)), runtime, embed=True):
        if not done and runtime.rank == 0:
            _check_room(out, 4 * len(examples) * rows.shape[1])
        finite_lengths(rows, lambda row: f"the descriptor of {examples[row].path}", done)
        done += len(rows)
        yield torch.nn.functional.normalize(rows) if normalize else rows


def _check_room(out: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(out.resolve().parent).free):
        raise OSError(
            f"{out} needs {size / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB free"
        )
