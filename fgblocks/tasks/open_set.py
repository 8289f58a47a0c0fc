"""How a classifier's answers fare, also on strangers: the photos of classes that it lacks."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ..data.examples import Example, Examples, label_indices
from .score import Row


def split_off_strangers(examples: Examples, names: Sequence[str]) -> tuple[Examples, Examples]:
    """Return the examples of known classes, and the others. A near miss of a name is refused."""
    known = label_indices(names)
    spellings = {name.casefold(): name for name in known}
    for label in sorted({example.label for example in examples} - known.keys()):
        if name := spellings.get(label.casefold()):
            raise ValueError(f"{examples.source} has the class {label!r}; spell it {name!r}")
    strangers = examples.with_rows(e for e in examples if e.label not in known)
    return examples.with_rows(e for e in examples if e.label in known), strangers


def answer_figures(examples: Sequence[Example], predictions: Sequence[Row]) -> dict[str, Any]:
    """Return the percentage that get an answer, and that of the answers which are right."""
    answers = [(e.label, p["answer"]) for e, p in zip(examples, predictions, strict=True)]
    right = [label in label_indices([answer]) for label, answer in answers if answer is not None]
    return {
        "answered": 100 * len(right) / len(answers),
        "answers_right": 100 * fmean(right) if right else None,
    }


def open_set_figures(known: Sequence[Row], new: Sequence[Row]) -> dict[str, Any]:
    """Say how well the predictions' novelty tells photos of new classes from the others."""
    from sklearn.metrics import roc_auc_score

    novelties = [prediction["novelty"] for prediction in (*known, *new)]
    return {
        "known_photos": len(known),
        "new_photos": len(new),
        "known_called_unknown": 100 * fmean(prediction["unknown"] for prediction in known),
        "new_called_unknown": 100 * fmean(prediction["unknown"] for prediction in new),
        "auroc": float(roc_auc_score([0] * len(known) + [1] * len(new), novelties)),
    }
