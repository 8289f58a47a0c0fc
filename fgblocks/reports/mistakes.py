"""Choose the photos and classes that show where a classifier fails."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.examples import Example
from ..tasks.accuracy import Accuracy
from .thumbnails import Thumbnail, thumbnail

MAX_PAIRS = 8
PAIR_PHOTOS = 3
MAX_MISTAKES = 36
MAX_SUSPECTS = 96
MAX_CLASSES = 2000


@dataclass(frozen=True)
class Doubt:
    """A photo whose label and likeliest class differ."""

    photo: Thumbnail
    label: str
    likelier: str
    probability: float


@dataclass(frozen=True)
class Pair:
    label: str
    predicted: str
    count: int
    photos: list[Thumbnail]
    lookalike: Thumbnail | None  # a photo that does show the predicted class


def of_accuracy(score: Accuracy) -> dict[str, Any]:
    """The first few of each list, beside the length of the whole."""
    names = score.class_names
    labels, predicted = score.labels.tolist(), score.predicted.tolist()
    wrong, typical, rows_by_pair = [], dict[int, int](), defaultdict(list)
    for row in score.confidence.argsort(descending=True, stable=True).tolist():
        if labels[row] == predicted[row]:
            typical.setdefault(labels[row], row)
        else:
            wrong.append(row)
            rows_by_pair[labels[row], predicted[row]].append(row)

    def photo(row: int) -> Thumbnail:
        return thumbnail(score.examples[row])

    commonest = sorted(rows_by_pair.items(), key=lambda item: -len(item[1]))[:MAX_PAIRS]
    pairs = [
        Pair(
            names[label],
            names[other],
            len(rows),
            [photo(row) for row in rows[:PAIR_PHOTOS]],
            photo(typical[other]) if other in typical else None,
        )
        for (label, other), rows in commonest
    ]
    confident = [
        Doubt(photo(row), names[labels[row]], names[predicted[row]], float(score.confidence[row]))
        for row in wrong[:MAX_MISTAKES]
    ]
    classes = sorted(score.per_class.items(), key=lambda c: (c[1]["recall"], c[1]["precision"]))
    return {
        "pairs": pairs,
        "pair_count": len(rows_by_pair),
        "confident": confident,
        "mistake_count": len(wrong),
        "classes": classes[:MAX_CLASSES],
        "class_count": len(classes),
    }


def of_suspects(suspects: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    shown = [
        Doubt(thumbnail(Example(Path(s["path"]))), s["label"], s["likelier"], s["probability"])
        for s in suspects[:MAX_SUSPECTS]
    ]
    return {"shown": shown, "count": len(suspects)}
