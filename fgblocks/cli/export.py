"""The command that writes a model as ONNX."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..files import check_writable
from . import options, printing


def export(
    model: options.Saved,
    onnx: Annotated[Path, Option(help="The ONNX file to write.")],
    self_contained: Annotated[
        bool,
        Option(
            "--self-contained",
            help="Put resizing, normalisation, softmax and class names in the file.",
        ),
    ] = False,
) -> None:
    """Write a model as ONNX, once ONNX Runtime agrees with it at another size."""
    from ..inference.export import export_onnx
    from ..models.load import load_model

    check_writable(onnx)
    result = export_onnx(load_model(model), onnx, self_contained=self_contained)
    if result.fixed_because:
        printing.say(f"The image size is fixed. At another size: {result.fixed_because}")
    printing.say(
        f"Wrote {onnx} for input ({', '.join(map(str, result.axes))}); it gives "
        f"{', '.join(result.outputs)}. "
        f"At {result.checked}, ONNX Runtime is within {result.error:.0e} of PyTorch."
    )
