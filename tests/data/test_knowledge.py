import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from fgblocks.data import knowledge

NAMES = ["002.Fish_Crow", "001.Crow"]
TABLES = {
    "clean": "label,a,b\n001.Crow,1.5,2\n002.Fish_Crow,3,-4.25\nother,0,0\n",
    "no header": "001.Crow,1.5,2\n002.Fish_Crow,3,-4.25",
    "european": "\ufeffLabel;a;b\r\n001.Crow;1,5;2\r\n002.Fish_Crow;3;-4,25\r\n",
    "title": "Birds, 2011\n\nlabel\ta\tb\n001.Crow\t1.5\t2\n\t\t\n002.Fish_Crow\t3\t-4.25\n",
    "padded": 'Birds,,,,\n,label,a,b,\n,"001.Crow", 1.5 ,2,\n,002.Fish_Crow,3,-4.25,\n',
    "name last": "a,b,Label\n1.5,2,001.Crow\n3,-4.25,002.Fish_Crow\n",
    "typed": "name,a,b\ncrow,1.5,2\nFISH CROW,3,-4.25\n",
    "pandas": ",label,a,b\n0,001.Crow,1.5,2\n1,002.Fish_Crow,3,-4.25\n",
    "pandas twice": ",Unnamed: 0,species,a,b\n0,4,001.Crow,1.5,2\n1,7,002.Fish_Crow,3,-4.25\n",
    "names as the index": ",a,b\n001.Crow,1.5,2\n002.Fish_Crow,3,-4.25\n",
    "no-break space": "name,a,b\ncrow\xa0,1.5,2\nFish\xa0Crow,3,-4.25\n",
    "notes": "label,a,seen,b,Notes\n001.Crow,1.5,,2,2019\n002.Fish_Crow,3,by the sea,-4.25,\n",
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "file.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", TABLES)
def test_tables_read_alike(file, name):
    table = knowledge.from_table(file(TABLES[name]), NAMES)
    assert {k: v.tolist() for k, v in table.items()} == {NAMES[0]: [3, -4.25], NAMES[1]: [1.5, 2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,a\nraven,1\n", "nothing for these classes: 001.Crow, 002.Fish_Crow"),
        ("crow,1\nfish crow,many\n", "line 2: expected a number, found 'many'"),
        ("crow,1,2\nfish crow,1\n", "line 2: expected a number, found ''"),
        ("crow,1\nfish crow,nan\n", "expected a number"),
        ("crow;1,234\nfish crow;2\n", "decimals or thousands"),
        ("crow;1,5\nfish crow;2.500\n", "has a point"),
        ("crow,1\nfish crow,2\ncrow,3\n", "line 3: 'crow' already has another row"),
        ("crow,1\nCROW,2\nfish crow,2\n", "could be any of"),
        ("", "no rows"),
        ("label,a\ncrow,black\nfish crow,black\n", "no column of numbers"),
        ("crow,1\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bad_tables(file, content, message):
    with pytest.raises(ValueError, match=message):
        knowledge.from_table(file(content), NAMES)


def test_row_numbers_may_be_the_class_names(file):
    table = knowledge.from_table(file(",a,b\n0,1,2\n1,3,4\n"), ["1", "0"])
    assert [row.tolist() for row in table.values()] == [[3, 4], [1, 2]]


def test_sources_name_their_kind(file):
    path = file("2 2\ncrow 1 2\nfish 3 6\n")
    table = knowledge.read_class_embeddings(f"vectors:{path}", NAMES)
    assert table[NAMES[0]].tolist() == [2, 4]


def test_triples_read_alike(file):
    clean = knowledge.read_triples(file("crow\tis\tblack\njay\tis\tblue\n"))
    saved = "My birds;;\r\nHead;Relation;Tail\r\njay;is;blue\r\n;;\r\ncrow ; is;black\r\n"
    assert knowledge.read_triples(file(saved)).tolist() == clean.tolist()
    moved = "tail,note,relation,head\nblue,seen,is,jay\nblack,,is,crow\n"
    assert knowledge.read_triples(file(moved)).tolist() == clean.tolist()
    indexed = ",head,relation,tail\n0,crow\u200b,is,black\n1,jay,is,blue\n"
    assert knowledge.read_triples(file(indexed)).tolist() == clean.tolist()
    with pytest.raises(ValueError, match="line 2: a triple has three"):
        knowledge.read_triples(file("crow,is,black\njay,is\n"))


def test_transr_places_like_classes_together(file):
    groups = {"crow": "a", "raven": "a", "gull": "b", "tern": "b"}
    path = file("".join(f"{n},r{i},{g}{i}\n" for n, g in groups.items() for i in range(12)))
    state, others = torch.get_rng_state(), (random.getstate(), np.random.get_state()[1].tolist())
    rows = knowledge.from_triples(path, list(groups), dim=16)
    assert torch.equal(state, torch.get_rng_state())
    assert others == (random.getstate(), np.random.get_state()[1].tolist())
    near = {name: cosine_similarity(rows["crow"], row, 0) for name, row in rows.items()}
    assert near["raven"] > max(near["gull"], near["tern"])
    assert torch.equal(knowledge.from_triples(path, ["crow"], dim=16)["crow"], rows["crow"])
    with pytest.raises(ValueError, match="classes: jay"):
        knowledge.from_triples(path, ["crow", "jay"])


def test_word2vec_reads_a_name_as_one_word(file):
    land, sea = "is black and caws in old trees", "dives over white ocean waves for krill"
    path = file(f"A Fish Crow {land}.\nA crow {land}.\nA gull {sea}.\n" * 200)
    rows = knowledge.from_corpus(path, [*NAMES, "Gull"], dim=8)
    fish, crow, gull = rows.values()
    assert not torch.equal(fish, crow)
    assert cosine_similarity(fish, crow, 0) > cosine_similarity(fish, gull, 0)
    with pytest.raises(ValueError, match="classes: Jay"):
        knowledge.from_corpus(path, ["Gull", "Jay"])


def test_word_vectors(file):
    path = file("3 2\ncrow 1 2\nfish 3 6\nBlue_Jay 7 7\n")
    rows = knowledge.from_word_vectors(path, [*NAMES, "blue jay"])
    assert [row.tolist() for row in rows.values()] == [[2, 4], [1, 2], [7, 7]]
    with pytest.raises(ValueError, match="classes: Pied Crow"):
        knowledge.from_word_vectors(path, ["Pied Crow"])
    with pytest.raises(ValueError, match="word2vec's format"):
        knowledge.from_word_vectors(file("crow 1 2\n"), NAMES)
