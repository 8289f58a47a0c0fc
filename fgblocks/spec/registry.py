"""Find block factories by name. A plugin is imported only when a spec names it."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from typing import Any

import entrypoints

from .contract import declaration
from .errors import SpecError, suggest
from .options import parameters
from .parser import Term, unparse

GROUP = "fgblocks.blocks"
# The provider of blocks given to `register`. No distribution can have this name.
LOCAL = "_local"
COMBINATORS = ("each", "changes", "concat", "union", "mean", "product", "channels")


@dataclass(frozen=True)
class Entry:
    distribution: str
    name: str
    load: Callable[[], Any]

    @property
    def qualified(self) -> str:
        return f"{self.distribution}:{self.name}"


_registered: dict[str, Entry] = {}


def register(name: str, factory: Callable[..., Any]) -> None:
    """Make a `@block` factory available to specs in this process, replacing an earlier call."""
    if any(e.name == name and _file(e.load()) == _file(factory) for e in installed(GROUP)):
        return  # This very script has become a plugin.
    check_name(name, GROUP)
    if declaration(factory) is None:
        raise TypeError(f"decorate the factory of {name!r} with @fgblocks.block(takes=, gives=)")
    _registered[name] = Entry(LOCAL, name, lambda: factory)


def _file(factory: Any) -> str:
    return os.path.realpath(getattr(inspect.getmodule(factory), "__file__", ""))


def check_name(name: str, group: str) -> None:
    """Refuse to register a name that no spec can hold, or that `group` or a combinator has."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name):
        raise ValueError(
            f"a name holds letters, digits and _ . - and starts with a letter, got {name!r}"
        )
    owners = {entry.name: entry.distribution for entry in installed(group)}
    if name in owners or name in COMBINATORS:
        raise ValueError(
            f"the name {name!r} is taken by {owners.get(name, 'fgblocks')}; choose another"
        )


def list_blocks() -> list[str]:
    """Return the sorted names of the blocks, qualified where two providers clash."""
    return sorted(map(usable_name, entries()))


def searched_pools(multi_image: bool) -> list[str]:
    """Return the specs of the pools that the search for a head tries. This imports every plugin.

    With `multi_image`, they pool the members of a clip or a set, so each takes a set. A block that
    fails to import is listed by its name, so that building it reports the cause.
    """
    specs = []
    for name in list_blocks():
        try:
            variants = _variants(resolve(Term(name))[1], multi_image)
        except SpecError:
            variants = [{}]
        specs += [unparse((Term(name, (), dict(options)),)) for options in variants]
    return specs


def _variants(factory: Callable[..., Any], multi_image: bool) -> Sequence[Mapping[str, Any]]:
    declared = declaration(factory)
    assert declared is not None
    is_pool = declared.takes != "vector" and declared.gives in ("vector", "scores")
    suits_data = declared.takes == "set" if multi_image else not declared.repeats
    if not is_pool or not suits_data:
        return []
    if declared.search is not None:
        return declared.search
    has_defaults = all(p.default is not p.empty for p in parameters(factory).values())
    return [{}] if has_defaults else []


def entries() -> list[Entry]:
    return [*installed(GROUP), *_registered.values()]


def usable_name(entry: Entry) -> str:
    """Return the entry's own name, or its qualified one if that is shared."""
    names = [*COMBINATORS, *(other.name for other in entries())]
    return entry.name if names.count(entry.name) == 1 else entry.qualified


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def resolve(term: Term) -> tuple[Entry, Callable[..., Any]]:
    """Return the entry that `term` names, and its factory."""
    entry = _find(term)
    origin = f"block {entry.name!r} of the distribution {entry.distribution}"
    try:
        factory = entry.load()
    except (Exception, SystemExit) as error:
        raise term.error(
            f"{origin} failed to import: {type(error).__name__}: {error}. "
            f"Repair or upgrade {entry.distribution}; other blocks are not affected."
        ) from error
    if declaration(factory) is None:
        raise term.error(f"{origin} is no block: its factory lacks @fgblocks.block(takes=, gives=)")
    return entry, factory


def _find(term: Term) -> Entry:
    provider, _, name = term.name.rpartition(":")
    provider = provider if provider == LOCAL else _normalize(provider)
    known = entries()
    named = [e for e in known if e.name == name]
    found = [e for e in named if provider in ("", e.distribution)]
    is_missing = provider and all(e.distribution != provider for e in known)
    # A block keeps its name as it moves from a script to a plugin, or back.
    if not found and provider == LOCAL:
        found = [e for e in named if e.distribution != "fgblocks"]
    elif is_missing:
        found = [e for e in named if e.distribution == LOCAL]
    if len(found) == 1:
        return found[0]
    if found:
        raise term.error(
            f"block {name!r} is provided by {' and '.join(e.distribution for e in found)}. "
            f"Write {' or '.join(e.qualified for e in found)}."
        )
    if provider == LOCAL:
        raise term.error(
            f"block {name!r} came from fgblocks.register. Pass its script as --import FILE.py, "
            f"install its plugin, or call register({name!r}, factory) first."
        )
    if is_missing:
        raise term.error(
            f"block {name!r} needs the distribution {provider}, which is not installed. "
            "Pass a script that registers it as --import FILE.py, or install it from a source "
            f"that you trust, as with: pip install {provider}"
        )
    names = [e.qualified for e in known] if provider else [*list_blocks(), *COMBINATORS]
    raise term.error(
        f"unknown block {term.name!r}.{suggest(term.name, names)} "
        "fgblocks.list_blocks() names the installed ones, and --import FILE.py adds a script's."
    )


def _normalize(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def installed(group: str) -> tuple[Entry, ...]:
    """Return the entry points of `group`, without importing them."""
    # An install changes its folder's time stamp, so a running notebook sees the new plugin.
    folders = [os.path.abspath(folder) for folder in sys.path]
    stamps = tuple((f, os.stat(f).st_mtime_ns) for f in folders if os.path.exists(f))
    return _discover(group, stamps)


@lru_cache(maxsize=8)
def _discover(group: str, folders: tuple[tuple[str, int], ...]) -> tuple[Entry, ...]:
    found: dict[str, Entry] = {}
    for point in entrypoints.get_group_all(group, path=[folder for folder, _ in folders]):
        entry = Entry(_normalize(point.distro.name), point.name, point.load)
        found.setdefault(entry.qualified, entry)
    return tuple(found.values())
