"""The score of descriptors: do a query's nearest results show its class, or its place?

Queries search the database. Where examples have no roles, each queries all the others. Results
are ranked by Euclidean distance, and a query that nothing could match counts as a miss.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example
from ..ops.nearest import finite_lengths, nearest
from .reranking import Reranker
from .score import Row, Score, percent

SHOWN = 10  # matches kept for a page, whatever the ranks
HELD = 1 << 22  # matches held at once


@dataclass(frozen=True)
class Relevance:
    """Which rows search which, and what they should find."""

    queries: list[int]
    database: list[int]
    points: Tensor  # (n, d): a match is right if its point lies within `radius` of the query's
    radius: float
    keys: Tensor  # (n,): a match is ignored if it has the query's key, as the query itself does
    relation: str  # of a right match to its query, in words
    means: Sequence[str] = ()  # the average precisions to report: "map@r", and perhaps "map"
    left_out: Sequence[int] = ()  # queries that have no match on another camera

    def is_right(self, queries: list[int], matches: Tensor) -> Tensor:
        """The rows of Q queries, and of their matches (Q, k) -> (Q, k) bool."""
        return (self.points[matches] - self.points[queries, None]).norm(dim=2) <= self.radius

    @cached_property
    def ignored(self) -> Tensor:
        """(Q,) how many of the database have each query's key."""
        return self.keys[self.database].bincount(minlength=len(self.keys))[self.keys[self.queries]]

    @cached_property
    def positives(self) -> Tensor:
        """(Q,) how many of the database are right, and not ignored."""
        from scipy.spatial import KDTree

        points = self.points.numpy()
        tree = KDTree(points[self.database], balanced_tree=False)
        near = tree.query_ball_point(points[self.queries], self.radius, return_length=True)
        return torch.from_numpy(near) - self.ignored

    @property
    def searched(self) -> int:
        """The most matches that a query can have."""
        return max(1, len(self.database) - int(self.ignored.min()))

    def cautions(self) -> Iterator[str]:
        """Say so if the ground truth decides the score, whatever the model does."""
        if alone := int((self.positives == 0).sum()):
            yield (
                f"{alone} of {len(self.queries)} queries have no positive: the database has no "
                f"photo {self.relation}. They count as misses, so recall cannot pass "
                f"{percent(self.positives > 0):.1f}."
            )
        if (share := float(self.positives.double().mean()) / self.searched) > 0.5:
            yield (
                f"For the average query, {share:.0%} of the database is {self.relation}, so that "
                "even random results would score well. The usual cause is a radius that is too "
                "large, degrees given as metres, or wrong labels."
            )
        if self.left_out:
            yield f"Left out, with no match on another camera: {len(self.left_out):,} queries."


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Recall(Score):
    """Its examples are the queries, and their losses are 1 − AP@R."""

    photos: Sequence[Example]  # the queries and the database
    relevance: Relevance
    matches: Tensor  # (Q, k) rows of `photos`, nearest first
    similarities: Tensor  # (Q, k), from `ops.nearest` and any reranker
    correct: Tensor  # (Q, k) bool
    ranks: Sequence[int]
    precisions: dict[str, float]  # in percent, over the queries that have a positive
    reranker: Reranker | None

    page = "recall"

    @property
    def own_figures(self) -> dict[str, Any]:
        unanswerable = int((self.relevance.positives == 0).sum()) + len(self.relevance.left_out)
        return {
            **{f"recall@{n}": percent(self.correct[:, :n].any(1)) for n in self.ranks},
            **super().own_figures,
            **self.precisions,
            "database": len(self.relevance.database),
            "without_positive": unanswerable,
        }

    @property
    def notes(self) -> list[str]:
        notes = [*super().notes, *self.relevance.cautions()]
        firsts = (self.photos[row] for row in self.matches[:, 0].tolist())
        pairs = zip(self.examples, firsts, strict=True)
        own = sum(bool(query.group) and query.group == match.group for query, match in pairs)
        if 10 * own > len(self.examples) and not self.examples[0].camera:
            notes.append(
                f"For {own:,} of {len(self.examples):,} queries, the first match is of their own "
                "group, which is easy. To ignore those, name the groups in a column camera."
            )
        return notes

    def table(self) -> Iterator[Row]:
        for row, query in enumerate(self.examples):
            correct = self.correct[row].tolist()
            yield query.record() | {
                "label": query.label,
                "match": str(self.photos[int(self.matches[row, 0])].path),
                "score": float(self.similarities[row, 0]),
                "right": correct[0],
                "first_right": correct.index(True) + 1 if any(correct) else None,
                "positives": int(self.relevance.positives[row]),
            }


def measure_recall(
    descriptors: Tensor,
    examples: Sequence[Example],
    relevance: Relevance,
    ranks: Sequence[int],
    reranker: Reranker | None = None,
) -> Recall:
    """Measure recall@N of `descriptors` (n, D), and their MAP@R, which is Musgrave et al.'s."""
    finite_lengths(descriptors, lambda row: f"the descriptor of {examples[row].path}")
    positives, kept = relevance.positives, min(max(*ranks, SHOWN), relevance.searched)
    depth = max(kept, int(positives.max()), reranker.count if reranker else 0)
    depth = relevance.searched if "map" in relevance.means else depth
    parts = []
    for some, *ranking in _rankings(descriptors, relevance, depth, reranker):
        firsts = [part[:, :kept].clone() for part in ranking]
        parts.append([*firsts, _average_precisions(ranking[-1], positives[some])])
    matches, similarities, correct, precisions = map(torch.cat, zip(*parts, strict=True))
    means = 100 * precisions.sum(0) / max(1, int((positives > 0).sum()))
    return Recall(
        f"recall@{min(ranks)}",
        [examples[row] for row in relevance.queries],
        1 - precisions[:, 0],
        correct[:, : min(ranks)].any(1),
        photos=examples,
        relevance=relevance,
        matches=matches,
        similarities=similarities,
        correct=correct,
        ranks=ranks,
        precisions=dict(zip(relevance.means, means.tolist(), strict=False)),
        reranker=reranker,
    )


def queries_and_database(examples: Sequence[Example]) -> tuple[list[int], list[int]]:
    """Return the rows of each. Without roles, every row is in both."""
    asks = ("query", "both") if any(example.role for example in examples) else ("",)
    queries = [row for row, example in enumerate(examples) if example.role in asks]
    database = [row for row, example in enumerate(examples) if example.role != "query"]
    if not queries or not database:
        raise ValueError(f"no photo has the role {'database' if queries else 'query'}")
    if len(examples) < 2:
        raise ValueError("retrieval needs two or more photos")
    return queries, database


def _rankings(
    descriptors: Tensor, relevance: Relevance, depth: int, reranker: Reranker | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield some of the queries at a time, with their matches, similarities and which are right.

    Ignored matches come last, after `depth` others if there are so many.
    """
    rows, depth = relevance.database, depth + int(relevance.ignored.max())
    # A database usually lies in one piece, which needs no copy.
    is_whole = rows[-1] - rows[0] + 1 == len(rows)
    database = descriptors[rows[0] : rows[-1] + 1] if is_whole else descriptors[rows]
    step = math.ceil(HELD / max(min(depth, len(rows)), descriptors.shape[1] // 8))
    for start in range(0, len(relevance.queries), step):
        queries = relevance.queries[some := slice(start, start + step)]
        indices, similarities = (x.cpu() for x in nearest(descriptors[queries], database, depth))
        matches = torch.tensor(rows)[indices]
        # Among its copies, a photo need not be its own first match.
        ignored = relevance.keys[matches] == relevance.keys[queries, None]
        ignored, order = ignored.sort(dim=1, stable=True)
        matches, similarities = matches.gather(1, order), similarities.gather(1, order)
        if reranker:
            for n, query in enumerate(queries):
                reranker.reorder(query, matches[n, : (~ignored[n]).sum()], similarities[n])
        yield some, matches, similarities, relevance.is_right(queries, matches) & ~ignored


def _average_precisions(correct: Tensor, positives: Tensor) -> Tensor:
    """(Q, k) and R (Q,) -> (Q, 2): (1/R) Σ precision@i · correct_i, over i ≤ R and over all i."""
    rank = torch.arange(1, correct.shape[1] + 1, dtype=torch.float64)
    terms = correct.cumsum(1) / rank * correct / positives.clamp_min(1)[:, None]
    return torch.stack([(terms * (rank <= positives[:, None])).sum(1), terms.sum(1)], 1)
