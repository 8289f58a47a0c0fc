"""The training examples whose labels their held-out scores contradict."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..data.examples import Example, label_indices
from .start import HeldOut

LEAST_ODDS = 10  # of the likelier class against the given one
SMALLEST_CLASS = 3  # In a smaller one, a fit without the example knows too little of it.


def find_suspects(
    held_out: HeldOut, examples: Sequence[Example], class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """The likeliest first. `probability` is that of the likelier class."""
    index, judged = label_indices(class_names), [examples[row] for row in held_out.rows]
    labels = torch.tensor([index[example.label] for example in judged])
    sizes = Counter(example.label for example in judged)
    log_probabilities = held_out.scores.log_softmax(1)
    best, likelier = log_probabilities.max(1)
    log_odds = best - log_probabilities.gather(1, labels[:, None])[:, 0]
    return [
        {
            "path": str(judged[i].path),
            "label": judged[i].label,
            "likelier": class_names[int(likelier[i])],
            "probability": float(best[i].exp()),
        }
        for i in log_odds.argsort(descending=True, stable=True).tolist()
        if log_odds[i] >= math.log(LEAST_ODDS) and sizes[judged[i].label] >= SMALLEST_CLASS
    ]
