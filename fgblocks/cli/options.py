"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Spec = Annotated[str, Argument(help="A model, such as 'resnet18+aken'.")]
Saved = Annotated[str, Argument(help="A saved model's folder, or hf-hub:owner/name.")]
Paths = Annotated[list[Path], Argument(help="Images, or folders of them.")]
Data = Annotated[
    Path,
    Option(
        help="Class folders, with or without train/, val/ and test/, or a CSV of path and label."
    ),
]
Json = Annotated[Path | None, Option("--json", help="Also write the result to this JSON file.")]
InputSize = Annotated[int | None, Option(min=1, help="Side in pixels; by default the backbone's.")]
Pretrained = Annotated[bool, Option(help="Start from the backbone's pretrained weights.")]
Rate = Annotated[float, Option(min=0, help="The head's learning rate.")]
BatchSize = Annotated[int, Option(min=1, help="Photos per step and process.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="Seeds weights, order and crops.")]
Workers = Annotated[int, Option(min=0, help="Processes that read photos.")]
Embeddings = Annotated[
    list[str] | None,
    Option(
        metavar="[KIND:]FILE",
        help="One per embedding space. KIND is table (the default), triples, corpus or vectors.",
    ),
]
