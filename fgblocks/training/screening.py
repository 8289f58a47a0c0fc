"""Find the best head for one frozen backbone, with no gradient step.

The pools are screened on a small sample. The best few go on to the whole sample, alone and in
pairs, and for descriptors the task's whitenings are tried after the best three of those.

A head is left out if it gives over 40,000 values, if it passes the user's limits, or if this
machine lacks the room to fit it on all the examples.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod

import torch
from torch import Tensor

from ..data.examples import count
from ..data.inputs import Inputs
from ..models.build import build_head
from ..models.builder import NoClassesError
from ..models.calibration import calibrate
from ..models.extractor import OWN_MAP, Feature
from ..models.model import Model
from ..ops.numerics import l2_normalize
from ..ops.slices import gram_matrix
from ..spec.parser import Term, parse, unparse
from ..spec.registry import searched_pools
from ..tasks.matching import Matching
from ..tasks.score import Score
from .candidates import (
    Branch,
    Candidate,
    LeftOut,
    Limits,
    needs_training,
    pair_spec,
    searched_features,
)
from .closed_form import ClosedForm
from .costs import Cost, Meter, cost_of
from .framing import small_sample
from .streaming import shortage

log = logging.getLogger("fgblocks")

CALIBRATED_DESCRIPTORS = 10_000
WIDEST = 40_000
CHEAP, AFFORDABLE, ALWAYS_AFFORDABLE = 0.03, 0.15, 5e8
PROMISING, STAGES_FOR_SETS = 3, 2
FAR_BEHIND = 1.5  # times the least loss
FINALISTS, FINALISTS_OF_A_FEATURE, PAIRED, WHITENED = 6, 2, 2, 3


@dataclass
class HeadSearch:
    """Builds, measures and cross-validates heads for one backbone."""

    backbone: Term
    inputs: Inputs  # a sample
    total: int  # the examples that the winner will be fitted on
    fitter: ClosedForm
    limits: Limits
    left_out: LeftOut

    def __post_init__(self) -> None:
        assert self.inputs.cache
        self.extractor, self.task = self.inputs.cache.extractor, self.fitter.task
        self.meter = Meter()
        self.over = "each" if self.inputs.views.multi_image else ""
        self.heads: dict[Branch, Model] = {}
        self.costs: dict[Branch, Cost] = {}  # of the head alone
        self.leaks: dict[Branch, bool] = {}  # whether a calibrated pool has learned from the labels
        self.units: dict[Branch, Tensor] = {}  # the kept heads' centred vectors of unit length
        self.grams: dict[Branch, Tensor] = {}
        self.screened: list[Candidate] = []  # best first

        offered = [OWN_MAP, *searched_features(self.extractor.step.module.stages)]
        costs = self.meter.of_features(self.inputs)
        causes = {f: self.limits.broken_by(0, costs[f]) for f in offered if f in costs}
        self.features = [feature for feature, cause in causes.items() if not cause]  # deepest first
        if not self.features:
            cause = causes[min(causes, key=costs.__getitem__)]
            self.left_out.failed[unparse((self.backbone,))] = f"even when cut short, {cause}"

    @property
    def plain(self) -> Branch:
        """Plain averaging of the last stage that the limits allow."""
        return Branch(self.features[0], "avg", self.over)

    def spec(self, branch: Branch) -> str:
        return branch.spec(self.backbone) + ("+unit" if isinstance(self.task, Matching) else "")

    def run(self) -> list[Candidate]:
        """Return the finalists, best first. Plain averaging is among them, to show the gain."""
        inputs, task, plain = self.inputs, self.task, self.plain
        small = small_sample(task, inputs, self.fitter.seed)
        small = small if task.measurable(small.examples).any() else inputs
        log.info("Trying pools on %s, with %s.", self.backbone.name, count(small.examples))
        inputs.keep()
        self._screen(small)

        best = _finalists(self.screened)
        log.info("Trying the best %d, and pairs, with %s.", len(best), count(inputs.examples))
        extra = [plain] if plain not in best and self._can_try(plain) else []
        singles = self._try([*best, *extra], inputs, keep=True)
        order = [one.branches[0] for one in singles]
        found = _ranked(
            singles + self._pairs([b for b in order if b in best and not self.leaks[b]])
        )
        if isinstance(task, Matching):
            leaders = [one for one in _one_of_each(found) if not self.leaks[one.branches[0]]]
            found += [one for each in leaders[:WHITENED] for one in self._whitened(task, each)]
        return _ranked(found)

    def _screen(self, sample: Inputs) -> None:
        """Try the installed pools, and drop the losing ones early.

        Every pool that takes under 3% of the backbone's operations is tried on the last three
        stages. For sets and clips, `gem` first narrows those to two. A dearer pool is tried on the
        best stage where it takes under 15% or half a GFLOP, or else on the stage where it is
        cheapest. It goes on to the next best only if it is among the best three.
        """
        over, whole = self.over, self.meter.of_features(self.inputs)[OWN_MAP].operations
        maps = [feature for feature in self.features if len(self.extractor.shapes[feature]) == 3]

        def attempt(branches: list[Branch]) -> list[Feature]:
            """Try those that are new, and return the stages, best first."""
            new = [b for b in branches if b not in self.leaks and self._can_try(b)]
            self.screened = _ranked(self.screened + self._try(new, sample))
            order = dict.fromkeys([*(one.branches[0].feature for one in self.screened), *maps])
            return [feature for feature in order if feature in maps]

        # A vector needs no pool, unless there is one for each member of a set.
        firsts = [
            Branch(f, "gem" if f in maps else "avg" if over else "", over) for f in self.features
        ]
        stages = attempt(firsts)[: STAGES_FOR_SETS if over else None]
        pools = [
            p for p in searched_pools(bool(over)) if self._is_frozen(Branch(stages[0], p, over))
        ]
        overs = [over, "changes"] if sample.examples[0].is_clip else [over]
        branches = [Branch(f, p, o) for p, o, f in product(pools, overs, stages)]
        operations = {b: self.costs[b].operations for b in branches if self._can_try(b)}
        stages = attempt([branch for branch in operations if operations[branch] < CHEAP * whole])
        for pool, way in product(pools, overs):
            own = [b for f in stages if (b := Branch(f, pool, way)) in operations]
            affordable = [
                b for b in own if operations[b] < max(AFFORDABLE * whole, ALWAYS_AFFORDABLE)
            ]
            for branch in affordable[:2] or sorted(own, key=operations.__getitem__)[:1]:
                attempt([branch])
                if all(one.branches != (branch,) for one in self.screened[:PROMISING]):
                    break

    def _pairs(self, order: list[Branch]) -> list[Candidate]:
        """Try the best two branches with each of the others, at an equal share and a larger one.

        A pair's Gram matrix is the weighted sum of its branches', so it costs no pass.
        """

        def joined(pair: Candidate, share: float) -> Candidate:
            (first, second), shares = pair.branches, (share, round(1 - share, 6))
            gram = self.grams[first] * shares[0] + self.grams[second] * shares[1]
            score = self.task.cross_validate_gram(gram, self.inputs.examples)
            spec = pair_spec(self.backbone, pair.branches, shares)
            return replace(pair, spec=spec, score=score, shares=shares)

        pairs = [(a, b) for i, a in enumerate(order[:PAIRED]) for b in order[i + 1 :]]
        allowed = filter(self._is_allowed, (self._candidate("", *pair) for pair in pairs))
        tried = _ranked([joined(pair, share) for pair in allowed for share in (0.5, 0.8)])
        # Now and then, the branch that is weaker alone should lead.
        return tried + [joined(pair, 0.2) for pair in _one_of_each(tried)[:PAIRED]]

    def _whitened(self, task: Matching, plain: Candidate) -> Iterator[Candidate]:
        """Try each of the task's whitenings after a candidate, fitted anew in each fold."""
        inputs, parts = self.inputs, zip(plain.branches, plain.shares, strict=True)
        vectors = torch.cat([self.units[branch] * share**0.5 for branch, share in parts], 1)

        def refit(index: int, fitted: list[int], rows: list[int]) -> Tensor:
            if not fitted:
                raise ValueError("it takes four classes to judge a whitening")
            head = build_head(task.whitenings(plain.width, len(fitted))[index], (plain.width,))
            batch = {"input": vectors[fitted], **inputs.batch_targets(fitted)}
            calibrate(head, [batch], seed=self.fitter.seed, supervised=task.supervised)
            return head(vectors[rows])

        for index, block in enumerate(task.whitenings(plain.width, self.total)):
            width = int(parse(block)[0].options["dim"])
            cost = plain.cost.plus(self.meter.of_linear(plain.width, width, inputs.runtime))
            whitened = replace(plain, spec=f"{plain.spec}+{block}", width=width, cost=cost)
            with self.left_out.noting_failure(whitened.spec):
                if self._is_allowed(whitened):
                    score = task.cross_validate(partial(refit, index), inputs.examples)
                    yield replace(whitened, score=score)

    def _is_frozen(self, branch: Branch) -> bool:
        """Return False, and note it, for a pool that needs gradient training."""
        try:
            if not needs_training(self.extractor.build_head(branch.spec(self.backbone))):
                return True
        except NoClassesError:  # It gives scores of its own, as a tree does.
            if not (self.task.supervised and self.task.class_names):
                return False
        except Exception:  # Its trials will name the fault, and another stage may suit it.
            return True
        self.left_out.needs_training.append(branch.spec(self.backbone))
        return False

    def _can_try(self, branch: Branch) -> bool:
        """Build and measure a head, and return whether it is allowed."""
        with self.left_out.noting_failure(spec := branch.spec(self.backbone)):
            if branch not in self.costs:
                self.inputs.runtime.seed(self.fitter.seed)
                head = self.extractor.build_head(spec)
                if (width := head.output_shape[0]) > WIDEST:
                    self.left_out.too_large[spec] = (
                        f"its {width:,} values are too many for the search"
                    )
                    return False
                self.heads[branch], self.costs[branch] = head, cost_of(head, self.inputs.runtime)
            return self._is_allowed(self._candidate(spec, branch))
        return False

    def _is_allowed(self, candidate: Candidate) -> bool:
        runtime, outputs = self.inputs.runtime, len(self.task.class_names or ())
        lack = runtime.gather([shortage(self.total, candidate.width, outputs, runtime)])[0]
        cause = self.limits.broken_by(candidate.width, candidate.cost) or lack
        if cause and len(candidate.branches) == 1:
            self.left_out.too_large[candidate.spec] = cause
        return not cause and candidate.width <= WIDEST

    def _candidate(self, spec: str, *branches: Branch, score: Score | None = None) -> Candidate:
        heads = [self.heads[branch] for branch in branches]
        width, outputs = sum(h.output_shape[0] for h in heads), len(self.task.class_names or ())
        cost = self.meter.of_backbones(heads, self.inputs).plus(
            *(self.costs[branch] for branch in branches),
            self.meter.of_linear(width, outputs, self.inputs.runtime),
        )
        return Candidate(spec, width, cost, score, branches)

    def _try(self, branches: list[Branch], inputs: Inputs, keep: bool = False) -> list[Candidate]:
        """Rank the branches. With `keep`, their Gram matrices are kept for the pairs."""
        tried = []
        for branch in inputs.runtime.progress(branches, len(branches), "Trying heads"):
            with self.left_out.noting_failure(branch.spec(self.backbone)):
                score = self._cross_validate(branch, inputs, keep)
                tried.append(self._candidate(self.spec(branch), branch, score=score))
        return _ranked(tried)

    def _cross_validate(self, branch: Branch, inputs: Inputs, keep: bool) -> Score | None:
        if branch not in self.leaks:
            each = prod(self.extractor.shapes[branch.feature][1:]) * inputs.views.length(
                inputs.rows[0]
            )
            few = range(0, len(inputs), max(1, len(inputs) * each // CALIBRATED_DESCRIPTORS))
            self.leaks[branch] = self.fitter.fit_steps(self.heads[branch], inputs.take(few)).leaks
        if self.leaks[branch]:  # It must be calibrated anew in each fold.
            whole = self.extractor.build_head(self.spec(branch), self.task.class_names)
            return self.fitter.cross_validate(whole, inputs)
        vectors = inputs.outputs(self.heads[branch]).values
        if not vectors.sum().isfinite():
            raise ValueError("it gives values that are not finite")
        units = l2_normalize(vectors.sub_(self.task.centre(vectors, inputs.examples)))
        gram = gram_matrix(units, units.new_zeros(units.shape[1]))
        if keep:
            self.grams[branch] = gram
            if isinstance(self.task, Matching):
                self.units[branch] = units
        return self.task.cross_validate_gram(gram, inputs.examples)


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Sort by loss. Of two that tie, the shorter spec comes first."""
    return sorted(candidates, key=lambda one: (round(one.loss, 6), len(one.spec)))


def _one_of_each(candidates: list[Candidate]) -> list[Candidate]:
    """Keep, of ranked candidates, the first with each set of branches."""
    return _ranked(list({one.branches: one for one in reversed(candidates)}.values()))


def _finalists(screened: list[Candidate]) -> list[Branch]:
    """Choose the best three, and up to three more that are not far behind.

    At most two read one feature, and none repeats another, as a ResNet's `pooled` does `avg`.
    """
    chosen: list[Candidate] = []
    for one in screened:
        source = replace(one.branches[0], pool="")
        of_its_source = sum(replace(c.branches[0], pool="") == source for c in chosen)
        if of_its_source < FINALISTS_OF_A_FEATURE and not any(_are_alike(c, one) for c in chosen):
            chosen.append(one)
    close = [one for one in chosen[PAIRED + 1 :] if one.loss < FAR_BEHIND * chosen[0].loss]
    return [one.branches[0] for one in [*chosen[: PAIRED + 1], *close][:FINALISTS]]


def _are_alike(a: Candidate, b: Candidate) -> bool:
    """Whether they are variants of one pool on one feature, or give the same losses."""
    blocks = {replace(c.branches[0], pool=c.branches[0].pool.partition("(")[0]) for c in (a, b)}
    if len(blocks) == 1 or not (a.score and b.score and a.width == b.width):
        return len(blocks) == 1
    return float((a.score.losses - b.score.losses).abs().mean()) <= 1e-3 + 0.01 * a.loss
