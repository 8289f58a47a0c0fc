"""Place recognition: find database photos that were taken near each query."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example
from ..models.model import Model
from ..models.objective import Objective
from ..runtime import Runtime
from .mining import HardNegativeMiner, ranking_loss
from .recall import recall_by_place
from .running import outputs
from .score import Score
from .task import Batch, Examples, Sampler, Splits, Task, log, sizes

NEGATIVES = 2  # for each query; the paper's 10 would triple the cost of an epoch
POSITIVE_SHARE = 0.4  # of the radius: the paper's 10 m of 25


@dataclass(frozen=True)
class Places(Task):
    ranks: Sequence[int] = (1, 5, 10)
    radius: float = 25.0  # in metres, or in frames for a sequence

    name = "places"
    mirror = False
    backbone_lr = 1e-5  # At a classifier's rate, it learns the training streets by heart.

    def view(self, epoch: int, mirror: bool) -> int:
        """Whole photos, since two random crops of one place may have little in common."""
        return epoch % 2 if mirror else 0

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        """Cuts off one end of the map, with a gap so that no place is on both sides."""
        positions = _positions(examples)
        along = positions[:, (positions.amax(0) - positions.amin(0)).argmax()].tolist()
        queries = sorted(x for x, e in zip(along, examples, strict=True) if e.role == "query")
        border = queries[-math.ceil(share * len(queries))] if queries else math.inf
        kept, held = [], []
        for x, example in zip(along, examples, strict=True):
            # A query at the border still finds all of its matches.
            if x >= (border if example.role == "query" else border - self.radius):
                held.append(example)
            elif x < border - 2 * self.radius:
                kept.append(example)
        if any({e.role for e in part} != {"query", "database"} for part in (kept, held)):
            raise ValueError(
                f"no area can be held out for {purpose} with queries and database photos on both "
                "sides; give the data its own val and test splits, or lower --radius"
            )
        log.info(
            "Held out an area with %d queries for %s, and left out %d photos along its border.",
            sum(example.role == "query" for example in held),
            purpose,
            len(examples) - len(kept) - len(held),
        )
        return kept, held

    def class_names(self, train: Examples, val: Examples, test: Examples) -> list[str]:
        return []

    def describe(self, splits: Splits) -> str:
        example = [*splits.train, *splits.val, *splits.test][0]
        distance = "frames" if len(example.position or ()) == 1 else "m"
        return (
            f"Task: places, where queries search the database and a match within {self.radius:g} "
            f"{distance} is right. {sizes(splits)}."
        )

    def sampler(self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int) -> Sampler:
        return TupleSampler(dataset, rows, runtime, seed, self.radius)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        return Objective(model, ranking_loss)

    def score_outputs(
        self,
        outputs: Tensor,
        examples: Sequence[Example],
        class_names: Sequence[str],
        metrics: dict[str, Any] | None = None,
    ) -> Score:
        return recall_by_place(outputs, examples, self.ranks, self.radius)


class TupleSampler(Sampler):
    """Each query with its best positive and its hardest negatives, mined anew every epoch."""

    def __init__(
        self, dataset: Any, rows: Sequence[int], runtime: Runtime, seed: int, radius: float
    ) -> None:
        super().__init__(dataset, rows, runtime, seed)
        self.queries = [row for row in rows if dataset.examples[row].role == "query"]
        self.database = [row for row in rows if dataset.examples[row].role == "database"]
        if not self.queries or not self.database:
            raise ValueError("training for places needs queries and a database in the train split")
        self.miner = HardNegativeMiner(
            _positions([dataset.examples[row] for row in self.queries]),
            _positions([dataset.examples[row] for row in self.database]),
            positive_radius=POSITIVE_SHARE * radius,
            negative_radius=radius,
            negatives=NEGATIVES,
            seed=seed,
        )

    def epoch(self, model: Model, seed: str) -> list[Batch]:
        queries, _ = outputs(model, self.dataset, self.queries, self.runtime)
        database, _ = outputs(model, self.dataset, self.database, self.runtime)
        mined = self.miner.mine(queries, database).tuples
        tuples, processes = random.Random(seed).sample(mined, len(mined)), self.runtime.processes
        tuples += (tuples * processes)[: -len(tuples) % processes]
        mine = tuples[self.runtime.rank :: processes]
        count = math.ceil(len(mine) / max(1, self.runtime.batch_size // (2 + NEGATIVES)))
        batches = []
        for i in range(count):
            rows, roles = [], []
            for one in mine[i::count]:
                rows += [self.queries[one.query], self.database[one.positive]]
                rows += [self.database[negative] for negative in one.negatives]
                roles += one.roles
            batches.append(Batch(rows, roles))
        return batches

    def state_dict(self) -> dict[str, Any]:
        return self.miner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.miner.load_state_dict(state)


def _positions(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([example.position for example in examples], dtype=torch.float64)
