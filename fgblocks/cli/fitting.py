"""The commands that choose among heads on frozen backbones."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..files import check_writable
from . import options, printing
from .options import Precision

if TYPE_CHECKING:
    from ..training.fit import Fitted

MAX_VIEWS, MAX_SEEDS = 100, 1000
SHOWN_HEADS, SHOWN_SUSPECTS = 10, 5

Specs = Annotated[
    list[str], Argument(help='Specs such as "resnet18+gem", or bare backbones to find heads for.')
]
Cache = Annotated[Path | None, Option(help="Keep the backbone's features here, for later runs.")]


def fit(
    specs: Specs,
    data: options.Data,
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    json_file: options.Json = None,
    report: options.Report = None,
    cache: Cache = None,
    overwrite: options.Overwrite = False,
    task: options.Task = None,
    columns: options.Columns = None,
    radius: options.Radius = 25,
    tolerance: options.Tolerance = None,
    input_size: options.InputSize = None,
    resize: options.Resize = None,
    in_chans: options.InChans = 3,
    mirror: options.Mirror = True,
    class_embeddings: options.Embeddings = None,
    pretrained: options.Pretrained = True,
    weights: options.Weights = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    precision: options.MixedPrecision = Precision.auto,
    batch_size: options.PassSize = None,
    workers: options.Workers = 0,
) -> None:
    """Find the best head for your photos, fit it with no gradient step, and save the model."""
    shared = _shared_options(locals())
    from ..training.fit import fit as run

    check_writable(json_file, report)
    fitted = run(specs, data, out, overwrite=overwrite, **shared)
    details, spec = fitted.details, fitted.model.spec
    flags = f"--data {shlex.quote(str(data))} --out {shlex.quote(f'{out}-trained')}"
    flags += "".join(
        f" --{n} {v}"
        for n, v in (("task", task), ("input-size", input_size), ("resize", resize))
        if v
    )
    waiting = [
        {"spec": s, "command": f'fgblocks train "{s}" {flags}'} for s in details["needs_training"]
    ]
    result = {"spec": spec, "ranking": fitted.ranking, "test": fitted.test, **details}
    printing.write_json(
        json_file, result | {"needs_training": waiting, "mislabelled": fitted.mislabelled}
    )
    if report and printing.is_first_process():
        from ..reports.pages import write_ranking_page

        caption = f"The model is {spec}. Heads are ranked on {data} by {details['method']}."
        page = details["measure"], fitted.ranking, fitted.score, fitted.mislabelled
        write_ranking_page(report, "The best head", caption, *page)
    _show_fit(fitted, [each["command"] for each in waiting])
    printing.say(f"The model is in {out}")


def compare(
    specs: Specs,
    data: options.Data,
    json_file: options.Json = None,
    report: options.Report = None,
    cache: Cache = None,
    epochs: Annotated[
        int, Option(min=1, max=options.MAX_EPOCHS, help="Epochs before the refit.")
    ] = 6,
    views: Annotated[int, Option(min=1, max=MAX_VIEWS, help="Crops of each training photo.")] = 2,
    seeds: Annotated[int, Option(min=1, max=MAX_SEEDS, help="Runs of each, from --seed on.")] = 1,
    lr: options.Rate = 2e-3,
    task: options.Task = None,
    columns: options.Columns = None,
    radius: options.Radius = 25,
    tolerance: options.Tolerance = None,
    input_size: options.InputSize = None,
    resize: options.Resize = None,
    in_chans: options.InChans = 3,
    mirror: options.Mirror = True,
    class_embeddings: options.Embeddings = None,
    pretrained: options.Pretrained = True,
    weights: options.Weights = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    precision: options.MixedPrecision = Precision.auto,
    batch_size: options.BatchSize = 32,
    workers: options.Workers = 0,
) -> None:
    """Train heads on frozen backbones, and say which differences on the test photos are real."""
    shared = _shared_options(locals())
    from ..training.compare import Comparison, Schedule
    from ..training.frozen import FrozenOptions
    from ..training.summary import summarize

    check_writable(json_file, report)
    schedule = Schedule(epochs, views, lr, seeds)
    comparison = Comparison(specs, data, FrozenOptions(**shared), schedule)
    outcomes = []
    for outcome in comparison.run():
        printing.say(f"{outcome.spec}, seed {outcome.seed}: {outcome.test.value:.1f}")
        outcomes.append(outcome)
        # Written as they come, so that an interruption loses nothing.
        printing.write_json(json_file, records := summarize(outcomes))
    if outcomes:
        best = next(outcome.test for outcome in outcomes if outcome.spec == records[0]["spec"])
        if report:
            from ..reports.pages import write_ranking_page

            write_ranking_page(
                report, "Heads compared", comparison.protocol, best.measure, records, best
            )
        _show_comparison(records, best.measure)
        best.warn()
    if comparison.failed:
        raise ValueError("; ".join(f"{s} failed: {why}" for s, why in comparison.failed.items()))


def _shared_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that `FrozenOptions` takes."""
    from dataclasses import fields

    from ..training.frozen import FrozenOptions

    return {field.name: flags[field.name] for field in fields(FrozenOptions)} | {
        "input_size": options.parse_size(flags["input_size"]),
        "columns": options.parse_columns(flags["columns"]),
        "class_embeddings": flags["class_embeddings"] or (),
    }


def _show_fit(fitted: "Fitted", commands: Sequence[str]) -> None:
    details, ranking, spec = fitted.details, fitted.ranking, fitted.model.spec
    measure = details["measure"]
    if ranking:
        printing.say(f"\nOn {ranking[0]['photos']:,} training examples, {details['method']}:")
        shown = [r for i, r in enumerate(ranking) if i < SHOWN_HEADS or r["spec"] == spec]
        rows = (
            [r["spec"], f"{r[measure]:.1f}", f"{r['held_out_loss']:.3f}", *_costs(r)] for r in shown
        )
        printing.table(("Spec", _title(measure), "Loss", *_COSTS), rows, numbers=5)
    if len(ranking) > 1:
        printing.say(
            "The winner was picked by these figures, so its own is a little high. "
            f"--json lists all {len(ranking)}, and the {len(details['screened'])} first trials."
        )
    for failure in details["failed"]:
        printing.say(f"Left out {failure['spec']}: {failure['error']}")
    if commands:
        printing.say("\nThese heads need gradient training:\n  " + "\n  ".join(commands))
    if suspects := fitted.mislabelled:
        printing.say(
            f"\nThese may be mislabelled; --report shows all {len(suspects)}, with photos:"
        )
        rows = (
            [s["path"], s["label"], s["likelier"], f"{s['probability']:.2f}"]
            for s in suspects[:SHOWN_SUSPECTS]
        )
        printing.table(("Path", "Label", "Likelier", "Probability"), rows, numbers=1)
    printing.say(f"\nSpec: {spec}")
    if score := fitted.score:
        low, high = score.interval
        printing.say(
            f"Test {_title(score.measure).lower()} {score.value:.1f} on {len(score.examples):,} "
            f"examples (95% interval {low:.1f} to {high:.1f})"
        )


def _show_comparison(records: Sequence[Mapping[str, Any]], measure: str) -> None:
    rows = []
    for record in records:
        scores, p_value = record[f"{measure}_by_seed"], record["p_value"]
        spread = f" ({min(scores):.1f} to {max(scores):.1f})" if len(scores) > 1 else ""
        verdict = (
            "best"
            if p_value is None
            else f"{'worse' if p_value < 0.05 else 'not clear'}, p = {p_value:.2g}"
        )
        interval = "{:.1f} to {:.1f}".format(*record["interval"])
        rows.append(
            [record["spec"], f"{record[measure]:.1f}{spread}", interval, verdict, *_costs(record)]
        )
    header = ("Spec", _title(measure), "95% interval", "Against the best", *_COSTS)
    printing.table(header, rows, numbers=6)


_COSTS = ("Width", "Size", "ms a photo")


def _costs(record: Mapping[str, Any]) -> list[str]:
    size = f"{record['total_parameters'] / 1e6:.1f} M"
    return [f"{record['width']:,}", size, f"{record['milliseconds']:.1f}"]


def _title(measure: str) -> str:
    return measure.replace("top1", "top-1").capitalize()
