"""Calibrate, train the head, then fine-tune everything; resumable after every epoch."""

import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.tensorboard import SummaryWriter

from ..models.build import build_model, rebuild
from ..models.calibration import calibrate
from ..models.checkpoint import CONFIG, WEIGHTS
from ..models.load import load_model
from ..models.model import Model
from ..models.recipe import Recipe
from .data import Splits
from .engine import Phase, Scores, Settings, calibration_batches, check_trainable, place, score
from .views import Views

CHECKPOINT, LOGS = "checkpoint.pt", "logs"
CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Job:
    spec: str
    epochs: int  # of both phases together
    head_epochs: int
    pretrained: bool
    keep_statistics: bool
    input_size: int | None
    settings: Settings


@dataclass(frozen=True)
class Epoch:
    number: int
    phase: str
    loss: float
    validation: Scores
    is_best: bool


def check_folder(out: Path, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise ValueError("pass --resume or --overwrite, not both")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; --out names a folder")
    held = any((out / name).exists() for name in (CONFIG, WEIGHTS, CHECKPOINT))
    if held and not overwrite and not (resume and (out / CHECKPOINT).exists()):
        way = "--resume continues it" if (out / CHECKPOINT).exists() else "it cannot be resumed"
        raise ValueError(f"{out} already holds a run: {way}, and --overwrite replaces it")


def train(
    accelerator: Accelerator,
    job: Job,
    splits: Splits,
    out: Path,
    resume: bool,
    resources: Mapping[str, Any],
) -> Iterator[Epoch]:
    """Yields each epoch once it is saved. `out` holds the model that validated best."""
    settings, photos = job.settings, [*splits.train, *splits.val]
    rows, val = range(len(splits.train)), range(len(splits.train), len(photos))
    identity = _identity(job, splits, accelerator)
    saved = _read(out / CHECKPOINT, identity) if resume and (out / CHECKPOINT).exists() else None
    model = _restore(saved) if saved else _start(accelerator, job, splits, resources)
    views = Views(photos, model.pretrained_cfg, splits.class_names, settings.seed)
    done, best = (saved["done"], saved["best"]) if saved else (0, -1.0)

    def checkpoint(phase: Phase | None) -> None:
        if accelerator.is_main_process:
            state = {"format": CHECKPOINT_FORMAT, "identity": identity, "done": done, "best": best}
            state |= {"recipe": asdict(model.recipe), "model": model.state_dict()}
            state["optimizer"] = phase.optimizer.state_dict() if phase else None
            state["scaler"] = accelerator.scaler.state_dict() if accelerator.scaler else None
            _write(out / CHECKPOINT, state)
        accelerator.wait_for_everyone()

    if not saved:
        checkpoint(None)  # From here on, the folder is one that --resume accepts.
    spans = {"head": range(job.head_epochs), "fine-tuning": range(job.head_epochs, job.epochs)}
    for name, span in spans.items():
        if not span or done >= span.stop:
            continue
        model.freeze_backbone(name == "head", keep_statistics=job.keep_statistics)
        phase = Phase(accelerator, model, views, rows, len(span), settings)
        if saved and done > span.start:
            phase.optimizer.load_state_dict(saved["optimizer"])
        if saved and accelerator.scaler:
            accelerator.scaler.load_state_dict(saved["scaler"])
        saved = None
        while done < span.stop:
            loss = phase.train(done - span.start, lambda _, view=2 + done: view, name)  # type: ignore[misc]
            scores = score(accelerator, model, views, val, settings)
            done, is_best, best = done + 1, scores.top1 >= best, max(best, scores.top1)
            epoch = Epoch(done, name, loss, scores, is_best)
            # The model goes first: a kill in between repeats this epoch, to the same effect.
            if accelerator.is_main_process:
                if is_best:
                    model.save_pretrained(out)
                _log(out / LOGS, epoch)
            checkpoint(phase)
            yield epoch


def score_best(accelerator: Accelerator, out: Path, splits: Splits, settings: Settings) -> Scores:
    model = load_model(out)
    views = Views(splits.test, model.pretrained_cfg, splits.class_names)
    return score(accelerator, model, views, range(len(views)), settings)


def _start(accelerator: Accelerator, job: Job, splits: Splits, resources: Any) -> Model:
    torch.manual_seed(job.settings.seed)
    with accelerator.local_main_process_first():  # One process a machine downloads the weights.
        model = build_model(
            job.spec,
            class_names=splits.class_names,
            pretrained=job.pretrained,
            input_size=job.input_size,
        )
    check_trainable(model, [*splits.train, *splits.val], resources)
    views = Views(splits.train, model.pretrained_cfg, splits.class_names)
    batches = calibration_batches(views, range(len(views)), job.settings)
    place(model, accelerator.device)
    # Every rank calibrates on the same photos; the wrap then copies rank 0's result exactly.
    calibrate(model, batches, seed=job.settings.seed, resources=resources)
    return model


def _restore(saved: dict[str, Any]) -> Model:
    model = rebuild(Recipe(**saved["recipe"]))
    model.load_state_dict(saved["model"])
    return model


def _identity(job: Job, splits: Splits, accelerator: Accelerator) -> dict[str, Any]:
    """What must not change between a run and its continuation."""
    listing = repr([(p.path.name, p.label, p.box) for p in (*splits.train, *splits.val)])
    identity = asdict(job) | asdict(job.settings)
    del identity["settings"], identity["workers"]
    return identity | {
        "photos": hashlib.sha256(listing.encode()).hexdigest()[:12],
        "processes": accelerator.num_processes,
        "precision": str(accelerator.mixed_precision),
    }


def _read(path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged; --overwrite starts the run again") from error
    if saved["format"] > CHECKPOINT_FORMAT:
        raise ValueError(f"{path} has the newer format {saved['format']}; upgrade fgblocks")
    for key, then in saved["identity"].items():
        if identity[key] != then:
            raise ValueError(
                f"this run began with {key}={then}, but now has {key}={identity[key]}; "
                "resume with the same data and options"
            )
    return saved


def _write(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{path.name}.new")
    with new.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(new, path)


def _log(folder: Path, epoch: Epoch) -> None:
    # The purge hides what a killed or overwritten run logged for this epoch and later ones.
    with SummaryWriter(str(folder), purge_step=epoch.number) as writer:
        writer.add_scalar("train/loss", epoch.loss, epoch.number)
        writer.add_scalar("validation/top1", epoch.validation.top1, epoch.number)
