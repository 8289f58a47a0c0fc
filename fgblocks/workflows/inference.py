"""Use a saved model on photos: classes and descriptors."""

import csv
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.load import load_model
from ..models.model import Model
from ..spec.containers import links, plain_call
from .data import Photo, readable
from .engine import in_order, loader, place
from .images import find_images
from .views import Views

BATCH = 16


@dataclass(frozen=True)
class Prediction:
    path: Path
    ranked: list[tuple[str, float]]  # label and probability, best first


def open_model(source: str) -> Model:
    model = load_model(source)
    if model.recipe.input_kind != "image" or model.pretrained_cfg["input_size"][0] not in (1, 3):
        raise ValueError(f"{model.spec!r} does not take one RGB or grey photo; use it from Python")
    return place(model.float(), torch.accelerator.current_accelerator(check_available=True))


def gives_scores(model: Model) -> bool:
    return links(model.steps)[-1].gives.kind == "scores"


def class_names(model: Model) -> list[str]:
    return model.class_names or list(map(str, range(model.num_classes or 0)))


def gather(paths: Sequence[Path]) -> list[Photo]:
    """The readable images among files and under folders."""
    if missing := [path for path in paths if not path.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist")
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    photos = readable([Photo(file) for file in files])
    if not photos:
        raise ValueError(f"no readable image in {', '.join(map(str, paths))}")
    return photos


def inputs(model: Model, photos: Sequence[Photo]) -> Iterator[Tensor]:
    device = next(iter(model.state_dict().values())).device
    for batch in loader(Views(photos, model.pretrained_cfg), in_order(range(len(photos)), BATCH)):
        yield batch["input"].to(device)


@torch.no_grad()
def predict(model: Model, photos: Sequence[Photo], top: int) -> Iterator[Prediction]:
    if not gives_scores(model):
        raise ValueError(f"{model.spec!r} gives no class scores; `fgblocks embed` suits it")
    names, waiting = class_names(model), iter(photos)
    for x in inputs(model, photos):
        best = model(x).softmax(1).topk(min(top, len(names)))
        for indices, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            ranked = [(names[i], value) for i, value in zip(indices, values, strict=True)]
            yield Prediction(next(waiting).path, ranked)


@torch.no_grad()
def descriptors(model: Model, photos: Sequence[Photo]) -> Iterator[Tensor]:
    """Batches of the model's vectors or, from a classifier, of the vectors that it classifies."""
    path, last = list(model.steps.named_children())[-1][0], links(model.steps)[-1]
    classifies = gives_scores(model) and last.takes.kind == "vector" and not last.term.chains
    if last.gives.kind != "vector" and not classifies:
        raise ValueError(f"{model.spec!r} has no single vector to give as a descriptor")

    def call(step: str, block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        return x if classifies and step == path else plain_call(step, block, x, mask)

    for x in inputs(model, photos):
        yield model.run(x, None, call).float().cpu()


def write_descriptors(model: Model, photos: Sequence[Photo], out: Path, unit: bool) -> int:
    """Stream float32 rows to `out`, and their paths to a .txt beside it. Returns the width."""
    if odd := [photo.path for photo in photos if "\n" in str(photo.path)]:
        raise ValueError(f"{str(odd[0])!r} has a line break, so it cannot be listed; rename it")
    new, width = out.with_name(f".{out.name}.new"), 0
    try:
        with new.open("wb") as file:
            for rows in descriptors(model, photos):
                if not width:
                    width = rows.shape[1]
                    header = {"descr": "<f4", "fortran_order": False, "shape": (len(photos), width)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(
                    (torch.nn.functional.normalize(rows) if unit else rows).numpy().tobytes()
                )
        out.with_suffix(".txt").write_bytes(b"".join(os.fsencode(p.path) + b"\n" for p in photos))
        os.replace(new, out)
    finally:
        new.unlink(missing_ok=True)
    return width


def write_predictions(predictions: Sequence[Prediction], out: Path) -> None:
    # Excel reads UTF-8 only after a byte-order mark.
    with out.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "rank", "label", "probability"])
        for prediction in predictions:
            for rank, (label, probability) in enumerate(prediction.ranked, 1):
                cells = _as_text(str(prediction.path)), rank, _as_text(label), f"{probability:.6f}"
                writer.writerow(cells)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
