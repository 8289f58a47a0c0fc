"""The names that people give to splits and roles."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_RARER_SPLITS = {"validate": "val", "dev": "val", "eval": "val", "evaluation": "val"}
_ROLES = {
    **dict.fromkeys(("query", "queries"), "query"),
    **dict.fromkeys(("database", "db", "gallery", "reference", "references", "ref"), "database"),
}
_FILLER = "(?:data|sets?|split|images?|imgs?|photos|videos|clips|files|folder|dir)*"
_WORDS = _SPLITS | _RARER_SPLITS
_SPLIT_NAME = re.compile(f"{_FILLER}({'|'.join(_WORDS)}){_FILLER}")
_ROLE_NAME = re.compile(f"{_FILLER}({'|'.join(_ROLES)}){_FILLER}")


@lru_cache(1024)
def split_named(name: str) -> str | None:
    """Return the split that `Training`, `test_set` or `val2017` means. `train_bus` means none."""
    match = _SPLIT_NAME.fullmatch(_letters(name))
    return _WORDS[match[1]] if match else None


def split_within(name: str) -> str | None:
    """Return the one split that a name mentions, as `instances_val2017` does."""
    splits = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else split_named(name)


@lru_cache(1024)
def role_named(name: str) -> str | None:
    match = _ROLE_NAME.fullmatch(_letters(name))
    return _ROLES[match[1]] if match else None


def names_no_class(name: str) -> bool:
    """Whether a folder's name, like `images`, says nothing of what its photos show."""
    return name.isalpha() and bool(re.fullmatch(_FILLER, name.casefold()))


def means_unlabelled(name: str) -> bool:
    return name.casefold() in ("unlabelled", "unlabeled")


def splits_among(names: Sequence[str]) -> dict[str, str]:
    """Return the split of each sibling folder that names one.

    `cars_train` counts only beside the likes of `cars_test`, and `train2` not beside `train`.
    `eval` is the test split where another folder is for validation, as Hugging Face has it.
    """
    found = {name: split for name in names if (split := split_named(name))}
    by_rest = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in names:
        words = _words(name)
        for index, word in enumerate(words):
            if word in _SPLITS:
                by_rest[(*words[:index], "", *words[index + 1 :])][name] = _SPLITS[word]
    for siblings in by_rest.values():
        if len(set(siblings.values())) > 1:
            found |= siblings
    evals = {name: "test" for name in found if "eval" in name.lower() and split_named(name)}
    if {found[name] for name in found.keys() - evals.keys()} - {"train"} == {"val"}:
        found |= evals
    plain = {split for name, split in found.items() if name.lower() in _SPLITS}
    return {n: split for n, split in found.items() if n.lower() in _SPLITS or split not in plain}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _letters(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name.casefold())
