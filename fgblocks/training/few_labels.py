"""What stands in for missing labels: the names of the classes, a teacher, or self-training."""

import logging
import re
from dataclasses import replace

import torch

from ..backbones.text_tower import SIGLIP, TextVectors, embed_texts, has_text_tower
from ..blocks.classifier import Classifier
from ..data.classes import read_classes
from ..data.examples import (
    UNLABELLED,
    Examples,
    check_known,
    count,
    first_few,
    group_numbers,
    plural,
)
from ..data.inputs import Inputs
from ..data.opening import inputs_for, is_multi_image, open_model
from ..data.stored import check_alike
from ..models.model import Model
from ..ops.numerics import l2_normalize
from ..options.commands import FitOptions
from ..spec.parser import Term, parse, unparse
from ..tasks.classification import Classification, fit_temperature
from ..tasks.novelty import fit_threshold
from ..tasks.registry import task_for_fitting
from ..tasks.sampling import spread_over_classes
from ..tasks.task import Task, check_outputs
from .building import SpecBuilder
from .closed_form import Fit
from .self_training import SHARES_KEPT, explain_labels, self_train, surest

log = logging.getLogger("fgblocks")

MOST_SELF_TRAINED = 10_000  # unlabelled examples
MOST_CHECKED = 100  # labelled examples, on which the names are tried
_PLACEHOLDER = re.compile(r"(class|label|category|type)?[\W\d_]*[a-z]?[\W\d_]*", re.IGNORECASE)


class Guesser:
    """Labels the unlabelled examples of one run of `fit`, in the way that its options ask."""

    def __init__(self, builder: SpecBuilder, options: FitOptions) -> None:
        self.builder, self.options = builder, options
        self.texts = {} if options.classes is None else read_classes(options.classes)
        self.teacher = _open_teacher(options)
        self.names: TextVectors | None = None  # if the model starts from them
        self.share_of_names = 0.0

    @property
    def guesses(self) -> bool:
        return bool(self.teacher or self.texts or self.options.self_train)

    @property
    def self_trains(self) -> bool:
        return bool(self.names) if self.options.self_train is None else self.options.self_train

    def task(self, examples: Examples) -> Task:
        """Return the task of the data, with the classes that it is to learn."""
        options, builder = self.options, self.builder
        if not self.guesses:
            task = task_for_fitting(examples, options.task, options.match_radius, builder.searches)
            task = task.with_options(balance=options.balance, taxonomy=options.taxonomy)
            return task.for_data(examples)
        if options.task not in (None, "classify") or examples.several_labels:
            raise ValueError("--classes, --teacher and --self-train are for one class a photo")
        if (self.teacher or options.self_train) and not _may_be_guessed(examples):
            flag = "--teacher" if self.teacher else "--self-train"
            raise ValueError(f"{examples.source} has no unlabelled training photo for {flag}")
        names = list(self.texts or (self.teacher and self.teacher.class_names) or ())
        if names:
            message = f"{examples.source} has labels that are not among the {len(names)} classes"
            if "class folders" in examples.layout:
                message += " (folders that are no classes go in one named unlabelled)"
            check_known((e.label for e in examples if e.label), names, message)
        task = Classification().changed(name="classify", balance=options.balance)
        task = task.changed(taxonomy=options.taxonomy)
        if tower := self._text_tower():
            self._start_from_names(tower, task.for_classes(names), examples)
        if self.teacher or self.names:
            return task.for_classes(names)
        labelled = {example.label for example in examples.split("train", "all")}
        if (missing := [name for name in names if name not in labelled]) or not labelled:
            lacking = (
                f"no labelled photo of {first_few(missing)}" if names else "no training labels"
            )
            raise ValueError(
                f"{examples.source} has {lacking} to learn from. Label some, or pass --teacher. "
                f"Or give --classes to a backbone with a text tower and no head, such as {SIGLIP}"
            )
        return task.for_data(replace(examples, classes=names or examples.classes))

    def taught(self, examples: Examples, task: Task) -> Examples:
        """Add to the training split the surest 90% of the teacher's guesses for each class."""
        if not self.teacher:
            return examples
        pool = examples.take(rows := _may_be_guessed(examples))
        check_alike(pool, self.teacher)
        if pool.multi_image and not is_multi_image(self.teacher):
            raise ValueError(f"the teacher takes single photos, but the data has {count(pool)}")
        log.info("The teacher is labelling %s.", count(pool))
        known = list(self.teacher.class_names or ())
        check_known(task.names, known, "the teacher does not know these classes")
        inputs = self._inputs(self.teacher, pool)
        scores = inputs.outputs(self.teacher).values[:, [known.index(n) for n in task.names]]
        check_outputs(scores, pool)
        filled = Classification().for_model(self.teacher).blank(inputs).logical_not().nonzero()
        taught = list(examples)
        for row in filled[surest(scores[filled[:, 0]], SHARES_KEPT[-1]), 0].tolist():
            label = task.names[int(scores[row].argmax())]
            taught[rows[row]] = replace(pool[row], label=label, split="train", guessed=True)
        examples = examples.with_rows(taught)
        if absent := sorted(set(task.names) - {e.label for e in examples.split("train")}):
            log.warning(
                "No photo is taken for these, so they are not learned: %s.", first_few(absent)
            )
        return examples

    def self_train(self, model: Model, task: Task, inputs: Inputs, labelled: Examples) -> Fit:
        """Fit the classifier of `model` to the names, the labels and its own guesses.

        `labelled` are the training examples of `inputs`, in their groups. The result scores every
        example without its own label or guess.
        """
        assert isinstance(task, Classification)
        if not isinstance(last := model.get_classifier(), Classifier):
            raise ValueError(f"--self-train fits a plain classifier, which {model.spec!r} lacks")
        rows = _may_be_guessed(inputs.examples) if self.self_trains else []
        sample = spread_over_classes([""] * len(rows), MOST_SELF_TRAINED, self.options.seed)
        pool = inputs.take(rows[row] for row in sample)
        if pool:
            log.info("Self-training on %s with no label.", count(pool.examples))
        examples = labelled.with_rows([*labelled, *pool.examples])
        centre = last.center.mean.cpu() if last.scale else torch.zeros(last.fc.in_features)
        parts = [b.values for b in inputs.with_examples(examples).run(model, embed=True)]
        vectors = torch.cat([centre.expand(0, -1), *parts]).float() - centre
        vectors = l2_normalize(vectors) if last.scale else vectors
        found = self_train(
            vectors,
            torch.cat([task.targets(labelled), torch.full((len(pool),), -1)]),
            torch.tensor(group_numbers(examples), dtype=torch.long),
            task.folds(labelled) if labelled else [],
            self.names.weights(vectors) if self.names else torch.zeros(last.fc.weight.shape),
            task.balance,
        )
        last.set_weights(centre, found.weight, found.bias)
        self.share_of_names, guesses = found.share_of_names, found.scores.argmax(1).tolist()
        examples = examples.with_rows(
            e if e.label else replace(e, label=task.names[guess], split="train", guessed=True)
            for e, guess in zip(examples, guesses, strict=True)
        )
        scored = examples.take(found.is_scored.nonzero()[:, 0].tolist())
        if scored:
            task.set_confidence(model, found.scores[found.is_scored], scored, calibrated=True)
        return Fit(examples, scored, found.scores[found.is_scored])

    def story(self, task: Task, examples: Examples, has_folds: bool, has_val: bool) -> str:
        """Say how the labels of these training examples were made, unless people gave them all."""
        guessed = [example for example in examples if example.guessed]
        if not (guessed or self.names):
            return ""
        parts = [f"The data gave {plural(len(examples) - len(guessed), 'training label')}."]
        if guessed:
            source = "a teacher model" if self.teacher else "self-training"
            verb = "were" if guessed[1:] else "was"
            parts.append(f"{count(guessed)} {verb} model-labelled, by {source}.")
        seen = set((self.teacher and self.teacher.config.fitted_on) or ())
        if has_folds and any(e.short_digest in seen for e in examples if not e.guessed):
            parts.append("The teacher has learned from these labels, so the folds may score high.")
        if self.names:
            parts.append(f"The names of the classes make {self.share_of_names:.0%} of the scores.")
        if not has_folds:
            unsure = "" if has_val else ", and the probabilities are not calibrated"
            parts.append(
                f"A guess is never scored as a label, so the folds give no score{unsure}. Two "
                f"labels a class, {2 * len(task.names):,} in all, give a score."
            )
        return " ".join(parts)

    def _text_tower(self) -> Term | None:
        """Return the backbone, if the names can score its vector. No other head has that vector."""
        builder, options = self.builder, self.options
        has_own_weights = options.pretrained and not (options.weights or builder.saved)
        if not (self.texts and has_own_weights) or self.teacher or builder.specs[1:]:
            return None
        backbone, *head = terms = parse(builder.specs[0])
        if [term.name for term in terms] == ["each", "avg"]:  # The mean of a set or a clip.
            backbone, *head = backbone.chains[0]
        is_whole = "stage" not in backbone.options and [t.name for t in head] in ([], ["pooled"])
        return backbone if is_whole and has_text_tower(backbone) else None

    def _start_from_names(self, tower: Term, task: Task, examples: Examples) -> None:
        """Take the head that the names can score, unless the labels show that they mean nothing."""
        builder, labelled = self.builder, examples.split("train", "all")
        spec = f"{unparse((tower,))}+pooled"
        spec = f"each({spec})+avg" if examples.multi_image else spec
        with builder.runtime.first_process_first():
            names = embed_texts(tower, list(self.texts.values()))
        if labelled:
            sample = labelled.take(spread_over_classes(task.strata(labelled), MOST_CHECKED, 0))
            inputs = self._inputs(builder.build(spec, task), sample)
            vectors = inputs.outputs(inputs.model, embed=True).values
            are_words = not all(map(_PLACEHOLDER.fullmatch, self.texts.values()))
            scores = vectors @ names.weights(vectors).T
            if not (are_words and explain_labels(scores, task.targets(sample))):
                log.info(
                    "The names of the classes say nothing about the labels, so they go unused."
                )
                return
        elif len(alike := (names.shared @ names.shared.T > 1 - 1e-6).triu(1).nonzero()):
            first, second = (task.names[index] for index in alike[0].tolist())
            raise ValueError(f"the texts of {first!r} and {second!r} read the same; change one")
        self.names = names
        builder.take(spec)

    def _inputs(self, model: Model, examples: Examples) -> Inputs:
        runtime, options = self.builder.runtime, self.options
        return inputs_for(model, examples, runtime, options.cache, frames=options.frames)


def calibrated_by_labels(model: Model, task: Task, fit: Fit) -> Fit:
    """Set the temperature by the true labels, if any: agreeing is easier than being right."""
    if not (checked := fit.without_guesses()).scored:
        return fit
    outputs, before = fit.out_of_fold, model.config.temperature
    temperature = fit_temperature(checked.out_of_fold.double(), task.targets(checked.scored))
    model.config.temperature = before * temperature
    model.config.novelty_threshold = fit_threshold(outputs / temperature)
    return fit._replace(out_of_fold=outputs / temperature)


def _open_teacher(options: FitOptions) -> Model | None:
    if (teacher := options.teacher) is None:
        return None
    if options.self_train:
        raise ValueError("pass --teacher or --self-train, not both")
    teacher = open_model(teacher)
    if not teacher.class_names or teacher.config.task not in (None, "classify"):
        raise ValueError(f"a teacher must name one class a photo, which {teacher.spec!r} does not")
    return teacher


def _may_be_guessed(examples: Examples) -> list[int]:
    """Return the unlabelled rows that are not held out, and share no group with one that is."""
    held = {e.group for e in examples if {e.split, e.joins} & {"val", "test"}}
    return [
        row
        for row, example in enumerate(examples)
        if example.split == UNLABELLED and example.group not in held
    ]
