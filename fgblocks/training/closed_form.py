"""Calibrate a whole model and fit its last step, with one pass of its backbone and no gradient."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks.classifier import Classifier
from ..blocks.norms import Unit
from ..data.examples import Examples
from ..data.inputs import Inputs
from ..graph.chain import steps_of
from ..models.calibration import calibratable, calibrate_block
from ..models.derive import body_and_tail, of_steps
from ..models.model import Model
from ..ops.folds import other_rows
from ..ops.rows import Rows
from ..tasks.matching import Descriptors, Matching, Refit
from ..tasks.sampling import spread_over_classes
from ..tasks.score import Score
from ..tasks.task import Task
from .framing import MOST_MIRRORED, one_sided_labels
from .streaming import are_too_many, shortage, streamed

# A block that reads maps finds many descriptors in an image, and one that reads vectors only one.
IMAGES_FOR_MAPS, EXAMPLES_FOR_VECTORS = 500, 10_000
EXAMPLES_FOR_A_MEAN = 200  # Its error is then under a tenth of the spread.
MOST_MIRRORED_MEMBERS = 2000  # The members of a set vary already.
BATCH_SIZE = 256  # vectors


class Fit(NamedTuple):
    """What a fit leaves beside the weights: its out-of-fold outputs."""

    examples: Examples  # that the last steps were fitted on, in their groups
    scored: Examples  # those of them that got outputs from a fit without their group
    out_of_fold: Tensor  # those outputs
    # Whether a step before the last learned from the labels, so that the last one's folds flatter.
    leaks: bool = False
    unmirrored: frozenset[str] | None = None  # labels; None if no mirror image was used

    def score(self, task: Task) -> Score | None:
        return task.score(self.out_of_fold, self.scored) if self.scored else None

    def without_guesses(self) -> "Fit":
        """Keep the outputs that a person's label can check."""
        rows = [row for row, example in enumerate(self.scored) if not example.guessed]
        if len(rows) == len(self.scored):  # The outputs may be too large to copy.
            return self
        return self._replace(scored=self.scored.take(rows), out_of_fold=self.out_of_fold[rows])


class ClosedForm(NamedTuple):
    """How to fit: for which task, and with which settings."""

    task: Task
    seed: int = 0
    resources: Mapping[str, Any] = {}
    only: Collection[str] | None = None  # the paths of the steps to fit; by default all
    mirror: bool | None = None  # None lets the examples decide, label by label

    def fit(self, model: Model, inputs: Inputs, refits: bool = True) -> Fit:
        """Fit `model`, and set its confidence from its out-of-fold outputs.

        If an earlier step uses the labels, those outputs take a whole fit for each fold. Without
        `refits` there are then none.
        """
        fit = self.fit_steps(model, inputs)
        # A classifier chose its temperature on the very outputs that it gave.
        calibrated = isinstance(model.get_classifier(), Classifier) and not fit.leaks
        if fit.leaks and refits and model.output_kind == "scores":
            inputs = inputs.grouped()
            refit = self._refit(model, inputs)
            outputs = torch.zeros(len(inputs), len(self.task.names))
            for held in self.task.folds(inputs.examples):
                outputs[held] = refit(other_rows(held, len(inputs)).tolist(), held.tolist())
            fit = self._out_of_fold(
                fit._replace(leaks=False), inputs.examples, range(len(inputs)), outputs
            )
        if not fit.scored:
            return fit
        model.config.temperature = 1.0
        outputs = self.task.set_confidence(model, fit.out_of_fold, fit.scored, calibrated)
        return fit._replace(out_of_fold=outputs)

    def calibrate(self, model: Model, inputs: Inputs) -> None:
        """Let each step fit itself to the examples, without their labels."""
        head, blind = inputs.runnable(model), self._replace(task=Descriptors())
        for path in self._paths(head):
            sample, _ = blind._sample(head, path, inputs, (0,))
            calibrate_block(head, path, sample.batches(head), self.seed, self.resources)

    def cross_validate(self, model: Model, inputs: Inputs) -> Score | None:
        """Score `model` on examples that it was not fitted on. This changes its weights."""
        inputs.keep()
        if isinstance(self.task, Matching):
            return self.task.cross_validate(self._refit(model, inputs), inputs.examples)
        return self._replace(mirror=False).fit(model, inputs).score(self.task)

    def fit_steps(self, model: Model, inputs: Inputs) -> Fit:
        """Calibrate each step in turn.

        The tail is the steps at the end that take a vector, such as `whiten` and `classifier`.
        It is fitted on all the examples. The steps of the body, before it, see a sample.
        """
        body, tail = body_and_tail(head := inputs.runnable(model))
        streams = bool(tail and self._paths(tail) and self._must_stream(tail, inputs))
        if streams and steps_of(head.steps)[1:]:
            body, tail = _body_and_classifier(head)
        may_mirror = model.output_kind == "scores" and not streams
        views = self._views(inputs, body, tail) if may_mirror else (0,)
        fit = Fit(inputs.examples, inputs.examples.take([]), torch.empty(0))
        fit = fit._replace(unmirrored=inputs.views.one_sided if views[1:] else None)
        for path in self._paths(body):
            sample, own_views = self._sample(body, path, inputs, views)
            fit = self._calibrate(fit, body, path, sample, sample.batches(body, own_views))
        if tail and self._paths(tail) and streams:
            rows = streamed(body, inputs)
            fit = self._solve(fit, tail, rows, inputs.grouped())
        elif tail and self._paths(tail):
            vectors = torch.empty(len(views) * len(inputs), *body.output_shape)
            for view, part in zip(views, vectors.split(len(inputs)), strict=True):
                inputs.outputs(body, view, out=part)
            inputs = inputs.grouped()
            if views[1:] and self.mirror is None:
                fit = fit._replace(unmirrored=self._undo_wrong_mirrors(vectors, inputs))
            fit = self._fit_tail(fit, tail, vectors, inputs)
        return fit._replace(scored=inputs.examples.take([])) if fit.leaks else fit

    def _must_stream(self, tail: Model, inputs: Inputs) -> bool:
        """Whether the vectors are too many to hold as one tensor in every process."""
        steps = steps_of(tail.steps)
        count, width = len(inputs), max(step.takes.dim for step in steps)
        outputs = tail.output_shape[0] if tail.output_kind == "scores" else 0
        if outputs and (cause := shortage(count, width, outputs, inputs.runtime)):
            raise ValueError(f"{cause}; choose a narrower pool, or fewer classes")
        if outputs and not isinstance(steps[-1].module, Classifier):
            return False  # Such a block asks for its rows as one tensor.
        return inputs.runtime.gather([are_too_many(count, width, inputs.runtime)])[0]

    def _undo_wrong_mirrors(self, vectors: Tensor, inputs: Inputs) -> frozenset[str]:
        """Put each photo of a one-sided label in the place of its mirror image."""
        plain, mirrored = vectors.chunk(2)
        labels = one_sided_labels(self.task, inputs.examples, plain, mirrored, frozen=True)
        labels = inputs.runtime.gather([labels])[0]
        rows = [row for row, example in enumerate(inputs.examples) if example.label in labels]
        mirrored[rows] = plain[rows]
        return labels

    def _fit_tail(self, fit: Fit, tail: Model, vectors: Tensor, inputs: Inputs) -> Fit:
        """Fit the tail to its input, which is one or more views of each example in turn."""
        rows = (torch.arange(len(vectors)) % len(inputs)).split(BATCH_SIZE)
        parts = vectors.split(BATCH_SIZE)
        batches = [{"input": x} | inputs.batch_targets(r) for x, r in zip(parts, rows, strict=True)]
        *earlier, last = steps_of(tail.steps)
        fit, paths = fit._replace(examples=inputs.examples), self._paths(tail)
        scores = last.gives.kind == "scores" and last.name in paths
        solves = scores and isinstance(last.module, Classifier)
        if scores and not solves and not self.task.supervised:
            raise ValueError(
                f"the task {self.task.name} needs a spec that ends in a vector, as +gem does"
            )
        for path in paths[:-1] if solves else paths:
            fit = self._calibrate(fit, tail, path, inputs, batches)
        if not solves:
            return fit
        if earlier:
            with torch.no_grad():
                embed, device = tail.eval().embed, inputs.runtime.device
                vectors = torch.cat([embed(x.to(device)).float().cpu() for x in parts])
        return self._solve(fit, tail, Rows.of(vectors, inputs.runtime.device), inputs)

    def _solve(self, fit: Fit, tail: Model, rows: Rows, inputs: Inputs) -> Fit:
        """Fit the classifier that ends the tail."""
        last = steps_of(tail.steps)[-1]
        outputs = self.task.solve(last.module, rows, inputs.examples)
        if last.name not in tail.config.calibrated:
            tail.config.calibrated.append(last.name)
        return self._out_of_fold(fit, inputs.examples, range(len(inputs)), outputs)

    def _paths(self, part: Model | None) -> list[str]:
        paths = [path for path, _ in calibratable(part)] if part else []
        return [path for path in paths if self.only is None or path in self.only]

    def _calibrate(self, fit: Fit, part: Model, path: str, inputs: Inputs, batches: Any) -> Fit:
        """Let the block at `path` fit itself, and note what it did with the labels."""
        task = self.task
        resources = {**self.resources, "balance": getattr(task, "balance", False)}
        gives_scores = path == steps_of(part.steps)[-1].name and part.output_kind == "scores"
        seen = calibrate_block(part, path, batches, self.seed, resources, task.supervised)
        if not seen or not seen.given or isinstance(dict(calibratable(part))[path], Unit):
            return fit
        if not gives_scores:
            return fit._replace(leaks=True)
        found = seen.held_out_rows()
        return self._out_of_fold(fit, inputs.examples, *found) if found else fit

    def _out_of_fold(
        self, fit: Fit, examples: Examples, rows: Sequence[int], outputs: Tensor
    ) -> Fit:
        """Keep the outputs of those `rows` that a fit without their fold can get right."""
        usable = self.task.measurable(examples)[list(rows)]
        scored = examples.take(torch.tensor(rows)[usable].tolist())
        return fit._replace(examples=examples, scored=scored, out_of_fold=outputs[usable])

    def _refit(self, model: Model, inputs: Inputs) -> Refit:
        def refit(fitted: list[int], rows: list[int]) -> Tensor:
            twin = copy.deepcopy(inputs.runnable(model))
            twin.config.temperature = 1.0
            # With nothing else to fit on, it may see the scored photos, but not their labels.
            fitter = self._replace(mirror=False, task=self.task if fitted else Descriptors())
            fitter.fit_steps(twin, inputs.take(fitted or rows))
            return inputs.take(rows).outputs(twin).values

        inputs.keep()
        return refit

    def _views(self, inputs: Inputs, body: Model, tail: Model | None) -> Sequence[int]:
        """Return the views that a classifier sees: the photos, and perhaps their mirror images.

        Those double the time, and pay only where examples are fewer than dimensions. They are used
        for at most 4,000 photos, or for sets and clips of 2,000 images in all.
        """
        few = min(MOST_MIRRORED, body.output_shape[0]) if tail else MOST_MIRRORED
        images = sum(map(inputs.views.length, inputs.rows))
        are_few = len(inputs) <= few and images <= max(len(inputs), MOST_MIRRORED_MEMBERS)
        # Only the vectors before a tail can show whether mirror images keep their labels.
        allowed = bool(self._paths(tail)) if self.mirror is None else self.mirror
        return (0, 1) if allowed and inputs.views.mirror and are_few else (0,)

    def _sample(
        self, body: Model, path: str, inputs: Inputs, views: Sequence[int]
    ) -> tuple[Inputs, Sequence[int]]:
        """Choose the examples and views on which the block at `path` is calibrated."""
        step = next(s for p, s in body.blocks() if f"{path}.".startswith(f"{p}."))
        strata = self.task.strata(inputs.examples)
        if step.gives.kind == "scores" and not getattr(step.module, "needs_training", False):
            rows = spread_over_classes(strata, EXAMPLES_FOR_VECTORS, self.seed)
            return inputs.take(rows).grouped(), views
        images = inputs.views.length(inputs.rows[0])
        count = EXAMPLES_FOR_VECTORS if step.takes.kind == "vector" else IMAGES_FOR_MAPS // images
        count = EXAMPLES_FOR_A_MEAN if isinstance(step.module, Unit) else count
        return inputs.take(spread_over_classes(strata, max(count, 50), self.seed)), (0,)


def stamp(model: Model, task: Task, inputs: Inputs) -> None:
    """Note in the model's config what it is for, how it reads examples, and which it has seen."""
    task.stamp(model)
    task.note_pixels(model, inputs)
    seen = {
        example.short_digest
        for example in inputs.examples
        if example.digest and not example.guessed
    }
    model.config = replace(
        model.config,
        frames=inputs.views.frames if inputs.views.multi_image else None,
        crop_to_box=any(example.cropped for example in inputs.examples),
        fitted_on=sorted(seen.union(model.config.fitted_on or ())),
    )


def _body_and_classifier(model: Model) -> tuple[Model, Model | None]:
    *body, last = steps_of(model.steps)
    is_classifier = isinstance(last.module, Classifier)
    return (of_steps(model, body), of_steps(model, [last])) if is_classifier else (model, None)
