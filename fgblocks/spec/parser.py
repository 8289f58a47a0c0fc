"""Parse a spec into terms, and write terms as a spec. Names are looked up elsewhere.

chain = term ("+" term)*
term  = name ["(" arg ("," arg)* ")"]
arg   = chain | key "=" value
value = number | true | false | none | word | "quoted" | [value, ...]
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .errors import SpecError, error_at

MAX_LENGTH = 4096
MAX_DEPTH = 16

_WORD = re.compile(r"[A-Za-z0-9_.:/@-]+")
# After a prefix such as `local-dir:` comes a path, which may hold more than a word does.
_NAME = re.compile(r"""[A-Za-z0-9_.-]+:[^\s\x00-\x1f+(),=\[\]"']+|""" + _WORD.pattern)
_KEY = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)[ \t\r\n]*=")
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?(?![A-Za-z0-9_.:/@-])")
_QUOTED = re.compile(r'"([^"\x00-\x1f]*)"')
_SPACE = " \t\r\n"
_QUOTING = (
    ". Put a path or other text between double quotes. In cmd.exe, those around the whole spec "
    "must be double too."
)
_CONSTANTS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Term:
    name: str
    chains: tuple[tuple["Term", ...], ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    source: str = field(default="", compare=False, repr=False)
    # Where the name (under "") and each option stand in `source`.
    places: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    def error(self, message: str, key: str = "") -> SpecError:
        """Return an error that points at this term, or at its option `key`."""
        return error_at(self.source, self.places.get(key, self.places.get("", 0)), message)


Terms = tuple[Term, ...]


def parse(text: str) -> Terms:
    if not isinstance(text, str):
        raise SpecError(f"a spec is a string such as 'resnet18+avg', got {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise SpecError(f"a spec's length is limited to {MAX_LENGTH} characters, got {len(text)}")
    parser = _Parser(text)
    terms = parser.chain(0)
    if parser.at < len(text):
        parser.fail("'+' or the end of the spec")
    return terms


def unparse(terms: Terms) -> str:
    return "+".join(map(_term_text, terms))


def expressible(value: object) -> bool:
    """Whether a spec can hold `value`."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(expressible, value))
    if isinstance(value, str):
        return bool(_QUOTED.fullmatch(f'"{value}"'))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int)


def value_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(value_text, value))}]"
    if isinstance(value, str):
        bare = _WORD.fullmatch(value) and not _NUMBER.fullmatch(value)
        return value if bare and value.lower() not in _CONSTANTS else f'"{value}"'
    return repr(value).lower()


def _term_text(term: Term) -> str:
    bare = _WORD.fullmatch(term.name) and not _NUMBER.match(f"{term.name}+0")
    name = term.name if bare else f'"{term.name}"'
    arguments = [unparse(chain) for chain in term.chains]
    arguments += [f"{key}={value_text(value)}" for key, value in term.options.items()]
    return f"{name}({','.join(arguments)})" if arguments else name


class _Parser:
    """Recursive descent. `at` always rests on a character that is not a space."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, len(text) - len(text.lstrip(_SPACE))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume `pattern` and the spaces after it, if it comes next."""
        if found := pattern.match(self.text, self.at):
            self.at = len(self.text) - len(self.text[found.end() :].lstrip(_SPACE))
        return found

    def take(self, punctuation: str) -> bool:
        return bool(self.match(re.compile(re.escape(punctuation))))

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.text[self.at]) if self.at < len(self.text) else "the end of the spec"
        hint = _QUOTING if re.search("[\"']|local-dir:|transformers:", self.text) else ""
        raise error_at(self.text, self.at, f"expected {expected}, found {found}{hint}")

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise error_at(self.text, self.at, f"nesting is limited to {MAX_DEPTH} levels")

    def chain(self, depth: int) -> Terms:
        self.check_depth(depth)
        terms = [self.term(depth)]
        while self.take("+"):
            terms.append(self.term(depth))
        return tuple(terms)

    def term(self, depth: int) -> Term:
        places = {"": self.at}
        if not (name := self.match(_QUOTED) or self.match(_NAME)):
            self.fail("a name")
        chains: list[Terms] = []
        options: dict[str, Any] = {}
        more = opened = self.take("(")
        while more:
            start = self.at
            if key := self.match(_KEY):
                if key[1] in options:
                    raise error_at(self.text, start, f"option {key[1]!r} is repeated; give it once")
                options[key[1]], places[key[1]] = self.value(depth), start
            elif _NUMBER.match(self.text, start):
                raise error_at(self.text, start, "a value needs its option's name, as in key=value")
            else:
                chains.append(self.chain(depth + 1))
            more = self.take(",")
        if opened and not self.take(")"):
            self.fail("',' or ')'")
        return Term(name[0].strip('"'), tuple(chains), options, self.text, places)

    def value(self, depth: int) -> Any:
        self.check_depth(depth)
        start = self.at
        if self.take("["):
            values = [self.value(depth + 1)]
            while self.take(","):
                values.append(self.value(depth + 1))
            if not self.take("]"):
                self.fail("',' or ']'")
            return values
        if quoted := self.match(_QUOTED):
            return quoted[1]
        if number := self.match(_NUMBER):
            if not math.isfinite(float(number[0])):
                raise error_at(self.text, start, "this number is too large")
            return int(number[0]) if number[0].lstrip("-").isdigit() else float(number[0])
        if not (word := self.match(_WORD)):
            self.fail("a value")
        # As a word, False would reach a backbone as a string, and count as true.
        if word[0] not in _CONSTANTS and word[0].lower() in _CONSTANTS:
            raise error_at(self.text, start, f"write {word[0].lower()} in lower case")
        return _CONSTANTS.get(word[0], word[0])
