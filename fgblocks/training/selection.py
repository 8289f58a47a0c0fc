"""Choose among specs and the heads of bare backbones. It is handed training examples alone."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..data.examples import count
from ..data.inputs import Inputs
from ..models.model import Model
from ..options import scripts
from ..spec.parser import parse
from .candidates import Candidate, LeftOut, Limits, descriptor_width, needs_training
from .closed_form import ClosedForm
from .costs import Cost, Meter
from .screening import HeadSearch

log = logging.getLogger("fgblocks")

MOST_COMPARED = 2000
ALTERNATIVES = 3


@dataclass
class Selection:
    spec: str  # the winner
    source: str  # the spec or the bare backbone that it came from
    candidates: list[Candidate] = field(default_factory=list)  # best first
    screened: list[Candidate] = field(default_factory=list)
    left_out: LeftOut = field(default_factory=LeftOut)
    baseline: str | None = None  # plain averaging on the winner's backbone
    sources: dict[str, str] = field(default_factory=dict)  # of each candidate

    def shortlist(self) -> dict[str, str]:
        """Return the specs to show, with their marks.

        They are the winner, the least loss, the best lone pools, the best of each backbone or
        spec that was named, and plain averaging.
        """
        kinds = {one.spec: frozenset(one.branches) or one.spec for one in self.candidates}
        marks = {self.spec: "winner"}
        for one in self.candidates:
            is_new = len(one.branches) < 2 and kinds[one.spec] not in map(kinds.get, marks)
            has_room = len(marks) <= ALTERNATIVES and (is_new or one is self.candidates[0])
            if has_room or self.sources.get(one.spec) not in map(self.sources.get, marks):
                marks.setdefault(one.spec, "")
        if self.baseline in kinds and self.baseline != self.spec:
            marks[self.baseline] = "plain"
        return marks


def select(
    inputs: Mapping[str, Inputs], models: Mapping[str, Model], fitter: ClosedForm, limits: Limits
) -> Selection:
    """Cross-validate every spec of `inputs`. Those that have no model are bare backbones.

    All are compared on the same sample, of at most 2,000 examples, by their out-of-fold loss. That
    is less noisy than top-1.
    """
    (first, whole), *others = inputs.items()
    if not others and first in models:
        _check_alone(models[first], whole, limits)
        return Selection(first, first)
    rows, left_out = fitter.task.sample(whole.examples, MOST_COMPARED, fitter.seed), LeftOut()
    # All get the same groups, and so the same folds.
    examples = whole.take(rows).grouped().examples
    samples = {spec: replace(own.take(rows), examples=examples) for spec, own in inputs.items()}
    searches = {
        spec: HeadSearch(parse(spec)[0], sample, len(whole), fitter, limits, left_out)
        for spec, sample in samples.items()
        if spec not in models
    }
    baselines = {spec: own.spec(own.plain) for spec, own in searches.items() if own.features}
    samples = {spec: own for spec, own in samples.items() if spec in models or spec in baselines}
    if samples and not fitter.task.measurable(examples).any():
        default = baselines.get(first := next(iter(samples)), first)
        log.warning(
            "Nothing could be measured, since that takes two independent photos of a class. "
            "So the heads are not compared, and the default is taken: %s.",
            default,
        )
        return Selection(default, first)

    found, meter = dict[str, list[Candidate]](), Meter()
    for spec, sample in samples.items():
        if spec in searches:
            found[spec] = searches[spec].run()
        elif needs_training(model := models[spec]):
            left_out.needs_training.append(model.spec)
        else:
            with left_out.noting_failure(model.spec):
                found[spec] = [_scored(model, sample, fitter, limits, meter)]
    if not (candidates := _by_loss(found.values())):
        causes = [f"{spec}: {why}" for spec, why in (left_out.failed | left_out.too_large).items()]
        causes += [f"{spec} needs fgblocks train" for spec in left_out.needs_training]
        raise ValueError(f"no candidate could be fitted. {causes[0]}")
    winner = whole.runtime.gather([choose(candidates).spec])[0]  # Their floats may differ.
    sources = {candidate.spec: spec for spec, own in found.items() for candidate in own}
    screened, source = _by_loss(own.screened for own in searches.values()), sources[winner]
    return Selection(winner, source, candidates, screened, left_out, baselines.get(source), sources)


def choose(candidates: Sequence[Candidate]) -> Candidate:
    """Return the smallest candidate whose loss is within one standard error of the least."""
    best = min(candidates, key=lambda candidate: candidate.loss)
    ties = [
        c for c in candidates if c.score and best.score and c.score.is_within_noise_of(best.score)
    ]
    return min(ties or [best], key=lambda candidate: (candidate.cost.parameters, candidate.loss))


def _check_alone(model: Model, inputs: Inputs, limits: Limits) -> None:
    """Refuse a lone spec that cannot be fitted in closed form, or passes a limit."""
    if needs_training(model):
        flags = "--import, --data" if scripts.imported else "--data"
        raise ValueError(
            f"{model.spec!r} needs gradient training, which fit does not do. "
            f'Run: fgblocks train "{model.spec}" with the same {flags} and --out'
        )
    cost = Cost() if limits.milliseconds is None else Meter().cost(model, inputs)
    if cause := limits.broken_by(descriptor_width(model), cost):
        raise ValueError(cause)


def _scored(
    model: Model, inputs: Inputs, fitter: ClosedForm, limits: Limits, meter: Meter
) -> Candidate:
    width, cost = descriptor_width(model), meter.cost(model, inputs)
    if cause := limits.broken_by(width, cost):
        raise ValueError(cause)
    log.info("Trying %s, with %s.", model.spec, count(inputs.examples))
    if not (score := fitter.cross_validate(model, inputs)):
        raise ValueError("its last step gives no held-out scores to rank it by")
    return Candidate(model.spec, width, cost, score)


def _by_loss(lists: Iterable[list[Candidate]]) -> list[Candidate]:
    return sorted((one for own in lists for one in own), key=lambda one: one.loss)
