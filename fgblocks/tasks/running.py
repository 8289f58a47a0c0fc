"""The one inference pass: each example once, shared among the processes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.views import Views
from ..models.model import Model
from ..ops.numerics import widen
from ..runtime import Batch, Key, Runtime


class Outputs(NamedTuple):
    values: Tensor  # (n, classes) or (n, D), on the CPU, in float32 or wider
    metrics: dict[str, Tensor]  # the blocks' own, (n,) each


def run_model(
    model: Model,
    views: Any,
    rows: Sequence[int],
    runtime: Runtime,
    *,
    embed: bool = False,
    view: int = 0,
    label: str = "Running the model",
) -> Iterator[Outputs]:
    """What `model` gives for one view of `rows`, or with `embed` its `embed`, a batch at a time.

    Every process gets every batch, in order. The batches are the same for any number of
    processes, and so are the results. It leaves the model on the device, in eval mode.
    """
    runtime.place(model).eval()
    batches, long = _batches(model, views, rows, runtime)
    if view:  # Only the evaluation view comes in chunks.
        batches, long = [[(row, view) for row, _ in keys] for keys in batches], set()
    mine = batches[runtime.rank :: runtime.processes]
    loaded = runtime.load(views, [keys for keys in mine if keys[0][0] not in long])
    rounds = range(len(batches[:: runtime.processes]))
    for turn in runtime.progress(rounds, len(rounds), label):
        found = []
        for keys in mine[turn : turn + 1]:  # In the last round, a process may have none.
            with torch.no_grad(), runtime.autocast():
                if (row := keys[0][0]) in long:
                    chunks = (x.to(runtime.device) for x in views.chunks(row, runtime.batch_size))
                    pool = model.embed_chunks if embed else model.forward_chunks
                    values, metrics = Outputs(pool(chunks), {})
                else:
                    values, metrics = _run(model, next(loaded), embed)
            metrics = {name: widen(value).cpu() for name, value in metrics.items()}
            found.append(Outputs(widen(values).cpu(), metrics))
        yield from runtime.gather(found)


def outputs(
    model: Model, views: Any, rows: Sequence[int], runtime: Runtime, *, embed: bool = False
) -> Outputs:
    """All of `run_model` at once. Its descriptors are ready to compare by Euclidean distance."""
    return joined(model, run_model(model, views, rows, runtime, embed=embed), len(rows), embed)


def joined(model: Model, batches: Iterable[Outputs], count: int, embed: bool) -> Outputs:
    values, done, metrics = torch.empty(0), 0, dict[str, list[Tensor]]()
    for batch in batches:
        if not done:
            values = batch.values.new_empty(count, *batch.values.shape[1:])
        values[done : done + len(batch.values)] = batch.values
        done += len(batch.values)
        for name, value in batch.metrics.items():
            metrics.setdefault(name, []).append(value)
    if embed and compares_by_cosine(model):
        torch.nn.functional.normalize(values, out=values)
    return Outputs(values, {name: torch.cat(parts) for name, parts in metrics.items()})


def compares_by_cosine(model: Model) -> bool:
    """A classifier learns the direction of its vectors; an embedder also learns their length."""
    return model.output_kind == "scores"


def _run(model: Model, batch: Batch, embed: bool) -> Outputs:
    x, mask = batch["input"], batch.get("mask")
    if embed:
        return Outputs(model.embed(x, mask), {})
    # Photos to predict have no labels, which a block's metric may need.
    if model.has_metrics and "label" in batch and (batch["label"] >= 0).all():
        record = model.record(x, mask)
        return Outputs(record.output, model.metrics(record, batch))
    return Outputs(model(x, mask), {})


def _batches(
    model: Model, views: Any, rows: Sequence[int], runtime: Runtime
) -> tuple[list[list[Key]], set[int]]:
    """Batches of about `batch_size` images, and the longer rows, which are pooled by chunks."""
    if not (isinstance(views, Views) and views.several):
        return runtime.in_order(rows), set()
    long = {row for row in rows if views.length(row) > runtime.batch_size}
    batches = []
    for alone, run in groupby(rows, long.__contains__):
        keys = [(row, 0) for row in run]
        size = 1 if alone else runtime.batch_size // max(views.length(row) for row, _ in keys)
        batches += [keys[start : start + size] for start in range(0, len(keys), size)]
    return batches, long if model.pools_by_chunks else set()
