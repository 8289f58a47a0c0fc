"""NetVLAD's weakly supervised loss and its hard-negative mining: Arandjelović et al., CVPR 2016.

Positions are (n, 2) coordinates in metres, such as UTM easting and northing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.numerics import widen

POSITIVE, NEGATIVE, QUERY = 1, 0, 2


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
