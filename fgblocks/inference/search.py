"""Find each query's nearest photos, exactly, among photos or in what `embed` wrote."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from statistics import median_low
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from ..data.checking import readable
from ..data.examples import Example, Examples, first_few
from ..data.inputs import Inputs, compares_by_cosine
from ..data.listing import Skipped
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
from ..files import file_digest, write_csv, write_json
from ..models.model import Model
from ..ops.nearest import finite_lengths, nearest
from ..options.commands import SearchOptions
from ..options.declaring import command
from ..results import Records
from ..runtime import Runtime
from ..saving.descriptors import DescriptorFiles, sample
from ..saving.sharing import shareable_spec
from ..tasks.reranking import Reranker
from ..tasks.retrieval import JUNK, camera_key

log = logging.getLogger("fgblocks")

PROBES = 8  # stored rows that are computed anew, where no fingerprint vouches for them
PROBE_ERROR = 0.1  # between unit vectors; half precision stays well under it
NAMED = 20  # stale matches in the warning; the results mark all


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
    runtime, model = Runtime.of(options), open_model(options.model)
    if options.crop_to_box is not None:
        model.config.crop_to_box = options.crop_to_box
    named, stored = _named_queries(options, model), _stored(options.database)
    queries = _placed(query for query in named if not query.fault)
    queries, photos = (queries, []) if stored else _read(options, model, queries)
    if not queries:
        raise ValueError(
            f"{name_of(options.database)} holds no queries; name the photos to search for"
        )
    log.info("Queries: %d. Database: %d.", len(queries), len(stored.rows if stored else photos))
    asking = inputs_for(model, Examples(queries), runtime, frames=options.frames)
    if stored:
        stored.check_model(asking)
        local = stored.local() if options.rerank else ()
        how = {"cosine": stored.has_unit_length() or compares_by_cosine(model), "name": stored.name}
        rows, scores, reranker = _best(asking, stored.rows, local, options, **how)
        found = {row: stored.example(row) for own in rows for row in own}
        stale = stored.stale_rows(asking, found)
    else:
        database = inputs_for(model, Examples(photos), runtime, frames=options.frames)
        vectors, *patches = describe(database) if options.rerank else [_descriptors(database)]
        rows, scores, reranker = _best(asking, vectors, patches, options)
        found, stale = dict(enumerate(photos)), {}

    answers, radius = [], options.match_radius
    for query, own, values in zip(queries, rows, scores, strict=True):
        matches = [
            found[row].record()
            | _known(score=score, right=is_right(query, found[row], radius), stale=stale.get(row))
            for row, score in zip(own, values, strict=True)
        ]
        answers.append(_name(query) | {"matches": matches})
    results = _in_order(named or queries, answers)
    write_json(options.json, results)
    write_csv(options.csv, results.rows)
    if options.report:
        from ..reports.pages import write_search_page

        shown = [[query, *map(found.get, own)] for query, own in zip(queries, rows, strict=True)]
        pairs = (lambda query: reranker.pairs(query, rows[query][0])) if reranker else None
        caption = f"The nearest photos of {name_of(options.database)}, by {name_of(options.model)}."
        caption = " ".join([caption, *results.notes])
        write_search_page(options.report, caption, answers, examples=shown, pairs=pairs)
    return results


class Stored(DescriptorFiles):
    """What `embed` wrote, and the photos that it stands for."""

    def example(self, row: int) -> Example:
        path, box = self.path(row), self.about["boxes"][row] if "boxes" in self.about else None
        position = position_in_name(path)
        return Example(path, box=box and tuple(box), cropped=bool(box), position=position)

    def name(self, row: int) -> str:
        return f"row {row} of {self.npy}, for {self.path(row)},"

    def has_unit_length(self) -> bool:
        lengths = sample(self.rows).float().norm(dim=1)
        return bool(((lengths - 1).abs() < 1e-3).logical_or(lengths == 0).all())

    def check_model(self, inputs: Inputs) -> None:
        if evidence := self._evidence_against(inputs):
            raise ValueError(
                f"{self.npy} holds the descriptors of another model: {evidence}. "
                "Search with that model, or run `fgblocks embed` with this one"
            )

    def stale_rows(self, inputs: Inputs, rows: Iterable[int]) -> dict[int, str]:
        """Return those of `rows` whose photos are "gone" or "changed", and warn of them."""
        stale = {row: state for row in rows if (state := self._staleness(row))}
        newer = [row for row, state in stale.items() if state == "newer"]
        stale |= dict.fromkeys(newer, "changed")
        for row, error in self._errors(inputs, newer).items():
            if error <= PROBE_ERROR:  # Copying a photo changes its date too.
                del stale[row]
        if names := dict.fromkeys(f"{self.path(row)} ({state})" for row, state in stale.items()):
            log.warning(
                "These matches are gone or changed since %s was written: %s. "
                "Run `fgblocks embed` again to bring it up to date.",
                *(self.npy, first_few(list(names), NAMED)),
            )
        return stale

    def _evidence_against(self, inputs: Inputs) -> str | None:
        """Tell another model's rows by their fingerprint or, with none, by computing a few anew."""
        if self.about.get("fingerprint") == inputs.model.fingerprint():
            return None
        maker = self.about.get("spec", "")
        # Before version 0.3, the fingerprint held the folder of a backbone from transformers.
        if self.about and not ("transformers:" in maker and maker != shareable_spec(maker)):
            is_same = maker == shareable_spec(inputs.model.spec)
            return "it had other weights or preprocessing" if is_same else f"it was {maker!r}"
        if (width := _descriptors(inputs.take([0])).shape[1]) != self.rows.shape[1]:
            return f"they are {self.rows.shape[1]} wide, not {width}"
        errors = self._errors(inputs, range(0, len(self.rows), 1 + len(self.rows) // PROBES))
        if not errors:
            log.warning(
                "Nothing tells which model wrote %s: it has no fingerprint, and its photos are not "
                "found. If it was another, the matches mean nothing.",
                self.npy,
            )
        elif median_low(errors.values()) > PROBE_ERROR:
            return f"this one gives other values for {self.path(min(errors))}"
        return None

    def _staleness(self, row: int) -> str:
        """Say whether a row's photo is "gone", "changed" or, with no digest to tell, "newer"."""
        path, digest = self.path(row), self.about["photos"][row] if self.about.get("photos") else ""
        try:
            if digest is None or path.is_dir():  # It never was a file, or is a set.
                return ""
            if digest:
                return "" if file_digest(path).startswith(digest) else "changed"
            touched = max(path.stat().st_mtime, path.stat().st_ctime)
            return "newer" if touched >= self.npy.stat().st_mtime else ""
        except OSError:
            return "gone"

    def _errors(self, inputs: Inputs, rows: Iterable[int]) -> dict[int, float]:
        """Compute the readable `rows` anew, and return how far each has moved, at unit length."""
        examples = [replace(self.example(row), number=row) for row in rows]
        if not (usable := examples and readable(examples, Skipped(), inputs.model)[0]):
            return {}
        fresh = _descriptors(inputs.with_examples(Examples(usable)))
        rows = [example.number for example in usable]
        errors = (normalize(fresh) - normalize(self.rows[rows].to(fresh))).norm(dim=1)
        return dict(zip(rows, errors.tolist(), strict=True))


def _stored(database: Any) -> Stored | None:
    path = Path(database) if isinstance(database, str | PathLike) else Path()
    return Stored.open(path) if path.suffix.lower() == ".npy" and not path.is_dir() else None


def _named_queries(options: SearchOptions, model: Model) -> Sequence[Example]:
    queries = options.queries
    if queries is None or (isinstance(queries, list | tuple) and not queries):
        return ()
    # A query need have no box, since it may be a crop already.
    crop_to_box = None if options.crop_to_box else options.crop_to_box
    return gather(queries, unusable="keep", crop_to_box=crop_to_box, **_reading(options, model))


def _reading(options: SearchOptions, model: Model) -> dict[str, Any]:
    return {"model": model, "multi_image": is_multi_image(model), "columns": options.columns}


def _read(
    options: SearchOptions, model: Model, queries: list[Example]
) -> tuple[list[Example], list[Example]]:
    """Return the queries, with what the data knows about them, and the database."""
    source, sequence = options.database, options.tolerance is not None
    reading = _reading(options, model)
    reading.update(crop_to_box=options.crop_to_box, layout=options.layout, images=options.images)
    is_plain = isinstance(source, list)
    if isinstance(source, str | PathLike) and os.path.isdir(source):
        folders = (name for _, names, _ in os.walk(Path(source)) for name in names)
        is_plain = not (model.config.crop_to_box or any(map(role_named, folders)))
    if is_plain and queries and not (sequence or options.columns):
        return queries, _placed(gather(source, **reading))  # every photo, however they are arranged
    data = read_data(source, sequence=sequence, groups="none", needs_truth=not queries, **reading)
    examples = list(data if queries else data.split(scored_split(data)))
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
    if not queries:
        return [example for example in examples if example.role in ("query", "both")], held
    known = {_identity(example): example for example in examples}
    return [replace(known.get(_identity(e), e), path=e.path) for e in queries], held


def _descriptors(inputs: Inputs) -> Tensor:
    """Return (n, D) descriptors, ready to compare by Euclidean distance."""
    rows = inputs.outputs(inputs.model, embed=True).values
    finite_lengths(rows, lambda row: f"the descriptor of {inputs.examples[row].path}")
    return rows


def _best(
    queries: Inputs, database: Tensor, local: Sequence[Tensor], options: SearchOptions, **how: Any
) -> tuple[list[list[int]], list[list[float]], Reranker | None]:
    """Return each query's best rows and scores, re-ranked if `local` holds patches and a PCA."""
    if local:
        vectors, patches, _ = describe(queries, pca=local[1])
        reranker = Reranker(options.rerank, patches, local[0], queries)
    else:
        vectors, reranker = _descriptors(queries), None
    depth = max(options.top, options.rerank)
    found = nearest(vectors.to(queries.runtime.device), database, depth, **how)
    rows, scores = (part.cpu() for part in found)
    if reranker:
        for query in range(len(rows)):
            reranker.reorder(query, rows[query], scores[query])
    return rows[:, : options.top].tolist(), scores[:, : options.top].tolist(), reranker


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


def _identity(example: Example) -> tuple[Any, ...]:
    """Return what two listings of one photo or crop share. In memory, a path is only a name."""
    source = (example.digest or example.item) if example.item else example.path.resolve()
    return source, example.box if example.cropped else None


def _placed(examples: Iterable[Example]) -> list[Example]:
    return [replace(e, position=e.position or position_in_name(e.path)) for e in examples]


def _known(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
