"""The commands that use a saved model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..files import check_writable
from . import options, printing, results

if TYPE_CHECKING:
    from ..data.examples import Example
    from ..models.model import Model


def evaluate(
    model: options.Saved,
    data: options.Data,
    task: options.Task = None,
    rank: options.Ranks = None,
    radius: options.Radius = 25,
    tolerance: options.Tolerance = None,
    column: options.Columns = None,
    json_file: options.Json = None,
    csv_file: Annotated[Path | None, Option("--csv", help="Also write one row a photo.")] = None,
    report: options.Report = None,
    device: options.Device = None,
    precision: options.MixedPrecision = options.Precision.no,
    batch_size: options.PassSize = None,
    workers: options.Workers = 0,
) -> None:
    """Score a model: top-1 for a classifier, recall@N for descriptors."""
    from ..data.reading import read_data
    from ..inference.evaluate import evaluate as run
    from ..inference.opening import open_model, takes_several
    from ..runtime import Runtime

    check_writable(json_file, csv_file, report)
    columns = options.parse_columns(column)
    runtime = Runtime.create(device, precision, batch_size, workers)
    loaded, sequence = open_model(model), tolerance is not None
    evaluation = run(
        loaded,
        read_data(data, several=takes_several(loaded), columns=columns, sequence=sequence),
        runtime,
        task=task,
        ranks=sorted(set(rank or ())),
        radius=radius if tolerance is None else tolerance,
    )
    if runtime.rank > 0:
        return
    results.show_evaluation(evaluation, json_file, csv_file)
    if report:
        from ..reports.pages import write_score_page

        write_score_page(report, f"{model} on {data}", evaluation.protocol, evaluation.score)


def predict(
    model: options.Saved,
    paths: options.Paths,
    json_file: options.Json = None,
    csv_file: options.Csv = None,
    top: Annotated[int, Option(min=1, help="Classes per photo.")] = 1,
    novelty_threshold: Annotated[
        float | None, Option(help="A greater novelty is unknown; by default the model's own.")
    ] = None,
    explain: options.Explain = None,
    device: options.Device = None,
    precision: options.MixedPrecision = options.Precision.no,
    batch_size: options.PassSize = None,
    workers: options.Workers = 0,
) -> None:
    """Name the likeliest classes of photos, and mark those that are like no class."""
    from ..data.reading import gather
    from ..inference import predict as predicting
    from ..inference.opening import open_model, takes_several
    from ..runtime import Runtime

    check_writable(json_file, csv_file, explain / "0001.png" if explain else None)
    runtime = Runtime.create(device, precision, batch_size, workers)
    loaded = open_model(model)
    predicting.check_classifier(loaded)
    threshold = predicting.novelty_threshold(loaded, novelty_threshold)
    examples = gather(paths, several=takes_several(loaded))
    predictions = list(predicting.predict(loaded, examples, runtime, top, threshold))
    if runtime.rank > 0:
        return
    results.show_predictions(predictions, threshold, json_file, csv_file)
    if explain:
        titles = ["{} ({:.0%})".format(*prediction.ranked[0]) for prediction in predictions]
        _draw(loaded, examples, titles, explain)


def embed(
    model: options.Saved,
    paths: options.Paths,
    out: Annotated[Path, Option(help="The .npy file; the paths go in a .txt beside it.")],
    normalize: Annotated[bool, Option("--normalize", help="Give rows unit length.")] = False,
    explain: options.Explain = None,
    device: options.Device = None,
    precision: options.MixedPrecision = options.Precision.no,
    batch_size: options.PassSize = None,
    workers: options.Workers = 0,
) -> None:
    """Write one float32 descriptor per photo, for `search` or any other index."""
    from ..data.reading import gather
    from ..inference.embed import embed as run
    from ..inference.opening import open_model, takes_several
    from ..inference.stored import check_output, paths_file
    from ..runtime import Runtime

    check_output(out)
    check_writable(explain / "0001.png" if explain else None)
    runtime = Runtime.create(device, precision, batch_size, workers)
    loaded = open_model(model)
    examples = gather(paths, several=takes_several(loaded))
    width = run(loaded, examples, out, runtime, normalize=normalize)
    printing.say(f"Wrote {len(examples)} × {width} to {out}, and paths to {paths_file(out)}")
    if explain and runtime.rank == 0:
        _draw(loaded, examples, [example.path.name for example in examples], explain)


def search(
    model: options.Saved,
    database: Annotated[Path, Option(help="A folder, a table, or the .npy that `embed` wrote.")],
    queries: Annotated[
        list[Path] | None, Argument(help="Files or folders; by default the database's queries.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Matches per query.")] = 5,
    radius: options.Radius = 25,
    tolerance: options.Tolerance = None,
    column: options.Columns = None,
    json_file: options.Json = None,
    csv_file: options.Csv = None,
    report: options.Report = None,
    device: options.Device = None,
    precision: options.MixedPrecision = options.Precision.no,
    batch_size: options.PassSize = None,
    workers: options.Workers = 0,
) -> None:
    """Find the photos of a database that are most like each query."""
    from ..inference.search import search as run

    check_writable(json_file, csv_file, report)
    found = run(
        model,
        database,
        queries or (),
        top=top,
        radius=radius,
        tolerance=tolerance,
        columns=options.parse_columns(column),
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
    )
    if not printing.is_first_process():
        return
    results.show_matches(found, json_file, csv_file)
    if report:
        from ..reports.pages import write_search_page

        write_search_page(report, f"The nearest photos of {database}, by {model}.", found)


def _draw(model: "Model", examples: list["Example"], titles: list[str], folder: Path) -> None:
    from ..reports.explain import explain

    # Numbered, since photos of different folders may share a name.
    for number, (example, title) in enumerate(zip(examples, titles, strict=True), 1):
        explain(model, example, title, folder / f"{number:04}-{example.path.stem}.png")
