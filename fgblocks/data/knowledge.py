"""Class embeddings from tables, knowledge-base triples and text, for the `semantic` block.

Each `from_` function returns a mapping from class name to vector, which is one table of
`resources={"class_embeddings": [...]}`. Rows are matched by name, never by position.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.text_tower import SIGLIP, embed_texts, has_text_tower
from ..spec.parser import Term
from .classes import name_in_words, read_classes
from .examples import clean_name
from .tables import NOTE_HEADERS, Table, read_table, read_text

log = logging.getLogger("fgblocks")

_NAME_HEADERS = ("label", "class", "name")
_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?[\d.,]*\d\.?([eE][+-]?\d+)?%?")
_TRIPLE_HEADERS = (
    ("head", "relation", "tail"),
    ("subject", "predicate", "object"),
    ("class", "relation", "value"),
    ("class", "relation", "attribute"),
)


def read_class_embeddings(
    source: str, class_names: Sequence[str], backbone: str = ""
) -> dict[str, Tensor]:
    """Read the table that `--class-embeddings [KIND:]FILE` names, for a model on `backbone`."""
    kind, _, file = source.partition(":")
    if kind == "text" and file:
        is_able = has_text_tower(Term(backbone))
        return from_texts(file, class_names, backbone=backbone if is_able else SIGLIP)
    readers: dict[str, Any] = {
        "table": from_table,
        "triples": from_triples,
        "corpus": from_corpus,
        "vectors": from_word_vectors,
    }
    kind, file = (kind, file) if kind in readers and file else ("table", source)
    return readers[kind](file, class_names)


def from_texts(
    path: str | PathLike[str], class_names: Sequence[str], *, backbone: str = SIGLIP
) -> dict[str, Tensor]:
    """What the text tower of CLIP or SigLIP makes of each class's text, in a file of classes."""
    texts = read_classes(path)
    keys = _match(class_names, texts, path)
    if not has_text_tower(Term(backbone)):
        raise ValueError(f"{backbone} has no text tower; name one that has, such as {SIGLIP}")
    log.info("Embedding the texts of %s with %s.", path, backbone)
    vectors = embed_texts(Term(backbone), [texts[key] for key in keys.values()])
    return dict(zip(keys, vectors.shared, strict=True))


def from_table(path: str | PathLike[str], class_names: Sequence[str]) -> dict[str, Tensor]:
    """Rows of a CSV table: a class name, first or under `label`, and its numbers."""
    table = read_table(path)
    # Row numbers may be all that names the classes.
    if not set(class_names) <= {row.cells[0] for row in table.rows} or _name_column(table):
        table = table.without_index()
    column = _name_column(table)
    attributes = _attribute_columns(table, column)
    rows = defaultdict(list)
    for row in table.rows:
        rows[clean_name(row.cells[column])].append(row)
    vectors = {}
    for name, key in _match(class_names, rows, path).items():
        first, *others = ([row.cells[index] for index in attributes] for row in rows[key])
        row = rows[key][0]
        for other, cells in zip(rows[key][1:], others, strict=True):
            if cells != first:
                raise table.error(other, f"{key!r} already has another row, on line {row.line}")
        vectors[name] = torch.tensor([table.number(row, cell) for cell in first])
    return vectors


def from_triples(
    path: str | PathLike[str],
    class_names: Sequence[str],
    *,
    dim: int = 120,
    epochs: int = 100,
    seed: int = 0,
) -> dict[str, Tensor]:
    """TransR entity vectors, trained by PyKEEN on a table of head, relation and tail."""
    triples = read_triples(path)
    keys = _match(class_names, {*triples[:, 0], *triples[:, 2]}, path)

    with torch.random.fork_rng(devices=[]):
        from pykeen.models import TransR
        from pykeen.sampling import BasicNegativeSampler
        from pykeen.triples import TriplesFactory
        from pykeen.utils import NoRandomSeedNecessary

        factory = TriplesFactory.from_labeled_triples(triples)
        torch.default_generator.manual_seed(seed)
        # Given a seed, PyKEEN would also reseed the caller's `random` and NumPy.
        model = TransR(
            triples_factory=factory, embedding_dim=dim, random_seed=NoRandomSeedNecessary
        )
        sampler = BasicNegativeSampler(mapped_triples=factory.mapped_triples)
        optimizer = torch.optim.Adam(model.get_grad_params(), 0.01)
        # PyKEEN's own loop collects garbage every epoch, which takes longer than the training.
        for _ in range(epochs):
            for true in factory.mapped_triples[torch.randperm(len(triples))].split(512):
                false = sampler.corrupt_batch(true)[:, 0]
                optimizer.zero_grad()
                (1 + model.score_hrt(false) - model.score_hrt(true)).relu().mean().backward()
                optimizer.step()
                model.post_parameter_update()
    entities = model.eval().entity_representations[0]().detach()
    return {name: entities[factory.entity_to_id[key]] for name, key in keys.items()}


def from_corpus(
    path: str | PathLike[str],
    class_names: Sequence[str],
    *,
    dim: int = 120,
    epochs: int = 20,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Word2Vec vectors, trained by gensim on a text. A class's whole name counts as one word."""
    from gensim.models import Word2Vec

    # Longest first, so that "Fish Crow" is not read as "Crow".
    phrases = sorted({_plain(name) for name in class_names} - {""}, key=len, reverse=True)
    pattern = re.compile("|".join(rf"\b{re.escape(phrase)}\b" for phrase in phrases) + r"|\w+")
    sentences = [
        [word.replace(" ", "_") for word in pattern.findall(_words(line))]
        for line in read_text(path).splitlines()
    ]
    # gensim ignores what follows a sentence's 10,000th word.
    pieces = [words[i : i + 10_000] for words in sentences for i in range(0, len(words), 10_000)]
    keys = _match(class_names, {word for words in pieces for word in words}, path)
    # One worker, since more are not repeatable.
    vectors = Word2Vec(
        pieces, vector_size=dim, sg=1, min_count=1, epochs=epochs, seed=seed, workers=1
    ).wv
    return {name: torch.tensor(vectors[key]) for name, key in keys.items()}


def from_word_vectors(path: str | PathLike[str], class_names: Sequence[str]) -> dict[str, Tensor]:
    """Vectors from a file in word2vec's format, binary if its name holds `.bin`.

    A class gets the vector of its whole name or, failing that, the mean of all its words.
    """
    from gensim.models import KeyedVectors

    try:
        vectors = KeyedVectors.load_word2vec_format(
            str(Path(path).resolve()), binary=".bin" in Path(path).suffixes
        )
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not in word2vec's format, which starts with a line 'count width': {error}"
        ) from None
    # Such files list frequent words first, and so the first spelling wins.
    known = {_words(word): word for word in reversed(vectors.index_to_key)}
    found = {}
    for name in class_names:
        whole = name if name in vectors else known.get(_words(name), known.get(_plain(name)))
        words = [whole] if whole else [known.get(word) for word in _plain(name).split()]
        if words and all(words):
            found[name] = torch.tensor(np.mean([vectors[word] for word in words], 0))
    _require(class_names, found, path)
    return found


def read_triples(path: str | PathLike[str]) -> np.ndarray:
    """(n, 3) strings, sorted and without repeats."""
    table = read_table(path)
    if len(table.rows[0].cells) > 3:
        table = table.without_index()
    if header := next((names for names in _TRIPLE_HEADERS if table.has(*names)), None):
        rows = [(row, [record[n] for n in header]) for row, record in table.records(*header)]
    else:
        rows = [(row, row.cells) for row in table.rows]
    for row, cells in rows:
        if len(cells) != 3 or not all(cells):
            raise table.error(row, f"a triple has three filled cells, found {cells}")
    return np.array(
        sorted({tuple(map(clean_name, cells)) for _, cells in rows}), dtype=str
    ).reshape(-1, 3)


def _name_column(table: Table) -> int:
    header = [cell.casefold() for cell in table.rows[0].cells]
    return next((header.index(name) for name in _NAME_HEADERS if name in header), 0)


def _attribute_columns(table: Table, names: int) -> list[int]:
    """Return every column but the names and the notes, which are those with no number in them."""
    header, columns = table.rows[0].cells, []
    for index, title in enumerate(header):
        if index == names:
            continue
        has_number = any(_NUMBER.fullmatch(row.cells[index]) for row in table.rows)
        if has_number and title.casefold() not in NOTE_HEADERS:
            columns.append(index)
        else:
            log.warning("Ignored the column %r of %s: it holds text.", title, table.path)
    if not columns:
        raise ValueError(f"{table.path} has no column of numbers beside the class names")
    return columns


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def _plain(name: str) -> str:
    """`017.Fish_Crow` -> `fish crow`."""
    return _words(name_in_words(name))


def _match(class_names: Sequence[str], keys: Iterable[str], path: object) -> dict[str, str]:
    """Return each class's key: the same text or else, if only one is, the same words."""
    keys, by_words = set(keys), defaultdict(list)
    for key in sorted(keys):
        by_words[_words(key)].append(key)
    found: dict[str, str] = {}
    for name in class_names:
        choices = [name] if name in keys else by_words[_words(name)] or by_words[_plain(name)]
        if len(choices) > 1:
            raise ValueError(f"{path}: class {name!r} could be any of {choices}; keep one spelling")
        if choices:
            found[name] = choices[0]
    _require(class_names, found, path)
    owners: dict[str, str] = {}
    for name, key in found.items():
        if owners.setdefault(key, name) != name:
            raise ValueError(f"{path}: {owners[key]!r} and {name!r} would share the entry {key!r}")
    return found


def _require(class_names: Sequence[str], found: Iterable[str], path: object) -> None:
    if missing := sorted(set(class_names) - set(found)):
        raise ValueError(f"{path} has nothing for these classes: {', '.join(missing)}")
