"""The score of descriptors: do a query's nearest results show its class, or its place?

Queries search the database. Where examples have no roles, each queries all the others. Results
are ranked by Euclidean distance, and a query that nothing could match counts as a miss.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example
from ..ops.nearest import Neighbours, finite_lengths, nearest
from .score import Score, log, percent
from .truth import ByLabel, ByPlace, checked_descriptors, checked_positions

SHOWN = 10  # matches kept for a page, whatever the ranks
HELD = 1 << 22  # matches held at once: MAP@R follows a query down as many as its class has


@dataclass(frozen=True, eq=False)
class Recall(Score):
    database: Sequence[Example]
    matches: Tensor  # (Q, k) indices into `database`, nearest first
    similarities: Tensor  # (Q, k), as `ops.nearest` defines them
    correct: Tensor  # (Q, k) bool
    positives: Tensor  # (Q,) how many of the database would be right
    ranks: Sequence[int]
    map_at_r: float | None  # in percent, for labels
    cautions: list[str]

    @property
    def figures(self) -> dict[str, Any]:
        return {
            **{f"recall@{n}": value for n, value in _recalls(self.correct, self.ranks).items()},
            "interval": list(self.interval),
            **({} if self.map_at_r is None else {"map@r": self.map_at_r}),
            "database": len(self.database),
            "without_positive": int((self.positives == 0).sum()),
        }

    @property
    def notes(self) -> list[str]:
        return self.cautions


def recall_by_label(
    descriptors: Tensor, examples: Sequence[Example], ranks: Sequence[int] = (1, 5, 10)
) -> Recall:
    """Recall@N and MAP@R of `descriptors` (n, D), one for each example.

    MAP@R (Musgrave et al., ECCV 2020) leaves out the queries that have no positive.
    """
    return _recall(descriptors, examples, ranks, None)


def recall_by_place(
    descriptors: Tensor,
    examples: Sequence[Example],
    ranks: Sequence[int] = (1, 5, 10),
    radius: float = 25.0,
) -> Recall:
    """Recall@N of `descriptors` (n, D) within `radius`: metres, or frames for a sequence."""
    return _recall(descriptors, examples, ranks, radius)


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
    _check_ranks(ranks)
    here, there = checked_positions(query_positions), checked_positions(database_positions)
    truth = ByPlace(here, there, radius)
    found = nearest(
        checked_descriptors(queries, here), checked_descriptors(database, there), max(ranks)
    )
    for caution in truth.cautions(truth.positives(), len(there)):
        log.warning("%s", caution)
    return _recalls(truth.correct(found.indices), ranks)


def queries_and_database(examples: Sequence[Example]) -> tuple[list[int], list[int]]:
    """The rows of each. Without roles, every row is in both."""
    if not any(example.role for example in examples):
        if len(examples) < 2:
            raise ValueError("retrieval needs two or more photos")
        return list(range(len(examples))), list(range(len(examples)))
    queries = [row for row, example in enumerate(examples) if example.role == "query"]
    database = [row for row, example in enumerate(examples) if example.role != "query"]
    if not queries or not database:
        raise ValueError(f"no photo has the role {'database' if queries else 'query'}")
    return queries, database


def _recall(
    descriptors: Tensor, examples: Sequence[Example], ranks: Sequence[int], radius: float | None
) -> Recall:
    _check_ranks(ranks)
    asking, stored = queries_and_database(examples)
    queries, database = ([examples[row] for row in rows] for rows in (asking, stored))
    if descriptors.ndim != 2 or len(descriptors) != len(examples):
        raise ValueError(f"need ({len(examples)}, D) descriptors, got {tuple(descriptors.shape)}")
    finite_lengths(descriptors, lambda row: f"the descriptor of {examples[row].path}")
    truth = (
        ByLabel.of(queries, database) if radius is None else ByPlace.of(queries, database, radius)
    )
    mutual = asking == stored
    searched = len(stored) - mutual
    positives = (truth.positives() - int(mutual)).clamp_min(0)
    kept = min(max(*ranks, SHOWN), searched)
    depth = max(kept, int(positives.max())) if radius is None else kept

    parts, precisions = [], 0.0
    for rows, found in _search(descriptors, asking, stored, depth):
        correct = truth.correct(found.indices, rows)
        precisions += _sum_of_average_precisions(correct, positives[rows])
        parts.append([part[:, :kept].clone() for part in (*found, correct)])
    matches, similarities, correct = map(torch.cat, zip(*parts, strict=True))
    answerable = max(1, int((positives > 0).sum()))
    return Recall(
        measure=f"recall@{min(ranks)}",
        examples=queries,
        right=correct[:, : min(ranks)].any(1),
        database=database,
        matches=matches,
        similarities=similarities,
        correct=correct,
        positives=positives,
        ranks=ranks,
        map_at_r=100 * precisions / answerable if radius is None else None,
        cautions=truth.cautions(positives, searched),
    )


def _search(
    descriptors: Tensor, asking: list[int], stored: list[int], depth: int
) -> Iterator[tuple[slice, Neighbours]]:
    """Some of the queries at a time, with their `depth` nearest other rows of the database."""
    mutual = asking == stored
    # A database usually lies in one piece, which needs no copy.
    whole = stored[-1] - stored[0] + 1 == len(stored)
    database = descriptors[stored[0] : stored[-1] + 1] if whole else descriptors[stored]
    step = math.ceil(HELD / max(depth, descriptors.shape[1] // 8))
    for start in range(0, len(asking), step):
        rows = slice(start, start + step)
        found = nearest(descriptors[asking[rows]], database, depth + mutual)
        indices, similarities = found.indices.cpu(), found.similarities.cpu()
        if mutual:  # Among its copies, a photo need not be its own first match.
            itself = indices == torch.tensor(asking[rows])[:, None]
            others = itself.byte().argsort(dim=1, stable=True)[:, :-1]
            indices, similarities = indices.gather(1, others), similarities.gather(1, others)
        yield rows, Neighbours(indices, similarities)


def _sum_of_average_precisions(correct: Tensor, positives: Tensor) -> float:
    """Σ over queries of (1/R) Σ_{i ≤ R} precision@i · correct_i, for (Q, k) and R (Q,)."""
    rank = torch.arange(1, correct.shape[1] + 1, dtype=torch.float64)
    counted = correct & (rank <= positives[:, None])
    return float(((correct.cumsum(1) / rank * counted).sum(1) / positives.clamp_min(1)).sum())


def _recalls(correct: Tensor, ranks: Sequence[int]) -> dict[int, float]:
    return {n: percent(correct[:, :n].any(1)) for n in ranks}


def _check_ranks(ranks: Sequence[int]) -> None:
    if min(ranks, default=0) < 1:
        raise ValueError(f"ranks must be 1 or more, got {list(ranks)}")
