"""One model following one recipe: its start, its epochs, and the epoch that it keeps."""

import copy
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..data.inputs import Inputs
from ..models.model import Model
from ..photos.preprocessing import keeps_edges
from ..tasks.classification import Classification
from ..tasks.score import Score, standard_error
from ..tasks.splitting import is_fitted_on
from ..tasks.task import NotFiniteError
from . import throwaway
from .closed_form import ClosedForm, stamp
from .framing import describe_framing, find_one_sided
from .recipe import Augment, Phase, Recipe
from .trainer import Trainer, diverged

log = logging.getLogger("fgblocks")

LEAST_GAIN = 1e-3  # over the start; less may be rounding


@dataclass(frozen=True)
class Kept:
    model: Model  # a copy
    epoch: int | None  # 0 is the start
    figures: dict[str, Any]  # on the validation examples, if there are any
    bar: float  # the merit that a later epoch must reach
    average: float = 0.0  # the share of the starting weights


@dataclass
class Run:
    """Trains `model` on the train split of `inputs`, and validates it on any val split.

    Call `start`, go through `epochs`, and take the result from `finish`.
    """

    model: Model
    inputs: Inputs
    recipe: Recipe
    fitter: ClosedForm  # names the steps that begin from a closed-form fit
    frozen: Collection[str] = ()  # the parameters that no phase trains
    one_sided: list[str] | None = None  # the labels that are not mirrored, if the start found them
    val_calibrates: bool = False  # whether the data's own val split alone sets the confidence
    done: int = 0  # epochs
    history: list[dict[str, Any]] = field(default_factory=list)  # the `epochs` of `train --json`
    trainer_state: dict[str, Any] | None = None  # after those epochs
    initial: dict[str, Tensor] = field(default_factory=dict)  # the weights to average with
    kept: Kept = field(init=False)

    def __post_init__(self) -> None:
        self._follow_augment()
        self._check()
        stamp(self.model, self.fitter.task, self.inputs.split("train"))

    def start(self, one_sided: list[str] | None = None) -> Score | None:
        """Calibrate or fit the model as the recipe says, and validate it as epoch 0.

        `one_sided` are the labels not to mirror, if another run has found them already.
        """
        train, paths = self.inputs.split("train"), list(self.fitter.only or ())
        recipe, task = self.recipe, self.fitter.task
        if recipe.start == "calibrated":
            frozen = train.with_frozen_backbone(self.model)
            self.fitter.calibrate(self.model, frozen.where(is_fitted_on))
        if recipe.start == "fitted":
            self._fit(self.model, train, paths[:-1] if recipe.temporary_classifier else paths)
        else:
            self.fitter = self.fitter._replace(only=[])
        if recipe.augment.mirror is None and train.views.mirror:
            if one_sided is None:
                frozen = train.with_frozen_backbone(self.model)
                one_sided = sorted(find_one_sided(task, self.model, frozen, self.fitter.seed))
            self.one_sided = one_sided
            self._follow_augment()
        score = self.validate(self.model, 0)
        if recipe.temporary_classifier:
            throwaway.start(self.model, task, train)
        if recipe.average:
            self.initial = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
        return score

    def describe_framing(self) -> str:
        unmirrored = self.inputs.views.one_sided if self.fitter.mirror else None
        return describe_framing(self.model, self.inputs.examples.split("train"), unmirrored)

    def epochs(self) -> Iterator[Score | None]:
        """Train the epochs that are left, and yield after each its score, if it is validated."""
        recipe, train = self.recipe, self.inputs.split("train")
        plan = [(i, epoch) for i, phase in enumerate(recipe.phase) for epoch in range(phase.epochs)]
        total, checks, resumed = len(plan), recipe.validations or len(plan), self.done
        if resumed >= total:
            return
        if recipe.augment.views:
            self.inputs.split("train", "val").keep(recipe.augment.views)
        trainer = Trainer(self.fitter.task, self.model, train, recipe, self.fitter.seed)
        for index, epoch in plan[resumed:]:
            if epoch == 0 or self.done == resumed:
                trainer.begin_phase(index, self.frozen)
            if self.trainer_state and self.done == resumed:
                trainer.load_state_dict(self.trainer_state, same_phase=epoch > 0)
            loss, terms = trainer.run_epoch(epoch)
            self.trainer_state = trainer.state_dict()
            self.done = number = self.done + 1
            _note_tuning(self.model, trainer.phase, train)
            is_due = number * checks // total > (number - 1) * checks // total
            score = self.validate(self.model, number) if is_due else None
            record = {"epoch": number, "phase": trainer.phase.name, "loss": loss, "terms": terms}
            self.history.append(record | {"validation": score and {score.measure: score.value}})
            yield score

    def finish(self) -> Model:
        """Return the kept model, once it has learned from the validation examples if it may."""
        model, both = self.kept.model, self.inputs.split("train", "val")
        if self.kept.epoch == 0 and self.fitter.only and self.recipe.needs_validation:
            self._refit(model, both)
        elif epochs := math.ceil(self.recipe.go_on * (self.kept.epoch or 0)):
            self._go_on(model, both, epochs)
        return model.cpu().eval()

    def validate(self, model: Model, epoch: int | None) -> Score | None:
        """Offer `model`, or each of its averages with the start, and return the best score."""
        shares = self.recipe.average if self.initial else [0.0]
        scores = [self._validate(model, epoch, share) for share in shares]
        return max(filter(None, scores), key=self._merit, default=None)

    def _validate(self, model: Model, epoch: int | None, average: float) -> Score | None:
        """Score a copy of `model` as it would be saved, and offer that to be kept."""
        task, val, score = self.fitter.task, self.inputs.split("val"), None
        twin = copy.deepcopy(model).eval()
        for name, value in twin.state_dict().items() if average else ():
            if value.is_floating_point():
                value.lerp_(self.initial[name].to(value.device), average)
        if val:
            try:
                outputs, score = task.evaluate(twin, val)
            except NotFiniteError:
                raise diverged("the model's outputs are not finite") from None
            if self.recipe.temporary_classifier:
                refitted = throwaway.refit(twin, self.fitter, self.inputs)
                score = replace(refitted, metrics=score.metrics)
            else:
                task.set_confidence(twin, outputs, val.examples)
        elif epoch:  # Those of the start no longer hold, and no photo is left to set them.
            twin.config.forget_confidence()
        self.offer(twin, epoch, score, average)
        return score

    def offer(
        self, model: Model, epoch: int | None, score: Score | None, average: float = 0
    ) -> None:
        """Keep `model`, unless the recipe keeps the best and an earlier one was better."""
        bar = 0.0
        if score and self.recipe.keep == "best":
            by_loss, margin = self.recipe.monitor == "loss", self.recipe.margin
            error = standard_error(score.losses, score.groups) if by_loss else score.error
            tie = margin * error if margin else 0.0  # A gap this small goes to the later epoch.
            # One process chooses for all, since their floats may differ.
            merit, tie = self.inputs.runtime.gather([(self._merit(score), tie)])[0]
            if merit < (least := self.kept.bar if hasattr(self, "kept") else -math.inf):
                return
            bar = max(least, merit + tie + LEAST_GAIN if epoch == 0 else merit - tie)
        self._release(model)
        self.kept = Kept(model.cpu().eval(), epoch, score.figures if score else {}, bar, average)

    def _go_on(self, model: Model, inputs: Inputs, epochs: int) -> None:
        """Train `model` for more epochs of the last phase, and keep its validated temperature."""
        phase, task, config = self.recipe.phase[-1].lasting(epochs), self.fitter.task, model.config
        temperature, config.temperature = config.temperature, 1.0
        recipe = replace(self.recipe, phase=(phase,))
        trainer = Trainer(task, model, inputs, recipe, self.fitter.seed)
        trainer.begin_phase(0, self.frozen)
        for epoch in range(epochs):
            trainer.run_epoch(epoch)
        config.temperature = temperature
        _note_tuning(model, phase, inputs)
        stamp(model, task, inputs)
        self._release(model)

    def _release(self, model: Model) -> None:
        """Leave frozen only what the user froze."""
        model.freeze_backbone(False)
        for name in self.frozen:
            model.get_parameter(name).requires_grad_(False)

    def _merit(self, score: Score) -> float:
        if self.recipe.monitor == "loss":
            return -score.loss
        return score.sign * score.figures[self.fitter.task.watched or score.measure]

    def admit(self, original: Model) -> None:
        """Keep the user's own model as epoch 0, if it is known to be no worse than the start."""
        task, val = self.fitter.task, self.inputs.split("val")
        self.fitter = self.fitter._replace(only=[])  # Its backbone may know the other folds.
        same_classes = original.class_names == self.model.class_names
        if not same_classes or original.pretrained_cfg != self.model.pretrained_cfg:
            return
        task.stamp(original)
        seen = set(original.config.fitted_on or ())
        if seen.isdisjoint(example.short_digest for example in val.examples):
            self.offer(original, 0, task.evaluate(original, val)[1])
        elif seen.issuperset(e.short_digest for e in self.inputs.split("train", "val").examples):
            # It cannot be scored on photos that it has seen, so the start's score stands for it.
            self.kept = replace(self.kept, model=original.cpu().eval())

    def _check(self) -> None:
        """Refuse what the recipe asks for, and this model, task or data cannot do."""
        recipe, augment, task = self.recipe, self.recipe.augment, self.fitter.task
        views, spec = self.inputs.views, self.model.spec
        if recipe.needs_validation and not self.inputs.split("val"):
            raise ValueError('keep = "best" needs validation photos')
        if recipe.temporary_classifier and not throwaway.can_be_thrown_away(self.model, task):
            raise ValueError(
                f"temporary_classifier needs a task of classes and an ordinary classifier after "
                f"other weights, unlike {spec!r}; try the recipe two-phase or finetune"
            )
        if (recipe.label_smoothing or augment.mixup) and not isinstance(task, Classification):
            raise ValueError(f"label_smoothing and mixup do not apply to the task {task.name}")
        steps = (step for _, step in self.model.blocks())
        other = [step.name for step in steps if step.has_loss and step.gives.kind != "scores"]
        if other and (augment.mixup or (augment.auto_augment and views.has_boxes)):
            raise ValueError(f"mixup and auto_augment would spoil the targets of {other[0]}")
        if augment.mixup and (views.multi_image or (augment.views and self.inputs.cache)):
            raise ValueError("mixup blends single photos, so it takes no sets and needs views = 0")
        last_view = augment.views - 1 if augment.views else 2
        if views.ready_made or not views.is_random(last_view):
            why = "the inputs are no photos" if views.ready_made else f"views = {augment.views}"
            if augment.auto_augment:
                raise ValueError(f"auto_augment changes random crops, and there are none: {why}")
            if augment.scale != Augment.scale:
                log.warning("The recipe's scale is unused, since %s.", why)

    def _follow_augment(self) -> None:
        """Make the epochs and every later fit see the photos as the recipe says."""
        augment, views = self.recipe.augment, self.inputs.views
        mirror = True if self.one_sided is not None else augment.mirror
        scale = augment.scale
        if augment.trim is not None and keeps_edges(views.config):
            scale = ((1 - augment.trim) ** 2, 1.0)
        views = replace(
            views,
            mirror=views.mirror and mirror is not False,
            one_sided=frozenset(self.one_sided or ()),
            scale=scale,
            auto_augment=augment.auto_augment,
        )
        self.fitter = self.fitter._replace(mirror=mirror)
        self.inputs = replace(self.inputs, views=views)

    def _fit(self, model: Model, inputs: Inputs, paths: Sequence[str]) -> bool:
        """Fit the steps at `paths` in closed form. Returns whether that set the confidence."""
        if not paths:
            return False
        frozen = inputs.with_frozen_backbone(model).where(is_fitted_on)
        return bool(self.fitter._replace(only=paths).fit(model, frozen, refits=False).scored)

    def _refit(self, model: Model, inputs: Inputs) -> None:
        """Fit the start again on `inputs`, now that no epoch is left to choose."""
        config = model.config
        validated = config.temperature, config.novelty_threshold
        config.forget_confidence()
        if self.val_calibrates:  # The folds then hold out only its photos.
            rows = (replace(e, trained_on=e.split == "train") for e in inputs.examples)
            inputs = replace(inputs, examples=inputs.examples.with_rows(rows))
        if not self._fit(model, inputs, list(self.fitter.only or ())):
            config.temperature, config.novelty_threshold = validated
        stamp(model, self.fitter.task, inputs.where(is_fitted_on))


def _note_tuning(model: Model, phase: Phase, inputs: Inputs) -> None:
    if phase.train == "all":
        tuned = {example.short_digest for example in inputs.examples if example.digest}
        model.config.tuned_on = sorted(tuned.union(model.config.tuned_on or ()))
