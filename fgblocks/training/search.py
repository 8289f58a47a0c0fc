"""Find the best head for one frozen backbone, with no gradient step.

Every pool is screened on a small sample. The best few go on to a larger one, where pairs of them
and, for descriptors, whitening are tried too. A pair's Gram matrix is the weighted sum of its
branches', so it costs no further pass.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import psutil
import torch
from torch import Tensor

from ..data.features import Features
from ..models.builder import NoClassesError
from ..models.calibration import calibrate
from ..models.extractor import OWN_MAP, features_of
from ..models.model import Model
from ..ops.discriminant import rows_to_fit
from ..ops.numerics import l2_normalize
from ..spec.parser import Term
from ..tasks.task import Task
from .candidates import (
    Branch,
    Candidate,
    Cost,
    LeftOut,
    core_name,
    feature_costs,
    installed_pools,
    needs_training,
    pair_spec,
    size_of,
)
from .feeding import Feed
from .judging import Judge, MatchJudge, judge_on_sample
from .start import memory_needed
from .whitenings import whitened

log = logging.getLogger("fgblocks")

SCREENED_PHOTOS, FINAL_PHOTOS = 400, 2000
CALIBRATED_DESCRIPTORS = 10_000
WIDEST = 40_000
FULLY_TRIED_STAGES = 2
FINALISTS, FINALISTS_OF_A_FEATURE, PAIRED = 6, 2, 2
WHITENED = 3


@dataclass(frozen=True)
class Trial:
    """A branch, or a pair of them, as tried on a judge's rows."""

    candidate: Candidate
    branches: tuple[Branch, ...]
    shares: tuple[float, ...] = (1.0,)


class Search:
    """`rows` are all that the winner will be fitted on, and the only ones that it looks at."""

    def __init__(
        self,
        backbone: Term,
        features: Features,
        task: Task,
        rows: Sequence[int],
        left_out: LeftOut,
        seed: int,
    ) -> None:
        self.backbone, self.features, self.task, self.rows = backbone, features, task, rows
        self.left_out, self.seed = left_out, seed
        self.feed = Feed(features.views, features.runtime, features)
        examples = features.views.examples
        self.classes = len({examples[row].label for row in rows}) if task.needs_scores else 0
        self.screened: list[Candidate] = []
        self._heads: dict[Branch, Model] = {}
        self._milliseconds: dict[Branch, float] = {}
        self._units: dict[Branch, Tensor] = {}  # centred, of unit length, for the current judge
        self._grams: dict[Branch, Tensor] = {}

    def run(self, judge: Judge) -> list[Candidate]:
        """The finalists, by the verdict of `judge`."""
        views, runtime = self.features.views, self.features.runtime
        small = judge_on_sample(self.task, views.examples, self.rows, SCREENED_PHOTOS, self.seed)
        every = list(self.features.extractor.shapes)
        self.features.check_room([(row, 0) for row in {*small.rows, *judge.rows}], every)
        log.info("Trying every pool on %s, with %d photos.", self.backbone.name, len(small.rows))
        self.features.keep([(row, 0) for row in small.rows], every, "Running the backbone")
        batch = self.feed.first_batch(small.rows)
        self._costs = feature_costs(self.features.extractor, batch, runtime)
        screened = self._screen(small)
        self.screened = [trial.candidate for trial in screened]

        branches = _finalists(screened)
        self._heads = {branch: self._heads[branch] for branch in branches}
        log.info("Trying the best %d, and pairs, with %d photos.", len(branches), len(judge.rows))
        read = [feature for head in self._heads.values() for feature in features_of(head)]
        self.features.keep([(row, 0) for row in judge.rows], read, "Running the backbone")
        singles = self._try_all(branches, judge, keep=True)
        trials = _ranked(singles + self._pairs(singles, judge))
        candidates = [trial.candidate for trial in trials]
        if isinstance(judge, MatchJudge):
            for trial in _one_of_each(trials)[:WHITENED]:
                parts = zip(trial.branches, trial.shares, strict=True)
                vectors = torch.cat([self._units[b] * share**0.5 for b, share in parts], 1)
                count = len(self.rows)
                candidates += whitened(trial.candidate, vectors, judge, count, self.left_out)
        return candidates

    def _screen(self, judge: Judge) -> list[Trial]:
        """One cheap pool ranks the stages, and the others are tried on the better ones."""
        shapes, first = self.features.extractor.shapes, core_name("gem")
        maps = [feature for feature, shape in shapes.items() if len(shape) == 3]
        trials = self._try_all([Branch(feature, first) for feature in maps], judge)
        stages = [trial.branches[0].feature for trial in trials][:FULLY_TRIED_STAGES] or [OWN_MAP]
        pools = [pool for pool in installed_pools(self.left_out) if pool != first]
        pools = [pool for pool in pools if self._can_try(Branch(stages[0], pool))]
        log.info("The pools are %s.", ", ".join([first, *pools]))
        branches = [Branch(feature) for feature in shapes if feature not in maps]
        branches += [Branch(feature, pool) for pool, feature in product(pools, stages)]
        return _ranked(trials + self._try_all(branches, judge))

    def _try_all(self, branches: list[Branch], judge: Judge, keep: bool = False) -> list[Trial]:
        trials = []
        for branch in self.features.runtime.progress(branches, len(branches), "Trying heads"):
            with self.left_out.noting_failure(branch.spec(self.backbone)):
                if branch not in self._heads:
                    self._heads[branch] = self._calibrated_head(branch, judge)
                trials.append(self._try(branch, judge, keep))
        return _ranked(trials)

    def _can_try(self, branch: Branch) -> bool:
        """False, and noted, for a pool that needs gradient training."""
        try:
            if not needs_training(self.features.extractor.build_head(branch.head())):
                return True
        except NoClassesError:  # It gives scores of its own, as a tree does.
            if not self.classes:
                return False
        except Exception:  # Its trials will name the fault, and another stage may suit it.
            return True
        self.left_out.needs_training.append(branch.spec(self.backbone))
        return False

    def _calibrated_head(self, branch: Branch, judge: Judge) -> Model:
        torch.manual_seed(self.seed)
        extractor = self.features.extractor
        head = extractor.build_head(branch.head())
        if not self._fits(width := head.output_shape[0]):
            raise ValueError(f"its {width:,} values are too many for the search")
        positions = prod(extractor.shapes[branch.feature][1:])
        sample = judge.rows[:: max(1, len(judge.rows) * positions // CALIBRATED_DESCRIPTORS)]
        batches = self.feed.batches(head, [(row, 0) for row in sample])
        calibrate(self.features.runtime.place(head), batches, seed=self.seed)
        return head

    def _try(self, branch: Branch, judge: Judge, keep: bool) -> Trial:
        start = time.perf_counter()
        vectors = self.feed.outputs(self._heads[branch], judge.rows).values
        self._milliseconds[branch] = 1000 * (time.perf_counter() - start) / len(vectors)
        if not vectors.isfinite().all():
            raise ValueError("it gives values that are not finite")
        units = l2_normalize(vectors.sub_(vectors.mean(0)))
        gram = units @ units.T
        if keep:
            self._units[branch], self._grams[branch] = units, gram
        spec = branch.spec(self.backbone) + ("" if self.classes else f"+{core_name('unit')}")
        return Trial(self._candidate(spec, [branch], judge, gram), (branch,))

    def _pairs(self, singles: list[Trial], judge: Judge) -> list[Trial]:
        """The best with each of the others, at an equal share and at a larger one."""
        order = [trial.branches[0] for trial in singles]
        pairs = [(a, b) for i, a in enumerate(order[:PAIRED]) for b in order[i + 1 :]]
        pairs = [pair for pair in pairs if self._fits(sum(self._units[b].shape[1] for b in pair))]
        trials = _ranked([self._pair(pair, share, judge) for pair in pairs for share in (0.5, 0.8)])
        # Now and then, the branch that is weaker alone should lead.
        best = _one_of_each(trials)[:PAIRED]
        return trials + [self._pair(trial.branches, 0.2, judge) for trial in best]

    def _pair(self, branches: tuple[Branch, ...], share: float, judge: Judge) -> Trial:
        shares = (share, round(1 - share, 6))
        gram = self._grams[branches[0]] * shares[0] + self._grams[branches[1]] * shares[1]
        spec = pair_spec(self.backbone, branches, shares)
        return Trial(self._candidate(spec, branches, judge, gram), branches, shares)

    def _candidate(
        self, spec: str, branches: Sequence[Branch], judge: Judge, gram: Tensor
    ) -> Candidate:
        width = sum(self._heads[branch].output_shape[0] for branch in branches)
        deepest = max(self._costs[f] for b in branches for f in features_of(self._heads[b]))
        heads = sum(size_of(self._heads[branch]) for branch in branches)
        cost = Cost(
            deepest.parameters + heads + width * (self.classes + 1),
            deepest.milliseconds + sum(self._milliseconds[branch] for branch in branches),
        )
        return Candidate(spec, width, cost, judge.of_gram(gram))

    def _fits(self, width: int) -> bool:
        """Whether a final fit of this width can take all the rows."""
        count = len(self.rows)
        in_memory = memory_needed(count, width) < psutil.virtual_memory().total / 2
        return width <= WIDEST and count <= rows_to_fit(width) and in_memory


def _ranked(trials: list[Trial]) -> list[Trial]:
    """Of two that tie, such as `netvlad` and `actionvlad`, the shorter spec comes first."""
    return sorted(trials, key=lambda t: (round(t.candidate.verdict.loss, 6), len(t.candidate.spec)))


def _one_of_each(trials: list[Trial]) -> list[Trial]:
    """Of ranked trials, the first of each set of branches."""
    return _ranked(list({trial.branches: trial for trial in reversed(trials)}.values()))


def _finalists(screened: list[Trial]) -> list[Branch]:
    """The best of each feature, without repeats such as `avg` and a ResNet's `pooled`."""
    chosen: list[Trial] = []
    for trial in screened:
        of_its_feature = sum(c.branches[0].feature == trial.branches[0].feature for c in chosen)
        repeats = any(_are_alike(c.candidate, trial.candidate) for c in chosen)
        if of_its_feature < FINALISTS_OF_A_FEATURE and not repeats:
            chosen.append(trial)
    return [trial.branches[0] for trial in chosen[:FINALISTS]]


def _are_alike(a: Candidate, b: Candidate) -> bool:
    same_losses = torch.allclose(a.verdict.losses, b.verdict.losses, atol=1e-3, equal_nan=True)
    return a.width == b.width and same_losses
