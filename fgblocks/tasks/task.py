"""What a task is: all that differs between classifying, searching and any other use of a model."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..blocks.classifier import Classifier
from ..data.examples import Example, Examples, group_numbers, label_indices
from ..data.groups import merged
from ..data.inputs import Inputs
from ..graph.step import Pass
from ..models.model import Model
from ..models.objective import Objective
from ..ops.folds import class_weights, deal_folds
from ..ops.numerics import widen
from ..ops.ridge import cross_validate_ridge, fit_ridge
from ..ops.rows import Rows
from ..ops.slices import weighted_mean
from .sampling import Sampler, hold_out_groups, sample_of_classes
from .score import Row, Score

log = logging.getLogger("fgblocks")


class Task:
    """A way to learn from labels. A plugin writes the first four methods, which are public.

    The model then ends in one linear output for each name. `fit` finds those by ridge regression
    on the targets, and `train` goes on with the training loss. An example's `label` is the text in
    its table or the name of its folder, and `labels` is that text split at each ";".
    """

    def output_names(self, examples: Sequence[Example]) -> list[str]:
        """Name the model's outputs, given the training examples. They are kept as `self.names`."""
        raise NotImplementedError

    def targets(self, examples: Sequence[Example]) -> Tensor:
        """Return what the outputs should be, (n, outputs). Raise ValueError for a bad label."""
        raise NotImplementedError

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a batch's loss as a scalar. By default it is the mean squared error."""
        return (outputs - targets).square().mean()

    def score(self, outputs: Tensor, examples: Sequence[Example]) -> Score:
        """Score the `outputs`, (n, outputs), of these examples."""
        raise NotImplementedError

    # The rest serves the built-in tasks, and may change.

    name: str | None = None  # set by the registry
    names: Sequence[str] = ()
    training: Sequence[Example] = ()  # what a scored model learned from, where that is known
    watched: str | None = None  # the figure by which an epoch is kept, if not the score's own
    supervised: ClassVar[bool] = False  # whether targets are class numbers, which blocks may use
    val_share: ClassVar[float] = 0.2  # what `train` holds out of data with no val split
    mirror: ClassVar[bool] = True  # whether crops and mirror images teach what the photo does
    backbone_lr: ClassVar[float] = 1e-4  # for a convolutional network
    method: ClassVar[str] = "its score and loss in five-fold cross-validation"

    def changed(self, **attributes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def with_options(self, **options: Any) -> Self:
        """Set the options that the user gave. One that is meant for another task is refused."""
        given = {name: v for name, v in options.items() if v is not None and v is not False}
        if unused := [name for name in given if not hasattr(self, name)]:
            flag = "--" + unused[0].replace("_", "-")
            raise ValueError(f"{flag} does not apply to the task {self.name}")
        return self.changed(**given)

    # Preparing a model

    def for_data(self, examples: Examples) -> Self:
        """Check the labels, and take the names of the outputs from the training examples."""
        self._require_labels(examples)
        task = self.changed(names=self.output_names(examples.split("train", "all")))
        task.targets(examples.split(*examples.splits))  # A bad label fails before the work.
        return task

    def _require_labels(self, examples: Examples) -> None:
        if not examples.labelled:
            raise ValueError(f"the task {self.name} needs labels, which {examples.source} lacks")

    def for_model(self, model: Model) -> Self:
        """Take the names of the outputs from a model."""
        if model.output_kind != "scores":
            raise ValueError(
                f"{model.spec!r} gives no class scores; `fgblocks embed` and `fgblocks search` "
                "suit it"
            )
        return self.changed(names=model.class_names or [*map(str, range(model.num_classes or 0))])

    @property
    def class_names(self) -> list[str] | None:
        """What a model is built with: a name for each output, or None for descriptors."""
        return list(self.names)

    def adapt(self, model: Model) -> None:
        """Give a model that exists the outputs that this task needs."""
        names = list(self.names)
        if model.num_classes == len(names) and model.class_names is None:
            model.config.class_names = names
        known = label_indices(model.class_names or ())
        if model.num_classes != len(names) or not set(names) <= known.keys():
            log.info("The model gets a new classifier, for these %d classes.", len(names))
            model.reset_classifier(len(names), names)

    def stamp(self, model: Model) -> None:
        """Note in the model's config what it will need of this task once it is saved."""
        model.config.task = self.name

    def note_pixels(self, model: Model, inputs: Inputs) -> None:
        """Note in the model's config what `blank` needs to know of the training photos."""

    # Splitting

    def strata(self, examples: Sequence[Example]) -> list[str]:
        """Name each example's class, of which splits, folds and samples take even shares."""
        return [example.label if self.supervised else "" for example in examples]

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        """Return those left for training and those held out, the same in every run."""
        return hold_out_groups(examples, self.strata(examples), share, purpose)

    def folds(self, examples: Sequence[Example]) -> list[Tensor]:
        """Return the rows of each fold. A copy goes with its original, and a cluster stays whole.

        Examples that the backbone has trained on are in none, and nor are their copies.
        """
        examples = [replace(e, group=e.cluster) if e.cluster else e for e in examples]
        row_of = {e.path: row for row, e in enumerate(examples) if e.path}
        links = [(row_of[e.copy_of], n) for n, e in enumerate(examples) if e.copy_of in row_of]
        unseen = torch.tensor([not example.trained_on for example in examples])
        for original, copied in links:
            unseen[copied] &= unseen[original]
        examples = merged(Examples(examples), links) if links else examples
        rows = unseen.nonzero()[:, 0]
        groups = torch.tensor(group_numbers(examples[row] for row in rows.tolist())).long()
        folds = [rows[held] for held in deal_folds(numbers(self.strata(examples))[rows], groups)]
        # A lone group can be held out only if there are trained rows to fit on.
        return folds or ([rows] if 0 < len(rows) < len(examples) else [])

    def sample(self, examples: Sequence[Example], size: int, seed: int) -> list[int]:
        """Choose about `size` rows to compare heads on. A smaller sample lies within a larger."""
        return sample_of_classes(self.strata(examples), size, seed)

    def describe(self, examples: Examples) -> str:
        """Say how it is scored, in words that follow its name."""
        return "as its plugin scores it"

    # Fitting in closed form

    def solve(self, last: Classifier, vectors: Rows, examples: Sequence[Example]) -> Tensor:
        """Fit the last block to its input, one or more views of each example in turn.

        Returns each example's out-of-fold outputs, which are calibrated.
        """
        count, (targets, folds) = len(examples), self._for_views(examples, vectors.count)
        mean, weight, bias, outputs = fit_ridge(
            vectors, targets.float(), folds, normalize=last.scale is not None
        )
        slope, offset = self.output_scaling(outputs[:count], targets[:count].float())
        last.set_weights(mean, slope[:, None] * weight, slope * bias + offset)
        return slope * outputs[:count] + offset

    def _for_views(self, examples: Sequence[Example], rows: int) -> tuple[Tensor, list[Tensor]]:
        """Repeat the targets and the folds for each view. An example's views share its fold."""
        starts, targets = range(0, rows, len(examples)), self.targets(examples)
        folds = [torch.cat([held + start for start in starts]) for held in self.folds(examples)]
        return torch.cat([targets for _ in starts]), folds

    def output_scaling(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return a slope and an offset for each output of the regression."""
        return torch.ones(targets.shape[1]), torch.zeros(targets.shape[1])

    def set_confidence(
        self, model: Model, outputs: Tensor, examples: Sequence[Example], calibrated: bool = False
    ) -> Tensor:
        """Fit how sure `model` is to its outputs on held-out examples, and return the new ones."""
        return outputs

    # Cross-validating

    def measurable(self, examples: Examples) -> Tensor:
        """(n,) bool: whether a fit without its fold can get the example right."""
        return torch.full((len(examples),), bool(self.folds(examples)))

    def centre(self, vectors: Tensor, examples: Sequence[Example]) -> Tensor:
        """Return the point that `unit` would subtract from these vectors."""
        if self.supervised:
            return weighted_mean(vectors, class_weights(self.targets(examples)))
        return vectors.mean(0)

    def cross_validate_gram(self, gram: Tensor, examples: Examples) -> Score | None:
        """Cross-validate the closed-form fit from the dot products of unit vectors, (n, n).

        It gives None if no example is measurable.
        """
        targets = self.targets(examples).float()
        _, outputs = cross_validate_ridge(gram, targets, self.folds(examples))
        slope, offset = self.output_scaling(outputs, targets)
        rows = self.measurable(examples).nonzero()[:, 0].tolist()
        return self.score((slope * outputs + offset)[rows], examples.take(rows)) if rows else None

    # Training and scoring

    def sampler(self, inputs: Inputs, seed: int) -> Sampler:
        return Sampler(inputs)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        """Return the whole loss for training `model` on `examples`."""
        return _OwnLoss(model, self.training_loss)

    def evaluate(self, model: Model, inputs: Inputs) -> tuple[Tensor, Score]:
        """Return the outputs of `model` for every example, and its score on those that are new.

        Every process gets the whole result.
        """
        outputs, metrics = inputs.outputs(model)
        check_outputs(outputs, inputs.examples)
        examples = inputs.grouped(self.training).examples

        def score(rows: list[int]) -> Score:
            own = {name: values[rows] for name, values in metrics.items()}
            return replace(self.score(outputs[rows], examples.take(rows)), metrics=own)

        whole = score(list(range(len(examples))))
        return outputs, without_copies(whole, lambda: score(new_rows(examples)))

    # Predicting

    def blank(self, inputs: Inputs) -> Tensor:
        """(n,) bool: the blank frames, in a task that calls those unknown."""
        return torch.zeros(len(inputs), dtype=torch.bool)

    def present(self, outputs: Tensor, thumbnails: Tensor | None = None) -> dict[str, Tensor]:
        """Name the tensors that an exported model gives. `thumbnails` show which are blank."""
        return {"output": outputs}

    def predictions(self, outputs: Tensor, top: int = 1, blank: Tensor | bool = False) -> list[Row]:
        """Return a record for JSON for each row of outputs."""
        return [dict(zip(self.names, row, strict=True)) for row in outputs.tolist()]

    def table(self, prediction: Row) -> list[Row]:
        """Return the rows of a CSV file for one of the predictions."""
        return [prediction]

    def summary(self, predictions: Sequence[Row]) -> list[str]:
        """Return sentences about all of the predictions."""
        return []

    def to_label(self, outputs: Tensor, examples: Sequence[Example]) -> list[Row]:
        """List unlabelled examples with their predictions, the most useful to label first."""
        return [e.record() | p for e, p in zip(examples, self.predictions(outputs), strict=True)]


class NotFiniteError(ValueError):
    """A model gave NaN or infinity."""


def check_outputs(outputs: Tensor, examples: Sequence[Example]) -> None:
    """Refuse outputs that are not finite. A class may be ruled out by −∞."""
    if len(broken := outputs.amax(1).isfinite().logical_not().nonzero()):
        raise NotFiniteError(
            f"the scores of {examples[int(broken[0])].path} are not finite: "
            "the model's weights are damaged, or its precision is too low"
        )


def new_rows(examples: Sequence[Example]) -> list[int]:
    """Return the rows that copy no photo of an earlier split or, if all do, all."""
    rows = [row for row, example in enumerate(examples) if not example.copy_of]
    return rows or list(range(len(examples)))


def without_copies(whole: Score, rescore: Callable[[], Score]) -> Score:
    """Return the score to show: `whole`, or if that counts copies, what `rescore` gives."""
    if not any(example.copy_of for example in whole.examples):
        return whole
    return replace(whole if whole.has_only_copies else rescore(), with_duplicates=whole)


class _OwnLoss(Objective):
    """Puts the task's loss in the place of the classifier's cross-entropy."""

    def __init__(self, model: Model, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(model, lambda outputs, targets: loss(widen(outputs), targets.float()))

    def _losses(self, path: str, record: Pass, targets: Mapping[str, Any]) -> Mapping[str, Tensor]:
        if isinstance(self._owners[path], Classifier):
            return {}
        return super()._losses(path, record, targets)


def numbers(names: Sequence[str]) -> Tensor:
    """Number the names in their sorted order."""
    index = {name: number for number, name in enumerate(sorted(set(names)))}
    return torch.tensor([index[name] for name in names], dtype=torch.long)
