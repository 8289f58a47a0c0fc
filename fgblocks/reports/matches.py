"""Choose the queries that a page shows beside their matches: as many as fit, failures first."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.examples import Example
from ..photos.preprocessing import centre_region
from ..tasks.recall import Recall
from ..tasks.reranking import Pairs
from .charts import Record
from .thumbnails import Thumbnail, thumbnail

MAX_QUERIES = 500  # in each group
MAX_BYTES = 12_000_000  # of pictures, which leaves a page under 20 MB
RECALL_MATCHES = 5
SEARCH_MATCHES = 10
SIDE = 176
LINES, DRAWING_HEIGHT, GAP = 24, 200, 12


@dataclass(frozen=True)
class Match:
    photo: Thumbnail
    score: float
    right: bool | None
    note: str = ""


@dataclass(frozen=True)
class Drawing:
    """A query and its first match, with lines between their matched patches."""

    size: tuple[int, int]
    frames: list[tuple[Thumbnail, int, int]]  # each photo, its left edge and its width
    lines: list[tuple[int, ...]]
    count: int  # of all the pairs


@dataclass(frozen=True)
class Row:
    query: Thumbnail
    matches: list[Match]
    label: str = ""
    verdict: str = ""
    hidden: int = 0  # matches that are left out
    drawing: Drawing | None = None


@dataclass(frozen=True)
class Group:
    outcome: str  # "failed", "passed" or, where nothing is known, "unmarked"
    rows: list[Row]
    count: int


def of_recall(score: Recall) -> list[Group]:
    picture = _pictures()

    def row(index: int) -> Row:
        query, correct = score.examples[index], score.correct[index].tolist()
        found = [score.photos[each] for each in score.matches[index, :RECALL_MATCHES].tolist()]
        similarities = score.similarities[index].tolist()
        matches = [
            Match(picture(match), similarity, right, _relation(query, match))
            for match, similarity, right in zip(found, similarities, correct, strict=False)
        ]
        if not score.relevance.positives[index]:
            verdict = "Nothing in the database is right"
        elif any(correct):
            verdict = f"First right at rank {correct.index(True) + 1}"
        else:
            verdict = f"None right among the first {len(correct)}"
        first = score.relevance.queries[index], int(score.matches[index, 0])
        pairs = score.reranker.pairs(*first) if score.reranker else None
        drawing = pairs and _drawing(pairs, picture(query), matches[0].photo)
        return Row(picture(query), matches, query.label, verdict, drawing=drawing)

    # The nearest wrong match is the most telling failure.
    order = score.similarities[:, 0].argsort(descending=True, stable=True).tolist()
    return _groups(order, score.merits.bool().tolist(), row)


def of_search(
    results: Sequence[Record],
    examples: Sequence[Sequence[Example]] = (),
    pairs: Callable[[int], Pairs] | None = None,
) -> list[Group]:
    """Lay out a search's results. `examples` hold each query and then its matches."""
    picture = _pictures()

    def row(index: int) -> Row:
        found = results[index]["matches"]
        paths = [results[index]["query"], *(match["path"] for match in found)]
        query, *shown = examples[index] if examples else [Example(Path(path)) for path in paths]
        matches = [
            Match(picture(example), match["score"], match.get("right"), _staleness(match))
            for match, example in zip(found[:SEARCH_MATCHES], shown, strict=False)
        ]
        drawing = pairs and _drawing(pairs(index), picture(query), matches[0].photo)
        return Row(picture(query), matches, hidden=len(found) - len(matches), drawing=drawing)

    # As in a score, the first match that is not ignored decides.
    right = [next((m["right"] for m in each["matches"] if "right" in m), None) for each in results]
    return _groups(range(len(results)), right, row)


def _staleness(match: Record) -> str:
    return f"{Path(match['path']).name} is {match['stale']}" if "stale" in match else ""


def _pictures() -> Callable[[Example], Thumbnail]:
    """Return a maker of thumbnails that reads each photo once."""
    return functools.cache(functools.partial(thumbnail, side=SIDE))


def _drawing(pairs: Pairs, query: Thumbnail, match: Thumbnail) -> Drawing | None:
    """Lay two photos side by side, and place the ends of their most alike pairs on them."""
    if not (query.address and match.address):
        return None
    frames, ends, left = [], [], 0
    for photo, centres in ((query, pairs.here), (match, pairs.there)):
        width = round(photo.size[0] * DRAWING_HEIGHT / photo.size[1])
        x, y, across, down = centre_region((width, DRAWING_HEIGHT), pairs.config)
        points = centres[:LINES].tolist()
        ends.append([(round(left + x + a * across), round(y + b * down)) for a, b in points])
        frames.append((photo, left, width))
        left += width + GAP
    lines = [(*here, *there) for here, there in zip(*ends, strict=True)]
    return Drawing((left - GAP, DRAWING_HEIGHT), frames, lines, len(pairs.here))


def _groups(
    order: Sequence[int], right: Sequence[bool | None], row: Callable[[int], Row]
) -> list[Group]:
    outcomes = {"failed": False, "unmarked": None, "passed": True}
    members = {name: [i for i in order if right[i] is value] for name, value in outcomes.items()}
    members = {name: indices for name, indices in members.items() if indices}
    groups: list[Group] = []
    room = MAX_BYTES
    for outcome, indices in members.items():
        later = len(members) - len(groups) - 1
        rows = []
        for index in indices[:MAX_QUERIES]:
            if room < later * MAX_BYTES // 8:  # Each later group keeps some room.
                break
            rows.append(row(index))
            photos = [rows[-1].query, *(match.photo for match in rows[-1].matches)]
            photos += photos[:2] if rows[-1].drawing else []
            room -= sum(len(photo.address) + len(photo.path) for photo in photos)
        groups.append(Group(outcome, rows, len(indices)))
    return groups


def _relation(query: Example, match: Example) -> str:
    """Say what decides whether `match` is right: its distance or its label."""
    if query.position is None or match.position is None:
        return match.label
    distance = math.dist(query.position, match.position)
    if len(query.position) == 1:
        return f"{distance:,.0f} frames away"
    return f"{distance:,.0f} m away" if distance < 1000 else f"{distance / 1000:,.1f} km away"
