"""Examples, and batches of them for a model: decoded from the photos, or from a feature cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.chunks import pool_chunks
from ..models.collate import collate_sets
from ..models.derive import body_and_tail
from ..models.extractor import Extractor, Feature, features_of
from ..models.model import Model
from ..ops.numerics import widen
from ..runtime import Batch, Key, Runtime
from .cache import BOX, SKETCH, FeatureCache, Row
from .examples import Example, Examples, group_numbers
from .lookalikes import with_lookalikes
from .passes import batched, one_pass
from .views import FRAMES, Views

Batches = Sequence[Sequence[Key]]
Targets = Callable[[Sequence[Example]], Tensor]


class Outputs(NamedTuple):
    values: Tensor  # (n, outputs) or (n, D), on the CPU, in float32 or wider
    metrics: dict[str, Tensor]  # the blocks' own, (n,) each


@dataclass(frozen=True)
class Inputs:
    """Some examples, ready for `model` and for any other with its preprocessing and backbone.

    A key is (row, view), where the row counts these examples. A batch has `input`, `label`,
    `group` and `row`, and may have `mask` and `box`.
    """

    examples: Examples
    model: Model
    runtime: Runtime
    views: Views  # of these examples and perhaps of others
    rows: Sequence[int]  # in `views`
    targets: Targets | None = None
    cache: FeatureCache | None = None
    sketches: dict[str, Tensor] = field(default_factory=dict)  # by the name of a view

    @classmethod
    def of(
        cls,
        examples: Examples,
        model: Model,
        runtime: Runtime,
        *,
        targets: Targets | None = None,
        seed: int = 0,
        mirror: bool = True,
        frames: int | None = None,
    ) -> "Inputs":
        views = Views(
            examples,
            model.pretrained_cfg,
            seed=seed,
            mirror=mirror,
            frames=frames or model.config.frames or FRAMES,
            multi_image=model.config.input_kind in ("images", "set"),
        )
        return cls(examples, model, runtime, views, range(len(examples)), targets)

    def with_cache(self, cache: FeatureCache | None) -> "Inputs":
        """Serve features from `cache`. The models that it is then given must be ones it serves."""
        if cache and cache.lasting and self.views.ready_made:
            raise ValueError("a cache is for photos, and not for features or ready-made tensors")
        views = replace(self.views, strict=True) if cache and cache.lasting else self.views
        return replace(self, cache=cache, views=views)

    def with_frozen_backbone(self, model: Model) -> "Inputs":
        """Cache the features of `model`'s backbone, for as long as its weights stay as they are."""
        extractor = None if self.cache or self.views.ready_made else Extractor.of(model)
        return self.with_cache(FeatureCache(extractor, self.runtime)) if extractor else self

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Iterable[int]) -> "Inputs":
        chosen = list(rows)
        return replace(
            self, examples=self.examples.take(chosen), rows=[self.rows[r] for r in chosen]
        )

    def where(self, test: Callable[[Example], object]) -> "Inputs":
        return self.take(row for row, example in enumerate(self.examples) if test(example))

    def split(self, *names: str) -> "Inputs":
        return self.where(lambda example: example.split in names)

    def with_examples(self, examples: Examples) -> "Inputs":
        """Serve other examples in the same way, and from the same cache."""
        views = replace(self.views, examples=examples)
        return replace(self, examples=examples, views=views, rows=range(len(examples)))

    def grouped(self, training: Sequence[Example] = ()) -> "Inputs":
        """Put the photos of each burst in one group, if the data names no groups.

        Held-out photos are grouped only if the training photos come in bursts too: many of a class
        have twins by chance. Those are `training`, or else the ones that share these views.
        It costs a pass only for examples that no model has seen, and a cache keeps that pass.
        """
        has_sketches = next(self.model.backbones(), None) and not self.views.ready_made
        if self.examples.grouping != "auto" or not (has_sketches and self.examples.labelled):
            return self
        examples = with_lookalikes(self.examples, self._sketches())
        if examples.grouping == "found" and not examples.split("train", "all"):
            known = self.examples.with_rows(training or self.views.examples).split("train", "all")
            # Without their groups, which may hold the bursts already.
            others = replace(self.with_examples(known.changed(group="")), targets=None)
            if known.labelled and others.grouped().examples.grouping != "found":
                examples = replace(self.examples, grouping="none")
        return replace(self, examples=examples)

    def _sketches(self) -> Tensor:
        names = [self.views.name((row, 0)) for row in self.rows]
        unseen = self.take(row for row, name in enumerate(names) if name not in self.sketches)
        if self.cache:
            keys = [(row, 0) for row in unseen.rows]
            for key, row in zip(
                keys, self.cache.rows(self.views, keys, [SKETCH], True), strict=True
            ):
                self.sketches[self.views.name(key)] = row[SKETCH][0]
        elif len(unseen):
            unseen.outputs(self.model)
        return torch.stack([self.sketches[name] for name in names])

    def keep(self, views: int = 1) -> None:
        """Have the cache keep the first views of every example, since they are read again."""
        if self.cache:
            self.cache.keep(self.views, [(row, view) for view in range(views) for row in self.rows])

    @property
    def head_runtime(self) -> Runtime:
        """The runtime for heads. On stored features they are cheap, so each process runs alone."""
        return replace(self.runtime.alone(), dtype=None) if self.cache else self.runtime

    def runnable(self, model: Model) -> Model:
        """Return `model`, or the part of it that follows the cache, on the device."""
        return self.runtime.place(self.cache.extractor.head_of(model) if self.cache else model)

    def batch_targets(self, rows: Sequence[int] | Tensor) -> Batch:
        """Return the `label`, `group` and `row` of a batch."""
        return {key: values[torch.as_tensor(rows)] for key, values in self._all_targets.items()}

    def load(
        self, model: Model, batches: Batches, label: str = "", keep: bool = True
    ) -> Iterator[Batch]:
        """Yield these batches on the device, as the `runnable` model takes them."""
        if self.cache:
            features = features_of(model)
            loaded: Iterator[Batch] = (
                self._packed(r, features) for r in self._stored(batches, features, keep)
            )
        else:
            loaded = self.views.load(self.runtime, [self._in_views(keys) for keys in batches])
        shown = self.runtime.progress(loaded, len(batches), label)
        for keys, batch in zip(batches, shown, strict=True):
            yield self._with_targets(batch, keys)

    def batches(self, model: Model, views: Sequence[int] = (0,)) -> Iterable[Batch]:
        """Return batches of these views that can be read many times, as calibration needs."""
        batches = [keys for view in views for keys in self._in_order(view)]
        label = "" if self.cache else "Calibrating"
        return _Repeatable(lambda: self.load(model, batches, label))

    def run(self, model: Model, view: int = 0, *, embed: bool = False) -> Iterator[Outputs]:
        """Yield the outputs of `model`, or with `embed` its vectors, a batch at a time."""
        views, runtime = self.views, self.runtime
        long = {row for row in self.rows if views.length(row) > runtime.batch_size}
        by_chunks = not view and model.pools_by_chunks and not views.ready_made
        # Under any other pool, a cache takes a long set through the backbone a batch at a time.
        inputs = self.with_frozen_backbone(model) if long and not by_chunks else self
        model, long = inputs.runnable(model).eval(), long if by_chunks else set()
        if inputs.cache:
            yield from runtime.arrived(inputs._run_on_cache(inputs.cache, model, view, embed))
            return
        local = {row: index for index, row in enumerate(self.rows)}

        def run(keys: list[Key], batch: Batch) -> Outputs:
            if not batch:
                chunks = views.chunks(keys[0][0], runtime)
                pooled = pool_chunks(model.steps, model.embed if embed else model, chunks)
                return Outputs(runtime.fetch(widen(pooled)), {})
            if model.has_metrics:
                batch = self._with_targets(batch, [(local[row], view) for row, _ in keys])
            return _run(model, batch, embed, runtime)

        keys, label = [(row, view) for row in self.rows], "Running the model"
        sketch = not view and self.examples.grouping == "auto" and not views.ready_made
        for own, found, sketches in one_pass(model, views, keys, runtime, run, label, long, sketch):
            if sketches is not None:
                self.sketches.update(zip(map(views.name, own), sketches, strict=True))
            yield found

    def outputs(
        self, model: Model, view: int = 0, *, embed: bool = False, out: Tensor | None = None
    ) -> Outputs:
        """Return all that `run` yields. Its vectors are ready to compare by Euclidean distance."""
        values, done, metrics = torch.empty(0), 0, dict[str, list[Tensor]]()
        for batch in self.run(model, view, embed=embed):
            if not done:
                shape = len(self), *batch.values.shape[1:]
                values = batch.values.new_empty(shape) if out is None else out
            values[done : done + len(batch.values)] = batch.values
            done += len(batch.values)
            for name, value in batch.metrics.items():
                metrics.setdefault(name, []).append(value)
        if embed and compares_by_cosine(model):
            torch.nn.functional.normalize(values, out=values)
        return Outputs(values, {name: torch.cat(parts) for name, parts in metrics.items()})

    @cached_property
    def _all_targets(self) -> Batch:
        batch_targets = {
            "group": torch.tensor(group_numbers(self.examples)),
            "row": torch.arange(len(self)),
        }
        if self.targets and all(example.label for example in self.examples):
            batch_targets["label"] = self.targets(self.examples)
        return batch_targets

    def _with_targets(self, batch: Batch, keys: Sequence[Key]) -> Batch:
        targets = self.batch_targets([row for row, _ in keys])
        return batch | {name: self.runtime.send(values) for name, values in targets.items()}

    def _in_views(self, keys: Iterable[Key]) -> list[Key]:
        return [(self.rows[row], view) for row, view in keys]

    def _in_order(self, view: int) -> list[list[Key]]:
        local = iter(range(len(self)))
        batches = batched(self.views, [(row, view) for row in self.rows], self.runtime.batch_size)
        return [[(next(local), view) for _ in keys] for keys in batches]

    def _run_on_cache(
        self, cache: FeatureCache, head: Model, view: int, embed: bool
    ) -> Iterator[Outputs]:
        """Run `head`. A folder may hold the vector that its body pools, in place of the maps."""
        (body, tail), runtime, batches = body_and_tail(head), self.runtime, self._in_order(view)
        if not cache.lasting or body.output_kind != "vector" or body.has_metrics:
            yield from (_run(head, b, embed, runtime) for b in self.load(head, batches, keep=False))
            return
        features, vector = features_of(body), cache.vector_of(body)
        for keys, rows in zip(batches, self._stored(batches, features, False, vector), strict=True):
            if new := [index for index, row in enumerate(rows) if vector not in row]:
                batch = self._packed([rows[index] for index in new], features)
                with torch.no_grad():
                    pooled = body(batch["input"], batch.get("mask")).float()
                for index, values in zip(new, pooled.split(1), strict=True):
                    rows[index] = {f: v for f, v in rows[index].items() if f in (BOX, SKETCH)}
                    rows[index][vector] = values
                    name = self.views.name((self.rows[keys[index][0]], view))
                    cache.put_instead(name, rows[index], features)
            batch = {"input": torch.cat([row[vector] for row in rows])} | self._boxes(rows)
            if tail:
                yield _run(tail, self._with_targets(batch, keys), embed, runtime)
            else:
                yield Outputs(runtime.fetch(batch["input"]), {})

    def _stored(
        self, batches: Batches, features: list[Feature], keep: bool, *instead: Feature
    ) -> Iterator[list[Row]]:
        """Yield the cache's rows for each batch, and note their sketches."""
        assert self.cache
        views, sketched = self.views, self.examples.grouping == "auto"
        extras = [BOX] * views.has_boxes + [SKETCH] * sketched
        every, others = self._in_views(chain(*batches)), instead and [*instead, *extras]
        rows = self.cache.rows(views, every, features + extras, keep, others)
        for keys in map(self._in_views, batches):
            some = list(islice(rows, len(keys)))
            for key, row in zip(keys, some, strict=True):
                if sketched and key[1] == 0:
                    self.sketches[views.name(key)] = row[SKETCH][0]
            yield some

    def _packed(self, rows: list[Row], features: list[Feature]) -> Batch:
        x = torch.cat([torch.cat([row[f] for row in rows]) for f in features], 1)
        if self.views.multi_image:
            return collate_sets(x.split([len(row[features[0]]) for row in rows]))
        return {"input": x} | self._boxes(rows)

    def _boxes(self, rows: list[Row]) -> Batch:
        return {"box": torch.cat([row[BOX] for row in rows])} if self.views.has_boxes else {}


def compares_by_cosine(model: Model) -> bool:
    """Whether its vectors are compared at unit length. A classifier learns only directions."""
    return model.output_kind == "scores"


@dataclass(frozen=True)
class _Repeatable:
    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


@torch.no_grad()
def _run(model: Model, batch: Batch, embed: bool, runtime: Runtime) -> Outputs:
    x, mask, metrics = batch["input"], batch.get("mask"), {}
    if embed:
        values = model.embed(x, mask)
    elif model.has_metrics and "label" in batch:  # A block's metric may need the labels.
        record = model.record(x, mask)
        values, metrics = record.output, model.metrics(record, batch)
    else:
        values = model(x, mask)
    metrics = {name: runtime.fetch(widen(value)) for name, value in metrics.items()}
    return Outputs(runtime.fetch(widen(values)), metrics)
