"""The commands that choose among heads on frozen backbones."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..files import check_writable
from . import options, printing, rankings
from .options import Precision

MAX_VIEWS, MAX_SEEDS = 100, 1000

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
    given = {"data": data, "out": f"{out}-trained", "task": task, "input-size": input_size}
    given |= {"resize": resize, "tolerance": tolerance, "weights": weights}
    flags = [f"--{name} {shlex.quote(str(v))}" for name, v in given.items() if v is not None]
    flags += [f"--column {shlex.quote(pair)}" for pair in columns or ()]
    flags += [] if pretrained else ["--no-pretrained"]
    commands = {s: " ".join([f'fgblocks train "{s}"', *flags]) for s in details["needs_training"]}
    result = {
        "spec": spec,
        "test": fitted.test,
        "ranking": fitted.ranking,
        **details,
        "needs_training": [{"spec": s, "command": command} for s, command in commands.items()],
        "mislabelled": fitted.mislabelled,
    }
    printing.write_json(json_file, result)
    if report and printing.is_first_process():
        from ..reports.pages import write_ranking_page

        caption = (
            f"The model is {spec}. The list of models never saw the test photos: it gives "
            f"{details['method']}, from the training photos of {data}, in the order of that loss."
        )
        page = details["measure"], fitted.ranking, fitted.score, fitted.mislabelled
        write_ranking_page(report, "The best head", caption, *page)
    rankings.show_fit(fitted, list(commands.values()))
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
        rankings.show_comparison(records, best.measure)
        best.warn()
    if failed := comparison.left_out.failed:
        raise ValueError("; ".join(f"{spec} failed: {why}" for spec, why in failed.items()))


def _shared_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that `FrozenOptions` takes."""
    from dataclasses import fields

    from ..training.frozen import FrozenOptions

    return {field.name: flags[field.name] for field in fields(FrozenOptions)} | {
        "input_size": options.parse_size(flags["input_size"]),
        "columns": options.parse_columns(flags["columns"]),
        "class_embeddings": flags["class_embeddings"] or (),
    }
