"""The small commands that have no function in Python: list, show, check and import."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..data.examples import first_few
from ..options.commands import ImportOptions
from ..options.declaring import Option, command
from ..options.shared import InChans, InputSize
from ..spec import registry
from ..spec.contract import declaration
from ..spec.errors import SpecError
from ..spec.options import parameters
from ..spec.parser import Term, value_text
from . import printing

if TYPE_CHECKING:
    from ..saving.config import ModelConfig


def list_(
    options: Annotated[
        bool, Option("Also show kinds and options; this imports every plugin.")
    ] = False,
) -> None:
    """List the installed blocks and who provides them."""
    entries = sorted(registry.entries(), key=registry.usable_name)
    versions = {name: registry.version(name) for name in {e.distribution for e in entries}}
    rows = [
        [registry.usable_name(entry), f"{entry.distribution} {versions[entry.distribution] or ''}"]
        + (_details(entry) if options else [])
        for entry in entries
    ]
    printing.table(["Block", "Provider", *(["Kinds", "Options", "About"] if options else [])], rows)
    hint = "" if options else " `fgblocks list --options` shows each block's options."
    printing.say(f"\nCombinators: {', '.join(registry.COMBINATORS)}.{hint}")


def _details(entry: registry.Entry) -> list[str]:
    try:
        factory = registry.resolve(Term(entry.qualified))[1]
    except SpecError as error:
        return ["", "", str(error).splitlines()[0]]
    declared = declaration(factory)
    assert declared is not None
    options = (
        name if p.default is p.empty else f"{name}={value_text(p.default)}"
        for name, p in parameters(factory).items()
    )
    about = (factory.__doc__ or "").strip().partition("\n")[0]
    return [f"{declared.takes} -> {declared.gives}", " ".join(options), about]


def show(
    spec: Annotated[
        str,
        Option('A spec, such as "resnet18+aken", or a saved model.', argument=True, role="input"),
    ],
    num_classes: Annotated[int | None, Option("Ends a vector in a classifier.", min=1)] = None,
    input_size: InputSize = None,
    in_chans: InChans = 3,
) -> None:
    """Show a model's steps, with their shapes and parameter counts."""
    from ..models.build import build_model
    from ..models.builder import NoClassesError
    from ..models.load import is_saved, load_model
    from ..models.model import Model

    def build(classes: int | None) -> Model:
        return build_model(spec, num_classes=classes, input_size=input_size, in_chans=in_chans)

    if is_saved(spec):
        model = load_model(spec)
        for name, value in _saved_facts(model.config).items():
            printing.say(f"{name}: {value}")
    else:
        try:
            model = build(num_classes)
        except NoClassesError:
            model = build(1000)
            printing.say("For 1000 classes; --num-classes sets another number.")
    rows = [
        (path, str(s.takes), str(s.gives), f"{sum(p.numel() for p in s.module.parameters()):,}")
        for path, s in model.named_steps()
    ]
    rows.append(("total", "", "", f"{sum(p.numel() for p in model.parameters()):,}"))
    printing.table(("Step", "Takes", "Gives", "Parameters"), rows, numbers=1)
    printing.say(f"\n{model.config.resolved_spec}")


def _saved_facts(config: "ModelConfig") -> dict[str, object]:
    facts = {
        "Spec": config.spec,
        "Classes": first_few(config.class_names or [], 10),
        "Preprocessing": ", ".join(f"{k}={v}" for k, v in (config.preprocessing or {}).items()),
        "Calibrated": ", ".join(config.calibrated),
        "Temperature": config.temperature if config.temperature != 1 else None,
        "Novelty threshold": config.novelty_threshold,
        "Least probability of an answer": config.min_probability,
    }
    return {name: value for name, value in facts.items() if value not in ("", None)}


def check(
    spec: Annotated[
        str,
        Option(
            "A block, with options if you like, or a chain of them.", argument=True, role="input"
        ),
    ],
    skip: Annotated[list[str] | None, Option("A check to leave out, such as compile.")] = None,
) -> None:
    """Run the conformance kit on a block."""
    from ..testing.runner import checks_for, run_check

    failed = False
    for each in checks_for(spec, skip=skip or ()):
        try:
            run_check(spec, check=each)
            printing.say(f"passed  {each.name}")
        except AssertionError as error:
            printing.say(f"FAILED  {each.name}\n{error}")
            failed = True
    raise typer.Exit(int(failed))


@command(ImportOptions)
def import_(options: ImportOptions) -> None:
    from ..models.load import import_checkpoint
    from ..saving.format import check_free, reserved

    check_free(out := Path(str(options.out)), options.overwrite)
    size, mean = options.input_size, options.pixel_mean
    model = import_checkpoint(options.file, input_size=size, pixel_mean=mean)
    with reserved(out, options.overwrite):  # Another run may have saved there meanwhile.
        model.save_pretrained(out)
    _, height, width = model.config.input_shape
    printing.say(f"Imported {model.spec}")
    printing.say(
        f"It resizes photos to {height}x{width} and gives {model.output_shape[0]:,} values."
    )
    printing.say(f"Saved in {out}. The weights keep their authors' licence.")
