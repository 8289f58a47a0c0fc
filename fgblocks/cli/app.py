"""The table of commands."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import typer

from . import blocks, training, using
from .printing import complain, is_first_process

app = typer.Typer(
    help="Heads for timm and torchvision backbones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _command(name: str, function: Callable[..., None]) -> None:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        log, handler = logging.getLogger("fgblocks"), logging.StreamHandler()
        handler.setLevel(logging.WARNING if is_first_process() else logging.ERROR)
        log.addHandler(handler)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
                function(*args, **kwargs)
        except (ValueError, OSError) as error:
            complain(f"Error: {error}")
            raise typer.Exit(1) from None
        finally:
            log.removeHandler(handler)

    app.command(name)(run)


_command("list", blocks.list_blocks)
_command("show", blocks.show)
_command("check", blocks.check)
_command("compare", training.compare)
_command("train", training.train)
_command("evaluate", using.evaluate)
_command("predict", using.predict)
_command("embed", using.embed)
_command("export", using.export)
