"""Score a saved model on labelled photos or on places."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..models.model import Model
from .data import Photo, check_labels, read_photos, readable
from .engine import Settings, score, start
from .inference import class_names, descriptors, gives_scores
from .places import nearest_rows, recall_at, recalls
from .tables import read_table
from .views import Views


def evaluate(model: Model, data: Path, ranks: Sequence[int], radius: float) -> dict[str, object]:
    """On the test split; failing that on val, and failing that on every photo."""
    if data.is_file() and read_table(data).has("easting", "northing", "role"):
        (queries, here), (database, there) = read_places(data).values()
        found, stored = (torch.cat(list(descriptors(model, part))) for part in (queries, database))
        recall = recall_at(found, stored, here, there, ranks=ranks, radius=radius)
        return {"split": "query", "photos": len(queries), **_named(recall)}
    splits = read_photos(data)
    split = next(name for name in ("test", "val", "train") if name in splits)
    photos = splits[split]
    result: dict[str, object] = {
        "split": "all" if split == "train" else split,
        "photos": len(photos),
    }
    if not gives_scores(model):
        return result | _named(_recall_by_label(model, photos, ranks))
    check_labels(photos, class_names(model), "the model does not know these classes")
    views = Views(photos, model.pretrained_cfg, class_names(model))
    scores = score(start(), model, views, range(len(photos)), Settings())
    boxes: dict[str, object] = {"box_overlap": fmean(scores.overlaps)} if scores.overlaps else {}
    return result | {"photos": len(scores.labels), "top1": scores.top1} | boxes


def _recall_by_label(
    model: Model, photos: Sequence[Photo], ranks: Sequence[int]
) -> dict[int, float]:
    """Each photo queries all the others; a result is right when it has the same label."""
    if len(photos) < 2:
        raise ValueError("retrieval needs two or more photos")
    rows = torch.cat(list(descriptors(model, photos)))
    nearest = nearest_rows(rows, rows, max(ranks) + 1)
    is_self = nearest == torch.arange(len(rows))[:, None]
    others = nearest.gather(1, is_self.byte().argsort(dim=1, stable=True)[:, :-1])
    labels = torch.from_numpy(np.unique([photo.label for photo in photos], return_inverse=True)[1])
    return recalls(labels[others] == labels[:, None], ranks)


def read_places(path: Path) -> dict[str, tuple[list[Photo], Tensor]]:
    """The `query` and `database` photos of a table, with their positions."""
    table = read_table(path)
    found: dict[str, dict[Photo, list[float]]] = {"query": {}, "database": {}}
    for row, record in table.records("path", "role", "easting", "northing"):
        if (role := record["role"].casefold()) not in found:
            raise table.error(row, f"role must be query or database, found {record['role']!r}")
        photo = Photo(path.parent / record["path"].replace("\\", "/"))
        found[role][photo] = [table.number(row, record[key]) for key in ("easting", "northing")]
    places = {}
    for role, positions in found.items():
        if not (photos := readable(list(positions))):
            raise ValueError(f"{path} lists no readable {role} image")
        places[role] = photos, torch.tensor([positions[p] for p in photos], dtype=torch.float64)
    return places


def _named(recall: dict[int, float]) -> dict[str, object]:
    return {f"recall@{n}": value for n, value in recall.items()}
