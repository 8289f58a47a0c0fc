"""Retrieval: find photos of the same class, among classes that training never saw.

With cameras, it is scored as re-identification is: a query's own identity on its own camera is
ignored, as is the identity -1, and a query that is then left with no match is not counted.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from ..data.examples import Example, Examples, numbered
from ..data.inputs import Inputs
from ..models.model import Model
from ..models.objective import Objective
from ..ops.numerics import full_precision, widen
from .matching import WIDEST_WHITENING, Matching, Search
from .recall import Relevance, queries_and_database
from .sampling import Draw, Sampler
from .task import numbers

JUNK = "-1"  # with cameras, the identity of photos that are neither right nor wrong
LARGEST_RANKING = 20_000  # photos in a database without cameras, for the full mAP
PER_CLASS = 4
Criterion = Callable[[Tensor, Tensor], Tensor]


class Retrieval(Matching):
    loss: str | Criterion = "multi-similarity"

    supervised = True
    method = "recall@1 and 1 − MAP@R on classes that no whitening was fitted on"

    def targets(self, examples: Sequence[Example]) -> Tensor:
        return numbers(self.strata(examples))

    def relevance(self, examples: Sequence[Example], brief: bool = False) -> Relevance:
        """Each class is a point of its own, as is each photo that has no label."""
        queries, database = queries_and_database(examples)
        points = torch.tensor(numbered(example.label for example in examples)).double()[:, None]
        keys = torch.tensor(numbered(map(camera_key, examples)))
        relevance = Relevance(queries, database, points, 0, keys, "of the query's class", ["map@r"])
        by_camera = any(example.camera for example in examples)
        if brief or not (by_camera or len(database) <= LARGEST_RANKING):
            return relevance
        relevance = replace(relevance, means=["map@r", "map"])
        return _across_cameras(relevance, examples) if by_camera else relevance

    def for_data(self, examples: Examples) -> Self:
        self._require_labels(examples)
        return self

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        roles = defaultdict(list)
        for example in examples:
            roles[example.label].append(example.role)
        searchable = sorted(label for label in roles if _has_a_match(roles[label]))
        # Among the photos of one class, every result would be right.
        count = max(2, round(share * len(searchable)))
        if len(searchable) < count + 2:
            raise ValueError(
                f"retrieval holds out whole classes for {purpose}, so it needs at least "
                f"{count + 2} in which a photo has a match, and found {len(searchable)}; "
                "add classes, or give the data its own val and test splits"
            )
        held = set(random.Random(purpose).sample(searchable, count))
        kept = examples.with_rows(example for example in examples if example.label not in held)
        return kept, examples.with_rows(example for example in examples if example.label in held)

    def describe(self, examples: Examples) -> str:
        return f"where {self.who_searches(examples)} and a match of the same class is right"

    def searches(self, examples: Examples) -> Iterator[Search]:
        """Let each half of the classes search itself, ignoring a photo's own group or camera."""
        labels = self.targets(examples)
        # With fewer than four classes, a half would have no wrong match to find.
        halves = 2 if labels.max() >= 3 else 1
        for half in range(halves):
            rows = (labels % halves == half).nonzero()[:, 0].tolist()
            own = _apart_by_camera(examples.take(rows))
            held = {example.group for example in own} - {""}
            others = (labels % halves != half).nonzero()[:, 0].tolist()
            fitted = [row for row in others if examples[row].group not in held] or others
            if len(rows) > 1:
                yield fitted, rows, examples.with_rows(own)

    def whitenings(self, width: int, rows: int) -> list[str]:
        within = f"whiten(dim={min(width, WIDEST_WHITENING)},within_class=true"
        return [*super().whitenings(width, rows), f"{within})", f"{within},shrinkage=1)"]

    def sampler(self, inputs: Inputs, seed: int) -> Sampler:
        return ClassSampler(inputs)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        if not isinstance(self.loss, str):
            return Objective(model, self.loss)
        classes = len({example.label for example in examples})
        return Objective(model, MetricLoss(self.loss, classes, model.output_shape[0]))


def camera_key(example: Example) -> str:
    """Name an identity on one camera. Photos that share a name are no match for each other."""
    return example.label and example.camera and f"{example.label}\n{example.camera}"


def _across_cameras(relevance: Relevance, examples: Sequence[Example]) -> Relevance:
    """Leave out the junk, and the queries that have no match on another camera."""
    pairs = zip(relevance.queries, relevance.positives.tolist(), strict=True)
    positives = {row: count for row, count in pairs if examples[row].label != JUNK}
    if not (queries := [row for row, count in positives.items() if count]):
        raise ValueError("no query has a match on another camera; is the column camera right?")
    database = [row for row in relevance.database if examples[row].label != JUNK]
    left_out = [row for row, count in positives.items() if not count]
    return replace(relevance, queries=queries, database=database, left_out=left_out)


def _apart_by_camera(examples: Examples) -> list[Example]:
    """Drop the roles, and make each group a camera, in the classes that have more than one."""
    cameras = defaultdict(set)
    for example in examples:
        cameras[example.label].add(example.camera or example.group)
    return [
        replace(e, role="", camera=(e.camera or e.group) if len(cameras[e.label]) > 1 else "")
        for e in examples
    ]


def _has_a_match(roles: list[str]) -> bool:
    return len(roles) > 1 and set(roles) not in ({"query"}, {"database"})


class MetricLoss(nn.Module):
    """A loss of pytorch-metric-learning after its miner: (B, D) and labels (B,) -> a scalar."""

    def __init__(self, name: str, classes: int, width: int) -> None:
        super().__init__()
        from pytorch_metric_learning import losses, miners

        self.miner = None
        if name == "multi-similarity":
            self.loss = losses.MultiSimilarityLoss(alpha=1, beta=50, base=0)
            self.miner = miners.MultiSimilarityMiner(epsilon=0.1)
        elif name == "triplet":
            self.loss = losses.TripletMarginLoss(margin=0.1)
            self.miner = miners.TripletMarginMiner(margin=0.1, type_of_triplets="semihard")
        elif name == "contrastive":
            self.loss = losses.SupConLoss()
        elif name == "arcface":
            self.loss = losses.ArcFaceLoss(classes, width)
        else:
            raise ValueError(
                f"the loss must be multi-similarity, triplet, contrastive or arcface, got {name!r}"
            )

    def forward(self, descriptors: Tensor, labels: Tensor) -> Tensor:
        with full_precision(descriptors):
            descriptors = widen(descriptors)
            pairs = self.miner(descriptors, labels) if self.miner else None
            return self.loss(descriptors, labels, pairs)


class ClassSampler(Sampler):
    """P classes a batch, with four photos of each. An epoch is about as long as the data."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        by_label = defaultdict(list)
        for row, example in enumerate(inputs.examples):
            by_label[example.label].append(row)
        self.classes = list(by_label.values())
        if len(self.classes) < 2 or len(self.classes) == len(inputs):
            raise ValueError("training for retrieval needs two classes, and two photos of a class")
        if self.runtime.batch_size < 4:
            raise ValueError("training for retrieval needs a --batch-size of 4 or more")

    def epoch(self, model: Model, seed: str) -> list[Draw]:
        generator = random.Random(f"{seed} {self.runtime.rank}")
        each = min(PER_CLASS, self.runtime.batch_size // 2)
        count = min(len(self.classes), self.runtime.batch_size // each)
        batches = []
        for _ in range(math.ceil(len(self.inputs) / self.runtime.processes / (count * each))):
            rows = []
            for members in generator.sample(self.classes, count):
                # A class's lone photo would have no positive, but it still serves as a negative.
                rows += generator.sample(members, min(each, len(members)))
            batches.append(Draw(rows))
        return batches
