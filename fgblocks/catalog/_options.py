"""Let a factory offer a module's options without listing them again."""

import inspect
from collections.abc import Callable

from ..spec.contract import Factory


def options_of(module: type, *names: str) -> Callable[[Factory], Factory]:
    """Show the `**options` of a factory as the keyword arguments of `module`.

    Specs are checked against a factory's signature, so it gets their names, types and defaults.
    It offers `names`, or with none given, every keyword argument that has a default.
    """
    offered = [
        parameter
        for parameter in inspect.signature(module).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
        and (parameter.name in names if names else parameter.default is not parameter.empty)
    ]

    def offer(factory: Factory) -> Factory:
        signature = inspect.signature(factory)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        factory.__signature__ = signature.replace(parameters=own + offered)  # type: ignore[attr-defined]
        factory.__annotations__ |= {parameter.name: parameter.annotation for parameter in offered}
        return factory

    return offer
