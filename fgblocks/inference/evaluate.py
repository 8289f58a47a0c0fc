"""Score a model on the task that it and the data imply."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..data.examples import UNLABELLED, Example, Examples, count, first_few, label_indices
from ..data.inputs import Inputs, compares_by_cosine
from ..data.opening import inputs_for, is_multi_image, name_of, open_model, scored_split
from ..files import write_csv, write_json
from ..models.model import Model
from ..options.commands import EvaluateOptions
from ..options.declaring import command
from ..results import Record
from ..runtime import Runtime
from ..tasks.classification import Classification
from ..tasks.open_set import answer_figures, open_set_figures, split_off_strangers
from ..tasks.places import Places
from ..tasks.registry import tasks_for_scoring
from ..tasks.score import Row, Score
from ..tasks.task import Task, check_outputs, new_rows
from ..training.preparing import read_examples

log = logging.getLogger("fgblocks")


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Record:
    """Score a model on the test split or, without one, on val or on all of the data.

    The keywords are the command's flags. Returns what `--json` holds. With `ranks`, a classifier is
    also scored by the recall of the vectors that it classifies. With `rerank`, that many of each
    query's first matches are ordered again by local features.
    """
    runtime, loaded = Runtime.of(options), open_model(options.model)
    every = read_examples(options, is_multi_image(loaded), loaded)
    examples = every.split(split := scored_split(every))
    examples = _with_seen_marked(examples, loaded)
    if unlabelled := every.split(UNLABELLED):
        log.warning("Left out %s with no label.", count(unlabelled))
    ranks, radius = sorted(set(options.ranks)), options.match_radius
    *firsts, last = tasks_for_scoring(
        examples, options.task, loaded, ranks, radius, options.taxonomy
    )
    main, *others = *firsts, last.with_options(rerank=options.rerank or None)
    main = main.changed(training=every.split("train"))
    strangers = examples.take([])
    if isinstance(main, Classification):
        examples, strangers = split_off_strangers(examples, main.names)
    inputs = inputs_for(loaded, examples, runtime, targets=main.targets, frames=options.frames)

    log.info("%s", protocol := _protocol(main, loaded, examples))
    outputs, score = main.evaluate(loaded, inputs)
    score.warn()
    split = "query" if isinstance(main, Places) else split.replace("train", "all")
    figures: Row = {"task": main.name, "split": split, "photos": len(score.examples)}
    figures |= score.figures
    for other in others:
        log.info("%s", _protocol(other, loaded, examples))
        _, extra = other.evaluate(loaded, inputs)
        extra.warn()
        figures |= {key: value for key, value in extra.figures.items() if key not in figures}
    figures["trained_on"], seen = _trained_on(loaded, score)
    met: list[Row] = []
    if isinstance(main, Classification) and (strangers or loaded.config.min_probability):
        known = main.predictions(outputs, blank=main.blank(inputs))
        met = _predictions(main, replace(inputs.with_examples(strangers), targets=None))
        table = _answer_table([*examples, *strangers], known + met)
        known = [known[row] for row in new_rows(examples)]
        rows = new_rows(strangers)
        strangers, met = strangers.take(rows), [met[row] for row in rows]
        figures |= answer_figures([*score.examples, *strangers], known + met)
        figures |= {"open_set": open_set_figures(known, met)} if met else {}
    else:
        table = _table(score)
    write_json(options.json, figures)
    write_csv(options.csv, table)
    if options.report:
        from ..reports.pages import write_score_page

        title = f"{name_of(options.model)} on {name_of(options.data)}"
        write_score_page(options.report, title, protocol, score, seen, figures, strangers, met)
    return Record(figures, f"Evaluation: {score}")


def _predictions(task: Classification, strangers: Inputs) -> list[Row]:
    if not strangers:
        return []
    names = sorted({example.label for example in strangers.examples})
    log.info("These classes are new, so they are scored as an open set: %s.", first_few(names, 10))
    check_outputs(outputs := strangers.outputs(strangers.model).values, strangers.examples)
    return task.predictions(outputs, blank=task.blank(strangers))


def _answer_table(examples: Sequence[Example], predictions: Sequence[Row]) -> list[Row]:
    """Return a row for every example, with what `predict` would answer."""
    has_copies = any(example.copy_of for example in examples)
    return [
        {
            **example.record(),
            "label": example.label,
            "predicted": found["label"],
            "probability": found["probability"],
            "right": example.label in label_indices([found["label"]]),
            **({"duplicate": bool(example.copy_of)} if has_copies else {}),
            "unknown": found["unknown"],
            "answer": found["answer"],
        }
        for example, found in zip(examples, predictions, strict=True)
    ]


def _protocol(task: Task, model: Model, examples: Examples) -> str:
    """Say how the examples of one split are scored."""
    where = f"the {count(examples)} of the {examples[0].split} split"
    if examples[0].split in ("train", "all"):
        where = f"all {count(examples)}, as there is no test or val split"
    metric = "cosine" if compares_by_cosine(model) else "Euclidean distance"
    by = "" if task.class_names else f" Photos are compared by {metric}."
    if rerank := getattr(task, "rerank", 0):
        by += f" The first {rerank:,} matches are ordered again by local features."
    return f"Task: {task.name}, {task.describe(examples)}, on {where}.{by}"


def _with_seen_marked(examples: Examples, model: Model) -> Examples:
    """Mark the files that the model was fitted on as copies, unless they are all that is scored."""
    known = set(model.config.fitted_on or ())
    if all(e.short_digest in known for e in examples if e.role != "database"):
        return examples
    return examples.with_rows(
        replace(e, copy_of=e.copy_of or e.path) if e.short_digest in known else e for e in examples
    )


def _trained_on(model: Model, score: Score) -> tuple[int | None, list[str]]:
    """Count the examples that the model was fitted on, if it remembers. Warn if it is all."""
    examples = (score.with_duplicates or score).examples
    if model.config.fitted_on is None or not examples[0].digest:
        return None, []
    known = set(model.config.fitted_on)
    if (seen := sum(example.short_digest in known for example in examples)) < len(examples):
        return seen, []
    note = f"The model was fitted on all of these {count(examples)}, so the score is too high."
    log.warning("%s", note)
    return seen, [note]


def _table(score: Score) -> list[Row]:
    """Return a row for every example, the copies included."""
    if not (whole := score.with_duplicates):
        return list(score.table())
    rows = zip(whole.table(), whole.examples, strict=True)
    return [row | {"duplicate": bool(example.copy_of)} for row, example in rows]
