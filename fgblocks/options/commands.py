"""The options of each command. A class's docstring is its command's help."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from ..files import File
from .declaring import Option
from .shared import (
    Cache,
    Csv,
    Data,
    Groups,
    InputSize,
    Json,
    ModelOptions,
    Out,
    Overwrite,
    PlaceOptions,
    Precision,
    Recipe,
    ReportOptions,
    RunOptions,
    TaskOptions,
    Taxonomy,
)


def _argument(help: str, typed_as: Any) -> Option:
    return Option(help, role="input", argument=True, typed_as=typed_as)


Specs = Annotated[
    str | Iterable[str],
    _argument('Specs such as "resnet18+gem", or backbones to find heads for.', list[str]),
]
SavedModel = Annotated[Any, _argument("A saved model's folder, or hf-hub:owner/name.", str)]
Photos = Annotated[Any, _argument("Images or videos, or folders or tables of them.", list[str])]
Epochs = Annotated[int | None, Option("Passes over the training photos.", min=1, max=100_000)]
Rate = Annotated[float | None, Option("The head's learning rate.", min=0)]
Top = Annotated[int, Option("Results for each photo.", min=1)]
Rerank = Annotated[
    int, Option("Order the first N matches again, by local features.", min=0, metavar="N")
]
Explain = Annotated[
    File | None, Option("Draw what the blocks saw, in this folder.", role="run", writes="pictures")
]


@dataclass(kw_only=True, eq=False)
class FrozenOptions(ModelOptions):
    """How heads are fitted on a backbone that stays as it is."""

    precision: Precision = "auto"
    cache: Cache = None
    max_width: Annotated[int | None, Option("Try no head with more values than this.", min=1)] = (
        None
    )
    max_ms: Annotated[
        float | None,
        Option("Try no model that takes more milliseconds for one photo on this machine.", min=0),
    ] = None


@dataclass(kw_only=True, eq=False)
class LabelOptions:
    """What is known of the classes, and what stands in for the labels that photos lack."""

    taxonomy: Taxonomy = None
    classes: Annotated[
        File | Sequence[Any] | Mapping[Any, str] | None,
        Option(
            "A name a line, or a table of label and text. CLIP and SigLIP then need no labels.",
            placeholder="CLASSES",
        ),
    ] = None
    teacher: Annotated[
        Any,
        Option(
            "A saved model, which labels the photos that have no label.",
            metavar="MODEL",
            placeholder="TEACHER",
            typed_as=str,
        ),
    ] = None
    self_train: Annotated[
        bool | None,
        Option("Also learn from the model's own guesses; by default, if it starts from names."),
    ] = None


@dataclass(eq=False)
class FitOptions(ReportOptions, TaskOptions, LabelOptions, FrozenOptions):
    """Find the best head for your photos, fit it with no gradient step, and save the model."""

    specs: Specs
    data: Data
    out: Out = None
    _: KW_ONLY
    overwrite: Overwrite = False
    csv: Annotated[
        File | None,
        Option("Write the rows with their guesses, to correct and fit again.", role="output"),
    ] = None


@dataclass(eq=False)
class CompareOptions(ReportOptions, TaskOptions, FrozenOptions):
    """Train models under one recipe, and say which differences on the test photos are real."""

    specs: Specs
    data: Data
    _: KW_ONLY
    recipe: Recipe = None
    epochs: Epochs = None
    lr: Rate = None
    batch_size: Annotated[int | None, Option("Photos per step.", min=1)] = None
    views: Annotated[int | None, Option("Crops of each training photo.", min=1, max=100)] = None
    seeds: Annotated[int, Option("Runs of each, from --seed on.", min=1, max=1000)] = 1
    out: Annotated[
        File | None,
        Option("Keep each run here, and make only the missing ones.", role="run", writes="cache"),
    ] = None
    overwrite: Annotated[
        bool, Option("Make again the runs in --out that had other settings or code.", role="run")
    ] = False
    table: Annotated[
        File | None, Option("Write the results as a .csv, .md or .tex table.", role="output")
    ] = None

    def __post_init__(self) -> None:
        if self.table and not str(self.table).lower().endswith((".csv", ".md", ".tex")):
            raise ValueError(f"--table must end in .csv, .md or .tex, got {self.table}")


@dataclass(eq=False)
class TrainOptions(ReportOptions, TaskOptions, ModelOptions):
    """Fine-tune a model by a recipe: by default from a closed-form fit, and only if that pays."""

    model: Annotated[Any, _argument('A spec such as "resnet18+gem", or a saved model.', str)]
    data: Data
    out: Out = None
    _: KW_ONLY
    overwrite: Overwrite = False
    resume: Annotated[bool, Option("Continue the run in --out, if any.", role="run")] = False
    taxonomy: Taxonomy = None
    recipe: Recipe = None
    epochs: Epochs = None
    head_epochs: Annotated[int | None, Option("Of these, with a frozen backbone.", min=0)] = None
    lr: Rate = None
    backbone_lr: Annotated[float | None, Option("The backbone's learning rate.", min=0)] = None
    batch_size: Annotated[int | None, Option("Photos per step and process.", min=1)] = None
    accumulate: Annotated[int | None, Option("Batches per optimiser step.", min=1)] = None
    unfreeze: Annotated[
        int | None, Option("Fine-tune only the backbone's last N blocks.", min=1, metavar="N")
    ] = None
    cache: Annotated[
        File | None,
        Option(
            "With --unfreeze: store what the frozen blocks give here.",
            placeholder="FEATURES",
            writes="cache",
        ),
    ] = None
    update_statistics: Annotated[bool | None, Option("Also tune BatchNorm statistics.")] = None
    label_smoothing: Annotated[
        float | None, Option("To classify: soften the labels.", min=0, max=0.99)
    ] = None
    loss: Annotated[
        str | Callable[..., Any] | None,
        Option(
            "For retrieval: multi-similarity (the default), triplet, contrastive or arcface.",
            typed_as=str,
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise ValueError("pass --resume or --overwrite, not both")
        if self.resume and self.out is None:
            raise ValueError("resume needs `out`, the folder of the run")


@dataclass(eq=False)
class RecalibrateOptions(RunOptions):
    """Set a classifier's probabilities, and when it answers, from fresh labelled photos."""

    model: SavedModel
    data: Data
    out: Out = None
    _: KW_ONLY
    accuracy: Annotated[
        float | None,
        Option("Answer only where this share will be right, with 95% confidence.", min=0, max=1),
    ] = None
    groups: Groups = "auto"
    overwrite: Overwrite = False
    cache: Cache = None
    json: Json = None

    def __post_init__(self) -> None:
        if self.accuracy in (0, 1):
            raise ValueError(f"--accuracy must lie between 0 and 1, as 0.95; got {self.accuracy}")


@dataclass(eq=False)
class EvaluateOptions(ReportOptions, TaskOptions, RunOptions):
    """Score a model: top-1 for a classifier, mAP for several labels, recall@N for descriptors."""

    model: SavedModel
    data: Data
    _: KW_ONLY
    csv: Csv = None
    groups: Groups = "auto"
    taxonomy: Taxonomy = None
    ranks: Annotated[
        Sequence[int],
        Option("An N of recall@N; 1, 5 and 10.", min=1, flag="--rank", typed_as=list[int]),
    ] = ()
    rerank: Rerank = 0


@dataclass(eq=False)
class PredictOptions(ReportOptions, RunOptions):
    """Name the likeliest classes of photos, and mark those that are like no class."""

    model: SavedModel
    photos: Photos
    _: KW_ONLY
    csv: Csv = None
    explain: Explain = None
    cache: Cache = None
    top: Top = 1
    taxonomy: Taxonomy = None
    min_probability: Annotated[
        float | None,
        Option(
            "Answer with the label or a wider kind only if this sure, whatever is saved.",
            min=0,
            max=1,
        ),
    ] = None
    novelty_threshold: Annotated[
        float | None, Option("A greater novelty is unknown; by default the model's own.")
    ] = None


@dataclass(eq=False)
class EmbedOptions(RunOptions):
    """Write one float32 descriptor per photo, for `search` or any other index."""

    model: SavedModel
    photos: Photos
    _: KW_ONLY
    out: Annotated[
        File | None,
        Option(
            "The .npy file; the paths go in a .txt beside it.",
            role="run",
            writes="descriptors",
            required=True,
        ),
    ] = None
    explain: Explain = None
    normalize: Annotated[bool, Option("Give rows unit length.")] = False
    local: Annotated[bool, Option("Also store the patches that `search --rerank` needs.")] = False


@dataclass(eq=False)
class SearchOptions(ReportOptions, PlaceOptions, RunOptions):
    """Find the photos of a database that are most like each query."""

    model: SavedModel
    database: Annotated[
        Any,
        Option("A folder, a table, or the .npy that `embed` wrote.", role="input", typed_as=str),
    ]
    queries: Annotated[
        Any, _argument("Files or folders; by default the database's queries.", list[str])
    ] = ()
    _: KW_ONLY
    csv: Csv = None
    top: Top = 5
    rerank: Rerank = 0


@dataclass(eq=False)
class ExportOptions:
    """Write a model as ONNX, once ONNX Runtime agrees with it at another size."""

    model: SavedModel
    path: Annotated[
        File, Option("The ONNX file to write.", role="run", writes="file", flag="--onnx")
    ]
    _: KW_ONLY
    self_contained: Annotated[
        bool, Option("Put resizing, normalisation, softmax and class names in the file.")
    ] = False


@dataclass(eq=False)
class ImportOptions:
    """Save another project's checkpoint as a model that gives the same descriptors."""

    file: Annotated[str, _argument("A checkpoint, or hf-hub:owner/name.", str)]
    out: Out
    _: KW_ONLY
    input_size: InputSize = None
    pixel_mean: Annotated[
        tuple[float, float, float] | None,
        Option("For hloc's NetVLAD, whose file lacks it; from 0 to 255.", metavar="R G B"),
    ] = None
    overwrite: Overwrite = False
