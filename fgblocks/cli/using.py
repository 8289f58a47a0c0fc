"""The commands that use a saved model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import files
from . import options, printing


def evaluate(
    model: options.Saved,
    data: options.Data,
    json_file: options.Json = None,
    rank: Annotated[list[int] | None, Option(min=1, help="An N of recall@N; 1, 5 and 10.")] = None,
    radius: Annotated[float, Option(min=0, help="For places: metres that count as right.")] = 25,
) -> None:
    """Score a model: top-1 for a classifier, recall@N for descriptors."""
    from ..workflows.evaluate import evaluate as run
    from ..workflows.inference import open_model

    files.check_writable(json_file)
    result = run(open_model(model), data, sorted(set(rank or (1, 5, 10))), radius)
    printing.write_json(json_file, result)
    for name, value in result.items():
        printing.say(f"{name}: {value:.2f}" if isinstance(value, float) else f"{name}: {value}")


def predict(
    model: options.Saved,
    paths: options.Paths,
    json_file: options.Json = None,
    csv_file: Annotated[Path | None, Option("--csv", help="Also write this CSV file.")] = None,
    top: Annotated[int, Option(min=1, help="Classes per photo.")] = 1,
    explain: Annotated[
        Path | None, Option(help="Draw what the blocks saw, in this folder.")
    ] = None,
) -> None:
    """Name the likeliest classes of photos."""
    from ..workflows import inference

    files.check_writable(json_file, csv_file)
    loaded, photos = inference.open_model(model), inference.gather(paths)
    predictions = list(inference.predict(loaded, photos, top))
    rows = ((str(p.path), label, f"{v:.3f}") for p in predictions for label, v in p.ranked)
    printing.table(("Path", "Label", "Probability"), rows, numbers=1)
    records = []
    for prediction in predictions:
        ranked = [{"label": label, "probability": value} for label, value in prediction.ranked]
        records.append({"path": str(prediction.path), **ranked[0], "top": ranked})
    printing.write_json(json_file, records)
    if csv_file:
        inference.write_predictions(predictions, csv_file)
    if explain:
        from ..workflows.explain import explain as draw

        explain.mkdir(parents=True, exist_ok=True)
        # Numbered, since photos of different folders may share a name.
        for number, (photo, record) in enumerate(zip(photos, records, strict=True), 1):
            title = f"{record['label']} ({record['probability']:.0%})"
            draw(loaded, photo, title, explain / f"{number:04}-{photo.path.stem}.png")


def embed(
    model: options.Saved,
    paths: options.Paths,
    out: Annotated[Path, Option(help="The .npy file; the paths go in a .txt beside it.")],
    normalize: Annotated[bool, Option("--normalize", help="Give rows unit length.")] = False,
) -> None:
    """Write one float32 descriptor per photo, ready for faiss."""
    from ..workflows import inference

    if out.suffix.lower() != ".npy":
        raise ValueError(f"--out must end in .npy, got {out}")
    files.check_writable(out)
    loaded, photos = inference.open_model(model), inference.gather(paths)
    width = inference.write_descriptors(loaded, photos, out, normalize)
    printing.say(f"Wrote {len(photos)} × {width} to {out}, and paths to {out.with_suffix('.txt')}")


def export(
    model: options.Saved, onnx: Annotated[Path, Option(help="The ONNX file to write.")]
) -> None:
    """Write a model as ONNX, once ONNX Runtime agrees with it at another size."""
    from ..models.load import load_model
    from ..workflows.export import export_onnx

    files.check_writable(onnx)
    result = export_onnx(load_model(model), onnx)
    if result.fixed_because:
        printing.say(f"The image size is fixed. At another size: {result.fixed_because}")
    printing.say(
        f"Wrote {onnx} for input ({', '.join(map(str, result.axes))}). "
        f"At {result.checked}, ONNX Runtime is within {result.error:.0e} of PyTorch."
    )
