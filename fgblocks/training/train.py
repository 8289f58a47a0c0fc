"""`train`: fit in closed form, train the head, fine-tune, and keep what validates best."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..models.model import Model
from ..runtime import Runtime
from .checkpoint import CHECKPOINT, claimed, read_checkpoint
from .initial import open_source
from .options import TrainingOptions
from .run import Run
from .training_data import read_training_data

log = logging.getLogger("fgblocks")


@dataclass(frozen=True)
class Trained:
    model: Model  # on the CPU and in eval mode, as from `load_model`
    epoch: int | None  # the one kept; 0 is the start, and None is unknown in a run of version 0.1
    validation: dict[str, Any]  # that epoch's figures, named as in `evaluate --json`
    test: dict[str, Any] | None  # the model's figures on the test split, if there is one


def train(
    model: Model | str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Trained:
    """Train a model, as `fgblocks train` does. The result never validates worse than the start.

    Args:
        model: A spec, a saved model's folder, or a Model, which is copied and left as it is.
        data: A folder or a table. Or a dataset of `(input, label)`, or of mappings with those keys
            and further targets; or such datasets under the keys `train`, `val` and `test`.
        out: A folder for the model, its logs and a checkpoint. Without it, nothing is written.
        **options: The command's flags, such as `epochs=5` or `backbone_lr=1e-5`.
    """
    chosen = TrainingOptions(**options)
    folder = None if out is None else Path(out)
    if chosen.resume and folder is None:
        raise ValueError("resume needs `out`, the folder of the run")
    runtime = Runtime.create(chosen.device, chosen.precision, chosen.batch_size, chosen.workers)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if folder and runtime.rank == 0:
            stack.enter_context(claimed(folder, chosen))
        runtime.wait()
        saved = None
        if folder and chosen.resume and (folder / CHECKPOINT).exists():
            saved = read_checkpoint(folder / CHECKPOINT)
            chosen = chosen.continuing(saved["identity"])
        elif chosen.resume:
            log.info("%s holds no run to resume, so this one starts from the beginning.", folder)
        source = open_source(model)
        run = Run(source, read_training_data(data, source, chosen), chosen, runtime, folder, saved)
        del saved, source
        try:
            run.train_epochs()
            kept = run.finish()
            return Trained(kept.model, kept.epoch, kept.figures, run.test(kept.model))
        except KeyboardInterrupt:
            if folder and run.done:
                log.warning(
                    "Stopped. %s holds the best model yet; add --resume to go on after epoch %d.",
                    folder,
                    run.done,
                )
            else:
                log.warning("Stopped before anything was saved.")
            raise
