"""How an option is declared, and what follows from that: a keyword, its checks and its flag.

An option is a field of a dataclass, annotated with an `Option`. The functions, the command line
and the estimator are all made from those dataclasses.
"""

import functools
import inspect
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from ..files import shareable
from . import scripts
from .guard import Kind, Output, guard

P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Option:
    """What an option means, and which values it takes.

    Attributes:
        role: A "setting" decides the result. An "input" is what the command works on, an "output"
            a file that it writes, and a "run" option says only where and how it runs.
        writes: What the command writes at this path. For the role "output", that is a file.
        placeholder: For a setting that names files, the word that stands for them on a card.
        argument: Whether the command line takes it with no flag.
        required: Whether the command line needs it, although the function does not.
        flag: Its flag, if that is not its name.
        typed_as: Its type on the command line, if that is not the annotated one.
        parse: Turns such a value into the annotated type.
    """

    help: str
    _: KW_ONLY
    min: float | None = None
    max: float | None = None
    choices: tuple[str, ...] = ()
    role: Literal["setting", "input", "output", "run"] = "setting"
    writes: Kind | None = None
    placeholder: str = ""
    argument: bool = False
    required: bool = False
    flag: str = ""
    metavar: str | None = None
    typed_as: Any = None
    parse: Callable[[Any], Any] | None = None

    def flag_for(self, name: str) -> str:
        return self.flag or "--" + name.replace("_", "-")

    def check(self, name: str, value: Any, annotation: Any) -> None:
        """Refuse a value that is out of bounds, or is none of the choices."""
        flag = self.flag_for(name)
        if self.choices and value not in self.choices:
            raise ValueError(f"{flag} must be one of {', '.join(self.choices)}, got {value!r}")
        if self.min is None:
            return
        kind = int if int in (annotation, *get_args(annotation)) else float
        for one in value if isinstance(value, Iterable) else [value]:
            check_number(flag, one, kind, self.min, self.max or math.inf)


def check_number(name: str, value: Any, kind: type, least: float, most: float) -> None:
    """Refuse all but a finite number of this `kind`, int or float, within the bounds."""
    base, words = (Integral, "a whole number") if kind is int else (Real, "a number")
    is_number = isinstance(value, base) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value < math.inf):
        bounds = f"from {least} to {most:,}" if most < math.inf else f"of {least} or more"
        raise ValueError(f"{name} must be {words} {bounds}, got {value!r}")


def command(
    kind: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Turn a function of one `kind` of options into a function of their keywords.

    The options are checked first, and the outputs pass the `guard`. Under torchrun, only the first
    process is given the outputs.
    """

    def decorate(function: Callable[[Options], Result]) -> Callable[P, Result]:
        parameters = inspect.signature(kind).parameters.values()
        plain = [p.replace(annotation=get_args(p.annotation)[0]) for p in parameters]
        signature = inspect.signature(function).replace(parameters=plain)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            options: Any = kind(*args, **kwargs)
            for name, option, value in declared(options):
                if value is not None:
                    option.check(name, value, signature.parameters[name].annotation)
            _guard_outputs(options)
            if not is_first_process():
                outputs = (name for name, option, _ in declared(options) if option.role == "output")
                options = replace(options, **dict.fromkeys(outputs))
            return function(options)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _guard_outputs(options: Any) -> None:
    outputs, models, data = [], [], []
    for name, option, value in declared(options):
        if option.writes or option.role == "output":
            if value:
                outputs.append(Output(option.flag_for(name), option.writes or "file", Path(value)))
        elif name in ("model", "specs"):
            models.append(value)
        elif option.role == "input" or option.placeholder:
            data.append(value)
    guard(outputs, models, [*data, *scripts.imported])


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def declared(options: Any) -> Iterator[tuple[str, Option, Any]]:
    """Yield the name, the declaration and the value of each option."""
    for field in fields(options):
        yield field.name, get_args(field.type)[1], getattr(options, field.name)


def spell_flags(options: Any, kind: Any, *, hide_paths: bool = False) -> list[str]:
    """Write as flags the settings that are not at their defaults, and that `kind` has too."""
    words, shared = [], {field.name for field in fields(kind)}
    for name, option, value in declared(options):
        if name not in shared or option.role != "setting":
            continue
        if value in (getattr(type(options), name), [], {}):
            continue
        flag = option.flag_for(name)
        if isinstance(value, bool):
            words.append(flag if value else flag.replace("--", "--no-"))
            continue
        for text in _texts(name, value):
            hidden = hide_paths and option.placeholder and not text.startswith("hf-hub:")
            words += [flag, option.placeholder if hidden else shlex.quote(text)]
    for script in scripts.imported:
        words += ["--import", "SCRIPT" if hide_paths else shlex.quote(shareable(script, "."))]
    return words


def _texts(name: str, value: Any) -> list[str]:
    """Write a value as it is typed, with one text for each time that its flag is repeated."""
    if isinstance(value, Mapping):
        return [f"{key}={text}" for key, text in value.items()]
    if isinstance(value, list | tuple):
        texts = [text for one in value for text in _texts(name, one)]
        return ["x".join(texts)] if name == "input_size" else texts
    if isinstance(value, float):
        return [f"{value:.15g}"]
    return [str(value) if isinstance(value, str | int | os.PathLike) else "YOUR_OWN"]
