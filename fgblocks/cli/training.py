"""The commands that train."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Option

from .. import files
from . import options, printing


class Precision(StrEnum):
    no = "no"
    fp16 = "fp16"
    bf16 = "bf16"


def compare(
    specs: Annotated[list[str], Argument(help="Models, such as 'resnet18+avg' 'resnet18+aken'.")],
    data: options.Data,
    json_file: options.Json = None,
    report: Annotated[Path | None, Option(help="Also write this HTML page.")] = None,
    epochs: Annotated[int, Option(min=1, help="Epochs before the refit.")] = 6,
    views: Annotated[int, Option(min=1, help="Crops kept of each training photo.")] = 2,
    seeds: Annotated[int, Option(min=1, help="Runs of each head, from --seed on.")] = 1,
    input_size: options.InputSize = None,
    class_embeddings: options.Embeddings = None,
    pretrained: options.Pretrained = True,
    lr: options.Rate = 2e-3,
    batch_size: options.BatchSize = 32,
    seed: options.Seed = 0,
    workers: options.Workers = 0,
) -> None:
    """Train heads on frozen backbones, and rank them on the test photos."""
    from ..workflows import compare as comparing
    from ..workflows import report as reporting
    from ..workflows.data import read_splits
    from ..workflows.engine import Settings

    files.check_writable(json_file, report)
    splits = read_splits(data, needs_test=True)
    caption = (
        f"{len(splits.class_names)} classes: {len(splits.train)} training, "
        f"{len(splits.val)} validation and {len(splits.test)} test photos."
    )
    printing.say(caption)
    outcomes = []
    for outcome in comparing.compare(
        list(dict.fromkeys(specs)),
        splits,
        comparing.Plan(epochs, views, pretrained, options.parse_size(input_size)),
        Settings(lr=lr, batch_size=batch_size, seed=seed, workers=workers),
        range(seed, seed + seeds),
        _resources(class_embeddings, splits.class_names),
    ):
        printing.say(f"{outcome.spec}, seed {outcome.seed}: {outcome.test.top1:.1f}")
        outcomes.append(outcome)
        # Written as they come, so that a later head's failure loses nothing.
        records = reporting.summarize(outcomes, splits.class_names)
        printing.write_json(json_file, records)
    printing.table(reporting.COLUMNS, map(reporting.cells, records), numbers=4)
    if report:
        report.write_text(reporting.html_page(records, caption), encoding="utf-8")


def train(
    spec: options.Spec,
    data: options.Data,
    out: Annotated[Path, Option(help="The run's folder, which load_model opens.")],
    epochs: Annotated[int, Option(min=1, help="Epochs in all.")] = 20,
    head_epochs: Annotated[
        int | None, Option(min=0, help="Of these, with a frozen backbone; by default a quarter.")
    ] = None,
    input_size: options.InputSize = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if any.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    class_embeddings: options.Embeddings = None,
    pretrained: options.Pretrained = True,
    lr: options.Rate = 2e-3,
    backbone_lr: Annotated[float, Option(min=0, help="The backbone's learning rate.")] = 2e-4,
    update_statistics: Annotated[
        bool, Option("--update-statistics", help="Also fine-tune pretrained BatchNorm statistics.")
    ] = False,
    batch_size: options.BatchSize = 32,
    accumulate: Annotated[int, Option(min=1, help="Batches per optimiser step.")] = 1,
    precision: Annotated[Precision, Option(help="Mixed precision.")] = Precision.no,
    seed: options.Seed = 0,
    workers: options.Workers = 0,
) -> None:
    """Calibrate, train the head, then fine-tune everything."""
    from ..workflows import train as training
    from ..workflows.data import read_splits
    from ..workflows.engine import Settings, start

    head_epochs = max(1, epochs // 4) if head_epochs is None else head_epochs
    if head_epochs > epochs:
        raise ValueError(f"--head-epochs is part of --epochs, so it can be at most {epochs}")
    training.check_folder(out, resume, overwrite)
    accelerator = start(precision.value)
    accelerator.wait_for_everyone()  # No rank writes to the folder before all have seen it.
    splits = read_splits(data, needs_test=False, val_share=0.1)
    settings = Settings(lr, backbone_lr, batch_size, accumulate, seed, workers)
    keep_statistics = pretrained and not update_statistics
    job = training.Job(spec, epochs, head_epochs, pretrained, keep_statistics, options.parse_size(input_size), settings)
    resources = _resources(class_embeddings, splits.class_names)
    for epoch in training.train(accelerator, job, splits, out, resume, resources):
        printing.say(
            f"Epoch {epoch.number}/{epochs} ({epoch.phase}): loss {epoch.loss:.3f}, validation "
            f"top-1 {epoch.validation.top1:.1f}{', saved' if epoch.is_best else ''}"
        )
    if splits.test:
        scores = training.score_best(accelerator, out, splits, settings)
        boxes = f", box overlap {fmean(scores.overlaps):.2f}" if scores.overlaps else ""
        printing.say(f"Test top-1 {scores.top1:.1f} on {len(scores.labels)} photos{boxes}")
    printing.say(f"The model is in {out}")
    accelerator.end_training()


def _resources(sources: Sequence[str] | None, class_names: Sequence[str]) -> dict[str, Any]:
    from ..workflows import knowledge

    readers: dict[str, Any] = {
        "table": knowledge.from_table,
        "triples": knowledge.from_triples,
        "corpus": knowledge.from_corpus,
        "vectors": knowledge.from_word_vectors,
    }
    tables = []
    for source in sources or ():
        kind, _, file = source.partition(":")
        kind, file = (kind, file) if kind in readers and file else ("table", source)
        tables.append(readers[kind](file, class_names))
    return {"class_embeddings": tables} if tables else {}
