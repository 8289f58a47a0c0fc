"""`compare`: train several heads on frozen backbones, and score each on the test examples."""

import copy
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..data.features import Features, stored_features
from ..data.views import note_cropping
from ..models.calibration import check_resources
from ..models.extractor import Feature, features_of, features_wanted, starts_with_backbone
from ..models.model import Model
from ..spec.parser import parse, unparse
from ..tasks.score import Score
from ..tasks.task import fitting_rows
from .candidates import Cost, LeftOut, descriptor_width, model_cost
from .choosing import Chooser
from .feeding import Feed, head_runtime
from .frozen import FrozenOptions, distinct, is_bare_backbone
from .initial import check_targets, class_resources
from .loop import Optimization, Trainer
from .start import feed_for, fit_blocks

log = logging.getLogger("fgblocks")

VAL_SHARE = 0.2


@dataclass(frozen=True)
class Schedule:
    epochs: int = 6
    views: int = 2  # stored of each training example
    lr: float = 2e-3
    seeds: int = 1


@dataclass(frozen=True)
class Outcome:
    spec: str
    seed: int
    test: Score
    width: int  # of what the last block reads, or of the descriptor
    parameters: int  # trained ones
    cost: Cost  # of the whole model
    seconds: float  # without the stored features
    losses: list[float]  # by epoch, as is `validation`
    validation: list[float]
    best_epoch: int  # 0 is the start


class Comparison:
    """Making one reads the data, and `run` does the work."""

    def __init__(
        self, specs: Sequence[str], data: Path, options: FrozenOptions, schedule: Schedule
    ) -> None:
        self.specs, self.options, self.schedule = distinct(specs), options, schedule
        self.runtime = options.runtime()
        if self.runtime.processes > 1:
            raise ValueError("compare runs in one process; start it without a launcher")
        found = options.read(data, self.specs)
        self.task = options.choose_task(found)
        splits = self.task.split(found, needs_test=True, val_share=VAL_SHARE)
        self.protocol, self.names = self.task.describe(splits), splits.class_names
        log.info("%s", self.protocol)
        self.resources = class_resources(options.class_embeddings, self.names)
        self.examples = [*splits.train, *splits.val, *splits.test]
        self.train = range(len(splits.train))
        self.both = range(len(splits.train) + len(splits.val))
        self.val = self.both[len(self.train) :]
        self.test = range(len(self.both), len(self.examples))
        self.left_out = LeftOut()

    def run(self) -> Iterator[Outcome]:
        """One outcome for each seed and spec, as it finishes. A spec that fails is noted."""
        with ExitStack() as stack:
            # Every spec is refused now or never.
            models = {spec: self._build(spec) for spec in self.specs if not is_bare_backbone(spec)}
            feeds = self._feeds(models, stack)
            for spec, model in models.items():
                check_targets(model, feeds[spec].dataset, self.runtime)
            for backbone in filter(is_bare_backbone, self.specs):
                rows = fitting_rows(self.examples, self.both)
                arguments = self.names, self.resources, self.options, self.runtime
                chooser = stack.enter_context(Chooser(self.task, self.examples, rows, *arguments))
                model, feed = chooser.choose([backbone])
                log.info("For %s, the search chose %s.", backbone, model.spec)
                models[model.spec], feeds[model.spec] = model, feed
            note_cropping(self.examples, next(iter(models.values())).pretrained_cfg)
            self._store(models, feeds)
            for seed in range(self.options.seed, self.options.seed + self.schedule.seeds):
                for spec, model in models.items():
                    if spec not in self.left_out.failed:
                        with self.left_out.noting_failure(spec):
                            fresh = model if seed == self.options.seed else self._build(spec, seed)
                            outcome = self._train(fresh, feeds[spec], seed)
                    if spec not in self.left_out.failed:
                        yield outcome

    def _build(self, spec: str, seed: int | None = None) -> Model:
        model = self.options.build(spec, self.names if self.task.needs_scores else None, seed)
        check_resources(model, self.resources)
        return model

    def _feeds(self, models: dict[str, Model], stack: ExitStack) -> dict[str, Feed]:
        """Cuts and taps of one network share a pass of it."""
        options, cache = self.options, self.options.cache_folder
        feeds: dict[str, Feed] = {}
        by_network = defaultdict(list)
        for spec, model in models.items():
            if starts_with_backbone(model):
                term = parse(spec)[0]
                uncut = {key: value for key, value in term.options.items() if key != "stage"}
                by_network[unparse((replace(term, options=uncut),))].append(model)
        for network, group in by_network.items():
            if len(group) > 1:
                wanted = [f for model in group for f in features_wanted(model).values()]
                extractor = options.extractor(network, lambda _, wanted=wanted: wanted)  # type: ignore[misc]
                views = options.views(self.examples, extractor.model, self.names)
                stored = stack.enter_context(stored_features(extractor, views, self.runtime, cache))
                feed = Feed(views, self.runtime, stored)
                feeds |= {model.spec: feed for model in group if extractor.serves(model)}
        for spec in models.keys() - feeds.keys():
            views = options.views(self.examples, models[spec], self.names)
            feeds[spec] = stack.enter_context(feed_for(models[spec], views, self.runtime, cache))
        return feeds

    def _store(self, models: dict[str, Model], feeds: dict[str, Feed]) -> None:
        keys = [(row, view) for row in self.both for view in range(self.schedule.views)]
        keys += [(row, 0) for row in self.test]
        read = defaultdict[Features, list[Feature]](list)
        for spec, model in models.items():
            if features := feeds[spec].features:
                read[features] += features_of(features.extractor.head_of(model))
        for features, wanted in read.items():
            features.check_room(keys, wanted)
        for features, wanted in read.items():
            features.keep(keys, wanted, "Running the backbone")

    def _train(self, model: Model, feed: Feed, seed: int) -> Outcome:
        began, schedule = time.perf_counter(), self.schedule
        model.freeze_backbone()
        parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self._fit(model, feed, self.train, seed)
        start = peak = feed.score(self.task, model, self.val).value
        losses, validation, best_epoch, best = [], [], 0, copy.deepcopy(model.state_dict())
        epochs = schedule.epochs if parameters else 0
        for epoch, loss in enumerate(self._epochs(model, feed, self.train, epochs, seed), 1):
            losses.append(loss)
            validation.append(value := feed.score(self.task, model, self.val).value)
            peak = max(peak, value)
            # A later epoch has seen more, so it wins unless it is behind by more than chance.
            if value >= peak - self._noise(peak):
                best_epoch, best = epoch, copy.deepcopy(model.state_dict())
        # But the start gains more from the refit, so it wins unless it is behind likewise.
        if start >= peak - self._noise(peak):
            best_epoch = 0
        if best_epoch:
            model.load_state_dict(best)
            list(self._epochs(model, feed, self.both, math.ceil(best_epoch * 2 / 3), seed))
        else:
            model = self._build(model.spec, seed)
            self._fit(model, feed, self.both, seed)
        test = feed.score(self.task, model, self.test)
        seconds = time.perf_counter() - began
        cost = model_cost(model, feed.first_batch(self.test), self.runtime)
        width = descriptor_width(model)
        return Outcome(
            model.spec, seed, test, width, parameters, cost, seconds, losses, validation, best_epoch
        )

    def _fit(self, model: Model, feed: Feed, rows: Sequence[int], seed: int) -> None:
        fit_blocks(
            model,
            feed,
            fitting_rows(self.examples, rows),
            seed=seed,
            resources=self.resources,
            supervised=bool(self.names),
            mirror=self.schedule.views > 1,
        )

    def _epochs(
        self, model: Model, feed: Feed, rows: Sequence[int], epochs: int, seed: int
    ) -> Iterator[float]:
        """Train for so many epochs, and yield each one's loss."""
        if not epochs:
            return
        head, dataset, runtime = feed.runnable(model), feed.dataset, self.runtime
        if feed.features:
            dataset, runtime = feed.features.dataset(features_of(head)), head_runtime(runtime)
        rates = Optimization(self.schedule.lr, seed=seed)
        trainer = Trainer(self.task, head, dataset, rows, runtime, rates)
        trainer.begin_phase("training" if rows is self.train else "refitting", epochs)
        for epoch in range(epochs):
            yield trainer.run_epoch(epoch, lambda row, n=epoch: (row + n) % self.schedule.views)  # type: ignore[misc]

    def _noise(self, percent: float) -> float:
        """One standard error of a validation score."""
        return math.sqrt(percent * (100 - percent) / len(self.val))
