"""Place recognition: find database photos that were taken near each query.

It trains by NetVLAD's weakly supervised loss and hard-negative mining: Arandjelović et al., 2016.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..data.examples import Example, Examples, group_numbers
from ..data.inputs import Inputs
from ..models.model import Model
from ..models.objective import Objective
from ..ops.numerics import widen
from .matching import Matching, Search
from .recall import Relevance, queries_and_database
from .sampling import Draw, Sampler
from .task import log

FOLDS = 3
NEGATIVES = 2  # for each query; the paper's 10 would triple the cost of an epoch
POSITIVE_SHARE = 0.4  # of the radius: the paper's 10 m of 25
POSITIVE, NEGATIVE, QUERY = 1, 0, 2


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


def ranking_loss(descriptors: Tensor, roles: Tensor, margin: float = 0.1) -> Tensor:
    """Σ_j max(0, min_i d²(q, p_i) + margin − d²(q, n_j)), averaged over the queries.

    `descriptors` (n, D) lists tuples one after another, each starting with its query. `roles` (n,)
    is 2 for a query, 1 for a possible positive and 0 for a negative. It fits `Objective`'s
    `criterion`, with the roles as labels.
    """
    if roles.shape != descriptors.shape[:1] or roles[:1].tolist() != [QUERY]:
        raise ValueError("roles needs one entry per descriptor, and must start with a query (2)")
    if not set(roles.tolist()) <= {QUERY, POSITIVE, NEGATIVE}:
        raise ValueError("roles must be 2 (query), 1 (positive) or 0 (negative), not class labels")
    starts = (roles == QUERY).nonzero()[1:, 0].tolist()
    losses: list[Tensor] = []
    for rows, role in zip(
        widen(descriptors).tensor_split(starts), roles.tensor_split(starts), strict=True
    ):
        if not (role == POSITIVE).any():
            raise ValueError(f"query {len(losses)} of the batch has no positive; leave it out")
        squared = (rows - rows[0]).square().sum(1)
        nearest = squared[role == POSITIVE].min()
        losses.append((nearest + margin - squared[role == NEGATIVE]).relu().sum())
    return torch.stack(losses).mean()


class Mined(NamedTuple):
    query: int
    positive: int  # an index into the database, as are the negatives
    negatives: list[int]

    @property
    def roles(self) -> list[int]:
        """For `ranking_loss`, with the images in the order of these fields."""
        return [QUERY, POSITIVE] + [NEGATIVE] * len(self.negatives)


class MinedTuples(NamedTuple):
    tuples: list[Mined]
    without_positive: int  # queries skipped, since no database image is near enough
    without_violation: int  # queries skipped, since their loss is already zero


class HardNegativeMiner:
    """Chooses each query's best positive and hardest negatives from cached descriptors.

    Negatives come from a random pool and from those that the last call chose.
    """

    def __init__(
        self,
        query_positions: Tensor,
        database_positions: Tensor,
        *,
        positive_radius: float = 10.0,
        negative_radius: float = 25.0,
        negatives: int = 10,
        pool: int = 1000,
        margin: float = 0.1,
        seed: int = 0,
    ) -> None:
        if not 0 <= positive_radius <= negative_radius or min(negatives, pool) < 1:
            raise ValueError(
                "need 0 <= positive_radius <= negative_radius, and counts of 1 or more"
            )
        self._queries = checked_positions(query_positions)
        self._database = checked_positions(database_positions)
        self._radii, self._margin = (positive_radius, negative_radius), margin
        self._negatives, self._pool = negatives, pool
        self._generator = torch.Generator().manual_seed(seed)
        self._remembered: dict[int, list[int]] = {}

    @torch.no_grad()
    def mine(self, queries: Tensor, database: Tensor) -> MinedTuples:
        """Call it again whenever the cache of descriptors, (n, D) each, is refreshed."""
        queries = widen(checked_descriptors(queries, self._queries))
        database = widen(checked_descriptors(database, self._database))
        # Products of float32 rows far from the origin would round their distances away.
        queries, database = queries - database.mean(0), database - database.mean(0)
        tuples, alone = [], 0
        rows = (row for part in queries.split(256) for row in torch.cdist(part, database).square())
        for query, (distances, position) in enumerate(zip(rows, self._queries, strict=True)):
            metres = (self._database - position).norm(dim=1)
            near = (metres <= self._radii[0]).nonzero()[:, 0]
            if not len(near):
                alone += 1
                continue
            far = (metres > self._radii[1]).nonzero()[:, 0]
            drawn = far[torch.randperm(len(far), generator=self._generator)[: self._pool]]
            far = torch.cat([drawn, far.new_tensor(self._remembered.get(query, []))]).unique()
            best, positive = distances[near].min(0)
            squared, order = distances[far].sort()
            hardest = far[order[squared < best + self._margin]][: self._negatives].tolist()
            if hardest:
                self._remembered[query] = hardest
                tuples.append(Mined(query, int(near[positive]), hardest))
        if alone == len(queries):
            raise ValueError(
                f"no query has a database image within {self._radii[0]} m; are positions in metres?"
            )
        return MinedTuples(tuples, alone, len(queries) - alone - len(tuples))

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to mine as an unbroken one would."""
        return {"generator": self._generator.get_state(), "remembered": dict(self._remembered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["generator"])
        self._remembered = dict(state["remembered"])


def checked_positions(values: Any) -> Tensor:
    # float32 rounds a UTM northing to half a metre.
    positions = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    if positions.ndim != 2 or not len(positions):
        raise ValueError(f"positions must be finite and (n, 2), got {tuple(positions.shape)}")
    if len(broken := positions.isfinite().all(1).logical_not().nonzero()):
        raise ValueError(f"positions must be finite, and row {int(broken[0])} is not")
    return positions


def checked_descriptors(values: Any, positions: Tensor) -> Tensor:
    descriptors = torch.as_tensor(values).cpu()
    if descriptors.ndim != 2 or len(descriptors) != len(positions):
        raise ValueError(
            f"descriptors must be ({len(positions)}, D), one per position, "
            f"got {tuple(descriptors.shape)}"
        )
    return descriptors
