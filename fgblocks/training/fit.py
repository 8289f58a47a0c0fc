"""`fit`: from photos to the best model, with no gradient step."""

import logging
import shlex
from os import PathLike
from pathlib import Path

from ..data.examples import UNLABELLED, Examples, count
from ..data.inputs import Inputs
from ..files import write_json
from ..models.calibration import uncalibrated
from ..models.model import Model
from ..options.commands import FitOptions, TrainOptions
from ..options.declaring import command, spell_flags
from ..saving.format import reserved
from ..tasks import splitting
from ..tasks.classification import Classification
from ..tasks.task import Task
from . import held_out, labelling
from .building import SpecBuilder
from .candidates import Candidate, Limits, descriptor_width
from .card import describe_model
from .closed_form import ClosedForm, Fit, stamp
from .costs import Meter
from .few_labels import Guesser, calibrated_by_labels
from .fitted import Fitted
from .framing import describe_framing
from .selection import Selection, select

log = logging.getLogger("fgblocks")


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
    with builder.runtime.keeping_random_state(), reserved(out, options.overwrite):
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
    validated = held_out.calibrate_on_val(task, model, inputs)
    _note_gaps(model, is_measured=bool(fit.scored or validated))
    if out:  # Now, so that nothing after this can lose it.
        model.save_pretrained(out)

    checked = fit.without_guesses()
    task = task.for_model(model).changed(training=[e for e in fit.examples if not e.guessed])
    suspects, folds = [], checked.score(task)
    if isinstance(task, Classification) and checked.scored:
        suspects = task.review(checked.out_of_fold, checked.scored)
    if not selection.candidates and (model.output_kind == "scores" or builder.searches):
        cost = Meter().cost(model, inputs)
        selection.candidates.append(Candidate(model.spec, descriptor_width(model), cost, folds))
    if model.output_kind != "scores":
        folds = next((c.score for c in selection.candidates if c.spec == model.spec), None)

    score, to_label, outputs = None, [], labelling.Outputs(model, inputs)
    try:
        outputs.note(fit.scored, fit.out_of_fold)
        if scored := held_out.scored_split(task, inputs):
            tested, score = task.evaluate(model, scored)
            outputs.note(scored.examples, tested)
            score.warn()
        if unlabelled := read.split(UNLABELLED):
            to_label = task.to_label(outputs.of(unlabelled), unlabelled)
        if options.csv:
            labelling.write_table(options.csv, task, read, outputs, to_label, suspects)
    except (OSError, ValueError) as error:
        done = f"saved in {out}" if out else "fitted"
        log.warning("The model is %s, and only its scoring failed: %s", done, error)
        selection.left_out.failed[model.spec] = f"its scoring failed: {error}"
    builder.report()
    doubt = held_out.warn_of_contradiction(folds, [score, validated], out)
    story = guesser.story(task, fit.examples, bool(folds), bool(validated))
    if out:
        scores = {k: s.figures for k, s in [("Test", score), ("Cross-validation", folds)] if s}
        describe_model(out, model, task, examples, scores, builder.named, options, story)
    model.freeze_backbone(False)
    return Fitted(
        model=model.cpu().eval(),
        mislabelled=suspects,
        to_label=to_label,
        task=task,
        selection=selection,
        score=score,
        folds=folds,
        examples=fit.examples,
        read=examples,
        remarks={"framing": framing, "labels": story, "contradiction": doubt},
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


def _note_gaps(model: Model, is_measured: bool) -> None:
    if waiting := uncalibrated(model):
        log.warning("Nothing was given to calibrate these steps: %s.", ", ".join(waiting))
    if model.output_kind == "scores" and not is_measured:
        log.warning(
            "Nothing could be measured on held-out photos, so its probabilities are a guess, and "
            "it has no novelty threshold."
        )
