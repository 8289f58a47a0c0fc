"""What `fit` and `compare` found, on the console."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import printing

if TYPE_CHECKING:
    from ..training.fit import Fitted

SHOWN_HEADS, SHOWN_SUSPECTS = 10, 5
SIGNIFICANT = 0.05
_COSTS = ("Width", "Size", "ms a photo")


def show_fit(fitted: "Fitted", commands: Sequence[str]) -> None:
    if fitted.ranking:
        _show_ranking(fitted)
    for failure in fitted.details["failed"]:
        printing.say(f"Left out {failure['spec']}: {failure['error']}")
    if commands:
        printing.say("\nThese heads need gradient training:\n  " + "\n  ".join(commands))
    if suspects := fitted.mislabelled:
        printing.say(
            f"\n{len(suspects)} labels may be wrong, and --report shows them. The likeliest:"
        )
        rows = [[s["path"], s["label"], s["likelier"], f"{s['probability']:.2f}"] for s in suspects]
        printing.table(("Path", "Label", "Likelier", "Probability"), rows[:SHOWN_SUSPECTS], 1)
    printing.say(f"\nSpec: {fitted.model.spec}")
    if score := fitted.score:
        low, high = score.interval
        printing.say(
            f"Test {_title(score.measure).lower()} {score.value:.1f} on {len(score.examples):,} "
            f"examples (95% interval {low:.1f} to {high:.1f})"
        )


def show_comparison(records: Sequence[Mapping[str, Any]], measure: str) -> None:
    rows = []
    for record in records:
        scores, p_value = record[f"{measure}_by_seed"], record["p_value"]
        spread = f" ({min(scores):.1f} to {max(scores):.1f})" if len(scores) > 1 else ""
        verdict = "best"
        if p_value is not None:
            verdict = f"{'worse' if p_value < SIGNIFICANT else 'not clear'}, p = {p_value:.2g}"
        interval = "{:.1f} to {:.1f}".format(*record["interval"])
        score = f"{record[measure]:.1f}{spread}"
        rows.append([record["spec"], score, interval, verdict, *_costs(record)])
    header = ("Spec", _title(measure), "95% interval", "Against the best", *_COSTS)
    printing.table(header, rows, numbers=6)


def _show_ranking(fitted: "Fitted") -> None:
    details, ranking, measure = fitted.details, fitted.ranking, fitted.details["measure"]
    printing.say(f"\nOn {ranking[0]['photos']:,} training examples, {details['method']}:")
    rows = [
        [each["spec"], f"{each[measure]:.1f}", f"{each['held_out_loss']:.3f}", *_costs(each)]
        for place, each in enumerate(ranking)
        if place < SHOWN_HEADS or each["spec"] == fitted.model.spec
    ]
    printing.table(("Spec", _title(measure), "Loss", *_COSTS), rows, numbers=5)
    if len(ranking) > 1:
        trials = len(ranking) + len(details["screened"])
        printing.say(
            "The winner was picked by these figures, so its own are a little high. "
            f"--json lists all {trials} trials."
        )


def _costs(record: Mapping[str, Any]) -> list[str]:
    size = f"{record['total_parameters'] / 1e6:.1f} M"
    return [f"{record['width']:,}", size, f"{record['milliseconds']:.1f}"]


def _title(measure: str) -> str:
    return measure.replace("top1", "top-1").capitalize()
