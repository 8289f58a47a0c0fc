"""Feed a model some views of a data set, from the photos or from stored features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..data.features import Features
from ..models.extractor import features_of
from ..models.model import Model
from ..runtime import Batch, Key, Runtime
from ..tasks.running import Outputs, joined, run_model
from ..tasks.score import Score
from ..tasks.task import Task


@dataclass(frozen=True)
class Batches:
    """Can be read many times, as `calibrate` needs."""

    dataset: Any
    keys: Sequence[Key]
    runtime: Runtime

    def __iter__(self) -> Iterator[Batch]:
        return self.runtime.load(self.dataset, self.runtime.batched(self.keys))


def head_runtime(runtime: Runtime) -> Runtime:
    """A head on stored features is cheap, so each process runs all of it, in float32."""
    return replace(runtime, dtype=None, workers=0, rank=0, processes=1)


@dataclass(frozen=True)
class Feed:
    """With `features`, the models that it is given are heads on those."""

    dataset: Any
    runtime: Runtime
    features: Features | None = None

    def runnable(self, model: Model) -> Model:
        """`model`, or the part of it that this feeds, on the device."""
        part = self.features.extractor.head_of(model) if self.features else model
        return self.runtime.place(part)

    def batches(self, model: Model, keys: Sequence[Key]) -> Batches:
        if self.features is None:
            # A set or a clip is a batch of images by itself.
            size = 1 if getattr(self.dataset, "several", False) else self.runtime.batch_size
            return Batches(self.dataset, keys, replace(self.runtime, batch_size=size))
        self.features.keep(keys, features_of(model), "Running the backbone")
        return Batches(self.features.dataset(features_of(model)), keys, head_runtime(self.runtime))

    def outputs(
        self, model: Model, rows: Sequence[int], view: int = 0, *, embed: bool = False
    ) -> Outputs:
        """What `model` gives for `rows`. Features that are not kept only pass through the disk."""
        if self.features is None:
            batches = run_model(model, self.dataset, rows, self.runtime, embed=embed, view=view)
        else:
            batches = self._passing(self.features, model, rows, view, embed)
        return joined(model, batches, len(rows), embed)

    def score(self, task: Task, model: Model, rows: Sequence[int]) -> Score:
        found = self.outputs(self.runnable(model), rows, embed=not task.needs_scores)
        examples = [self.dataset.examples[row] for row in rows]
        return task.score_outputs(found.values, examples, model.class_names or (), found.metrics)

    def first_batch(self, rows: Sequence[int]) -> Batch:
        """A few of the inputs themselves, to time a whole model on."""
        size = 1 if self.dataset.several else self.runtime.batch_size
        return next(self.runtime.load(self.dataset, [[(row, 0) for row in rows[:size]]]))

    def _passing(
        self, features: Features, model: Model, rows: Sequence[int], view: int, embed: bool
    ) -> Iterator[Outputs]:
        dataset, runtime = features.dataset(features_of(model)), head_runtime(self.runtime)
        for keys in features.passing([(row, view) for row in rows], features_of(model)):
            some = [row for row, _ in keys]
            yield from run_model(model, dataset, some, runtime, embed=embed, view=view, label="")
