"""Place recognition: NetVLAD's weakly supervised loss, hard-negative mining and recall.

Positions are (n, 2) coordinates in metres, such as UTM easting and northing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.nearest import nearest
from ..tasks.places import (
    HardNegativeMiner,
    by_place,
    checked_descriptors,
    checked_positions,
    ranking_loss,
)
from ..tasks.score import log, percent

__all__ = ["HardNegativeMiner", "ranking_loss", "recall_at"]


def recall_at(
    queries: Tensor,
    database: Tensor,
    query_positions: Tensor,
    database_positions: Tensor,
    *,
    ranks: Sequence[int] = (1, 5, 10),
    radius: float = 25.0,
) -> dict[int, float]:
    """For each N, the percentage of queries with one of their N nearest results within `radius`.

    A query with no database image within `radius` counts as a miss.
    """
    if min(ranks, default=0) < 1:
        raise ValueError(f"ranks must be 1 or more, got {list(ranks)}")
    here, there = checked_positions(query_positions), checked_positions(database_positions)
    if here.shape[1] != there.shape[1]:
        raise ValueError("the queries' and the database's positions are of different kinds")
    queries, database = checked_descriptors(queries, here), checked_descriptors(database, there)
    rows = list(range(len(there) + len(here)))
    relevance = by_place(rows[len(there) :], rows[: len(there)], torch.cat([there, here]), radius)
    for caution in relevance.cautions():
        log.warning("%s", caution)
    correct = relevance.is_right(relevance.queries, nearest(queries, database, max(ranks)).indices)
    return {n: percent(correct[:, :n].any(1)) for n in ranks}
