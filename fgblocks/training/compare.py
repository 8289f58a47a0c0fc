"""`compare`: train several models under one recipe, and score each on the test examples."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy import ndarray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..data.inputs import Inputs
from ..files import check_replaceable, digest, locked, write_json
from ..models.calibration import calibratable
from ..models.load import load_model
from ..models.model import Model
from ..options.commands import CompareOptions
from ..options.declaring import command
from ..reports.tables import write_table
from ..results import Records
from ..runtime import Runtime
from ..saving.folder import RECIPE
from ..saving.sharing import shareable_spec
from ..tasks import splitting
from ..tasks.registry import choose_task
from ..tasks.score import Score, measure_name, shown
from .building import SpecBuilder, network_of
from .candidates import LeftOut, Limits, descriptor_width
from .closed_form import ClosedForm
from .costs import Meter
from .outcomes import Outcome, code_digest, folder_of, read_outcome, summarize
from .recipe import SHIPPED, Recipe, read_recipe, resolve_recipe
from .run import Run
from .selection import select

log = logging.getLogger("fgblocks")

DEFAULT_RECIPE, VAL_SHARE = "head", 0.2


@command(CompareOptions)
def compare(options: CompareOptions) -> Records:
    """Train models under one recipe, and test which differences between them are real.

    The keywords are the command's flags. Returns what `--json` holds: a record for each spec, best
    first. A spec that fails is named in a warning and left out, unless all do.
    """
    lock = nullcontext() if options.out is None else locked(Path(options.out))
    with Runtime.of(options).keeping_random_state(), lock:
        comparison = Comparison(options)
        outcomes = comparison.run()
    failures = [f"{spec} failed: {why}" for spec, why in comparison.left_out.failed.items()]
    if not outcomes:
        raise ValueError("; ".join(failures))
    write_json(options.json, records := summarize(outcomes))
    best = next(outcome for outcome in outcomes if outcome.spec == records[0]["spec"])
    caption = comparison.caption(best)
    if options.table:
        with_notes = " ".join([caption, *best.notes])
        write_table(options.table, records, best.measure, best.sign, with_notes)
    if options.report:
        from ..reports.pages import write_ranking_page

        score = comparison.score_of(best)
        write_ranking_page(options.report, "Heads compared", caption, best.measure, records, score)
    log.info("%s", caption)
    for note in [*best.notes, *failures]:
        log.warning("%s", note)
    value = f"{measure_name(best.measure)} {shown(records[0][best.measure], best.sign)}"
    result = Records(records, f"{len(records)} compared; the best is {best.spec}: {value}")
    result.notes = failures
    return result


class Comparison:
    """One run of `compare`: the split data, and the models that `run` trains and scores."""

    def __init__(self, options: CompareOptions) -> None:
        self.options, self.builder = options, SpecBuilder(options)
        if self.builder.runtime.processes > 1:
            raise ValueError("compare runs in one process; start it without a launcher")
        self.recipe = read_recipe(DEFAULT_RECIPE if options.recipe is None else options.recipe)
        examples = self.builder.read()
        task = choose_task(examples, options.task, radius=options.match_radius)
        self.task = task.with_options(balance=options.balance).for_data(examples)
        _, inputs = self.builder.prepare(self.task, examples, trains=True)
        share = VAL_SHARE if self.recipe.needs_validation else 0
        if share or "test" not in examples.splits:
            examples = splitting.with_found_groups(next(iter(inputs.values())))
        examples = splitting.split(self.task, examples, needs_test=True, val_share=share)
        self.inputs = {spec: own.with_examples(examples) for spec, own in inputs.items()}
        self.splits = splitting.describe(self.task, examples)
        log.info("%s", self.splits)
        self.left_out, self.meter = LeftOut(), Meter()
        # By backbone: the first run's choice of mirror images holds for every head and seed.
        self._one_sided: dict[str, list[str] | None] = {}
        self._scores: dict[str, Score] = {}  # of each spec's first seed

    def run(self) -> list[Outcome]:
        """Return an outcome for each seed and spec. A spec that fails is noted, and left out."""
        options, inputs, failed = self.options, self.inputs, self.left_out.failed
        fitter = ClosedForm(self.task, options.seed, self.builder.resources)
        limits, outcomes = Limits(options.max_width, options.max_ms), []
        for backbone in self.builder.bare:
            train = inputs[backbone].split("train").where(splitting.is_fitted_on)
            spec = select({backbone: train}, {}, fitter, limits).spec
            log.info("For %s, the search chose %s.", backbone, spec)
            inputs[spec] = inputs.pop(backbone)
        for seed in range(options.seed, options.seed + options.seeds):
            for spec in (spec for spec in inputs if spec not in failed):
                with self.left_out.noting_failure(spec):
                    outcomes.append(self._outcome(spec, fitter._replace(seed=seed)))
                    self._one_sided.setdefault(network_of(spec), outcomes[-1].one_sided)
        self.builder.report()
        # The seeds that a failing spec survived would flatter it.
        return [outcome for outcome in outcomes if outcome.spec not in failed]

    def caption(self, best: Outcome) -> str:
        """Say how the figures were made."""
        options, name = self.options, self.options.recipe or DEFAULT_RECIPE
        recipe = f"the recipe {name}" if str(name) in SHIPPED else "one recipe"
        backbone = "tuned" if self.recipe.trains_backbone else "frozen"
        seeds = "One seed, so p allows only for the choice of test examples."
        if options.seeds > 1:
            seeds = f"Means ± standard deviations over {options.seeds} seeds."
        return (
            f"{self.splits} All follow {recipe}, with the backbone {backbone}, in "
            f"{best.identity['precision']}. {seeds} Each p is against the best, and allows for "
            "the number of models. Epoch 0 is the start, before any gradient step."
        )

    def score_of(self, outcome: Outcome) -> Score:
        if outcome.spec in self._scores:
            return self._scores[outcome.spec]
        model = load_model(folder_of(Path(self.options.out or ""), outcome.spec, outcome.seed))
        test = self.inputs[outcome.spec].with_cache(None).split("test")
        return self.task.evaluate(model, test)[1]

    def _outcome(self, spec: str, fitter: ClosedForm) -> Outcome:
        """Make one run, unless the folder holds it."""
        options, inputs, seed = self.options, self.inputs[spec], fitter.seed
        is_random = not (options.pretrained or options.weights or self.builder.saved)
        if is_random and self.recipe.trains_backbone:  # Each seed then draws its own backbone.
            inputs = inputs.with_cache(None)
        inputs = replace(inputs, views=replace(inputs.views, seed=seed))
        model = self.builder.build(spec, self.task, seed, like=inputs)
        recipe = resolve_recipe(replace(options, cache=None), DEFAULT_RECIPE, model, self.task)
        identity = self._identity(model, inputs, recipe)
        folder = None if options.out is None else folder_of(Path(options.out), spec, seed)
        earlier = read_outcome(folder, identity, options.overwrite) if folder else None
        if not (outcome := earlier and replace(earlier, spec=spec)):
            if folder:
                check_replaceable(folder / RECIPE)
            paths = [path for path, _ in calibratable(model)]
            run = Run(model, inputs, recipe, fitter._replace(only=paths))
            model, outcome = self._train(run, spec, identity)
            if folder:
                model.save_pretrained(folder)
                recipe.save(folder)
                outcome.save(folder)  # Last, since it marks the run as done.
        value = shown(outcome.figures[outcome.measure], outcome.sign)
        source = ", from an earlier call" if earlier else ""
        log.info("%s, seed %d: %s at epoch %d%s", spec, seed, value, outcome.epoch, source)
        return outcome

    def _train(self, run: Run, spec: str, identity: dict[str, Any]) -> tuple[Model, Outcome]:
        began, model, recipe, stored = time.perf_counter(), run.model, run.recipe, run.inputs
        model.freeze_backbone(not recipe.trains_backbone, last_blocks=recipe.unfreeze or None)
        parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
        if not recipe.trains_backbone:
            stored.split("train", "val").keep(recipe.augment.views or 1)
            stored.split("test").keep()
        run.start(self._one_sided.get(network_of(spec)))
        if network_of(spec) not in self._one_sided and (framing := run.describe_framing()):
            log.info("%s", framing)
        if recipe.trains_backbone or not recipe.augment.views:  # Only the start can be stored.
            run.inputs = run.inputs.with_cache(None)
        validated = [score.value for score in run.epochs() if score]
        model = run.finish()
        _, test = self.task.evaluate(model, run.inputs.split("test"))
        seconds = time.perf_counter() - began
        if run.fitter.seed == self.options.seed:
            self._scores[spec] = test
        losses = [epoch["loss"] for epoch in run.history]
        costs = {"width": descriptor_width(model), "parameters": parameters, "seconds": seconds}
        return model.cpu(), Outcome(
            spec=spec,
            seed=run.fitter.seed,
            epoch=run.kept.epoch or 0,
            measure=test.measure,
            sign=test.sign,
            figures=test.figures | ({} if test.confused is None else {"confused": test.confused}),
            merits=test.merits.tolist(),
            groups=test.groups.tolist(),
            notes=test.notes,
            costs=costs | self.meter.cost(model, stored).record(),
            curves={"loss": losses, f"validation_{test.measure}": validated},
            one_sided=run.one_sided,
            identity=identity,
        )

    def _identity(self, model: Model, inputs: Inputs, recipe: Recipe) -> dict[str, Any]:
        """Return all that a run depends on but its seed, in values that hold no path."""
        options, dtype = self.options, inputs.runtime.dtype or "float32"
        rows = [(e.digest, e.label, e.split, e.role, e.box, e.position) for e in inputs.examples]
        weights = [
            float(p.detach().double().sum()) for _, b in model.backbones() for p in b.parameters()
        ]
        tables = tree_map_only((Tensor, ndarray), lambda x: x.tolist(), self.builder.resources)
        return {
            "spec": shareable_spec(model.config.resolved_spec),
            "code": code_digest(model),
            "recipe": recipe.to_dict(),
            "data": digest(repr(rows).encode(errors="backslashreplace"))[:12],
            "task": [self.task.name, options.balance, options.tolerance, options.radius],
            "preprocessing": [model.config.preprocessing, options.frames, options.groups],
            "backbone weights": f"{sum(weights):.5g}",
            "class embeddings": digest(repr(tables).encode())[:12],
            "precision": str(dtype).removeprefix("torch."),
        }
