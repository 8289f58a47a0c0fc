"""Choose and caption the photos that pages show: predictions, suspects and mistakes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..data.examples import Example, first_few, key_of
from ..tasks.accuracy import Accuracy
from ..tasks.multilabel import Precision
from ..tasks.score import Score
from . import charts
from .charts import Record
from .thumbnails import Thumbnail, thumbnail

MAX_PHOTOS = 96
MAX_STRIPS, STRIP_PHOTOS = 6, 4
MAX_COPIES = 12
MAX_NAMES = 12  # labels or values under one photo
MAX_PAIRS = 8
PAIR_PHOTOS = 3
MAX_MISTAKES = 36
MATRIX_CLASSES = 30
Facts = dict[str, str]


class Gallery(NamedTuple):
    cards: list[tuple[Thumbnail, Facts]]  # the first few
    total: int


def gallery(
    rows: Sequence[Any], card: Callable[[Any], tuple[Example, Facts]], most: int = MAX_PHOTOS
) -> Gallery:
    cards = [(thumbnail(example), facts) for example, facts in map(card, rows[:most])]
    return Gallery(cards, len(rows))


def doubt(label: str, verb: str, other: str, probability: float) -> Facts:
    return {"Labelled": label, f"{verb} ({probability:.0%})": other}


def of_fit(fitted: Any) -> dict[str, Any]:
    """Return the suspect and the unlabelled photos, the largest groups and the copies."""
    by_record = {example.key: example for example in fitted.read}
    whole = {str(e.path): e for example in fitted.read for e in (example, *example.members)}
    groups = defaultdict(list)
    for example in fitted.examples.split("train"):
        groups[example.group].append(example)
    bursts = [members for name, members in groups.items() if name and len(members) > 1]

    def suspect(record: Record) -> tuple[Example, Facts]:
        facts = doubt(record["label"], "Likelier", record["likelier"], record["probability"])
        return by_record[key_of(record)], facts

    def strip(members: list[Example]) -> list[Thumbnail]:
        step = max(1, len(members) // STRIP_PHOTOS)
        return [thumbnail(example) for example in members[::step][:STRIP_PHOTOS]]

    bursts.sort(key=len, reverse=True)
    copies = [[whole[path] for path in pair] for pair in fitted.duplicates[:MAX_COPIES]]
    return {
        "suspects": gallery(fitted.mislabelled, suspect),
        "to_label": gallery(fitted.to_label, lambda r: (by_record[key_of(r)], _guess(r))),
        "strips": [(members, strip(members)) for members in bursts[:MAX_STRIPS]],
        "copies": [[(e.split, thumbnail(replace(e, cropped=False))) for e in p] for p in copies],
    }


def of_predictions(examples: Sequence[Example], predictions: Sequence[Record]) -> dict[str, Any]:
    """Return the unknown photos, the others from the least sure up, and each label's count."""

    def card(row: int) -> tuple[Example, Facts]:
        return examples[row], _guess(predictions[row])

    rows = sorted(range(len(examples)), key=lambda row: _certainty(predictions[row]))
    known = [row for row in rows if not predictions[row].get("unknown")]
    labels = Counter(label for row in known for label in _labels(predictions[row]))
    return {
        "unknown": gallery([row for row in rows if predictions[row].get("unknown")], card),
        "known": gallery(known, card, 2 * MAX_PHOTOS),
        "ordered": any("top" in prediction for prediction in predictions),
        "labels": labels.most_common(),
    }


def of_strangers(examples: Sequence[Example], predictions: Sequence[Record]) -> Gallery:
    """Return the photos of new classes that are not called unknown, the least novel first."""
    passed = [pair for pair in zip(examples, predictions, strict=True) if not pair[1]["unknown"]]
    passed.sort(key=lambda pair: pair[1]["novelty"])
    return gallery(passed, lambda pair: (pair[0], {"Labelled": pair[0].label} | _guess(pair[1])))


def of_accuracy(score: Accuracy) -> dict[str, Any]:
    """Return a classifier's confused pairs, surest mistakes, classes, matrix and charts."""
    names = score.class_names
    labels, predicted = score.labels.tolist(), score.predicted.tolist()
    wrong, typical, rows_by_pair = [], dict[int, int](), defaultdict(list)
    for row in score.confidence.argsort(descending=True, stable=True).tolist():
        if labels[row] == predicted[row]:
            typical.setdefault(labels[row], row)
        else:
            wrong.append(row)
            rows_by_pair[labels[row], predicted[row]].append(row)

    commonest = sorted(rows_by_pair.items(), key=lambda item: -len(item[1]))[:MAX_PAIRS]
    pairs = [
        {
            "label": names[label],
            "predicted": names[other],
            "count": len(rows),
            "photos": [thumbnail(score.examples[row]) for row in rows[:PAIR_PHOTOS]],
            "lookalike": thumbnail(score.examples[typical[other]]) if other in typical else None,
        }
        for (label, other), rows in commonest
    ]

    def card(row: int) -> tuple[Example, Facts]:
        given, other = names[labels[row]], names[predicted[row]]
        return score.examples[row], doubt(given, "Taken for", other, float(score.confidence[row]))

    classes = sorted(score.per_class.items(), key=lambda c: (c[1]["recall"], c[1]["precision"]))
    return {
        "pairs": pairs,
        "pair_count": len(rows_by_pair),
        "worst": gallery(wrong, card, MAX_MISTAKES),
        "classes": classes,
        "matrix": _matrix(score),
        "reliability": charts.reliability(score),
        "answers": charts.answers(score),
    }


def of_labels(score: Precision) -> dict[str, Any]:
    """Return the photos whose labels are most wrong, and the labels from the weakest up."""
    errors = (score.logits >= 0).float() - score.targets

    def card(row: int) -> tuple[Example, Facts]:
        chances = score.logits[row].sigmoid()
        facts = {"Labelled": first_few(score.examples[row].labels, MAX_NAMES) or "None"}
        for title, error in (("Missed", -1), ("Wrongly added", 1)):
            labels = (errors[row] == error).nonzero()[:, 0].tolist()
            if named := [f"{score.names[label]} ({chances[label]:.0%})" for label in labels]:
                facts[title] = first_few(named, MAX_NAMES)
        return score.examples[row], facts

    order = score.losses.argsort(descending=True, stable=True)
    classes = sorted(score.figures["per_class"].items(), key=lambda item: item[1]["ap"])
    wrong = order[errors.any(1)[order]].tolist()
    return {"worst": gallery(wrong, card, MAX_MISTAKES), "classes": classes}


def of_losses(score: Score) -> dict[str, Any]:
    """Return the photos with the largest losses, which every task's score has."""

    def card(row: int) -> tuple[Example, Facts]:
        example = score.examples[row]
        return example, {"Labelled": example.label, "Loss": f"{score.losses[row]:.4g}"}

    order = score.losses.argsort(descending=True, stable=True).tolist()
    return {"worst": gallery(order, card, MAX_MISTAKES)}


def _matrix(score: Accuracy) -> list[tuple[str, int, list[int]]]:
    """Return each class's name, size and row. Of too many classes, keep the most confused."""
    labels = score.labels.tolist()
    sizes, cells = Counter(labels), Counter(zip(labels, score.predicted.tolist(), strict=True))
    shown = list(range(len(score.class_names)))
    if len(shown) > MATRIX_CLASSES:
        confused = (one for (a, b), _ in cells.most_common() if a != b for one in (a, b))
        shown = sorted(list(dict.fromkeys(confused))[:MATRIX_CLASSES])
    return [(score.class_names[a], sizes[a], [cells[a, b] for b in shown]) for a in shown]


def _labels(prediction: Record) -> list[str]:
    return prediction.get("labels", [prediction["label"]] if "label" in prediction else [])


def _certainty(prediction: Record) -> float:
    """Return the least probability among the labels that were given."""
    given = prediction.get("top", [])[: len(_labels(prediction)) or 1]
    return min((one["probability"] for one in given), default=1.0)


def _guess(prediction: Record) -> Facts:
    """Caption a prediction of several labels, of one class, or of a plugin's own values."""
    if "labels" in prediction:
        chances = {
            one["label"]: f" ({one['probability']:.0%})" for one in prediction.get("top", ())
        }
        labels = [label + chances.get(label, "") for label in prediction["labels"]]
        return {"Likely labels": first_few(labels, MAX_NAMES) or "None"}
    if {"label", "probability"} <= prediction.keys():
        facts = {f"Likeliest ({prediction['probability']:.0%})": prediction["label"]}
        answer = prediction.get("answer", prediction["label"])
        return facts if answer == prediction["label"] else facts | {"Answer": answer or "Not sure"}
    values = [(key, value) for key, value in prediction.items() if key not in ("path", "box")]
    return {key: f"{v:.4g}" if isinstance(v, float) else str(v) for key, v in values[:MAX_NAMES]}
