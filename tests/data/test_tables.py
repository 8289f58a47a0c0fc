import math

import pytest

import fgblocks
from fgblocks.data import tables
from fgblocks.data.knowledge import from_table
from fgblocks.data.positions import position_on_earth
from fgblocks.data.reading import read_data
from fgblocks.tasks.taxonomy import read_taxonomy
from tests.data.layouts import facts, workbook
from tests.helpers import TINY


@pytest.fixture
def read(lay_out):
    path = lay_out("a b c d") / "t.csv"

    def read_table(text, **options):
        path.write_text(text.replace("|", "\n"), "utf-8")
        return read_data(path, **options)

    return read_table


def test_a_table_reads_as_spreadsheets_save_it(root):
    clean, table = read_data(root / "images.csv"), root / "saved.csv"
    header, *rows = (root / "images.csv").read_text().replace(",", ";").splitlines()
    rows = [row.replace("/", "\\").replace(";train", ";Train") + ",0" for row in reversed(rows)]
    table.write_text("\r\n".join(["My photos;;", "", header.upper(), *rows, ";;;"]), "utf-8-sig")
    assert read_data(table).rows == clean.rows
    assert [e.path for e in clean] == [e.path for e in read_data(root)]
    assert clean[0].box[2:] == (44, 34)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (",path,label,split,notes|0,a,Fish\xa0Crow,train,wet|1,b,Fish Crow,test,", None),
        ("path,label,split|a,Fish Crow,train|b,Fish Crow,test|./a,Fish Crow,train", None),
        (
            "path,label,split,role,easting,northing|a,Fish Crow,train,x,,|b,Fish Crow,test,,1,2",
            None,
        ),
        (
            "File,species,fold,label|a,Fish Crow,train,1|b,Fish Crow,test,2",
            {"path": "file", "label": "Species", "split": "fold"},
        ),
    ],
)
def test_tables_read_as_the_clean_one(read, text, columns):
    clean = read("path,label,split|a,Fish Crow,train|b,Fish Crow,test")
    assert read(text, columns=columns) == clean


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("filename,species|a,x", {}, "needs a header with the columns path, label.* --column"),
        ("path,label|a,x", {"columns": {"label": "species"}}, "columns path, species"),
        ("path,label|a,x", {"columns": {"class": "label"}}, "no column 'class'; choose from"),
        ("path,label", {}, "a header but no rows"),
        ("path,label|a,x|,y", {}, "line 3: each row needs a path"),
        ("path,label|a,1|b,#N/A", {}, "line 3: the label '#N/A' is a spreadsheet's error"),
        ("path,label,split|a,b,c", {}, "line 2: split must be"),
        ("path,label|a,x|b,y|./a,y", {}, "one file, .*a, is in two classes; .* column labels"),
        (
            "path,label,x,y,width,height|a,x,0,0,4,4|a,x,1,1,4,4|a,y,1,1,4,4",
            {},
            "a, is in two classes",
        ),
        ("path,label,split|a,,|a,x,train|a,x,test", {}, "a, is in both test and train"),
        ("path,easting,northing|a,0,0|b,0,500|a,0,900", {}, "a, is in two places"),
        ("path,label,split|a,x,train|a,x,test", {}, "a, is in both test and train"),
        ("path,label,role|a,x,query|a,x,database", {}, "a, is in both the queries and the"),
        ("path,label,role|a,x,query|b,x,probe", {}, "line 3: role must be query or database"),
        ("path,label,role|z,x,query|b,x,database", {}, "no readable image in the query files"),
        ("path,label|a,train|b,test", {}, "test, train, which name splits"),
        ("path,label,x,y,width,height|a,x,1,1,0,4", {}, "its box at 1, 1 of 0×4 is empty"),
        ("path,label,set|a,x,1|b,y,1", {"multi_image": True}, "the set .* label 'x' .* but 'y'"),
        ("path,easting,northing|a,-0.12,51.5|b,-0.13,51.51", {}, "look like degrees"),
        ("path,easting,northing|a,0,0|b,0,0", {}, "the same position"),
        ("path,latitude,longitude|a,5711437,695725", {}, "line 2: .* are not degrees"),
    ],
)
def test_bad_tables(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split,role|a,x,train,|b,y,test,Query|c,y,test,database",
        "path,label,split|a,x,train|b,y,query|c,y,gallery",
    ],
)
def test_roles_beside_labels(read, text):
    roles = {name: [e.role for e in read(text).split(name)] for name in read(text).splits}
    assert roles == {"train": [""], "test": ["query", "database"]}


def test_a_photo_that_is_listed_again_with_a_label_keeps_it(read):
    assert [e.label for e in read("path,label|a,|b,y|a,x")] == ["x", "y"]


def test_places_keep_their_order_and_every_digit(read):
    data = read("path,role,easting,northing|b,query,695725.08,5711437.26|a,database,695741.71,1e6")
    assert [e.position for e in data] == [(695725.08, 5711437.26), (695741.71, 1e6)]
    assert data.has_roles and data.has_positions and not data.labelled


def test_doubtful_tables_are_read_with_a_warning(read, caplog):
    read("path,easting,northing|a,2.3,48.9|b,-0.1,51.5")
    assert "small enough to be degrees" in caplog.text
    assert not read("path,species|a,x").labelled
    assert "--column label=" in caplog.text


def test_degrees_become_metres(read):
    # On WGS 84, a degree is 111,319.5 m along the equator and 111,131.8 m northward at 45°.
    data = read("path,latitude,longitude|a,0,179.9999|b,0,-179.9999|c,45,7|d,45.001,7")
    a, b, c, d = (e.position for e in data)
    assert [math.dist(a, b), math.dist(c, d)] == pytest.approx([22.2639, 111.1318], abs=1e-3)
    assert position_on_earth(90, 0) == pytest.approx((0, 0, 6_356_752.314), abs=1e-2)


def test_flags_give_roles(make):
    rows = "x,a,train,,|y,b,validation,True,False|y,c,validation,0,1|y,d,validation,TRUE,1.0"
    make("a b c d", {"t.csv": f"label,path,split,is_query,is_gallery|{rows}"})
    assert [e.role for e in read_data("t.csv")] == ["", "query", "database", "both"]


@pytest.mark.parametrize(("flags", "queries"), [(("1,0", "0,1", "0,1"), 2), (("1,1",) * 3, 6)])
def test_fit_scores_the_flagged_queries(make, flags, queries):
    rows = [f"{label},{label}{i},train,," for label in "abcd" for i in range(3)]
    rows += [f"{label},{label}{i},validation,{f}" for label in "xy" for i, f in enumerate(flags)]
    table = "|".join(["label,path,split,is_query,is_gallery", *rows])
    make(" ".join(row.split(",")[1] for row in rows), {"t.csv": table})
    fitted = fgblocks.fit(f"{TINY}+avg", "t.csv", pretrained=False, input_size=32)
    assert fitted.test["photos"] == queries


def test_degrees_are_preferred_to_metres_of_two_zones(make):
    rows = "a,query,708210,5709700,51.5,-0.0001|b,database,291790,5709700,51.5,0.0001"
    make("a b", {"t.csv": f"path,role,easting,northing,latitude,longitude|{rows}"})
    model = fgblocks.build_model(f"{TINY}+avg", input_size=32)
    assert fgblocks.evaluate(model, "t.csv", ranks=[1])["recall@1"] == 100


def test_every_kind_of_table_may_be_a_workbook(make, monkeypatch):
    make("a.png b.png", {})
    header = ["Path", "Label", "x", "y", "width", "height"]
    data = workbook("t.xlsx", ["Birds"], [], header, ["a.png", 1, 0, 1.5, 2, 3], ["b.png", "2 "])
    assert facts(read_data(data), "label", "box") == [
        ("a.png", "1", (0, 1.5, 2, 3)),
        ("b.png", "2", None),
    ]
    kinds = read_taxonomy(
        workbook("k.xlsx", ["label", "family", "Notes"], [1, "crows", "ok"]), ["1"]
    )
    assert kinds == {"levels": ["family"], "kinds": {"1": ["crows"]}}
    vectors = from_table(workbook("e.xlsx", ["label", "a", "b"], ["crow", 0.5, 2]), ["crow"])
    assert vectors["crow"].tolist() == [0.5, 2]
    with pytest.raises(ValueError, match=r"bad\.xlsx, line 3: the label '#N/A'"):
        read_data(workbook("bad.xlsx", ["path", "label"], ["a.png", 1], ["b.png", "#N/A"]))
    monkeypatch.setattr(tables, "MAX_BYTES", 8000)
    with pytest.raises(ValueError, match="unpacked, it is over the limit"):
        read_data(data)
