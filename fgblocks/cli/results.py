"""What the commands found, on the console."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

from ..results import Records
from . import printing

if TYPE_CHECKING:
    from ..training.fitted import Fitted

SHOWN_CLASSES = 10
SHOWN_PHOTOS = 5
SIGNIFICANT = 0.05
_COSTS = ("Width", "Size", "GFLOPs", "ms")


def show_fit(fitted: "Fitted") -> None:
    details, groups, failed = fitted.details, fitted.groups, fitted.selection.left_out.failed
    for spec, cause in failed.items():
        if spec != fitted.model.spec:
            printing.say(f"Left out {spec}: {cause}")
    if groups["source"] == "found":
        printing.say(
            f"Found look-alikes, such as bursts: the training photos make {groups['count']:,} "
            "groups, each kept in one fold.\nThe folds cannot foresee another day or camera; only "
            "fresh photos can. --report shows some groups. If all are independent, pass "
            "--groups none."
        )
    elif groups["source"] != "none":
        printing.say(
            f"The training photos are in {groups['count']:,} groups, each kept in one fold."
        )
    if suspects := fitted.mislabelled:
        printing.say(
            f"\nLabels that may be wrong: {len(suspects):,}, all in --report. The likeliest:"
        )
        rows = [[s["path"], s["label"], s["likelier"], f"{s['probability']:.2f}"] for s in suspects]
        printing.table(("Path", "Label", "Likelier", "Probability"), rows[:SHOWN_PHOTOS], 1)
    if fitted.to_label:
        printing.say(
            f"\n{len(fitted.to_label):,} rows have no label yet. --csv and --report list them, "
            "the most useful to label first."
        )
    if len(fitted.ranking) > 1:
        _show_ranking(fitted)
    printing.say(f"\nSpec: {fitted.model.spec}")
    for line in details["description"]:
        printing.say(f"  {line}")
    if details["labels"]:
        printing.say(details["labels"])
    if fitted.folds:
        printing.say(f"Cross-validated {fitted.folds}")
    if fitted.score:
        printing.say(f"Test {fitted.score}")
    if fitted.model.spec in failed:  # The warning has said that it is saved.
        raise typer.Exit(1)


def show_comparison(records: Records) -> None:
    measure = next(key for key in records[0] if key.endswith("_by_seed")).removesuffix("_by_seed")
    rows = []
    for record in records:
        spread, p_value = record[f"{measure}_std"], record["p_value"]
        score = _number(record[measure]) + ("" if spread is None else f" ± {spread:.2g}")
        verdict = "best"
        if p_value is not None:
            verdict = f"{'worse' if p_value < SIGNIFICANT else 'not clear'}, p = {p_value:.2g}"
        figures = [score, _range(record["interval"]), verdict, _text(record["epoch_by_seed"], 0)]
        rows.append([record["spec"], *figures, *_costs(record)])
    header = ("Spec", _title(measure), "95% interval", "Against the best", "Epochs", *_COSTS)
    printing.table(header, rows, numbers=8)
    if records.notes:  # The failures, which have been named.
        raise typer.Exit(1)


def show_evaluation(figures: Mapping[str, Any]) -> None:
    measure = ""
    for name, value in figures.items():
        if name == "interval" and value:
            printing.say(f"interval: {value[0]:.2f} to {value[1]:.2f} (95%, of {measure})")
        elif name in ("levels", "with_duplicates", "open_set"):
            printing.say(f"{name}: " + ", ".join(f"{k} {_text(v, 2)}" for k, v in value.items()))
        elif value is not None and not isinstance(value, dict | list):
            printing.say(f"{name}: {_text(value, 3 if name == 'calibration_error' else 2)}")
            if isinstance(value, float):
                measure = measure or name
    if per_class := figures.get("per_class"):
        ranked = sorted(per_class.items(), key=lambda c: c[1].get("ap", c[1]["recall"]))
        weakest = ranked[:SHOWN_CLASSES]
        printing.say("")
        if len(per_class) > SHOWN_CLASSES:
            printing.say(
                f"The {SHOWN_CLASSES} weakest of {len(per_class)} classes; --json has all."
            )
        header = ["Class", *(key.upper() if len(key) < 3 else key.title() for key in weakest[0][1])]
        rows = [[name, *(_text(value, 1) for value in own.values())] for name, own in weakest]
        printing.table(header, rows, len(header) - 1)


def show_rows(records: Records) -> None:
    """Print the rows of a result's CSV file, without the columns that say nothing."""
    rows = records.rows
    keys = [key for key in rows[0] if key != "error"]  # The notes give the reasons.
    keys = [k for k in keys if any(row.get(k) is not None for row in rows) or k == "answer"]
    keys = [key for key in keys if key != "rank" or any(row[key] > 1 for row in rows)]
    words = max(i for i, key in enumerate(keys) if key in ("path", "label", "labels"))
    cells = ([_text(row.get(key), 3) or "-" for key in keys] for row in rows)
    printing.table([key.capitalize() for key in keys], cells, len(keys) - words - 1)
    for note in records.notes:
        printing.say(note)


def _show_ranking(fitted: "Fitted") -> None:
    """Show the winner, a few alternatives, and plain averaging."""
    details, measure = fitted.details, fitted.ranked_by
    records = {record["spec"]: record for record in fitted.ranking}
    winner = records[fitted.model.spec]
    printing.say(f"\nHeads ranked on {details['ranked_on']}, by {details['method']}:")
    rows = [
        [
            mark,
            spec,
            _number(records[spec][measure]),
            _text(records[spec]["held_out_loss"], 3),
            *_costs(records[spec]),
        ]
        for spec, mark in fitted.selection.shortlist().items()
    ]
    printing.table(("", "Spec", _title(measure), "Loss", *_COSTS), rows, numbers=6)
    if winner != fitted.ranking[0]:
        printing.say("The least loss is within noise of a smaller model's, so that one is taken.")
    untried = len(details["needs_training"])
    more = f", and {untried} heads that need gradient training" if untried else ""
    printing.say("The winner was picked by these figures, so its own flatter it a little.")
    if (trials := len(records) + len(details["screened"])) > len(rows) or untried:
        printing.say(f"--report and --json list all {trials} trials{more}.")


def _costs(record: Mapping[str, Any]) -> list[str]:
    size = f"{record['total_parameters'] / 1e6:.1f} M"
    return [
        f"{record['width']:,}",
        size,
        f"{record['gflops']:.2f}",
        f"{record['milliseconds']:.1f}",
    ]


def _number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 or value == 0 else f"{value:#.3g}"


def _range(ends: Sequence[float] | None) -> str:
    return " to ".join(map(_number, ends or ()))


def _title(measure: str) -> str:
    return {"top1": "Top-1", "recall@1": "Recall@1", "map": "mAP", "agreement": "Agreement"}.get(
        measure, measure
    )


def _text(value: Any, decimals: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join(f"{number:g}" for number in value)
    return (
        f"{value:.{decimals}f}" if isinstance(value, float) else "" if value is None else str(value)
    )
