"""Place recognition: find database photos that were taken near each query."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ..data.examples import Example, Examples, group_numbers
from ..data.inputs import Inputs
from ..models.model import Model
from ..models.objective import Objective
from .matching import Matching, Search
from .mining import HardNegativeMiner, ranking_loss
from .recall import Relevance, queries_and_database
from .sampling import Draw, Sampler
from .task import log

FOLDS = 3
NEGATIVES = 2  # for each query; the paper's 10 would triple the cost of an epoch
POSITIVE_SHARE = 0.4  # of the radius: the paper's 10 m of 25


class Places(Matching):
    radius = 25.0  # in metres, or in frames for a sequence

    mirror = False
    backbone_lr = 1e-5  # At a classifier's rate, it learns the training streets by heart.
    method = "recall@1 and 1 − MAP@R of database photos that search the others"

    def relevance(self, examples: Sequence[Example], brief: bool = False) -> Relevance:
        return by_place(*queries_and_database(examples), positions_of(examples), self.radius)

    def for_data(self, examples: Examples) -> Self:
        if not (examples.has_positions and examples.has_roles):
            raise ValueError(
                f"the task places needs a position and a role (query or database) for each photo, "
                f"which {examples.source} does not give"
            )
        return self

    def hold_out(self, examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
        """Cut off one end of the map, with a gap so that no place is on both sides."""
        positions = positions_of(examples)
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
        return examples.with_rows(kept), examples.with_rows(held)

    def sample(self, examples: Sequence[Example], size: int, seed: int) -> list[int]:
        """Take one end of the map, since scattered photos would have no neighbours."""
        return sorted(range(len(examples)), key=lambda row: examples[row].position or ())[:size]

    def describe(self, examples: Examples) -> str:
        distance = f"{self.radius:g} {'frames' if examples.is_sequence else 'm'}"
        return f"where {self.who_searches(examples)} and a match within {distance} is right"

    def searches(self, examples: Examples) -> Iterator[Search]:
        """Let each third of the groups search the rest, which alone is fitted on."""
        groups = group_numbers(examples)
        for fold in range(min(FOLDS, max(groups) + 1) if max(groups) else 0):
            roles = ["query" if group % FOLDS == fold else "database" for group in groups]
            scored = (replace(e, role=role) for e, role in zip(examples, roles, strict=True))
            fitted = [row for row, role in enumerate(roles) if role == "database"]
            yield fitted, list(range(len(examples))), examples.with_rows(scored)

    def sampler(self, inputs: Inputs, seed: int) -> Sampler:
        return TupleSampler(inputs, seed, self.radius)

    def objective(self, model: Model, examples: Sequence[Example]) -> Objective:
        return Objective(model, ranking_loss)


def positions_of(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([example.position for example in examples], dtype=torch.float64)


def by_place(
    queries: list[int], database: list[int], positions: Tensor, radius: float
) -> Relevance:
    """A match is right within `radius`. Positions are (n, 2 or 3) metres, or (n, 1) frames."""
    if not radius >= 0:
        raise ValueError(f"the radius must be 0 or more, got {radius}")
    relation = f"within the radius of {radius:g} {'frames' if positions.shape[1] == 1 else 'm'}"
    return Relevance(queries, database, positions, radius, torch.arange(len(positions)), relation)


class TupleSampler(Sampler):
    """Each query with its best positive and its hardest negatives, mined anew every epoch."""

    def __init__(self, inputs: Inputs, seed: int, radius: float) -> None:
        super().__init__(inputs)
        self.queries, self.database = (
            [row for row, example in enumerate(inputs.examples) if example.role == role]
            for role in ("query", "database")
        )
        if not self.queries or not self.database:
            raise ValueError("training for places needs queries and a database in the train split")
        self.miner = HardNegativeMiner(
            positions_of(inputs.examples.take(self.queries)),
            positions_of(inputs.examples.take(self.database)),
            positive_radius=POSITIVE_SHARE * radius,
            negative_radius=radius,
            negatives=NEGATIVES,
            seed=seed,
        )

    def epoch(self, model: Model, seed: str) -> list[Draw]:
        queries, _ = self.inputs.take(self.queries).outputs(model)
        database, _ = self.inputs.take(self.database).outputs(model)
        mined = self.miner.mine(queries, database).tuples
        batches = []
        for tuples in self.dealt(random.Random(seed).sample(mined, len(mined)), 2 + NEGATIVES):
            rows, roles = [], []
            for one in tuples:
                rows += [self.queries[one.query], self.database[one.positive]]
                rows += [self.database[negative] for negative in one.negatives]
                roles += one.roles
            batches.append(Draw(rows, roles))
        return batches

    def state_dict(self) -> dict[str, Any]:
        return self.miner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.miner.load_state_dict(state)
