"""Lists, arrays, DataFrames and datasets, read as the rows of a table.

No photo is kept: a row holds a function that loads it. If it is no file, its position names it.
"""

import io
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from torch import Tensor, uint8
from torch.utils.data import Subset

from ..examples import Examples
from ..names import role_named, split_named
from ..tables import Row, Table
from .source import Source
from .tables import COLUMNS, from_table, headers_of

log = logging.getLogger("fgblocks")

# A row's values by column. Its "path" is a file, or a function that loads the photo.
Record = dict[str, Any]
_PHOTO_KEYS = ("input", "pixel_values", "path", "image", "img")
_CHANNELS = (1, 3, 4)
_NUMBER = re.compile("0|[1-9][0-9]*")


class _Rows(Table):
    def error(self, row: Row, message: str) -> ValueError:
        return ValueError(f"row {row.line} of the data ({row.cells[0] or 'no photo'}): {message}")


def read(source: Source) -> Examples | None:
    if source.path:
        return None
    parts, records, rows, items = _by_split(source), list[Record](), list[int](), {}
    for split, data in parts.items():
        if not (own := _records(data, source.columns or {})):
            raise ValueError(f"the {split} data is empty" if split else "the data is empty")
        for row, record in enumerate(own):
            if callable(record["path"]):
                items[path := Path(split or "row", str(row))] = record["path"]
                record["path"] = path
            records.append(record | {"split": split} if split else record)
        rows += range(len(own))
    names = _output_names(records, parts, source) if source.needs_truth else []
    if any(isinstance(record["label"], list) and len(record["label"]) != 1 for record in records):
        records = [{"labels": record["label"]} | record | {"label": None} for record in records]

    header = [name for name in COLUMNS if any(name in record for record in records)]
    cells = ([text_of(record.get(name)) for name in header] for record in records)
    table = _Rows(Path("the data"), [Row(0, header), *map(Row, rows, cells)])
    found = from_table(source, table, {})
    if source.misses_truth(found):
        log.warning('The data has no labels. Pass (images, labels), or columns={"label": ...}.')
    examples = [replace(example, item=items.get(example.path)) for example in found]
    if names:  # Only now, since a table would respell them.
        of = {str(number): name for number, name in enumerate(names)}
        of |= dict(zip(("False", "True"), names, strict=False))
        examples = [
            replace(e, label=";".join(of[n] for n in e.labels) or e.label) for e in examples
        ]
    if found.labelled and not (items or source.keep_order):  # as a table is
        examples.sort(key=lambda example: example.path)
    return replace(found, rows=examples, layout="rows in memory", classes=names)


def _by_split(source: Source) -> Mapping[str, Any]:
    data, config = source.data, source.model and source.model.config
    if config and list(getattr(data, "shape", ())) == config.input_shape and hasattr(data, "cpu"):
        data = data[None]  # one input, not a batch
    if not isinstance(data, Mapping):
        return {"": data}
    if not data or not all(split_named(str(name)) or role_named(str(name)) for name in data):
        raise ValueError(f"splits go under 'train', 'val' and 'test'; got {list(data)}")
    if paths := [name for name, part in data.items() if isinstance(part, str | PathLike)]:
        raise ValueError(f"the split {paths[0]} is one path; pass the folder that holds all splits")
    return {str(name): part for name, part in data.items()}


def _output_names(records: Sequence[Record], parts: Mapping[str, Any], source: Source) -> list[str]:
    """Name a model's outputs, if the inputs are ready-made and their labels count those outputs."""
    labels = [record["label"] for record in records if "ready_made" in record]
    labels = [one for label in labels for one in (label if isinstance(label, list) else [label])]
    labels = [int(n) if _NUMBER.fullmatch(str(n)) else n for n in labels if text_of(n)]
    if not labels or any(isinstance(label, str) or label % 1 for label in labels):
        return []
    if min(labels) < 0:
        raise ValueError(f"labels count from 0, but one is {min(labels)}")
    known = source.model and source.model.class_names
    first = parts.get("train", next(iter(parts.values())))
    names = list(getattr(first, "classes", None) or known or ())
    # Classes without a name, as the new ones of a test split may be, go by their numbers.
    return names + [str(number) for number in range(len(names), int(max(labels)) + 1)]


def _records(data: Any, columns: Mapping[str, str]) -> list[Record]:
    """Return a record for each row. `columns` gives the data's own name for any of ours."""
    if _is_one_photo(data):
        data = [data]
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(
            f"cannot read this {type(data).__name__}; pass a path, a list or an array of images, "
            "(images, labels), a DataFrame, or a dataset that has a length and can be indexed"
        )
    if isinstance(data, tuple) and len(data) in (2, 3) and not all(map(_is_one_photo, data)):
        return _with_labels(_records(data[0], columns), *data[1:])
    if hasattr(data, "iloc"):  # pandas would look a row up by its index, not by its position.
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    samples, classes = _samples_and_classes(data, columns)
    records = [_record(samples, row, columns) for row in range(len(samples))]
    # The numbers beside an "input" also order a model's outputs, so the reader names those.
    return _named(records, () if any(r.get("ready_made") == "input" for r in records) else classes)


def text_of(value: Any) -> str:
    """Write a value as a table's cell: empty if it is missing, and 1.0 as 1."""
    if isinstance(value := _plain(value), list):
        return ";".join(map(text_of, value)) or ";"
    if isinstance(value, float) and value.is_integer():  # One NaN turns pandas' integers to floats.
        return str(int(value))
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")
    return "" if is_missing else str(value).strip()


def _with_labels(records: list[Record], labels: Any, groups: Any = None) -> list[Record]:
    kept = [{k: v for k, v in row.items() if k not in ("labels", "split")} for row in records]
    for name, column in {"label": labels, "group": groups}.items():
        if column is None:
            continue
        values = _plain(column.to_numpy() if hasattr(column, "iloc") else column)
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(kept):
            raise ValueError(f"pass one {name} for each of the {len(kept):,} images")
        for record, value in zip(kept, values, strict=True):
            record[name] = _plain(value)
    headers = list(getattr(labels, "columns", ()))
    return _named(kept, headers if len(headers) > 1 else ())


def _samples_and_classes(data: Any, columns: Mapping[str, str]) -> tuple[Any, Sequence[str]]:
    """Return what to index, and the names of its numbered labels. An ImageFolder gives files."""
    from torchvision.datasets import folder

    if type(data) is Subset:
        samples, classes = _samples_and_classes(data.dataset, columns)
        return Subset(samples, data.indices), classes
    if isinstance(features := getattr(data, "features", None), Mapping):  # Hugging Face
        key = _keys(features, columns)
        feature = features.get(key.get("label", key.get("labels")))
        return data, getattr(getattr(feature, "feature", feature), "names", ())
    is_plain = type(data).__getitem__ is folder.DatasetFolder.__getitem__ and (
        (data.loader, data.transform, data.target_transform) == (folder.default_loader, None, None)
    )
    # After a target_transform, the numbers may mean other classes.
    own = None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
    return data.samples if is_plain else data, () if own is None else list(own)


def _record(data: Any, row: int, columns: Mapping[str, str]) -> Record:
    try:
        sample = _sample(data, row)
    except OSError:  # The check of all photos meets this again, and then names and skips the row.
        return {"path": partial(_load, data, row, "input")}
    keys = _keys(sample, columns)
    images = [key for key, value in sample.items() if isinstance(value, Image.Image)]
    is_text = "path" not in columns and isinstance(sample.get(keys.get("path"), ""), str)
    if is_text and len(images) == 1:  # A path beside an image only says where that came from.
        keys["path"] = images[0]
    if missing := [name for name in ("path", *columns) if name not in keys]:
        raise ValueError(
            f"row {row} has no column for {missing[0]}, only {', '.join(map(str, sample))}; "
            'name your own as in columns={"path": "file", "label": "species"}'
        )
    photo = sample[key := keys.pop("path")]
    record = {name: _plain(sample[own]) for name, own in keys.items()}
    if "label" not in record and not isinstance(record.get("labels", ""), str):
        record["label"] = record.pop("labels")
    if _is_ready_made(photo):  # The sample's other keys are targets, not columns.
        facts = {k: v for k, v in record.items() if k in ("group", "split", "role", "camera")}
        record = facts | {"label": record.get("label", record.get("labels")), "ready_made": key}
    in_memory = isinstance(photo, Image.Image | np.ndarray | Tensor | Mapping | list | bytes)
    return record | {"path": partial(_load, data, row, key) if in_memory else photo}


def _keys(keys: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Find the key that holds each of our columns, in any letter case."""
    own = {str(key).strip().casefold(): key for key in keys}
    headers = headers_of(columns)
    if "path" not in columns:
        headers["path"] = next((key for key in _PHOTO_KEYS if key in own), "path")
    return {name: own[header] for name, header in headers.items() if header in own}


def _named(records: list[Record], classes: Sequence[str]) -> list[Record]:
    """Read rows of zeros and ones as the places of their ones, and then name numbered labels."""
    labels = [record.get("label") for record in records]
    lists = [label for label in labels if isinstance(label, list)]
    is_matrix = len({len(row) for row in lists}) == 1 and len(lists[0]) > 1
    is_matrix = is_matrix and all(value in (0, 1) for row in lists for value in row)

    def name(label: Any) -> Any:
        if not classes or isinstance(label, str) or not text_of(label):
            return label
        if label not in range(-1, len(classes)):
            raise ValueError(f"the data names {len(classes)} classes, but has the label {label}")
        return None if label == -1 else str(classes[int(label)])

    for record, label in zip(records, labels, strict=True):
        if isinstance(label, list):
            record["label"] = [*map(name, np.flatnonzero(label).tolist() if is_matrix else label)]
        else:
            record["label"] = name(label)
    return records


def _sample(data: Any, row: int) -> Mapping[Any, Any]:
    sample = data[row]
    if isinstance(sample, tuple | list):
        if len(sample) not in (1, 2):
            raise ValueError(f"row {row} has {len(sample)} parts; a sample is (input, label)")
        return dict(zip(("input", "label"), sample, strict=False))
    return sample if isinstance(sample, Mapping) and "bytes" not in sample else {"input": sample}


def _load(data: Any, row: int, key: Any) -> Image.Image | dict[str, Any]:
    photo = (sample := _sample(data, row))[key]
    if _is_ready_made(photo):
        targets = sample.items() if key == "input" else [("input", photo)]
        return {k: v for k, v in targets if k not in ("label", "group") and not isinstance(v, str)}
    if isinstance(photo, Mapping) and "bytes" in photo:  # as Hugging Face stores a photo
        return Image.open(io.BytesIO(photo["bytes"]) if photo["bytes"] else photo["path"])
    if isinstance(photo, ImageFile.ImageFile) and photo.fp is None and photo.tile:
        raise ValueError("its file was closed before it was read; call load() on it, or pass paths")
    if isinstance(photo, Image.Image):
        return photo
    pixels = np.asarray(photo.cpu() if isinstance(photo, Tensor) else photo)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNELS and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if not _is_one_photo(pixels):
        raise ValueError(
            f"it is {pixels.dtype.name} of shape {pixels.shape}, where a photo is a path, a PIL "
            "image or uint8 of (H, W, C), and a ready-made input is a float tensor"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _is_one_photo(value: Any) -> bool:
    if not isinstance(value, np.ndarray | Tensor):
        return isinstance(value, str | PathLike | Image.Image)
    # PyTorch has the channels first, where NumPy's first axis counts grey photos.
    ends = value.shape[::2] if isinstance(value, Tensor) else value.shape[2:]
    has_channels = value.ndim == 3 and any(side in _CHANNELS for side in ends)
    return str(value.dtype).endswith("uint8") and (value.ndim == 2 or has_channels)


def _is_ready_made(photo: Any) -> bool:
    return isinstance(photo, Tensor) and photo.dtype != uint8


def _plain(value: Any) -> Any:
    """Return Python's own value for NumPy's or PyTorch's, and a list for a tuple or a set."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple | set | frozenset) else value
