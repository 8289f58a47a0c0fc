"""The options that several commands take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from ..files import File
from .declaring import Option


def parse_size(text: str) -> int | tuple[int, int]:
    """Parse `224` as one side, and `240x320` as the height and the width."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", text)
    if not found:
        raise ValueError(f"--input-size is one side or HxW, as 224 or 240x320; got {text!r}")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def _parse_columns(pairs: list[str]) -> dict[str, str]:
    if odd := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--column takes NAME=HEADER, as in label=species; got {odd[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


Data = Annotated[
    Any,
    Option(
        "Class folders, with or without train/, val/ and test/; database/ and queries/; a table "
        "of path and label; or a published layout, such as COCO or YOLO.",
        role="input",
        typed_as=str,
    ),
]
Out = Annotated[
    File | None,
    Option("The folder to save the model in.", role="run", writes="model", required=True),
]
Overwrite = Annotated[bool, Option("Replace the model or run in --out.", role="run")]
Cache = Annotated[
    File | None,
    Option("Keep the backbone's features here, for later runs.", role="run", writes="cache"),
]
Csv = Annotated[File | None, Option("Also write this CSV file.", role="output")]
Json = Annotated[File | None, Option("Also write this JSON file.", role="output")]
Taxonomy = Annotated[
    File | None, Option("A table of each label and its ever wider kinds.", placeholder="TAXONOMY")
]
Recipe = Annotated[
    File | Mapping[str, Any] | None,
    Option(
        "How to train: a TOML file, or a name such as finetune. A flag overrides its key.",
        metavar="NAME|FILE",
        placeholder="RECIPE",
        typed_as=str,
    ),
]
Groups = Annotated[
    str,
    Option(
        "What is not independent. auto: a group column, or else look-alikes that are found.",
        choices=("auto", "folders", "none"),
    ),
]
InputSize = Annotated[
    int | tuple[int, int] | None,
    Option(
        "In pixels, as 224 or 240x320; by default the network's own.",
        metavar="SIDE|HxW",
        typed_as=str,
        parse=parse_size,
    ),
]
InChans = Annotated[int, Option("Channels: 1 for grey, 3 + 2n with n flow fields.", min=1)]
Precision = Annotated[
    str,
    Option(
        "Mixed precision; auto is bf16 where that is fast.", choices=("auto", "no", "fp16", "bf16")
    ),
]


@dataclass(kw_only=True, eq=False)
class RunOptions:
    """How photos are read, and where a model runs on them."""

    columns: Annotated[
        Mapping[str, str] | None,
        Option(
            "A table's own header, as in label=species.",
            flag="--column",
            metavar="NAME=HEADER",
            typed_as=list[str],
            parse=_parse_columns,
        ),
    ] = None
    layout: Annotated[
        str | None,
        Option("How the data is laid out, as coco or folders; by default it is recognised."),
    ] = None
    images: Annotated[
        File | None,
        Option("The folder of the photos that the data's files name.", placeholder="IMAGES"),
    ] = None
    crop_to_box: Annotated[bool | None, Option("Take each row as the crop of its box.")] = None
    frames: Annotated[
        int | None, Option("The most frames of a clip; 25, or the saved model's.", min=1)
    ] = None
    device: Annotated[
        str | None, Option("As cpu or cuda:1; by default a GPU, if there is one.", role="run")
    ] = None
    precision: Precision = "no"
    batch_size: Annotated[int | None, Option("Photos per pass; 8 on a CPU, else 64.", min=1)] = None
    workers: Annotated[
        int, Option("Processes that read photos; with 0, threads do.", min=0, max=256, role="run")
    ] = 0


@dataclass(kw_only=True, eq=False)
class ReportOptions:
    """Where a result is written."""

    json: Json = None
    report: Annotated[File | None, Option("Also write this HTML page.", role="output")] = None


@dataclass(kw_only=True, eq=False)
class PlaceOptions:
    """How near a match must be to show the same place."""

    radius: Annotated[float, Option("For places: metres that count as right.", min=0)] = 25.0
    tolerance: Annotated[
        int | None,
        Option("For two sequences: frames apart that count as right.", min=0, metavar="FRAMES"),
    ] = None

    @property
    def match_radius(self) -> float:
        """In metres or, for two sequences, in frames."""
        return self.radius if self.tolerance is None else self.tolerance


@dataclass(kw_only=True, eq=False)
class TaskOptions(PlaceOptions):
    """What is learned from the data, or scored on it."""

    task: Annotated[
        str | None,
        Option("classify, multilabel, retrieval, places or a plugin's; by default as implied."),
    ] = None


@dataclass(kw_only=True, eq=False)
class ModelOptions(RunOptions):
    """How a model is built from a spec, and learns from photos."""

    pretrained: Annotated[bool, Option("Start from the backbone's pretrained weights.")] = True
    weights: Annotated[
        File | None, Option("Start the backbone from this file of weights.", placeholder="WEIGHTS")
    ] = None
    input_size: InputSize = None
    resize: Annotated[
        str | None,
        Option(
            "How a photo gets that size; by default the training photos decide.",
            choices=("crop", "squash", "pad"),
        ),
    ] = None
    in_chans: InChans = 3
    class_embeddings: Annotated[
        Sequence[Any],
        Option(
            "One per embedding space. KIND is table (default), text, triples, corpus or vectors.",
            metavar="[KIND:]FILE",
            placeholder="EMBEDDINGS",
            typed_as=list[str],
        ),
    ] = ()
    groups: Groups = "auto"
    mirror: Annotated[
        bool | None, Option("Also learn from mirrored photos; by default, where labels survive it.")
    ] = None
    balance: Annotated[bool, Option("To classify: weigh every class alike.")] = False
    seed: Annotated[int, Option("Seeds weights, order and crops.", min=0, max=2**31)] = 0

    @property
    def size(self) -> list[int] | None:
        """`input_size` as height and width."""
        size = self.input_size
        return [size, size] if isinstance(size, int) else None if size is None else list(size)
