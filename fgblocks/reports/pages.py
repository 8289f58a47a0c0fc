"""Write reports. Each is one HTML file that holds its pictures, and has no script or link."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..data.examples import Example, count, plural, spelled_out
from ..files import File, shareable, writing
from ..tasks.score import Score, measure_name, shown
from . import charts, galleries, matches
from .charts import Record

_DETAILS: dict[str, Any] = {
    "accuracy": galleries.of_accuracy,
    "labels": galleries.of_labels,
    "recall": matches.of_recall,
}


def write_score_page(
    path: File,
    title: str,
    caption: str,
    score: Score,
    notes: Sequence[str] = (),
    figures: Record | None = None,
    strangers: Sequence[Example] = (),
    predictions: Sequence[Record] = (),
) -> None:
    """Write a model's figures, and the photos that it got wrong. `predictions` are of strangers."""
    values = {"figures": figures or {}, "passed": galleries.of_strangers(strangers, predictions)}
    _write(
        path, "score.html", title=title, caption=caption, notes=notes, **values, **_describe(score)
    )


def write_training_page(
    path: File, spec: str, caption: str, epochs: Sequence[Record], score: Score | None
) -> None:
    """Write the losses of a run by epoch, and the test score of its model."""
    _write(path, "training.html", title=spec, caption=caption, epochs=epochs, **_describe(score))


def write_search_page(path: File, caption: str, results: Sequence[Record], **sources: Any) -> None:
    """Write each query beside its matches. `results` are what `search` gives.

    Matches that also hold a boolean `right` are marked, and queries that fail then come first.
    """
    groups = matches.of_search(results, **sources)
    _write(path, "search.html", title="Search", caption=caption, groups=groups)


def write_ranking_page(
    path: File,
    title: str,
    caption: str,
    measure: str,
    records: Sequence[Record],
    score: Score | None = None,
) -> None:
    """Write several models side by side, in the order of `records`.

    A record holds `spec`, `measure`'s key, `interval`, `width` and what `Cost.record` gives.
    It may hold `p_value`, `confused`, and by epoch `loss` and `validation_<measure>`. `score` is
    the first model's on the test photos.
    """
    sign = score.sign if score else 1
    curves = charts.by_epoch(records, measure, ", %" if sign > 0 else "")
    values = {"measure": measure, "sign": sign, "records": records, "curves": curves}
    _write(path, "ranking.html", title=title, caption=caption, **values, **_describe(score))


def write_fit_page(path: File, fitted: Any, commands: Sequence[Mapping[str, str]]) -> None:
    """Write the winner and its rivals, what `fit` noticed in the data, and the test score."""
    measure, training = fitted.ranked_by, fitted.examples.split("train")
    records = {record["spec"]: record for record in fitted.ranking if record[measure] is not None}
    _write(
        path,
        "fit.html",
        title="The fitted model",
        caption=f"Task: {fitted.details['task'] or 'none'}. Fitted on {count(training)}.",
        fitted=fitted,
        measure=measure,
        folds=fitted.folds,
        records=[records.pop(spec) for spec in fitted.selection.shortlist() if spec in records],
        others=list(records.values()),
        commands=commands,
        **galleries.of_fit(fitted),
        **_describe(fitted.score),
    )


def write_predictions_page(
    path: File,
    title: str,
    examples: Sequence[Example],
    predictions: Sequence[Record],
    notes: Sequence[str] = (),
) -> None:
    """Write photos with their predictions, the unknown and the least sure first."""
    caption = " ".join([f"{count(examples)}.", *notes])
    values = galleries.of_predictions(examples, predictions)
    _write(path, "predictions.html", title=title, caption=caption, **values)


def _describe(score: Score | None) -> dict[str, Any]:
    """Return the values that the macros of `results.html` take."""
    return {
        "score": score,
        "details": score and _DETAILS.get(score.page, galleries.of_losses)(score),
    }


def _figure_name(key: str) -> str:
    name = key.upper() if key in ("ap", "mae", "mse", "rmse") else measure_name(key)
    return name if name == "mAP" else name[0].upper() + name[1:]


def _without_folders(start: Path) -> Callable[[Any], Any]:
    """Return a filter of any text, which spells the home folder and those above `start` from it."""
    own = [start, Path(os.path.expanduser("~"))]
    spellings = [Path(spell(one)) for one in own for spell in (os.path.abspath, os.path.realpath)]
    folders = {str(f) for f in (*spellings, *spellings[0].parents, *spellings[1].parents) if f.name}
    longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w./~-])(?:[./]*\.\.)?({longest_first})(?![\w.-])")

    def hide(value: Any) -> Any:
        if type(value) is not str or value.startswith("data:image/"):  # A macro's text is done.
            return value
        return pattern.sub(lambda found: shareable(found[1], start), value)

    return hide


def _write(path: File, template: str, **values: Any) -> None:
    start = Path(path).parent
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_without_folders(start),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure_name": _figure_name, "number": format, "shown": shown}
    environment.filters["from_page"] = lambda p: shareable(p, start) if os.path.isabs(p) else p
    environment.globals |= {"charted": charts, "count": count, "plural": plural}
    page = environment.get_template(template).render(values)
    with writing(path) as draft:
        draft.write_text(spelled_out(page), encoding="utf-8")
