"""Find each query's nearest photos, exactly, among photos or in what `embed` wrote."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..data.examples import Example, Examples
from ..data.inputs import Inputs
from ..data.names import role_named
from ..data.opening import (
    inputs_for,
    is_multi_image,
    name_of,
    note_faults,
    open_model,
    scored_split,
)
from ..data.patches import describe
from ..data.positions import position_in_name
from ..data.reading import gather, read_data
from ..files import write_csv, write_json
from ..ops.nearest import Neighbours, nearest
from ..options.commands import SearchOptions
from ..options.declaring import command
from ..results import Records
from ..runtime import Runtime
from ..tasks.reranking import Reranker
from ..tasks.retrieval import JUNK, camera_key
from .embed import descriptors
from .search_stored import Stored, describe_queries, search_stored, stale_rows

log = logging.getLogger("fgblocks")


@command(SearchOptions)
def search(options: SearchOptions) -> Records:
    """Find the photos of a database that are most like each query.

    Returns a `{"query": path, "matches": [{"path": path, "score": number}]}` for each, best first.
    `database` is a folder, a table, photos in memory, or the .npy file that `embed` wrote with this
    model. `queries` are files, folders or photos in memory; by default, the database's own.
    A query that cannot be read has no matches, and the reason as its `error`.

    The score is 1 − d²/2 for a Euclidean distance d: the cosine, if descriptors have unit length.
    The first `rerank` matches are ordered again, by scores that rise with their matched patches.
    Where labels or positions tell, a match also has a boolean `right`: it has the query's label, or
    lies within `radius` metres, or within `tolerance` frames.
    """
    database, queries, crop_to_box = options.database, options.queries, options.crop_to_box
    top, rerank, radius = options.top, options.rerank, options.match_radius
    caption = f"The nearest photos of {name_of(database)}, by {name_of(options.model)}."
    runtime, model = Runtime.of(options), open_model(options.model)
    if crop_to_box is not None:
        model.config.crop_to_box = crop_to_box
    reading: dict[str, Any] = {
        "multi_image": is_multi_image(model),
        "model": model,
        "columns": options.columns,
    }
    unnamed = queries is None or (isinstance(queries, list | tuple) and not queries)
    # A query need have no box, since it may be a crop already.
    own_crop = None if crop_to_box else crop_to_box
    named = () if unnamed else gather(queries, crop_to_box=own_crop, unusable="keep", **reading)
    asking = _placed([query for query in named if not query.fault])
    reading |= {"crop_to_box": crop_to_box, "layout": options.layout, "images": options.images}

    def inputs(examples: Sequence[Example]) -> Inputs:
        if not examples:
            raise ValueError(f"{name_of(database)} holds no queries; name the photos to search for")
        return inputs_for(model, Examples(examples), runtime, frames=options.frames)

    path = Path(database) if isinstance(database, str | PathLike) else None
    if path and path.suffix.lower() == ".npy" and not path.is_dir():
        stored, asked = Stored.open(path), inputs(asking)
        found, reranker = search_stored(asked, stored, top, rerank)
        rows, scores = _best(found, reranker, top)
        held = {row: _placed([stored.example(row)])[0] for own in rows for row in own}
        stale = stale_rows(asked, stored, held)
    else:
        asking, listed = _read(database, asking, options.tolerance is not None, reading)
        found, reranker = _search(inputs(asking), inputs(listed), top, rerank)
        rows, scores = _best(found, reranker, top)
        held, stale = dict(enumerate(listed)), {}

    answers = []
    for query, own, values in zip(asking, rows, scores, strict=True):
        matches = [
            held[row].record()
            | _known(score=score, right=is_right(query, held[row], radius), stale=stale.get(row))
            for row, score in zip(own, values, strict=True)
        ]
        answers.append(_name(query) | {"matches": matches})
    results = _in_order(named or asking, answers)
    write_json(options.json, results)
    write_csv(options.csv, results.rows)
    if options.report:
        from ..reports.pages import write_search_page

        shown = [[query, *map(held.get, own)] for query, own in zip(asking, rows, strict=True)]
        pairs = (lambda query: reranker.pairs(query, rows[query][0])) if reranker else None
        caption = " ".join([caption, *results.notes])
        write_search_page(options.report, caption, answers, examples=shown, pairs=pairs)
    return results


def is_right(query: Example, match: Example, radius: float) -> bool | None:
    """Judge one match. None means that nothing tells, or that a score would ignore it."""
    is_junk = any(e.camera and e.label == JUNK for e in (query, match))
    if query is match or is_junk or (camera_key(query) and camera_key(query) == camera_key(match)):
        return None
    if query.label and match.label:
        return query.label == match.label
    if query.position and match.position and len(query.position) == len(match.position):
        return math.dist(query.position, match.position) <= radius
    return None


def _in_order(queries: Sequence[Example], answers: Sequence[dict[str, Any]]) -> Records:
    """Give each query its answer or, if it has a fault, no matches."""
    results, remaining = Records(summary=f"Matches for {len(queries):,} queries"), iter(answers)
    for query in queries:
        name, error = _name(query), {"error": query.fault}
        results.append(name | {"matches": []} | error if query.fault else next(remaining))
        matches = results[-1]["matches"] or [{"path": None, "score": None, "right": None, **error}]
        results.rows += [
            {**name, "rank": rank, **match, "right": match.get("right")}
            for rank, match in enumerate(matches, 1)
        ]
    results.notes = note_faults(queries)
    return results


def _name(query: Example) -> dict[str, Any]:
    return _known(query=str(query.path), query_box=query.record().get("box"))


def _search(
    asking: Inputs, database: Inputs, top: int, rerank: int
) -> tuple[Neighbours, Reranker | None]:
    log.info("Queries: %d. Database: %d.", len(asking), len(database))
    rows, *local = describe(database) if rerank else [descriptors(database)]
    vectors, reranker = describe_queries(asking, rerank, local or None)
    return nearest(vectors.to(asking.runtime.device), rows, max(top, rerank)), reranker


def _best(
    found: Neighbours, reranker: Reranker | None, top: int
) -> tuple[list[list[int]], list[list[float]]]:
    """Return each query's `top` rows and their scores, after any re-ranking."""
    rows, scores = (part.cpu() for part in found)
    if reranker:
        for query in range(len(rows)):
            reranker.reorder(query, rows[query], scores[query])
    return rows[:, :top].tolist(), scores[:, :top].tolist()


def _read(
    source: Any, asking: list[Example], sequence: bool, reading: Mapping[str, Any]
) -> tuple[list[Example], list[Example]]:
    """Return the queries, with what `source` knows about them, and the database."""
    is_plain = isinstance(source, list)
    if isinstance(source, str | PathLike) and os.path.isdir(source):
        folders = (name for _, names, _ in os.walk(Path(source)) for name in names)
        is_plain = not (reading["model"].config.crop_to_box or any(map(role_named, folders)))
    if is_plain and asking and not (sequence or reading["columns"]):
        return asking, _placed(gather(source, **reading))  # every photo, however they are arranged
    data = read_data(source, sequence=sequence, groups="none", needs_truth=not asking, **reading)
    examples = list(data if asking else data.split(scored_split(data)))
    if data.labelled and data.has_positions:
        log.warning(
            "%s has both labels and positions, so no match is marked right or wrong; "
            "`fgblocks evaluate --task` marks them by either.",
            data.source,
        )
        examples = [replace(example, label="", position=None) for example in examples]
    held = [e for e in examples if e.role in ("database", "both")] if data.has_roles else examples
    if not held:
        raise ValueError(f"no photo of {data.source} has the role database")
    if not asking:
        return [example for example in examples if example.role in ("query", "both")], held
    known = {_identity(example): example for example in examples}
    return [replace(known.get(_identity(e), e), path=e.path) for e in asking], held


def _identity(example: Example) -> tuple[Any, ...]:
    """Return what two listings of one photo or crop share. In memory, a path is only a name."""
    source = (example.digest or example.item) if example.item else example.path.resolve()
    return source, example.box if example.cropped else None


def _placed(examples: Sequence[Example]) -> list[Example]:
    return [replace(e, position=e.position or position_in_name(e.path)) for e in examples]


def _known(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
