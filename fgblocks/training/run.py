"""One run of `train`: its epochs, the model that it keeps, and what it saves to resume."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.views import Views, note_cropping
from ..models.calibration import check_resources
from ..models.load import load_model
from ..models.model import Model
from ..runtime import Runtime
from ..tasks.running import Outputs, outputs
from ..tasks.score import Score
from ..tasks.task import count, fitting_rows
from . import checkpoint
from .initial import check_targets, class_resources, initial_model
from .loop import Optimization, Trainer, diverged
from .options import TrainingOptions
from .start import start_from_data
from .training_data import TrainingData

log = logging.getLogger("fgblocks")


@dataclass(frozen=True)
class Kept:
    model: Model  # a copy
    epoch: int | None
    figures: dict[str, Any]  # on the validation examples


class Run:
    """Making one fits and scores the start, or else restores the checkpoint `saved`."""

    def __init__(
        self,
        source: Model | str,
        data: TrainingData,
        options: TrainingOptions,
        runtime: Runtime,
        out: Path | None,
        saved: dict[str, Any] | None,
    ) -> None:
        self.data, self.task, self.runtime, self.out = data, data.task, runtime, out
        splits = data.splits
        if saved:
            self.model, self.fitted = checkpoint.unpack(saved), saved["fitted"]
        else:
            with runtime.first_process_first():
                self.model, self.fitted = initial_model(
                    source, self.task, splits.class_names, options
                )
        self.options = options.settled(self.model, self.task)
        self.identity = {
            "spec": source.spec if isinstance(source, Model) else source,
            **self.options.record(),
            **checkpoint.data_identity(splits.train, splits.val),
            "processes": runtime.processes,
        }
        if saved:
            checkpoint.check_identity(saved["identity"], self.identity)
        self.resources = class_resources(options.class_embeddings, splits.class_names)
        self.dataset = data.dataset([*splits.train, *splits.val], self.model, self.options)
        self.rows = range(len(splits.train))
        self.val_rows = range(len(splits.train), len(self.dataset))
        self.done = saved["done"] if saved else 0
        self.trainer_state = saved["trainer"] if saved else None
        self.kept = self._restore(saved) if saved else self._start()

    def train_epochs(self) -> None:
        options, watched = self.options, self.task.watched
        assert options.head_epochs is not None and options.backbone_lr is not None
        rates = Optimization(options.lr, options.backbone_lr, options.accumulate, options.seed)
        trainer = Trainer(self.task, self.model, self.dataset, self.rows, self.runtime, rates)
        spans = {
            "head": range(options.head_epochs),
            "fine-tuning": range(options.head_epochs, options.epochs),
        }
        for phase, span in spans.items():
            if not span or self.done >= span.stop:
                continue
            self._freeze(phase == "head")
            trainer.begin_phase(phase, len(span))
            if self.trainer_state:
                trainer.load_state_dict(self.trainer_state, same_phase=self.done > span.start)
                self.trainer_state = None
            for epoch in range(self.done, span.stop):
                view = self.task.view(epoch, bool(options.mirror))
                loss = trainer.run_epoch(epoch - span.start, lambda _, view=view: view)  # type: ignore[misc]
                found, score = self._score(self.model, self.dataset, self.val_rows)
                value = score.figures[watched]
                # Of two that tie, the later has learned more.
                if is_best := value >= self.kept.figures[watched]:
                    self.kept = self._keep(self.model, epoch + 1, found, score)
                self._save(epoch + 1, trainer, loss, value)
                self.done = epoch + 1
                log.info(
                    "Epoch %d/%d (%s): loss %.3f, validation %s%s",
                    *(self.done, options.epochs, phase, loss, self._shown(score.figures)),
                    ", saved" if is_best else "",
                )

    def finish(self) -> Kept:
        """Say which epoch is kept, refit it if that is the start, and save it."""
        kept, splits = self.kept, self.data.splits
        scored = [example for example in splits.val if example.role != "database"]
        shown = f"validation {self._shown(kept.figures)} on {count(scored)}"
        if kept.epoch != 0:
            which = f"epoch {kept.epoch}" if kept.epoch else "the best epoch before the resume"
            log.info("Kept %s, trained on %s: %s.", which, count(splits.train), shown)
        else:
            log.info("No epoch did as well as the start, so epoch 0 is kept: %s.", shown)
            if self.fitted:
                self._refit(kept.model)
        if self.out and self.runtime.rank == 0:
            kept.model.save_pretrained(self.out)
        return kept

    def test(self, model: Model) -> dict[str, Any] | None:
        if not (examples := self.data.splits.test):
            return None
        dataset = self.data.dataset(examples, model, self.options)
        found, score = self._score(model, dataset, range(len(examples)))
        model.cpu()
        figures = score.figures
        own = "".join(f", {name.replace('_', ' ')} {figures[name]:.2f}" for name in found.metrics)
        log.info("Test %s on %s%s", self._shown(figures), count(score.examples), own)
        score.warn()
        return figures

    def _start(self) -> Kept:
        self._freeze(False)  # An --unfreeze that the backbone refuses fails before the work.
        check_resources(self.model, self.resources)
        check_targets(self.model, self.dataset, self.runtime)
        if isinstance(self.dataset, Views):
            note_cropping(self.data.splits.train, self.model.pretrained_cfg)
        self._fit(self.model, self.rows)
        found, score = self._score(self.model, self.dataset, self.val_rows)
        log.info("Start (epoch 0): validation %s", self._shown(score.figures))
        if not self.data.splits.test:
            score.warn()
        return self._keep(self.model, 0, found, score)

    def _restore(self, saved: dict[str, Any]) -> Kept:
        assert self.out
        if self.done < self.options.epochs:
            log.info("Resuming after epoch %d of %d.", self.done, self.options.epochs)
        else:
            log.info("This run has already finished its %d epochs.", self.done)
        if kept := saved["kept"]:
            return Kept(checkpoint.unpack(kept).eval(), kept["epoch"], kept["figures"])
        # Format 1 has the best model in the folder alone, and does not say which epoch it was.
        model, epoch = (load_model(self.out), None) if self.done else (self.model, 0)
        return self._keep(model, epoch, *self._score(model, self.dataset, self.val_rows))

    def _fit(self, model: Model, rows: Sequence[int]) -> None:
        if self.fitted:
            start_from_data(
                model,
                self.dataset,
                fitting_rows(self.dataset.examples, rows),
                self.runtime,
                seed=self.options.seed,
                resources=self.resources,
                supervised=bool(self.data.splits.class_names),
                only=self.fitted,
            )

    def _refit(self, model: Model) -> None:
        """With no epoch left to choose, the held-out examples can join the closed-form fit."""
        recipe, held_out = model.recipe, (model.recipe.temperature, model.recipe.novelty_threshold)
        recipe.temperature, recipe.novelty_threshold = 1.0, None
        self._fit(model, range(len(self.dataset)))
        if recipe.novelty_threshold is None:  # No block cross-validated its own confidence.
            recipe.temperature, recipe.novelty_threshold = held_out
        model.cpu().eval()
        examples = self.dataset.examples
        used = [examples[row] for row in fitting_rows(examples, range(len(examples)))]
        log.info("It is now refitted on %s, the held-out ones included.", count(used))

    def _freeze(self, frozen: bool) -> None:
        self.model.freeze_backbone(
            frozen,
            keep_statistics=self.options.keep_statistics,
            last_blocks=None if frozen else self.options.unfreeze,
        )

    def _score(self, model: Model, dataset: Any, rows: Sequence[int]) -> tuple[Outputs, Score]:
        found = outputs(model, dataset, rows, self.runtime, embed=not self.task.needs_scores)
        if not found.values.amax(1).isfinite().all():
            raise diverged("the model's outputs are not finite")
        examples, names = [dataset.examples[row] for row in rows], model.class_names or ()
        return found, self.task.score_outputs(found.values, examples, names, found.metrics)

    def _keep(self, model: Model, epoch: int | None, found: Outputs, score: Score) -> Kept:
        twin = copy.deepcopy(model).cpu().eval()
        twin.freeze_backbone(False)
        self.task.set_confidence(twin, found.values, self.data.splits.val)
        return Kept(twin, epoch, score.figures)

    def _save(self, epoch: int, trainer: Trainer, loss: float, value: float) -> None:
        if self.out and self.runtime.rank == 0:
            kept = self.kept
            state = checkpoint.pack(self.model) | {
                "identity": self.identity,
                "done": epoch,
                "fitted": self.fitted,
                "trainer": trainer.state_dict(),
                "kept": checkpoint.pack(kept.model)
                | {"epoch": kept.epoch, "figures": kept.figures},
            }
            # The checkpoint goes first, since all else in the folder can be made again from it.
            checkpoint.write_checkpoint(self.out / checkpoint.CHECKPOINT, state)
            if epoch in (1, kept.epoch):
                kept.model.save_pretrained(self.out)
            scalars = {"train/loss": loss, f"validation/{self.task.watched}": value}
            checkpoint.log_scalars(self.out, epoch, scalars)
        self.runtime.wait()

    def _shown(self, figures: dict[str, Any]) -> str:
        name = self.task.watched.replace("top1", "top-1").replace("_", " ")
        return f"{name} {figures[self.task.watched]:.1f}"
