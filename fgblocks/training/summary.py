"""A comparison's outcomes as records, with what it takes to tell whether a difference is real."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch

from ..tasks.accuracy import Accuracy
from ..tasks.score import paired_p_value, wilson_interval
from .compare import Outcome


def summarize(outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
    """One record for each spec, best first. Figures are means over seeds; curves are one seed's."""
    by_spec = defaultdict(list)
    for outcome in outcomes:
        by_spec[outcome.spec].append(outcome)
    # For each test example, the share of the seeds that got it right.
    shares = {
        spec: torch.stack([run.test.right for run in runs]).double().mean(0)
        for spec, runs in by_spec.items()
    }
    order = sorted(by_spec, key=lambda spec: -float(shares[spec].mean()))
    best, records = shares[order[0]], []
    for spec in order:
        own = shares[spec]
        # With one seed, this sign test is McNemar's.
        p_value = None if spec == order[0] else paired_p_value(own > best, own < best)
        interval = wilson_interval(round(float(own.sum())), len(own))
        records.append(_record(by_spec[spec]) | {"interval": list(interval), "p_value": p_value})
    return records


def _record(runs: list[Outcome]) -> dict[str, Any]:
    first, measure = runs[0], runs[0].test.measure
    record = {
        "spec": first.spec,
        measure: fmean(run.test.value for run in runs),
        f"{measure}_by_seed": [run.test.value for run in runs],
        "width": first.width,
        "parameters": first.parameters,
        "total_parameters": first.cost.parameters,
        "milliseconds": min(run.cost.milliseconds for run in runs),
        "seconds": fmean(run.seconds for run in runs),
        "loss": first.losses,
        f"validation_{measure}": first.validation,
        "best_epoch": first.best_epoch,
    }
    figures = [run.test.figures for run in runs]
    for name, value in figures[0].items():
        if isinstance(value, float):
            record.setdefault(name, fmean(each[name] for each in figures))
    if isinstance(score := first.test, Accuracy):
        wrong = ~score.right
        pairs = Counter(
            zip(score.labels[wrong].tolist(), score.predicted[wrong].tolist(), strict=True)
        )
        record["confused"] = [
            {"label": score.class_names[a], "predicted": score.class_names[b], "count": count}
            for (a, b), count in pairs.most_common(5)
        ]
    return record
