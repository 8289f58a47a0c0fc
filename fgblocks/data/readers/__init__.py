"""A reader for each layout of data. It gives rows, or None if the layout is another."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..examples import UNLABELLED, Example, Examples
from . import coco, folders, lists, memory, tables, voc, yolo
from .source import Source

# Each layout's reader and what that looks for. The more particular, the earlier it is asked.
READERS = {
    "memory": (memory.read, "lists, arrays or a dataset, in Python"),
    "coco": (coco.read, "a JSON file with images and annotations"),
    "yolo": (yolo.read, "data.yaml, or a folder with labels/*.txt"),
    "voc": (voc.read, "an XML file for each photo, as in Annotations/"),
    "cub": (lists.read_cub, "a folder with images.txt and image_class_labels.txt"),
    "market": (folders.read_market, "a folder with bounding_box_test/ and query/"),
    "tiny-imagenet": (lists.read_tiny_imagenet, "a folder with val/val_annotations.txt"),
    "metadata": (tables.read_metadata, "metadata.jsonl, .csv or .parquet, or _classes.csv"),
    "lists": (lists.read, "text files such as train.txt, with a line for each photo"),
    "table": (tables.read, "a table, or a folder with just one"),
    "folders": (folders.read, "a folder"),
}
# The layouts of detectors, whose boxes are meant as crops.
DETECTIONS = ("coco", "yolo", "voc")
# Those that have columns, which `--column` can name.
TABULAR = ("memory", "metadata", "table")


def list_examples(source: Source, layouts: Iterable[str]) -> Examples:
    """Read the layout that the user named, the first of `layouts` that fits, or else every file.

    Unless the user says otherwise, the rows are crops if the model was fitted on crops, if the
    layout is a detector's, or if a photo has several boxes that are not all of one class.
    """
    if source.images and not Path(source.images).is_dir():
        raise ValueError(f"--images must name a folder, and {source.images} is none")
    layout, listed = _first_fit(source, layouts)
    if source.images and layout in ("", "folders", "market"):
        raise ValueError(
            f"--images says where the photos of a table or a list lie, but {source.path} is read "
            "as the photos themselves; give the file that names them"
        )
    if source.columns and layout and layout not in TABULAR:
        raise ValueError(
            f"--column names the headers of a table, but {source.path} is read as {listed.layout}"
        )
    if listed.labelled or source.guesses:
        listed = listed.with_rows(
            row if row.label else replace(row, split=UNLABELLED, joins=row.split) for row in listed
        )
    if any(row.box for row in listed):
        are_objects = layout in DETECTIONS or _has_several_objects(listed)
        are_crops = source.wants_crops or (source.crop_to_box is None and are_objects)
        return listed.changed(cropped=True) if are_crops else listed
    if listed and source.crop_to_box:
        raise ValueError(
            f"--crop-to-box needs boxes, but {listed.source} has none; "
            "a table gives them in the columns x, y, width and height"
        )
    return listed


def _first_fit(source: Source, layouts: Iterable[str]) -> tuple[str, Examples]:
    if source.layout and source.layout not in READERS:
        raise ValueError(f"there is no layout {source.layout!r}; choose from {', '.join(READERS)}")
    for layout in [source.layout] if source.layout else layouts:
        read, needs = READERS[layout]
        if (listed := read(source)) is not None:
            return layout, listed
        if source.layout:
            data = source.path or "the data"
            raise ValueError(f"{data} does not fit the layout {layout}, which needs {needs}")
    files = source.folder.all_files() if source.folder else [Path(source.data)]
    return "", Examples([Example(file, in_set=file.parent) for file in files], str(source.path))


def _has_several_objects(rows: Examples) -> bool:
    """Whether a photo has boxes of different classes, or of classes still to be found."""
    objects = defaultdict(set)
    for row in rows:
        if row.box:
            objects[row.path].add(row.label or row.box)
    return any(len(own) > 1 for own in objects.values())
