"""The command that trains."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options, printing

Source = Annotated[
    str, Argument(metavar="MODEL", help='A spec such as "resnet18+gem", or a saved model.')
]
Out = Annotated[Path, Option(help="The run's folder, which load_model opens.")]
Epochs = Annotated[int, Option(min=1, max=options.MAX_EPOCHS, help="Epochs in all.")]
HeadEpochs = Annotated[
    int | None, Option(min=0, help="Of these, with a frozen backbone; by default a quarter.")
]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, if any.")]
BackboneRate = Annotated[
    float | None,
    Option(min=0, help="The backbone's learning rate; 1e-4, or 1e-5 for transformers or places."),
]
Unfreeze = Annotated[
    int | None, Option(min=1, metavar="N", help="Fine-tune only the backbone's last N blocks.")
]
UpdateStatistics = Annotated[
    bool, Option("--update-statistics", help="Also fine-tune pretrained BatchNorm statistics.")
]
Balance = Annotated[bool, Option("--balance", help="To classify: show every class equally often.")]
Smoothing = Annotated[float | None, Option(min=0, help="To classify: by default 0.1.")]
Loss = Annotated[
    str | None,
    Option(help="For retrieval: multi-similarity (the default), triplet, contrastive or arcface."),
]
Mirror = Annotated[
    bool | None,
    Option("--mirror/--no-mirror", help="Also learn from mirrored photos; on, except for places."),
]
Frames = Annotated[int, Option(min=1, help="The most frames of a clip, or photos of a set.")]
Accumulate = Annotated[int, Option(min=1, help="Batches per optimiser step.")]


def train(
    spec: Source,
    data: options.Data,
    out: Out,
    task: options.Task = None,
    epochs: Epochs = 20,
    head_epochs: HeadEpochs = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    columns: options.Columns = None,
    radius: options.Radius = 25.0,
    tolerance: options.Tolerance = None,
    frames: Frames = 25,
    mirror: Mirror = None,
    input_size: options.InputSize = None,
    resize: options.Resize = None,
    in_chans: options.InChans = 3,
    pretrained: options.Pretrained = True,
    weights: options.Weights = None,
    class_embeddings: options.Embeddings = None,
    lr: options.Rate = 2e-3,
    backbone_lr: BackboneRate = None,
    unfreeze: Unfreeze = None,
    update_statistics: UpdateStatistics = False,
    balance: Balance = False,
    label_smoothing: Smoothing = None,
    loss: Loss = None,
    batch_size: options.BatchSize = 32,
    accumulate: Accumulate = 1,
    precision: options.MixedPrecision = options.Precision.no,
    device: options.Device = None,
    workers: options.Workers = 0,
    seed: options.Seed = 0,
) -> None:
    """Fit in closed form, train the head, fine-tune, and keep the epoch that validates best."""
    from ..training.train import train

    train(
        spec,
        data,
        out,
        task=task.value if task else None,
        epochs=epochs,
        head_epochs=head_epochs,
        resume=resume,
        overwrite=overwrite,
        columns=options.parse_columns(columns),
        radius=radius,
        tolerance=tolerance,
        frames=frames,
        mirror=mirror,
        input_size=options.parse_size(input_size),
        resize=resize.value if resize else None,
        in_chans=in_chans,
        pretrained=pretrained,
        weights=weights,
        class_embeddings=class_embeddings or (),
        lr=lr,
        backbone_lr=backbone_lr,
        unfreeze=unfreeze,
        update_statistics=update_statistics,
        balance=balance,
        label_smoothing=label_smoothing,
        loss=loss,
        batch_size=batch_size,
        accumulate=accumulate,
        precision=precision.value,
        device=device,
        workers=workers,
        seed=seed,
    )
    printing.say(f"The model is in {out}")
