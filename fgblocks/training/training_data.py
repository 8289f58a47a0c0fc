"""What a run learns from: its task, its splits, and the way to read them."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..data.examples import Example
from ..data.reading import read_data
from ..data.views import Views
from ..models.build import takes_several
from ..models.model import Model
from ..tasks.choosing import choose_task
from ..tasks.task import Splits, Task
from .options import TrainingOptions
from .samples import Samples, by_split, read_datasets

log = logging.getLogger("fgblocks")


@dataclass(frozen=True)
class TrainingData:
    task: Task
    splits: Splits
    datasets: Mapping[str, Any] | None  # a Python caller's own, in the place of files

    def dataset(self, examples: Sequence[Example], model: Model, options: TrainingOptions) -> Any:
        """Gives `model`'s input for each `[row, view]` of `examples`."""
        names = model.class_names or self.splits.class_names
        if self.datasets is not None:
            several = model.recipe.input_kind in ("images", "set")
            return Samples(self.datasets, examples, names, several)
        config, mirror = model.pretrained_cfg, bool(options.mirror)
        if not config:
            raise ValueError("a head has no backbone to read photos; pass a dataset of features")
        return Views(examples, config, names, options.seed, mirror=mirror, frames=options.frames)


def read_training_data(data: Any, source: Model | str, options: TrainingOptions) -> TrainingData:
    model = source if isinstance(source, Model) else None
    datasets, label_order, sequence = None, None, options.tolerance is not None
    if isinstance(data, str | os.PathLike):
        several = model.recipe.input_kind == "images" if model else takes_several(str(source))
        found = read_data(data, several=several, columns=options.columns, sequence=sequence)
    else:
        datasets = by_split(data)
        found, label_order = read_datasets(datasets, model)
    task = choose_task(
        found,
        options.task,
        gives_scores=model.output_kind == "scores" if model else None,
        radius=options.radius if options.tolerance is None else options.tolerance,
    )
    task = options.configure(task)
    splits = task.split(found, needs_test=False, val_share=task.val_share)
    if label_order and task.needs_scores:
        if absent := set(label_order) - set(splits.class_names):
            raise ValueError(f"the class {min(absent)!r} has no training sample")
        splits = replace(splits, class_names=label_order)
    log.info("%s", task.describe(splits))
    boxless = [example for example in splits.train if not example.box]
    if 0 < len(boxless) < len(splits.train):
        log.warning("Boxes are ignored: %d photos have none, as %s.", len(boxless), boxless[0].path)
    return TrainingData(task, splits, datasets)
