"""`train`: follow a recipe, and log and save the run."""

import copy
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backbones.backbone import has_random_backbone
from ..data.examples import count
from ..files import write_json, writing
from ..models.model import Model
from ..options.commands import TrainOptions
from ..options.declaring import command
from ..runtime import Runtime
from ..saving.checkpoint import CHECKPOINT, claimed, log_scalars, read_checkpoint, write_checkpoint
from ..saving.folder import RECIPE
from ..tasks.score import Score, measure_name, shown
from ..tasks.splitting import is_fitted_on
from . import resume
from .card import describe_model
from .run import Epoch, Run
from .setting_up import open_source, set_up

log = logging.getLogger("fgblocks")


@dataclass(frozen=True, repr=False)
class Trained:
    model: Model  # on the CPU and in eval mode, as from `load_model`
    epoch: int | None  # the one kept; 0 is the start, and None is unknown in a run of version 0.1
    validation: dict[str, Any]  # that epoch's figures, named as in `evaluate --json`, if any
    test: dict[str, Any] | None  # the model's figures on the test split, if there is one

    def __repr__(self) -> str:
        split, figures = "test" if self.test else "validation", self.test or self.validation
        score = [f", {split} {name} {value:.4g}" for name, value in list(figures.items())[:1]]
        return f"<Trained {self.model.spec}: epoch {self.epoch}{''.join(score)}>"


@command(TrainOptions)
def train(options: TrainOptions) -> Trained:
    """Train a model. The keywords are the command's flags.

    Args:
        model: A spec, a saved model's folder, or a Model, which is copied and left as it is.
        data: A folder, a table, or photos and labels in memory. Or a dataset of `(input, label)`
            with ready-made tensors, or of mappings with those keys and further targets; or such
            datasets under the keys `train`, `val` and `test`.
        out: A folder for the model, its logs and a checkpoint. Without it, nothing is written.
    """
    runtime, source = Runtime.of(options), open_source(options.model)
    out = Path(options.out) if options.out is not None and runtime.is_first else None
    with ExitStack() as stack:
        stack.enter_context(runtime.keeping_random_state())
        if out:
            stack.enter_context(claimed(out, overwrite=options.overwrite, resume=options.resume))
        runtime.wait()
        run, facts = _begin(source, options, runtime)
        if options.cache is None:  # The features of the start hold only while nothing trains.
            run.inputs = run.inputs.with_cache(None)
        _train_epochs(run, out, facts)
        model = _finish(run)
        model.config.random_backbone = has_random_backbone(model)
        if out:
            model.save_pretrained(out)
            _write_recipe(run, out)
        test = _test(run, model)
        trained = Trained(model, run.kept.epoch, run.kept.figures, test.figures if test else None)
        if out:
            specs = [source if isinstance(source, str) else "MODEL"]
            scores = {"Test": trained.test, "Validation": trained.validation}
            task, examples = run.fitter.task, run.inputs.examples
            began = resume.filled_in(options, facts["identity"]) if options.resume else options
            story = f"{_story(run)} RECIPE is `{RECIPE}`, in this folder."
            describe_model(
                out, model, task, examples, scores, specs, replace(began, recipe=RECIPE), story
            )
    record = {
        "spec": model.spec,
        **{k: getattr(trained, k) for k in ("epoch", "validation", "test")},
    }
    write_json(options.json, record | {"recipe": run.recipe.to_dict(), "epochs": facts["history"]})
    if options.report:
        from ..reports.pages import write_training_page

        write_training_page(options.report, model.spec, _story(run), facts["history"], test)
    return trained


def _story(run: Run) -> str:
    """Say which of the run's models was saved."""
    recipe, epoch = run.recipe, run.kept.epoch
    if epoch == 0:
        return f"None of {recipe.epochs} epochs beat the start, so this model has not been trained."
    story = f"This is {f'epoch {epoch}' if epoch else 'the best epoch'} of {recipe.epochs}"
    return f"{story}{_averaged(run)}."


def _averaged(run: Run) -> str:
    return f", with {run.kept.average:.0%} of the starting weights" if run.kept.average else ""


def _begin(
    source: Model | str, options: TrainOptions, runtime: Runtime
) -> tuple[Run, dict[str, Any]]:
    """Start a run or resume one. Also returns what its checkpoints hold beside the run."""
    folder, saved = Path(options.out or ""), None
    if options.resume and (folder / CHECKPOINT).exists():
        saved = read_checkpoint(folder / CHECKPOINT)
        options = resume.filled_in(options, saved["identity"])
    elif options.resume:
        log.info("%s holds no run to resume, so this one starts from the beginning.", folder)
    run, facts = set_up(source, options, runtime, saved)
    identity = resume.identity_of(run, getattr(source, "spec", str(source)), options)
    if saved:
        resume.check_identity(saved["identity"], identity)
        identity["recipe"] = saved["identity"].get("recipe")
        resume.restore(run, saved, folder)
        if run.done < run.recipe.epochs:
            log.info("Resuming after epoch %d of %d.", run.done, run.recipe.epochs)
        else:
            log.info("This run has already finished its %d epochs.", run.done)
    else:
        _start(run, source)
    facts["copies_validate"] = bool(saved and saved["copies_validate"])
    return run, facts | {"identity": identity, "history": saved["history"] if saved else []}


def _start(run: Run, source: Model | str) -> None:
    score = run.start()
    if framing := run.describe_framing():
        log.info("%s", framing)
    if score:
        log.info("Start (epoch 0): validation %s", _described(run, score))
    if score and not run.inputs.split("test"):
        score.warn()
    if (
        run.recipe.temporary_classifier
        and isinstance(source, Model)
        and source.config.fitted_on is not None
    ):
        run.admit(copy.deepcopy(source))


def _train_epochs(run: Run, out: Path | None, facts: dict[str, Any]) -> None:
    saved = run.done
    try:
        for epoch in run.epochs():
            figures = epoch.score and {epoch.score.measure: epoch.score.value}
            record = {"epoch": epoch.number, "phase": epoch.phase, "loss": epoch.loss}
            facts["history"].append(record | {"terms": epoch.terms, "validation": figures})
            if out:
                _save(run, epoch, out, facts)
            run.inputs.runtime.wait()
            saved = epoch.number
            line = f"Epoch {saved}/{run.recipe.epochs} ({epoch.phase}): loss {epoch.loss:.3f}"
            if len(epoch.terms) > 1:
                line += f" ({', '.join(f'{name} {v:.3f}' for name, v in epoch.terms.items())})"
            if epoch.score:
                line += f", validation {_described(run, epoch.score)}"
            log.info("%s", f"{line}, saved" if run.kept.epoch == epoch.number else line)
    except KeyboardInterrupt:
        if out and saved:
            advice = f"add --resume to go on after epoch {saved}"
            log.warning("Stopped. %s holds the best model yet; %s.", out, advice)
        else:
            log.warning("Stopped before anything was saved.")
        raise


def _save(run: Run, epoch: Epoch, out: Path, facts: dict[str, Any]) -> None:
    # The checkpoint goes first, since all else in the folder can be made again from it.
    write_checkpoint(out / CHECKPOINT, resume.state_of(run) | facts)
    if epoch.number == 1:
        _write_recipe(run, out)
    if epoch.number in (1, run.kept.epoch):
        run.kept.model.save_pretrained(out)
    scalars = {"train/loss": epoch.loss} | {f"terms/{k}": v for k, v in epoch.terms.items()}
    if epoch.score:
        name = run.fitter.task.watched or epoch.score.measure
        scalars[f"validation/{name}"] = epoch.score.figures[name]
    log_scalars(out, epoch.number, scalars)


def _write_recipe(run: Run, out: Path) -> None:
    with writing(out / RECIPE) as draft:
        draft.write_text(run.recipe.to_toml(), encoding="utf-8")


def _finish(run: Run) -> Model:
    """Say which epoch is kept, and return its model."""
    kept, examples = run.kept, run.inputs.examples
    if not run.recipe.needs_validation:
        return run.finish()
    scored = [example for example in examples.split("val") if example.role != "database"]
    result = f"validation {_shown(run, kept.figures)} on {count(scored)}"
    if kept.epoch != 0:
        which = f"epoch {kept.epoch}" if kept.epoch else "the best epoch before the resume"
        which += _averaged(run)
        log.info("Kept %s, trained on %s: %s.", which, count(examples.split("train")), result)
        if run.recipe.go_on:
            log.info("It now trains on, with the held-out photos included.")
    else:
        log.info("No epoch beat the start, so epoch 0 is kept: %s.", result)
        if run.fitter.only:
            used = list(filter(is_fitted_on, examples.split("train", "val")))
            log.info("It is now refitted on %s, the held-out ones included.", count(used))
    return run.finish()


def _test(run: Run, model: Model) -> Score | None:
    if not (inputs := run.inputs.split("test")):
        return None
    _, score = run.fitter.task.evaluate(model, inputs)
    model.cpu()
    figures = score.figures
    own = "".join(f", {name.replace('_', ' ')} {figures[name]:.2f}" for name in score.metrics)
    log.info("Test %s on %s%s", _shown(run, figures), count(score.examples), own)
    score.warn()
    return score


def _described(run: Run, score: Score) -> str:
    loss = f" (log-loss {score.loss:.3f})" if run.recipe.monitor == "loss" else ""
    return _shown(run, score.figures) + loss


def _shown(run: Run, figures: dict[str, Any]) -> str:
    watched = run.fitter.task.watched
    name = watched or next(iter(figures))
    return f"{measure_name(name)} {shown(figures[name], 1 if watched else -1)}"
