"""Settle which rows are not independent, so that no split or fold can separate them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from ..photos.images import VISIBLE, decode, decode_image
from .duplicates import FINE_SIDE, SIDE, differ_in_content, near_copies
from .examples import SPLITS, UNLABELLED, Example, Examples, clean_name, first_few, plural
from .listing import NAMED
from .names import means_unlabelled

log = logging.getLogger("fgblocks")

CHOICES = ("auto", "folders", "none")
Link = tuple[int, int]


def with_groups(
    examples: Examples, choice: str, thumbnails: Mapping[str, bytes], multi_image: bool
) -> Examples:
    """Give every row its group, and mark the rows that are copies of an earlier split's.

    The rows of one file, and its exact copies, always share a group. So do near-copies within a
    split, unless `choice` is "none" or the rows are places, which are meant to look the same twice.
    An unlabelled row joins the group of its near-copy in any split.
    """
    if choice not in CHOICES:
        raise ValueError(f"--groups must be auto, folders or none, got {choice!r}")
    examples = _named(examples, choice, multi_image)
    examples = _without_straddling(examples)
    files = [example.digest or str(example.path) for example in examples]
    links = _equal(files)
    if multi_image:
        links += _equal(str(example.in_set or "") for example in examples)
    row_of = {digest: row for row, digest in enumerate(files) if digest in thumbnails}
    rows = list(row_of.values())
    grey = np.frombuffer(bytearray().join(map(thumbnails.__getitem__, row_of)), np.uint8)
    alike = [(rows[a], rows[b]) for a, b in near_copies(grey.reshape(-1, SIDE, SIDE))]
    copies, are_places = _confirmed(examples, alike), examples.has_positions
    for a, b in copies:
        splits = {examples[a].split, examples[b].split}
        if UNLABELLED in splits or not (len(splits) > 1 or choice == "none" or are_places):
            links.append((a, b))
    return merged(_with_copies_marked(examples, [*_equal(files), *copies]), links)


def merged(examples: Examples, links: Iterable[Link]) -> Examples:
    """Merge the groups of linked rows, under the group or the path of the first of them."""
    first = first_of_component(len(examples), [*_equal(e.group for e in examples), *links])
    names = [example.group or str(example.path) for example in examples]
    return examples.with_rows(
        replace(example, group=names[row]) for example, row in zip(examples, first, strict=True)
    )


def _named(examples: Examples, choice: str, multi_image: bool) -> Examples:
    if choice == "none":
        return examples.changed(group="")
    if choice == "folders":
        rows = [replace(example, group=_subfolder(example)) for example in examples]
        if not any(example.group for example in rows):
            raise ValueError(
                f"--groups folders needs subfolders, as in <class>/<group>/<photo>, but "
                f"{examples.source} has none"
            )
        return replace(examples, rows=rows, grouping="folders")
    if not multi_image and any(example.in_set for example in examples):
        log.info("The model takes single photos, so each set is taken as a group.")
        rows = [replace(row, group=row.group or str(row.in_set or "")) for row in examples]
        return replace(examples, rows=rows, grouping="column")
    return replace(examples, grouping="column" if any(e.group for e in examples) else "auto")


def _subfolder(example: Example) -> str:
    """Name the folder just below the class's, or else the file's own if no folder is a class."""
    folders = [clean_name(part) for part in example.path.parent.parts]
    own = example.label or next(filter(means_unlabelled, folders), "")
    if own not in folders:
        return str(example.path.parent)
    start = max((i for i, name in enumerate(folders[:-1]) if name == own), default=len(folders))
    return "/".join(folders[start : start + 2])


def _without_straddling(examples: Examples) -> Examples:
    """Keep each group in the last split that has it, so that no score counts what was learned."""
    splits = defaultdict[str, set[str]](set)
    for example in examples:
        if example.group and example.split != UNLABELLED:
            splits[example.group].add(example.split)
    last = {group: max(own, key=SPLITS.index) for group, own in splits.items() if len(own) > 1}
    if not last:
        return examples
    kept = [e for e in examples if e.split in (last.get(e.group, e.split), UNLABELLED)]
    names = [f"{group} ({' and '.join(sorted(splits[group]))})" for group in last]
    finding = f"{plural(len(last), 'group')} {'is' if len(last) == 1 else 'are'} in more than one"
    finding += f" split: {first_few(names, NAMED)}"
    classes = [
        {(e.split, label) for e in rows for label in e.labels or [""]} for rows in (examples, kept)
    ]
    if classes[0] != classes[1]:
        raise ValueError(f"{finding}. Put each in one split, or pass --groups none to ignore them")
    lost = plural(len(examples) - len(kept), "row")
    log.warning("%s. Each stays in the later one, which leaves out %s.", finding, lost)
    return examples.with_rows(kept)


def _confirmed(examples: Examples, alike: list[Link]) -> list[Link]:
    """Drop the pairs that have no label in common, if a closer look shows why."""
    labels = defaultdict[str, set[str]](set)  # of all the boxes of a photo
    for example in examples if alike else ():
        labels[example.digest].update(example.labels)

    def are_copies(a: Example, b: Example) -> bool:
        ours, theirs = labels[a.digest], labels[b.digest]
        disagree = ours and theirs and ours.isdisjoint(theirs)
        return not (disagree and differ_in_content(_photo(a), _photo(b)))

    return [(a, b) for a, b in alike if are_copies(examples[a], examples[b])]


def _photo(example: Example) -> Image.Image:
    if example.item:
        return decode_image(example.item(), rule=VISIBLE).image
    return decode(example.path, at_least=3 * FINE_SIDE, rule=VISIBLE).image


def _with_copies_marked(examples: Examples, copies: list[Link]) -> Examples:
    earliest: dict[int, Example] = {}
    component = first_of_component(len(examples), copies)
    for row in sorted(range(len(examples)), key=lambda row: SPLITS.index(examples[row].split)):
        earliest.setdefault(component[row], examples[row])
    rows, pairs = list(examples), {}
    for row, example in enumerate(examples):
        original = earliest[component[row]]
        if example.split not in (original.split, UNLABELLED):
            rows[row] = replace(example, copy_of=original.path)
            if example.digest != original.digest:  # Exact copies have been named.
                pairs[example.path] = f"{example.path} ≈ {original.path}"
    if pairs:
        log.warning(
            "These are near-copies of photos in another split, %d in all: %s.",
            *(len(pairs), first_few(list(pairs.values()), NAMED)),
        )
    return examples.with_rows(rows)


def _equal(names: Iterable[str]) -> list[Link]:
    """Link each row to the first that has its name, unless that is empty."""
    first: dict[str, int] = {}
    links = [(first.setdefault(name, row), row) for row, name in enumerate(names) if name]
    return [(a, b) for a, b in links if a != b]


def first_of_component(count: int, links: Iterable[Link]) -> list[int]:
    """Return, for each of `count` rows, the first row that it is connected to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array(list(links), dtype=np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component].tolist()
