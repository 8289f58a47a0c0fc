"""`train`: follow a recipe, and log and save the run."""

import copy
import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backbones.backbone import has_random_backbone
from ..data.examples import count
from ..files import write_json
from ..models.model import Model
from ..options.commands import TrainOptions
from ..options.declaring import command
from ..runtime import Runtime
from ..saving.checkpoint import read_checkpoint, write_checkpoint
from ..saving.folder import CHECKPOINT, RECIPE, claimed, log_scalars
from ..tasks.score import Score, measure_name, shown
from ..tasks.splitting import is_fitted_on
from . import resume
from .card import describe_model
from .held_out import warn_of_contradiction
from .run import Run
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
    claim = claimed(out, options.overwrite, options.resume) if out else nullcontext()
    with runtime.keeping_random_state(), claim:
        runtime.wait()
        run, facts, options = _begin(source, options, runtime)
        if options.cache is None:  # The features of the start hold only while nothing trains.
            run.inputs = run.inputs.with_cache(None)
        _train_epochs(run, out, facts)
        model, kept, story = _finish(run), run.kept, f"{_story(run)}."
        model.config.random_backbone = has_random_backbone(model)
        if out:
            model.save_pretrained(out)
            run.recipe.save(out)
        test = _test(run, model)
        warn_of_contradiction(None, [test], out)
        trained = Trained(model, kept.epoch, kept.figures, test.figures if test else None)
        if out:
            specs = [source if isinstance(source, str) else "MODEL"]
            scores = {"Test": trained.test, "Validation": trained.validation}
            task, examples = run.fitter.task, run.inputs.examples
            repeating = replace(options, recipe=RECIPE)
            note = f"{story} RECIPE is `{RECIPE}`, in this folder."
            describe_model(out, model, task, examples, scores, specs, repeating, note)
    record: dict[str, Any] = {"spec": model.spec, "epoch": kept.epoch, "validation": kept.figures}
    record |= {"test": trained.test, "recipe": run.recipe.to_dict(), "epochs": run.history}
    write_json(options.json, record)
    if options.report:
        from ..reports.pages import write_training_page

        write_training_page(options.report, model.spec, story, run.history, test)
    return trained


def _begin(
    source: Model | str, options: TrainOptions, runtime: Runtime
) -> tuple[Run, dict[str, Any], TrainOptions]:
    """Start or resume a run. Also returns what its checkpoints hold beside it, and its options."""
    folder, saved = Path(options.out or ""), None
    if options.resume and (folder / CHECKPOINT).exists():
        saved = read_checkpoint(folder / CHECKPOINT)
        options = resume.filled_in(options, saved["identity"])
    elif options.resume:
        log.info("%s holds no run to resume, so this one starts from the beginning.", folder)
    run, facts = set_up(source, options, runtime, saved)
    identity = resume.identity_of(run, getattr(source, "spec", str(source)), options)
    if saved:
        identity = resume.continued(saved["identity"], identity)
        resume.restore(run, saved, folder)
        if run.done < run.recipe.epochs:
            log.info("Resuming after epoch %d of %d.", run.done, run.recipe.epochs)
        else:
            log.info("This run has already finished its %d epochs.", run.done)
    else:
        _start(run, source)
    facts |= {"identity": identity, "copies_validate": bool(saved and saved["copies_validate"])}
    return run, facts, options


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
        for score in run.epochs():
            if out:
                _save(run, score, out, facts)
            run.inputs.runtime.wait()
            saved, epoch = run.done, run.history[-1]
            line = f"Epoch {saved}/{run.recipe.epochs} ({epoch['phase']}): loss {epoch['loss']:.3f}"
            if len(terms := epoch["terms"]) > 1:
                line += f" ({', '.join(f'{name} {value:.3f}' for name, value in terms.items())})"
            if score:
                line += f", validation {_described(run, score)}"
            log.info("%s", f"{line}, saved" if run.kept.epoch == saved else line)
    except KeyboardInterrupt:
        if out and saved:
            advice = f"add --resume to go on after epoch {saved}"
            log.warning("Stopped. %s holds the best model yet; %s.", out, advice)
        raise


def _save(run: Run, score: Score | None, out: Path, facts: dict[str, Any]) -> None:
    # The checkpoint goes first, since all else in the folder can be made again from it.
    write_checkpoint(out / CHECKPOINT, resume.state_of(run) | facts)
    if run.done in (1, run.kept.epoch):
        run.recipe.save(out)
        run.kept.model.save_pretrained(out)
    epoch = run.history[-1]
    scalars = {"train/loss": epoch["loss"]} | {f"terms/{k}": v for k, v in epoch["terms"].items()}
    if score:
        name = run.fitter.task.watched or score.measure
        scalars[f"validation/{name}"] = score.figures[name]
    log_scalars(out, run.done, scalars)


def _story(run: Run) -> str:
    """Say which of the run's models is kept."""
    kept, total = run.kept, run.recipe.epochs
    if kept.epoch == 0:
        return f"None of {total} epochs beat the start, so epoch 0 is kept, with no training"
    which = f"epoch {kept.epoch}" if kept.epoch else "the best epoch"
    averaged = f", with {kept.average:.0%} of the starting weights" if kept.average else ""
    return f"Kept {which} of {total}{averaged}"


def _finish(run: Run) -> Model:
    """Say which epoch is kept and what happens to it, and return its model."""
    kept, examples = run.kept, run.inputs.examples
    if run.recipe.needs_validation:
        scored = [example for example in examples.split("val") if example.role != "database"]
        log.info("%s: validation %s on %s.", _story(run), _shown(run, kept.figures), count(scored))
    if kept.epoch and run.recipe.go_on:
        log.info("It now trains on, with the held-out photos included.")
    if kept.epoch == 0 and run.fitter.only:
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
