"""The list of classes that `fit` reads, and the table that it writes to be corrected."""

import csv
import shutil

import pytest
from PIL import Image

import fgblocks
from fgblocks.data.classes import read_classes
from tests.helpers import TINY
from tests.photos import write_pairs, write_photos, write_rows

SPEC, SMALL = f"{TINY}(stage=layer1)+avg", {"pretrained": False, "input_size": 32}
PLAIN = {"crow": "crow", "017.Blue_Jay": "Blue Jay"}
DESCRIBED = {"001": "a crow, black", "002": "002"}


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "crow\n017.Blue_Jay", PLAIN),
        ("a.txt", "\ufeff crow \r\n\r\n017.Blue_Jay\r\n", PLAIN),
        ("a.CSV", 'My birds\nLabel\n"crow"\n,\n017.Blue_Jay,\n', PLAIN),
        ("a.txt", "crow, black\njay, blue", {n: n for n in ("crow, black", "jay, blue")}),
        ("a.txt", "cap\nlid\nlabel\nbox", {n: n for n in ("cap", "lid", "label", "box")}),
        ("a.jsonl", '{"label": "crow"}\n{"label": "017.Blue_Jay"}', PLAIN),
        ("a.csv", 'label,text\n001,"a crow, black"\n002,\n', DESCRIBED),
        ("a.txt", "Birds\n\nTEXT;Label;note\na crow, black;001;x\n;;\n;002;y\n", DESCRIBED),
    ],
)
def test_classes_as_people_save_them(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_classes(tmp_path / name) == expected


def test_a_workbook_of_one_column(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for name in ("Class", *PLAIN):
        book.active.append([name])
    book.save(tmp_path / "a.xlsx")
    assert read_classes(tmp_path / "a.xlsx") == PLAIN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crow\n", "from 2 to"),
        ("crow\njay\ncrow", "'crow' twice"),
        ("1,crow\n2,jay", "columns label, text"),
        ("label,text\n1,crow\n,jay", "number 2 .* has no label"),
    ],
)
def test_unclear_classes_are_refused(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_classes(tmp_path / "a.csv")


def test_the_table_is_corrected_and_fitted_again(tmp_path):
    photos = write_photos(tmp_path / "work/photos", train=8)
    rows = [[r["path"], r["label"], r["split"], ""] for r in rows_of(photos / "images.csv")]
    rows[0][1] = rows[9][1] = ""
    rows[20][1], rows[2][3], rows[3][3] = "blue", "=nest", "=nest"
    write_rows(photos / "rows.csv", [["path", "label", "split", "group"], *rows])
    first = fgblocks.fit(SPEC, photos / "rows.csv", csv=tmp_path / "work/next.csv", **SMALL)
    shutil.move(tmp_path / "work", tmp_path / "moved")

    table = rows_of(path := tmp_path / "moved/next.csv")
    assert list(table[0])[:6] == ["path", "label", "guess", "probability", "novelty", "suspect"]
    assert len(table) == len(rows) and str(tmp_path) not in path.read_text()
    assert [(r["label"], r["suspect"]) for r in table[:2]] == [("", "false")] * 2
    assert [table[2][key] for key in ("label", "guess", "suspect")] == ["blue", "red", "true"]
    assert all(row["guess"] in row["path"] for row in table)
    same = fgblocks.fit(SPEC, path, **SMALL)
    assert same.model.fingerprint() == first.model.fingerprint() and same.groups == first.groups

    write_rows(path, [table[0], *((row | {"label": row["guess"]}).values() for row in table)])
    mended = fgblocks.fit(SPEC, path, **SMALL)
    assert mended.folds.value == 100 and len(mended.folds.examples) == 32 and not mended.to_label
    with pytest.raises(ValueError, match="is an input"):
        fgblocks.fit(SPEC, path, csv=path, **SMALL)


@pytest.mark.parametrize("place", ["unlabelled", "train/Unlabeled"])
def test_a_folder_unlabelled_is_no_class(place, tmp_path):
    photos = write_photos(tmp_path / "photos")
    (photos / place / "nest").mkdir(parents=True)
    for name in ("0.jpg", "1.jpg", "nest/2.jpg", "nest/3.jpg"):
        (photos / "train/red" / name[-5:]).rename(photos / place / name)
    fitted = fgblocks.fit(SPEC, photos, groups="folders", csv=tmp_path / "next.csv", **SMALL)
    assert fitted.model.class_names == ["blue", "green", "red", "yellow"]
    waiting = [row for row in rows_of(tmp_path / "next.csv") if not row["label"]]
    assert [(row["guess"], row["split"]) for row in waiting] == [("red", "train")] * 4
    assert len({row["group"] for row in waiting}) == 3


def test_a_group_outlives_a_copy_that_has_none(tmp_path):
    photos = write_photos(tmp_path)
    Image.open(photos / "train/blue/0.jpg").save(photos / "a.png")
    rows = [
        [f, f.parent.name, f.parent.name + "aabbcc"[int(f.stem)]] for f in photos.glob("tr*/*/*")
    ]
    write_rows(photos / "rows.csv", [["path", "label", "group"], ["a.png", "blue", ""], *rows])
    for data, table in [("rows.csv", "next.csv"), ("next.csv", "last.csv")]:
        assert fgblocks.fit(SPEC, photos / data, csv=photos / table, **SMALL).groups["count"] == 12


def test_crops_and_several_labels_keep_their_columns(photos, tmp_path):
    pairs = write_pairs(tmp_path / "pairs") / "boxes.csv"
    rows = [[f, f"{f.parent.name};square"] for f in sorted(photos.glob("train/*/*"))]
    write_rows(several := tmp_path / "several.csv", [["path", "labels"], *rows])
    for data in (pairs, several):
        first = fgblocks.fit(SPEC, data, csv=tmp_path / "next.csv", **SMALL).model
        again = fgblocks.fit(SPEC, tmp_path / "next.csv", **SMALL).model
        assert again.fingerprint() == first.fingerprint()


def test_a_row_with_no_label_may_have_any_split(photos, tmp_path):
    rows = [[file, file.parent.name, "train"] for file in sorted(photos.glob("train/*/*"))]
    rows[0][1:], rows[1][1:] = ["", "to do"], ["", ""]
    write_rows(table := tmp_path / "rows.csv", [["path", "label", "split"], *rows])
    assert len(fgblocks.fit(SPEC, table, **SMALL).to_label) == 2
    write_rows(table, [["path", "label", "split"], *rows[2:], [rows[0][0], "blue", "to do"]])
    with pytest.raises(ValueError, match="split must be train, val or test"):
        fgblocks.fit(SPEC, table, **SMALL)
