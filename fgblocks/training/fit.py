"""`fit`: from photos to the best model, with no gradient step."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from ..data.examples import Example, Examples, count, group_numbers
from ..data.inputs import Inputs
from ..files import locked, write_json
from ..models.calibration import uncalibrated
from ..models.describing import in_words
from ..models.model import Model
from ..options.commands import FitOptions, TrainOptions
from ..options.declaring import command, spell_flags
from ..saving.format import check_free
from ..tasks import splitting
from ..tasks.classification import Classification
from ..tasks.score import Score
from ..tasks.task import Task
from . import held_out, labelling
from .building import SpecBuilder
from .candidates import Candidate, Limits, descriptor_width
from .card import describe_model
from .closed_form import ClosedForm, Fit, stamp
from .costs import Meter
from .few_labels import Guesser, calibrated_by_labels
from .framing import describe_framing
from .selection import Selection, select

log = logging.getLogger("fgblocks")


@dataclass(frozen=True, repr=False)
class Fitted:
    model: Model  # on the CPU and in eval mode, as from `load_model`; `model.spec` is the winner
    ranking: list[dict[str, Any]]  # best first, by examples that their fits had not seen
    test: dict[str, Any] | None  # named as in `evaluate --json`, if there is anything to score on
    mislabelled: list[dict[str, Any]]  # the likeliest first
    to_label: list[dict[str, Any]]  # the examples with no label, the most useful first
    groups: dict[str, Any]  # their `source`, and their `count` among the training examples
    duplicates: list[list[str]]  # each pair is a photo, and its copy in a later split
    # The rest is for the command and its page, and may change.
    details: dict[str, Any]
    score: Score | None
    folds: Score | None  # of the last fit or, for descriptors, of the search
    failures: Mapping[str, str]  # that the user can act on, by spec
    examples: Examples = field(default_factory=lambda: Examples(()))  # that it was fitted on
    candidates: Sequence[Candidate] = ()
    shortlist: Mapping[str, str] = field(default_factory=dict)  # specs to show, with their marks
    read: Sequence[Example] = ()  # the examples of every split

    @property
    def ranked_by(self) -> str:
        """The key of the ranking's score."""
        is_guessed = self.ranking and "agreement" in self.ranking[0]
        return "agreement" if is_guessed else self.details["measure"]

    def __repr__(self) -> str:
        return f"<Fitted {self.model.spec}: {f'test {self.score}' if self.score else 'no test'}>"


@command(FitOptions)
def fit(options: FitOptions) -> Fitted:
    """Find and fit the best model with a frozen backbone. The keywords are the command's flags.

    Args:
        specs: One or more. A bare backbone, such as "resnet18", stands for all its heads, and a
            saved model for its backbone.
        data: A folder, a table, or photos and labels in memory.
        out: A folder to save the model in. Without it, no model is written.
    """
    builder = SpecBuilder(options)
    out = Path(options.out) if options.out is not None and builder.runtime.is_first else None
    with ExitStack() as stack:
        stack.enter_context(builder.runtime.keeping_random_state())
        if out:
            stack.enter_context(locked(out))
            check_free(out, options.overwrite)
        fitted = _fit(builder, options, out)
    # `train` starts from a spec, and from no guesses.
    untried = [] if builder.saved or fitted.details["labels"] else fitted.details["needs_training"]
    commands = [{"spec": spec, "command": _training_command(spec, options)} for spec in untried]
    names = ("test", "ranking", "mislabelled", "to_label", "groups", "duplicates")
    result = {"spec": fitted.model.spec, **{name: getattr(fitted, name) for name in names}}
    write_json(options.json, result | fitted.details | {"needs_training": commands})
    if options.report:
        from ..reports.pages import write_fit_page

        write_fit_page(options.report, fitted, commands)
    return fitted


def _training_command(spec: str, options: FitOptions) -> str:
    """Spell the command that trains `spec` on the same data, with the same settings."""
    data = shlex.quote(str(options.data)) if isinstance(options.data, str | PathLike) else "DATA"
    out = shlex.quote(f"{options.out or 'model'}-trained")
    flags = spell_flags(options, TrainOptions)
    return " ".join([f'fgblocks train "{spec}" --data {data} --out {out}', *flags])


def _fit(builder: SpecBuilder, options: FitOptions, out: Path | None) -> Fitted:
    guesser = Guesser(builder, options)
    read = builder.read(guesser.guesses)
    task = guesser.task(read)
    if options.csv:
        labelling.check_table(task, read)
    log.info("%s", splitting.describe(task, read))
    examples = splitting.split_for_fitting(task, read, guesser.guesses)
    model, inputs, selection, fit = _choose_and_fit(guesser, task, examples)
    if framing := describe_framing(model, fit.examples or examples, fit.unmirrored):
        log.info("%s", framing)
    if not (validated := held_out.calibrate_on_val(task, model, inputs)):
        _note_gaps(model, fit)
    if out:  # Now, so that nothing after this can lose it.
        model.save_pretrained(out)

    outputs, fit = labelling.by_key(fit.scored, fit.out_of_fold), fit.without_guesses()
    task = task.for_model(model).changed(training=[e for e in fit.examples if not e.guessed])
    suspects = []
    if isinstance(task, Classification) and fit.scored:
        suspects = task.review(fit.out_of_fold, fit.scored)
    candidates, folds = selection.candidates, fit.score(task)
    if not candidates and (model.output_kind == "scores" or builder.searches):
        cost = Meter().cost(model, inputs)
        candidates = [Candidate(model.spec, descriptor_width(model), cost, folds)]
    if model.output_kind != "scores":
        folds = next((c.score for c in candidates if c.spec == model.spec), None)

    score, to_label, failures = None, [], selection.left_out.failed
    try:
        if scored := held_out.scored_split(task, inputs):
            tested, score = task.evaluate(model, scored)
            outputs |= labelling.by_key(scored.examples, tested) if options.csv else {}
            score.warn()
        wanted = inputs if options.csv else inputs.where(lambda example: example.joins)
        outputs = labelling.with_the_rest(outputs, model, wanted)
        to_label = labelling.to_label(task, read, outputs)
    except (OSError, ValueError) as error:
        done = f"saved in {out}" if out else "fitted"
        log.warning("The model is %s, and only its scoring failed: %s", done, error)
        failures[model.spec] = f"its scoring failed: {error}"
    if options.csv and model.spec not in failures:
        labelling.write_table(options.csv, task, read, outputs, to_label, suspects)
    builder.report()
    if doubt := held_out.contradiction(folds, score, out) or held_out.contradiction(
        folds, validated, out
    ):
        log.warning("%s", doubt)
    story = guesser.story(fit.examples)
    story += _how_to_score(task, bool(validated)) if story and not folds else ""
    if out:
        scores = {k: s.figures for k, s in [("Test", score), ("Cross-validation", folds)] if s}
        describe_model(out, model, task, examples, scores, builder.named, options, story)
    model.freeze_backbone(False)

    details = _details(task, model, selection, candidates, score)
    details["cross_validation"] = folds and {"photos": len(folds.examples), **folds.figures}
    details |= {"framing": framing, "labels": story, "contradiction": doubt}
    return Fitted(
        model.cpu().eval(),
        [_record(candidate, details["measure"]) for candidate in candidates],
        {"photos": len(score.examples), **score.figures} if score else None,
        suspects,
        to_label,
        _groups(fit.examples),
        [[str(a), str(b)] for a, b in dict.fromkeys((e.copy_of, e.path) for e in examples) if a],
        details,
        score,
        folds,
        failures,
        fit.examples,
        candidates,
        selection.shortlist(),
        examples,
    )


def _choose_and_fit(
    guesser: Guesser, task: Task, examples: Examples
) -> tuple[Model, Inputs, Selection, Fit]:
    """Search for the spec and fit it. Also returns its inputs, of every split."""
    builder, options = guesser.builder, guesser.options
    models, every = builder.prepare(task, guesser.taught(examples, task))
    train = {spec: own.split("train").where(splitting.is_fitted_on) for spec, own in every.items()}
    fitter = ClosedForm(task, options.seed, builder.resources, mirror=builder.mirror(task))
    selection = select(train, models, fitter, Limits(options.max_width, options.max_ms))

    inputs, learned_from = every[selection.source], train[selection.source]
    model = models.get(selection.spec) if not builder.searches else None
    model = model or builder.build(selection.spec, task, like=inputs)
    if guesser.names:
        fit = guesser.self_train(model, task, inputs, learned_from.grouped().examples)
    else:
        log.info("Fitting %s on %s.", model.spec, count(learned_from.examples))
        fit = fitter.fit(model, learned_from)
        if guesser.self_trains:
            fit = guesser.self_train(model, task, inputs, fit.examples)
        elif guesser.teacher:
            fit = calibrated_by_labels(model, task, fit)
    stamp(model, task, inputs.with_examples(fit.examples) if guesser.guesses else learned_from)
    model.config.mirror = model.config.mirror if options.mirror is None else options.mirror
    return model, inputs, selection, fit


def _how_to_score(task: Task, is_calibrated: bool) -> str:
    unsure = "" if is_calibrated else ", and the probabilities are not calibrated"
    return (
        f" A guess is never scored as a label, so the folds give no score{unsure}. Two labels a "
        f"class, {2 * len(task.names):,} in all, give a score."
    )


def _record(candidate: Candidate, measure: str) -> dict[str, Any]:
    """Describe a candidate. Against guessed labels, its score is only their `agreement`."""
    record = candidate.record(measure)
    if candidate.score and any(example.guessed for example in candidate.score.examples):
        unknown = dict.fromkeys((measure, "interval", "held_out_loss"))
        return record | unknown | {"agreement": record[measure]}
    return record


def _note_gaps(model: Model, fit: Fit) -> None:
    if waiting := uncalibrated(model):
        log.warning("Nothing was given to calibrate these steps: %s.", ", ".join(waiting))
    if model.output_kind == "scores" and not fit.scored:
        log.warning(
            "Nothing could be measured on held-out photos, so its probabilities are a guess, and "
            "it has no novelty threshold."
        )


def _groups(examples: Examples) -> dict[str, Any]:
    source = "none" if examples.grouping == "auto" else examples.grouping
    return {"source": source, "count": max(group_numbers(examples), default=-1) + 1}


def _sample_in_words(task: Task, candidates: Sequence[Candidate]) -> str | None:
    """Say what the candidates were measured on, which may lack some classes."""
    if not (candidates and (score := candidates[0].score)):
        return None
    classes = len({example.label for example in score.examples})
    if task.supervised and classes < len(task.names):
        return f"{count(score.examples)} from {classes:,} of the {len(task.names):,} classes"
    return count(score.examples)


def _details(
    task: Task,
    model: Model,
    selection: Selection,
    candidates: Sequence[Candidate],
    test: Score | None,
) -> dict[str, Any]:
    scores = [score for score in (*(c.score for c in candidates), test) if score]
    measure = scores[0].measure if scores else task.watched or "top1"
    is_taught = bool(scores) and any(example.guessed for example in scores[0].examples)
    failed = selection.left_out.failed | selection.left_out.too_large
    return {
        "task": task.name,
        "description": in_words(model),
        "measure": measure,
        "method": "agreement with the teacher in five-fold cross-validation"
        if is_taught
        else task.method,
        "ranked_on": _sample_in_words(task, candidates),
        "baseline": selection.baseline,
        "screened": [_record(candidate, measure) for candidate in selection.screened],
        "failed": [{"spec": spec, "error": why} for spec, why in failed.items()],
        "needs_training": selection.left_out.needs_training,
    }
