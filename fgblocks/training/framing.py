"""What the training photos decide: whether to crop them, and which of them to mirror."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from ..data.cache import FeatureCache
from ..data.examples import Example, Examples, first_few
from ..data.inputs import Inputs
from ..data.views import open_photo
from ..graph.chain import steps_of
from ..models.derive import of_steps
from ..models.model import Model
from ..ops.folds import other_rows
from ..ops.solver import solve_shrunk
from ..photos.preprocessing import centre_region, keeps_edges, with_resize
from ..photos.video import first_frame
from ..tasks.sampling import spread_over_classes
from ..tasks.score import Score, standard_error
from ..tasks.task import Task, numbers

SAMPLED, SAMPLED_SETS = 400, 160  # A set or a clip costs as much as many photos.
MOST_MIRRORED = 4000
LEAST_DISCARDED = 0.15
CLEAR_CORRELATION, FEWEST_JUDGED = 0.3, 8
RIDGE = 0.3  # for vectors of unit length


def small_sample(task: Task, inputs: Inputs, seed: int) -> Inputs:
    size = SAMPLED_SETS if inputs.views.multi_image else SAMPLED
    return inputs.take(task.sample(inputs.examples, size, seed))


def should_squash(
    task: Task, probe: Model, inputs: Inputs, seed: int, cache: Path | None = None
) -> bool:
    """Whether the whole photo, squashed, tells the labels better than its centre does.

    Where the crop discards 15% of some photos, both are cross-validated on a sample under the head
    `probe`. The crop is what the backbone was trained on, so it stays unless its loss is higher by
    two standard errors.
    """
    if inputs.views.ready_made or task.name is None or _discarded(inputs) < LEAST_DISCARDED:
        return False
    cropped = small_sample(task, inputs, seed)
    cropped.keep()
    cropped = cropped.grouped()
    centre = _cross_validate(task, probe, cropped)
    whole = centre and _cross_validate(task, probe, _squashed(cropped, cache))
    if not (centre and whole):
        return False
    gains = centre.losses - whole.losses
    is_clear = float(gains.mean()) > 2 * standard_error(gains, centre.groups)
    return inputs.runtime.gather([is_clear])[0]


def find_one_sided(task: Task, model: Model, inputs: Inputs, seed: int) -> frozenset[str]:
    """Run a sample and its mirror images through `model`, and return `one_sided_labels`."""
    sample = inputs.take(spread_over_classes(task.strata(inputs.examples), MOST_MIRRORED, seed))
    sample.keep(2)
    plain, mirrored = (_vectors(model, sample, view) for view in (0, 1))
    labels = one_sided_labels(task, sample.grouped().examples, plain, mirrored)
    if labels and not task.supervised:
        labels = frozenset(example.label for example in inputs.examples)
    return inputs.runtime.gather([labels])[0]


def one_sided_labels(
    task: Task, examples: Examples, plain: Tensor, mirrored: Tensor, frozen: bool = False
) -> frozenset[str]:
    """Return the labels whose mirror images should not be learned from, given vectors of both.

    A ridge regression that has seen no mirror image scores held-out photos both ways. A class's
    lead is its photos' mean score for it, less that for its nearest rival. The class is one-sided
    if mirroring takes half of that lead, or if it has none to judge by. If the vectors are `frozen`
    and so will never tell more, a class of eight photos or more must also lose clearly.

    For any other task, all labels are one-sided once mirroring halves an output's clear correlation
    with its target.
    """
    every = frozenset(example.label for example in examples)
    if not (folds := task.folds(examples)):
        return every
    labels = numbers(task.strata(examples))
    targets = (one_hot(labels) if task.supervised else task.targets(examples)).float()
    centred, centre = targets - targets.mean(0), plain.mean(0)
    plain, mirrored = normalize(plain - centre), normalize(mirrored - centre)
    products = torch.stack([plain @ plain.T, mirrored @ plain.T])
    scores = torch.zeros(2, *targets.shape)
    for held in folds:
        seen = other_rows(held, len(examples))
        amounts = solve_shrunk(products[0][seen][:, seen], RIDGE, centred[seen])
        scores[:, held] = products[:, held][:, :, seen] @ amounts
    if not task.supervised:
        before, after = cosine_similarity(scores - scores.mean(1, keepdim=True), centred[None])
        return every if ((before > CLEAR_CORRELATION) & (after < before / 2)).any() else frozenset()
    sums = targets.T @ scores  # (2, the photos' class, the scored class)
    rivals = sums.masked_fill(torch.eye(targets.shape[1], dtype=torch.bool), -torch.inf).max(2)
    before, after = sums.diagonal(dim1=1, dim2=2) - rivals.values
    keeps = (before > 0) & (after > before / 2)
    if frozen:
        rows, changes = torch.arange(len(labels)), scores[0] - scores[1]
        losses = changes[rows, labels] - changes[rows, rivals.indices[1][labels]]
        # Under no change, the sum of a class's losses has the root of their squares as its spread.
        is_clear = losses @ targets > 2 * (losses.square() @ targets).sqrt()
        keeps |= ~is_clear & (targets.sum(0) >= FEWEST_JUDGED)
    return frozenset(name for name, kept in zip(sorted(every), keeps, strict=True) if not kept)


def describe_framing(
    model: Model, examples: Sequence[Example], unmirrored: frozenset[str] | None
) -> str:
    """Say how photos are resized, and which are mirrored. `unmirrored` is None where none is."""
    if examples[0].shape:  # Ready-made tensors are used as they are.
        return ""
    whole = {"squash": "the whole photo, squashed", "border": "the whole photo, padded"}
    taken = whole.get(model.pretrained_cfg["crop_mode"], "the centre crop")
    mirrors = "mirror images"
    if unmirrored is None or all(example.label in unmirrored for example in examples):
        mirrors = "no mirror images"
    elif unmirrored:
        mirrors += f", except of {first_few(sorted(unmirrored))}"
    return f"Taking {taken}, and {mirrors}."


def _vectors(model: Model, inputs: Inputs, view: int) -> Tensor:
    """Return what the model's last step reads or, for descriptors, gives. A map is averaged."""
    *body, _ = steps_of((head := inputs.runnable(model)).steps)
    head = of_steps(head, body) if body and head.output_kind == "scores" else head
    axes = {"map": (2, 3), "set": (1,)}.get(head.output_kind)
    parts = (batch.values.float() for batch in inputs.run(head, view))
    return torch.cat([x.mean(axes) if axes else x for x in parts])


def _cross_validate(task: Task, model: Model, inputs: Inputs) -> Score | None:
    vectors = _vectors(model, inputs, 0)
    units = normalize(vectors - vectors.mean(0))
    with suppress(ValueError):  # Too few photos have a match.
        # A copy, since a task remembers the shrinkage of its last head.
        return task.changed().cross_validate_gram(units @ units.T, inputs.examples)
    return None


def _squashed(inputs: Inputs, folder: Path | None) -> Inputs:
    """Serve the same examples whole, from a cache of their own."""
    views, cache = replace(inputs.views, config=with_resize(inputs.views.config, "squash")), None
    threads = replace(inputs.runtime, workers=0)  # Workers would start anew for this sample.
    if inputs.cache:
        extractor = inputs.cache.extractor
        twin = of_steps(extractor.model, [extractor.step])
        twin.config.preprocessing = with_resize(twin.config.preprocessing or {}, "squash")
        cache = FeatureCache(replace(extractor, model=twin), threads, folder)
    return replace(inputs, views=views, cache=cache, runtime=threads, sketches={})


def _discarded(inputs: Inputs) -> float:
    """Return the largest share of a photo that the centre crop cuts off, among a few."""
    if keeps_edges(inputs.views.config):
        return 0.0
    shares = []
    for example in inputs.examples[:: 1 + len(inputs) // 24]:
        photo = example.members[0] if example.members else example
        size = (first_frame(photo.path) if photo.is_clip else open_photo(photo, at_least=1)).size
        _, _, width, height = centre_region(size, inputs.views.config)
        shares.append(1 - width * height / (size[0] * size[1]))
    return max(shares)
