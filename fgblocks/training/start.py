"""Calibrate a whole model and fit its classifier, with one pass of its backbone."""

import logging
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from ..data.examples import Example
from ..data.features import stored_features
from ..data.views import Views
from ..graph.chain import steps_of
from ..models.calibration import calibratable, calibrate_block
from ..models.derive import of_steps
from ..models.extractor import Extractor, features_of, starts_with_backbone
from ..models.model import Model
from ..ops.discriminant import FOLDS, rows_to_fit
from ..runtime import Batch, Key, Runtime
from ..tasks.classification import fit_temperature, novelty_threshold
from .feeding import Feed

log = logging.getLogger("fgblocks")

# A block that reads maps finds many descriptors in an image, and one that reads vectors only one.
IMAGES_FOR_MAPS, EXAMPLES_FOR_VECTORS = 500, 10_000
MOST_MIRRORED = 4000
# A block whose scores are within this factor of their best temperature keeps them as they are.
NEAR_ENOUGH = 1.25


class HeldOut(NamedTuple):
    """Scores that examples got from fits without them."""

    rows: list[int]
    scores: Tensor  # (len(rows), classes)


def start_from_data(
    model: Model, dataset: Any, rows: Sequence[int], runtime: Runtime, **options: Any
) -> HeldOut | None:
    """`fit_blocks`, through features that are stored for as long as it takes."""
    with feed_for(model, dataset, runtime) as feed:
        return fit_blocks(model, feed, rows, **options)


@contextmanager
def feed_for(
    model: Model, dataset: Any, runtime: Runtime, cache: Path | None = None
) -> Iterator[Feed]:
    """Through stored features, if `model` starts with one backbone and reads files."""
    if isinstance(dataset, Views) and starts_with_backbone(model):
        with stored_features(Extractor.of(model), dataset, runtime, cache) as features:
            yield Feed(dataset, runtime, features)
    else:
        if cache:
            log.warning("%s does not start with one backbone, so it is not cached.", model.spec)
        yield Feed(dataset, runtime)


def fit_blocks(
    model: Model,
    feed: Feed,
    rows: Sequence[int],
    *,
    seed: int = 0,
    resources: Mapping[str, Any] | None = None,
    supervised: bool = False,
    only: Collection[str] | None = None,
    mirror: bool = True,
) -> HeldOut | None:
    """Calibrate `model` on `rows`, and set its confidence if it gets held-out scores.

    The steps at its end that take a vector, such as `whiten` and `classifier`, are fitted on the
    vectors of all the rows. Those before them see a sample.
    """
    runnable, examples = feed.runnable(model), feed.dataset.examples
    steps = steps_of(runnable.steps)
    split = len(steps)
    while split > 1 and steps[split - 1].takes.kind == "vector":
        split -= 1
    body = of_steps(runnable, steps[:split])
    tail = of_steps(runnable, steps[split:]) if steps[split:] else None
    # Mirror images double the time, and pay only where examples are fewer than dimensions.
    few = min(MOST_MIRRORED, body.output_shape[0]) if tail else MOST_MIRRORED
    mirrors = mirror and getattr(feed.dataset, "mirror", False) and len(rows) <= few
    views = (0, 1) if mirrors and model.output_kind == "scores" else (0,)

    def paths(part: Model | None) -> list[str]:
        return [p for p, _ in calibratable(part) if only is None or p in only] if part else []

    samples = {path: _sample(body, path, feed, rows, views, seed) for path in paths(body)}
    if feed.features:
        feed.features.check_room(list(set().union(*samples.values())), features_of(body))
    if paths(tail):
        rows = _rows_that_fit(examples, rows, len(views), body.output_shape[0], seed)
    seen = {
        path: calibrate_block(body, path, feed.batches(body, keys), seed, resources, supervised)
        for path, keys in samples.items()
    }
    if tail and paths(tail):
        batches = [batch for view in views for batch in _vectors(body, feed, rows, view)]
        for path in paths(tail):
            seen[path] = calibrate_block(tail, path, batches, seed, resources, supervised)
    # Only the last step's scores are the model's.
    if not (last := seen.get(steps[-1].name)) or last.held_out is None:
        return None
    groups, scores = last.held_out
    temperature = _temperature(scores, _labels(feed, groups.tolist()), groups)
    held_out = _first_views(groups, scores / temperature)
    model.recipe.temperature = temperature
    model.recipe.novelty_threshold = novelty_threshold(held_out.scores)
    return held_out


def memory_needed(rows: int, width: int) -> int:
    """Bytes for a closed-form fit: the vectors, their sample, and a square matrix a fold."""
    rows = min(rows, rows_to_fit(width))
    return 4 * (2 * rows * width + (FOLDS + 3) * min(rows, width) ** 2)


def spread_over_classes(
    examples: Sequence[Example], rows: Sequence[int], count: int, seed: int
) -> list[int]:
    """At most `count` of `rows`, with as many of each class as it has to give."""
    seen, turns = defaultdict[str, int](int), {}
    for row in random.Random(seed).sample(list(rows), len(rows)):
        turns[row] = seen[examples[row].label] = seen[examples[row].label] + 1
    return sorted(sorted(turns, key=turns.__getitem__)[:count])


def _sample(
    body: Model, path: str, feed: Feed, rows: Sequence[int], views: Sequence[int], seed: int
) -> list[Key]:
    """The views on which the block at `path` is calibrated."""
    step = next(s for p, s in body.blocks() if f"{path}.".startswith(f"{p}."))
    examples = feed.dataset.examples
    if step.gives.kind == "scores" and not getattr(step.module, "needs_training", False):
        chosen = spread_over_classes(examples, rows, EXAMPLES_FOR_VECTORS, seed)
        return [(row, view) for view in views for row in chosen]
    images = feed.dataset.length(rows[0]) if isinstance(feed.dataset, Views) else 1
    count = EXAMPLES_FOR_VECTORS if step.takes.kind == "vector" else IMAGES_FOR_MAPS // images
    return [(row, 0) for row in spread_over_classes(examples, rows, max(count, 50), seed)]


def _vectors(body: Model, feed: Feed, rows: Sequence[int], view: int) -> Iterator[Batch]:
    columns = feed.outputs(body, rows, view).values, _labels(feed, rows), torch.tensor(rows)
    for x, label, group in zip(*(column.split(256) for column in columns), strict=True):
        yield {"input": x, "label": label, "group": group}


def _labels(feed: Feed, rows: Sequence[int]) -> Tensor:
    return torch.tensor([feed.dataset.labels.get(feed.dataset.examples[r].label, -1) for r in rows])


def _temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float:
    # No fit without it has seen the class of an example that is alone in it.
    sizes = torch.stack([labels, groups]).unique(dim=1)[0].bincount()
    judged = sizes[labels] > 1
    best = fit_temperature(scores[judged], labels[judged]) if judged.any() else 1.0
    return 1.0 if 1 / NEAR_ENOUGH < best < NEAR_ENOUGH else best


def _rows_that_fit(
    examples: Sequence[Example], rows: Sequence[int], views: int, width: int, seed: int
) -> Sequence[int]:
    needed, free = memory_needed(views * len(rows), width), psutil.virtual_memory().available
    if needed > free:
        raise ValueError(
            f"fitting {len(rows):,} vectors of {width:,} values takes about {needed / 1e9:.1f} GB "
            f"of memory, and {free / 1e9:.1f} GB are free; choose a narrower pool"
        )
    if len(rows) <= (most := rows_to_fit(width)):
        return rows
    log.warning(
        "Vectors of %s values are too wide to fit on all %s examples, so %s are used.",
        *(f"{number:,}" for number in (width, len(rows), most)),
    )
    return spread_over_classes(examples, rows, most, seed)


def _first_views(groups: Tensor, scores: Tensor) -> HeldOut:
    first = {group: index for index, group in reversed(list(enumerate(groups.tolist())))}
    rows = sorted(first)
    return HeldOut(rows, scores[[first[row] for row in rows]])
