"""Run a model on photos, and put its outputs in the words of its task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.examples import Example, Examples, count
from ..data.opening import inputs_for, name_of, note_faults, open_model, open_photos
from ..files import write_csv, write_json
from ..models.model import Model
from ..options.commands import PredictOptions
from ..options.declaring import command
from ..results import Records
from ..runtime import Runtime
from ..tasks.registry import task_of
from ..tasks.task import Task, check_outputs


@command(PredictOptions)
def predict(options: PredictOptions) -> Records:
    """Name the likeliest classes of photos, and mark those that are like no class.

    The keywords are the command's flags. Returns what `--json` holds: a record for each photo,
    in order, with its `path`. One that cannot be read has nulls, and the reason as its `error`.
    Within a folder, such a file is skipped.
    """
    runtime, loaded = Runtime.of(options), open_model(options.model)
    task = task_of(loaded).with_options(
        taxonomy=options.taxonomy,
        min_probability=options.min_probability,
        novelty_threshold=options.novelty_threshold,
    )
    task = task.for_model(loaded)
    asked = open_photos(loaded, options.photos, options, "keep")
    examples = asked.with_rows(example for example in asked if not example.fault)
    inputs = inputs_for(loaded, examples, runtime, options.cache, frames=options.frames)
    predictions, blank = list[dict[str, Any]](), task.blank(inputs)
    for outputs, _ in inputs.run(loaded):
        rows = slice(len(predictions), len(predictions) + len(outputs))
        check_outputs(outputs, examples[rows])
        predictions += task.predictions(outputs, options.top, blank[rows])
    if inputs.cache:
        inputs.cache.report()
    result = _in_order(asked, predictions, task)
    write_json(options.json, result)
    write_csv(options.csv, result.rows)
    if options.report:
        from ..reports.pages import write_predictions_page

        answered = [record for e, record in zip(asked, result, strict=True) if not e.fault]
        title = f"Predictions of {name_of(options.model)}"
        write_predictions_page(options.report, title, examples, answered, result.notes)
    if options.explain and runtime.is_first:
        draw(loaded, asked, [_title(record) for record in result], Path(options.explain))
    return result


def _in_order(asked: Examples, predictions: Sequence[dict[str, Any]], task: Task) -> Records:
    """Give each example its prediction or, if it has a fault, the same keys with no values."""
    result, remaining = Records(summary=f"Predictions for {count(asked)}"), iter(predictions)
    # It keeps its rank, so that the rows of rank 1 are one for each photo.
    blank = {key: 1 if key == "rank" else None for key in task.table(predictions[0])[0]}
    for example in asked:
        if example.fault:
            error = {"error": example.fault}
            prediction, rows = dict.fromkeys(predictions[0]) | error, [blank | error]
        else:
            prediction = next(remaining)
            rows = task.table(prediction)
        result.append(example.record() | prediction)
        result.rows += [example.record() | row for row in rows]
    result.notes = task.summary(predictions) + note_faults(asked)
    return result


def draw(model: Model, examples: Sequence[Example], titles: Sequence[str], folder: Path) -> None:
    """Write a picture of what the blocks saw in each photo."""
    from ..reports.explain import explain

    # Numbered, since photos of different folders may share a name.
    for number, (example, title) in enumerate(zip(examples, titles, strict=True), 1):
        if not example.fault:
            explain(model, example, title, folder / f"{number:04}-{example.path.stem}.png")


def _title(prediction: Mapping[str, Any]) -> str:
    best = (prediction.get("top") or [None])[0]
    return "{label} ({probability:.0%})".format(**best) if best else ""
