"""Match a term's options to a factory's keyword-only parameters and their annotations."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from .errors import suggest
from .parser import Term, value_text

_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a word",
    types.NoneType: "none",
}


def parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    every = inspect.signature(factory).parameters
    return {name: p for name, p in every.items() if p.kind is p.KEYWORD_ONLY}


def bind(factory: Callable[..., Any], term: Term) -> dict[str, Any]:
    """Check the options of `term` against `factory`, and fill in the defaults."""
    known = parameters(factory)
    for key in term.options:
        if key not in known:
            choices = f"Its options: {', '.join(known)}." if known else "It takes none."
            raise term.error(
                f"{term.name} has no option {key!r}.{suggest(key, known)} {choices}", key
            )
    try:
        hints = typing.get_type_hints(factory, include_extras=True)
    except (NameError, TypeError):
        hints = {}  # Annotations that only a type checker can resolve check nothing.
    bound = {}
    for key, parameter in known.items():
        if key not in term.options:
            if parameter.default is parameter.empty:
                raise term.error(f"{term.name} needs the option {key!r}: {term.name}({key}=...)")
            bound[key] = parameter.default
            continue
        try:
            bound[key] = _convert(term.options[key], hints.get(key))
        except TypeError as wanted:
            message = f"{key} of {term.name} must be {wanted}, got {value_text(term.options[key])}"
            raise term.error(message, key) from None
    return bound


def _convert(value: Any, hint: Any) -> Any:
    """Convert `value` to `hint`, or raise a TypeError that says what it should be."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        for bounds in arguments[1:]:
            if isinstance(bounds, range) and value not in bounds:
                raise TypeError(f"an integer from {bounds[0]} to {bounds[-1]}")
    elif origin in (Union, types.UnionType):
        wanted = []
        for choice in arguments:
            try:
                return _convert(value, choice)
            except TypeError as error:
                wanted.append(str(error))
        raise TypeError(" or ".join(wanted))
    elif origin is Literal:
        if not any(type(value) is type(choice) and value == choice for choice in arguments):
            raise TypeError("one of " + ", ".join(map(value_text, arguments)))
    elif (origin or hint) in (list, tuple, Sequence):
        fixed, item = origin is tuple and ... not in arguments, arguments[0] if arguments else Any
        if not isinstance(value, list) or (fixed and len(value) != len(arguments)):
            count = f" of {len(arguments)}" if fixed else ""
            raise TypeError(f"a list{count} in brackets, each {_NAMES.get(item, 'a value')}")
        try:
            items = list(map(_convert, value, arguments if fixed else [item] * len(value)))
        except TypeError as error:
            raise TypeError(f"a list, each {error}") from None
        return items if (origin or hint) is list else tuple(items)
    elif hint is float and type(value) is int:
        return float(value)
    elif hint in _NAMES and type(value) is not hint:
        raise TypeError(_NAMES[hint])
    return value
