"""What `evaluate`, `predict` and `search` found, as files and on the console.

Files come first, so that a closed pipe, as after `| head`, loses none of them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import write_csv, write_json
from . import printing

if TYPE_CHECKING:
    from ..inference.evaluate import Evaluation
    from ..inference.predict import Prediction
    from ..tasks.accuracy import Accuracy
    from ..tasks.recall import Recall

SHOWN_CLASSES = 10
_YES_NO = {True: "yes", False: "no", None: ""}
_TRUE_FALSE = {True: "true", False: "false", None: ""}


def show_evaluation(
    evaluation: "Evaluation", json_file: Path | None, csv_file: Path | None
) -> None:
    from ..tasks.accuracy import Accuracy
    from ..tasks.recall import Recall

    score, figures = evaluation.score, dict(evaluation.figures)
    write_json(json_file, figures)
    if csv_file and isinstance(score, Accuracy):
        write_csv(csv_file, ("path", "label", "predicted", "probability", "right"), _photos(score))
    if csv_file and isinstance(score, Recall):
        header = ("path", "label", "match", "score", "right", "first_right", "positives")
        write_csv(csv_file, header, _queries(score))

    per_class = figures.pop("per_class", None)
    for name, value in figures.items():
        if name == "interval":
            value = f"{value[0]:.2f} to {value[1]:.2f} (95%, of {score.measure})"
        elif isinstance(value, float):
            value = f"{value:.{3 if name == 'calibration_error' else 2}f}"
        printing.say(f"{name}: {value}")
    if per_class:
        _show_classes(per_class)


def show_predictions(
    predictions: Sequence["Prediction"],
    threshold: float,
    json_file: Path | None,
    csv_file: Path | None,
) -> None:
    write_json(json_file, [_record(prediction) for prediction in predictions])
    rows = [
        (str(each.example.path), rank, label, probability, each.novelty, each.unknown)
        for each in predictions
        for rank, (label, probability) in enumerate(each.ranked, 1)
    ]
    if csv_file:
        write_csv(
            csv_file,
            ("path", "rank", "label", "probability", "novelty", "unknown"),
            ((*row, f"{p:.6f}", round(n, 6), _TRUE_FALSE[u]) for *row, p, n, u in rows),
        )
    printing.table(
        ("Path", "Label", "Probability", "Novelty", "Unknown"),
        ((path, label, f"{p:.3f}", f"{n:.2f}", _YES_NO[u]) for path, _, label, p, n, u in rows),
        numbers=3,
    )
    if math.isfinite(threshold):
        count = f"{sum(each.unknown for each in predictions)} of {len(predictions)}"
        printing.say(f"Unknown, with a novelty above {threshold:.2f}: {count}.")


def show_matches(
    found: Sequence[Mapping[str, Any]], json_file: Path | None, csv_file: Path | None
) -> None:
    write_json(json_file, found)
    rows = [
        (each["query"], rank, match["path"], match["score"], match.get("right"))
        for each in found
        for rank, match in enumerate(each["matches"], 1)
    ]
    if csv_file:
        write_csv(
            csv_file,
            ("query", "rank", "path", "score", "right"),
            ((*row, round(score, 6), _TRUE_FALSE[right]) for *row, score, right in rows),
        )
    width = 5 if any(right is not None for *_, right in rows) else 4
    printing.table(
        ("Query", "Rank", "Match", "Score", "Right")[:width],
        ((query, str(n), path, f"{s:.4f}", _YES_NO[r])[:width] for query, n, path, s, r in rows),
        numbers=width - 3,
    )


def _record(prediction: "Prediction") -> dict[str, Any]:
    ranked = [{"label": label, "probability": value} for label, value in prediction.ranked]
    return {
        "path": str(prediction.example.path),
        **ranked[0],
        "top": ranked,
        "novelty": prediction.novelty,
        "unknown": prediction.unknown,
    }


def _photos(score: "Accuracy") -> Iterator[Sequence[object]]:
    columns = score.predicted.tolist(), score.confidence.tolist(), score.right.tolist()
    for example, label, probability, right in zip(score.examples, *columns, strict=True):
        named = str(example.path), example.label, score.class_names[label]
        yield *named, round(probability, 6), _TRUE_FALSE[right]


def _queries(score: "Recall") -> Iterator[Sequence[object]]:
    for row, query in enumerate(score.examples):
        correct, match = score.correct[row].tolist(), score.database[int(score.matches[row, 0])]
        yield (
            str(query.path),
            query.label,
            str(match.path),
            round(float(score.similarities[row, 0]), 6),
            _TRUE_FALSE[correct[0]],
            correct.index(True) + 1 if any(correct) else "",
            int(score.positives[row]),
        )


def _show_classes(per_class: Mapping[str, Mapping[str, float]]) -> None:
    weakest = sorted(per_class.items(), key=lambda item: item[1]["recall"])[:SHOWN_CLASSES]
    printing.say("")
    if len(per_class) > SHOWN_CLASSES:
        printing.say(f"The {SHOWN_CLASSES} weakest of {len(per_class)} classes; --json has all.")
    printing.table(
        ("Class", "Precision", "Recall", "Photos"),
        ((n, f"{f['precision']:.1f}", f"{f['recall']:.1f}", str(f["photos"])) for n, f in weakest),
        numbers=3,
    )
