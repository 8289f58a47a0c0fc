"""Choose among specs and the heads of bare backbones, on training examples alone."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example, label_indices
from ..data.features import stored_features
from ..models.calibration import check_resources
from ..models.model import Model
from ..runtime import Runtime
from ..spec.parser import parse
from ..tasks.task import Task
from .candidates import (
    Candidate,
    LeftOut,
    descriptor_width,
    model_cost,
    needs_training,
    searched_features,
)
from .feeding import Feed
from .frozen import FrozenOptions, is_bare_backbone
from .judging import ClassJudge, Judge, Verdict, judge_on_sample
from .search import FINAL_PHOTOS, Search
from .start import HeldOut, feed_for, fit_blocks

log = logging.getLogger("fgblocks")


class Chooser(ExitStack):
    """Keeps the backbones' features until it is closed. It looks at `rows` of `examples` only."""

    def __init__(
        self,
        task: Task | None,
        examples: Sequence[Example],
        rows: Sequence[int],
        class_names: list[str],
        resources: Mapping[str, Any],
        options: FrozenOptions,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        self.task, self.examples, self.rows, self.class_names = task, examples, rows, class_names
        self.resources, self.options, self.runtime = resources, options, runtime
        self.left_out = LeftOut()
        self.candidates: list[Candidate] = []  # best first
        self.screened: list[Candidate] = []

    def choose(self, specs: Sequence[str]) -> tuple[Model, Feed]:
        """The winner, yet to be fitted, and what feeds it."""
        # Everything is built first, so that a misspelt name fails before the work.
        with self.runtime.first_process_first():
            built = {spec: self._prepare(spec) for spec in specs}
        model, feed = built[specs[0]]
        if len(specs) == 1 and model:
            if needs_training(model):
                raise ValueError(
                    f"{model.spec!r} needs gradient training, which fit does not do. "
                    f'Run: fgblocks train "{model.spec}" with the same --data and --out'
                )
            return model, feed
        feeds: dict[str, Feed] = {}
        for spec, (model, feed) in built.items():
            found = self._judge_spec(model, feed) if model else self._search(spec, feed)
            feeds |= {candidate.spec: feed for candidate in found}
            self.candidates += found
        if not self.candidates:
            causes = [f"{spec}: {cause}" for spec, cause in self.left_out.failed.items()]
            causes += [f"{spec} needs fgblocks train" for spec in self.left_out.needs_training]
            raise ValueError(f"no candidate could be fitted. {causes[0]}")
        self.candidates.sort(key=lambda candidate: candidate.verdict.loss)
        best = self.candidates[0]
        close = [c for c in self.candidates if c.verdict.is_within_noise_of(best.verdict)]
        winner = min(close, key=lambda candidate: candidate.cost.parameters)
        if winner is not best:
            log.info("The best is within noise of a smaller model, so that one is taken.")
        return self._build(winner.spec), feeds[winner.spec]

    def fit(
        self, model: Model, feed: Feed, rows: Sequence[int], *, mirror: bool = True
    ) -> HeldOut | None:
        return fit_blocks(
            model,
            feed,
            rows,
            seed=self.options.seed,
            resources=self.resources,
            supervised=bool(self.class_names),
            mirror=mirror,
        )

    def ranking(self, winner: Model, feed: Feed, held_out: HeldOut | None) -> list[dict[str, Any]]:
        """The candidates' records. A lone classifier is ranked by its own held-out scores."""
        if self.candidates:
            return [candidate.record(self._judge.measure) for candidate in self.candidates]
        if held_out is None:
            return []
        return [self._candidate(winner, feed, self._of_scores(held_out)).record(ClassJudge.measure)]

    def details(self) -> dict[str, Any]:
        judge = self._judge if self.candidates else ClassJudge
        screened = sorted(self.screened, key=lambda candidate: candidate.verdict.loss)
        return {
            "measure": judge.measure,
            "method": judge.method,
            "screened": [candidate.record(judge.measure) for candidate in screened],
            "failed": [{"spec": spec, "error": why} for spec, why in self.left_out.failed.items()],
            "needs_training": self.left_out.needs_training,
        }

    @cached_property
    def _judge(self) -> Judge:
        assert self.task is not None
        return judge_on_sample(self.task, self.examples, self.rows, FINAL_PHOTOS, self.options.seed)

    def _build(self, spec: str) -> Model:
        classifies = self.task and self.task.needs_scores
        model = self.options.build(spec, self.class_names if classifies else None)
        check_resources(model, self.resources)
        return model

    def _prepare(self, spec: str) -> tuple[Model | None, Feed]:
        options, cache = self.options, self.options.cache_folder
        if not is_bare_backbone(spec):
            model = self._build(spec)
            views = options.views(self.examples, model, self.class_names)
            return model, self.enter_context(feed_for(model, views, self.runtime, cache))
        extractor = options.extractor(spec, searched_features)
        views = options.views(self.examples, extractor.model, self.class_names)
        features = self.enter_context(stored_features(extractor, views, self.runtime, cache))
        return None, Feed(views, self.runtime, features)

    def _search(self, backbone: str, feed: Feed) -> list[Candidate]:
        assert self.task and feed.features
        term, seed = parse(backbone)[0], self.options.seed
        search = Search(term, feed.features, self.task, self.rows, self.left_out, seed)
        found = search.run(self._judge)
        self.screened += search.screened
        return found

    def _judge_spec(self, model: Model, feed: Feed) -> list[Candidate]:
        judge = self._judge
        if needs_training(model):
            self.left_out.needs_training.append(model.spec)
            return []
        log.info("Trying %s, with %d examples.", model.spec, len(judge.rows))

        def similarity(fitted: Tensor, queries: Tensor, searched: Tensor) -> Tensor:
            self.fit(model, feed, [judge.rows[i] for i in (fitted if len(fitted) else searched)])
            vectors = feed.outputs(feed.runnable(model), judge.rows).values
            return -torch.cdist(vectors[queries], vectors[searched])

        with self.left_out.noting_failure(model.spec):
            if feed.features:  # Kept, since they are read again.
                feed.batches(feed.runnable(model), [(row, 0) for row in judge.rows])
            if not isinstance(judge, ClassJudge):
                verdict = judge.of_similarity(similarity)
            elif held_out := self.fit(model, feed, judge.rows, mirror=False):
                verdict = self._of_scores(held_out)
            else:
                raise ValueError("its last step gives no held-out scores to rank it by")
            return [self._candidate(model, feed, verdict)]
        return []

    def _of_scores(self, held_out: HeldOut) -> Verdict:
        index = label_indices(self.class_names)
        labels = torch.tensor([index[self.examples[row].label] for row in held_out.rows])
        return ClassJudge.of_scores(held_out.scores, labels)

    def _candidate(self, model: Model, feed: Feed, verdict: Verdict) -> Candidate:
        cost = model_cost(model, feed.first_batch(self.rows), self.runtime)
        return Candidate(model.spec, descriptor_width(model), cost, verdict)
