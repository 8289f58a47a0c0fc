"""The commands, made from their declared options, and how each one reports and fails."""

import gc
import inspect
import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

import fgblocks

from ..options import commands, scripts
from ..options.declaring import is_first_process
from . import results, tools
from .printing import complain, say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log = logging.getLogger("fgblocks")
# PyTorch has no one type of error for this on the CPU, CUDA and MPS.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_IMPORT = typer.Option("--import", metavar="FILE.py", help="A script that registers blocks.")
_Scripts = Annotated[list[Path] | None, _IMPORT]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"fgblocks {fgblocks.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    imports: _Scripts = None,
) -> None:
    """From photos to the best model, for classifying or for searching. Start with `fit`."""


class _Printer(logging.Handler):
    """Prints the log, and each warning once, though a command may build its backbone twice."""

    def __init__(self) -> None:
        super().__init__()
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            say(message)
        elif is_first_process() and message not in self.warned:
            self.warned.add(message)
            complain(message)


@contextmanager
def _printed_log() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name may hold what the console lacks.
            stream.reconfigure(errors="backslashreplace")
    printer, level = _Printer(), log.level
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)


def _typer_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    """Translate the declaration of an option into Typer's."""
    kind, option = get_args(parameter.annotation)
    if option.choices:
        kind = Literal[option.choices]
    elif PathLike[str] in get_args(kind):
        kind = Path
    flag, default = option.flag_for(parameter.name), parameter.default
    if bool in (kind, *get_args(kind)) and default is not False:
        flag = f"{flag}/--no-{flag[2:]}"
    about = {"help": option.help, "min": option.min, "max": option.max, "metavar": option.metavar}
    declared = typer.Argument(**about) if option.argument else typer.Option(flag, **about)
    return parameter.replace(
        kind=parameter.KEYWORD_ONLY,
        annotation=Annotated[option.typed_as or kind, declared],
        default=parameter.empty if option.required else None if default == () else default,
    )


def _place_in_help(parameter: inspect.Parameter) -> int:
    option = get_args(parameter.annotation)[1]
    return ("input", "output", "setting", "run").index("input" if option.required else option.role)


def _add_command(name: str, function: Callable[..., None], declaration: Any = None) -> None:
    """Add a command, with the parameters and the help of `declaration` or else of `function`."""
    declaration = declaration or function
    parameters = inspect.signature(declaration).parameters
    parsers = {key: get_args(p.annotation)[1].parse for key, p in parameters.items()}

    def run(*, context: typer.Context, imports: _Scripts = None, **flags: Any) -> None:
        context.call_on_close(scripts.imported.clear)
        try:
            with _printed_log():
                for script in [*(context.find_root().params["imports"] or ()), *(imports or ())]:
                    scripts.import_script(Path(script))
                given = {key: value for key, value in flags.items() if value is not None}
                parsed = {key: parsers[key](v) for key, v in given.items() if parsers[key]}
                return function(**given | parsed)
        except BrokenPipeError:  # of an output that is a pipe; Typer ends in silence
            raise
        except (ValueError, OSError) as error:
            complain(f"Error: {error}")
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            complain("Error: out of memory. Lower --batch-size or --input-size.")
        raise typer.Exit(1)

    flags = [_typer_parameter(one) for one in sorted(parameters.values(), key=_place_in_help)]
    *shared, _ = inspect.signature(run).parameters.values()
    flags += shared
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    app.command(name, help=declaration.__doc__)(run)


def _imported(name: str) -> Any:
    """Import a function. Searching PyTorch's new objects for garbage would take a second."""
    if "torch" not in sys.modules:
        gc.disable()
        getattr(fgblocks, name)
        gc.freeze()
        gc.enable()
    return getattr(fgblocks, name)


def _add_function(name: str, options: type, show: Callable[[Any], None] | None = None) -> None:
    """Add a function of fgblocks as a command. It is imported only once it runs."""

    def call(**keywords: Any) -> None:
        result = _imported(name)(**keywords)
        if show:
            show(result)
        if hasattr(result, "model"):
            say(f"The model is in {keywords['out']}")

    _add_command(name, call, options)


_add_function("fit", commands.FitOptions, results.show_fit)
_add_function("compare", commands.CompareOptions, results.show_comparison)
_add_function("train", commands.TrainOptions)
_add_function("recalibrate", commands.RecalibrateOptions)
_add_function("evaluate", commands.EvaluateOptions, results.show_evaluation)
_add_function("predict", commands.PredictOptions, results.show_rows)
_add_function("embed", commands.EmbedOptions)
_add_function("search", commands.SearchOptions, results.show_rows)
_add_function("export", commands.ExportOptions)
_add_command("import", tools.import_, commands.ImportOptions)
_add_command("show", tools.show)
_add_command("list", tools.list_)
_add_command("check", tools.check)
