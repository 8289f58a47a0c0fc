"""Files as people publish them: where their photos lie, and what looks like something else."""

import sys
from pathlib import Path

import pytest

from fgblocks.data.reading import gather, read_data
from fgblocks.files import write_csv
from fgblocks.tasks.taxonomy import read_taxonomy
from tests.data.layouts import BOXES, CUB, coco, facts, jsonl, workbook


def voc(*objects, name="stale.jpg", width=8):
    box = "<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>6</xmax><ymax>7.0</ymax></bndbox>"
    part = f"<part><name>beak</name>{box.format(5)}</part>"
    inner = "".join(
        f"<object><name>{label}</name>{part}{box.format(x)}</object>"
        for x, label in enumerate(objects, 1)
    )
    size = f"<size><width>{width}</width><height>8</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{inner}</annotation>"


def served(name):
    return coco({"category_id": 1}, images=[{"id": 7, "file_name": name}])


NAMING_A = [
    ("labels/labels.csv", {"labels/labels.csv": "path,label|a.png,crow"}),
    ("labels/labels.csv", {"labels/labels.csv": "id,label|a,crow"}),
    ("t.csv", {"t.csv": r"path,label|C:\Users\me\birds\a.png,crow"}),
    ("lists/all.txt", {"lists/all.txt": "a.png crow"}),
    ("result.json", {"result.json": served("/srv/upload/3/a.png")}),
    (".", {"result.json": served("https://host/upload/3/a.png")}),
    (".", {"metadata.jsonl": jsonl(a="crow")}),
    (".", {"Annotations/a.xml": voc("crow")}),
    (".", {"Annotations/1.xml": voc("crow", name="a.png")}),
    (".", {"data.yaml": "train: images|names: [crow]", "labels/a.txt": "0 .5 .5 1 1"}),
    (".", {"images.txt": "1 a.png", "image_class_labels.txt": "1 crow"}),
    (".", {"val_annotations.txt": "a.png crow"}),
]


@pytest.mark.parametrize(("given", "files"), NAMING_A)
def test_every_reader_finds_its_photos_or_is_told_where(make, given, files):
    make("set/images/a.png far/away/a.png", {f"set/{name}": text for name, text in files.items()})
    data = Path("set", given)
    assert facts(read_data(data), "label") == [("set/images/a.png", "crow")]
    assert facts(read_data(data, images="far/away"), "label") == [("far/away/a.png", "crow")]


def test_photos_are_found_from_inside_the_folder_of_the_labels(make, monkeypatch):
    make("images/a.png", {"labels/t.csv": "path,label|a.png,crow"})
    monkeypatch.chdir("labels")
    assert facts(read_data("t.csv")) == [("../images/a.png",)]


def test_paths_in_memory_and_photos_to_name_follow_the_options(make):
    make("far/a.png", {"t.csv": "path,label|a.png,x", "Annotations/a.xml": voc("crow")})
    assert facts(read_data((["a.png"], ["x"]), images="far")) == [("far/a.png",)]
    assert facts(gather("t.csv", images="far")) == [("far/a.png",)]
    assert facts(gather(".", layout="voc", images="far"), "box") == [("far/a.png", (1, 2, 5, 5))]
    assert facts(read_data(".", layout="table"), "label") == [("far/a.png", "x")]


BIRDS = "crow/1.png crow/2.png gull/1.png gull/2.png"


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "0 crow/1.png|1 gull/1.png", "val.txt": "0\tcrow/2.png|1\tgull/2.png"},
        {"train.txt": "crow/1.png|gull/1.png", "dev.txt": "crow/2.png|gull/2.png"},
        {"trainlist01.txt": "crow/1.png 1|gull/1.png 2", "vallist01.txt": "crow/2.png|gull/2.png"},
    ],
)
def test_lists_keep_their_splits(make, files):
    make(BIRDS, files | {"training_notes.txt": "It rained."})
    truth = [("crow/1.png", "crow", "train"), ("gull/1.png", "gull", "train")]
    truth += [("crow/2.png", "crow", "val"), ("gull/2.png", "gull", "val")]
    assert facts(read_data("."), "label", "split") == truth
    assert read_data(".", layout="folders").splits == ["all"]


def test_a_folder_with_a_space_is_no_label(make):
    make("a/1.png b/1.png", {"train.txt": "1 crow/1.png|2 gull/1.png"})
    Path("a").rename("1 crow")
    Path("b").rename("2 gull")
    assert [e.label for e in read_data(".")] == ["1 crow", "2 gull"]


@pytest.mark.parametrize(
    ("notes", "photos", "lists"),
    [
        ("Annotations", "JPEGImages", "ImageSets/Main"),
        ("ANNOTATIONS", "IMAGES", "imagesets/main"),
        ("{}", "{}", ""),
        ("{}/annotations", "{}/images/any", ""),
        ("annotations/{}", "images/{}", ""),
    ],
)
def test_voc(make, caplog, notes, photos, lists):
    splits = {"a": "train", "b": "test", "c": "train", "d": "train"}
    texts = voc("crow", "gull"), voc("gull"), voc(), voc("crow", width=16)
    files = {f"{notes.format(splits[k])}/{k}.xml": t for k, t in zip(splits, texts, strict=True)}
    if lists:
        names = {"trainval": "a|c|d", "val": "c", "test": "b", "crow_train": "a 1"}
        files |= {f"{lists}/{name}.txt": text for name, text in names.items()}
    paths = [f"{photos.format(split)}/{name}.jpg" for name, split in splits.items()]
    make(" ".join([*paths, "SegmentationClass/a.png"]), files)
    assert facts(read_data("."), "label", "box", "split", "cropped") == [
        (paths[0], "crow", (1, 2, 5, 5), "train", True),
        (paths[0], "gull", (2, 2, 4, 5), "train", True),
        (paths[1], "gull", (1, 2, 5, 5), "test", True),
    ]
    assert "Skipped 3 of 5 files: 1 with no box; 1 of another size; 1 not listed" in caplog.text


def test_other_files_leave_class_folders_as_they_are(make):
    guesses = coco({"category_id": 1, "score": 0.9})
    files = {"crow/1.xml": voc("bird"), "found.json": guesses, "run.yaml": "train: !!python/x"}
    make(BIRDS, files | {"metadata.jsonl": '{"file_name": "crow/1.png", "text": "A crow"}'})
    assert [e.label for e in read_data(".")] == ["crow", "crow", "gull", "gull"]


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        ("0 .5 .5 .5 .25 .9 1", ""),
        ("0 .5 .5 .5 .25 .9 17|0 .5 .5 .5 .25 .8 1", ""),
        ("0 .5 .5 .5 .25 17", ""),
        ("0 .5 .5 .5 .25 .1 .1 2 0 0 0", ""),
        ("0 .5 .5 .5 .25 .4 .5 .6 .5", "kpt_shape: [2, 2]"),
        ("0 .25 .375 .75 .375 .75 .625 .25 .625 .9 17", ""),
        ("0 .5 .375 .5 .625 .25 .4 .75 .4", "task: segment"),
    ],
)
def test_what_follows_a_yolo_box_does_not_move_it(make, rows, config):
    make("images/a.png", {"data.yaml": f"train: images|{config}", "labels/a.txt": rows})
    assert {e.box for e in read_data(".")} == {(2, 3, 4, 2)}


@pytest.mark.parametrize(
    ("name", "config", "photos"),
    [
        ("data.yaml", "val: images/v|test: images/absent", "images"),
        ("data.yaml", "val: images/v|test: ./images/v/", "images"),
        ("data.yaml", "validation: images/v", "images"),
        ("birds.yml", "val: images/v", "images"),
        ("data.yaml", "val: IMAGES/v", "IMAGES"),
        ("data.yaml", "val: IMAGES/v", "images"),
    ],
)
def test_data_yaml_as_ultralytics_reads_it(make, name, config, photos):
    files = {"labels/t/a.txt": "0 .5 .5 1 1", "labels/v/b.txt": "0 .5 .5 1 1"}
    files[name] = f"train: {photos}/t|{config}|names: [crow]"
    make(f"{photos}/t/a.png {photos}/v/b.png", files)
    assert [(e.label, e.split) for e in read_data(".")] == [("crow", "train"), ("crow", "val")]


def test_skipped_files_are_counted_as_files(make, caplog):
    rows = "0 .5 .5 1 1|0 .5 .5 .5 .5|0 .4 .4 .5 .5|0 .5 .5 0 0"
    make("images/a.png images/b.png", {"data.yaml": "train: images", "labels/a.txt": rows})
    assert len(read_data(".")) == 3
    assert "Skipped 1 of 2 files: 1 with no box." in caplog.text
    assert "Skipped a row of images/a.png" in caplog.text


def test_an_unused_category_may_share_a_name(make):
    names = [{"id": 0, "name": "crow"}, *BOXES["categories"]]
    make("a.png", {"c.json": BOXES | {"categories": names}})
    assert [e.label for e in read_data("c.json")] == ["crow", "gull"]


def test_hugging_faces_dev_and_eval(make):
    files = {f"{split}/metadata.jsonl": jsonl(a="crow") for split in ("train", "dev", "eval")}
    make("train/a.png dev/a.png eval/a.png", files)
    truth = [("train/a.png", "train"), ("dev/a.png", "val"), ("eval/a.png", "test")]
    assert facts(read_data("."), "split") == truth


def test_metadata_agrees_with_folders_whose_accents_are_split(make):
    name = "he\u0301ron"  # as macOS spells it
    make(
        f"{name}/a.png crow/b.png",
        {"metadata.jsonl": jsonl(**{f"{name}/a": name, "crow/b": "crow"})},
    )
    assert [e.label for e in read_data(".")] == ["crow", "h\xe9ron"]


def test_parquet(make):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    make("a.png b.png", {})
    columns = {"file_name": ["a.png", "b.png"], "labels": [["x", "y"], []]}
    parquet.write_table(pyarrow.table(columns), "metadata.parquet")
    assert facts(read_data("."), "labels") == [("a.png", ["x", "y"]), ("b.png", [])]


@pytest.mark.parametrize("given", [".", "metadata.parquet"])
def test_parquet_says_what_it_needs(make, monkeypatch, given):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    make("a.png", {"metadata.parquet": "PAR1"})
    with pytest.raises(ValueError, match="is Parquet, which needs pyarrow"):
        read_data(given)


@pytest.mark.parametrize(
    ("labels", "cropped"), [(("x", "y"), True), (("", ""), True), (("x", "x"), False)]
)
def test_boxes_of_different_classes_on_one_photo_are_crops(make, labels, cropped):
    rows = "a.png,{},0,0,4,4|a.png,{},4,4,4,4".format(*labels)
    make("a.png", {"t.csv": f"path,label,x,y,width,height|{rows}"})
    assert read_data("t.csv")[0].cropped == gather("t.csv")[0].cropped == cropped
    assert not read_data("t.csv", crop_to_box=False)[0].cropped


def test_a_table_that_we_wrote_reads_as_it_was(make):
    names = ["+ve", "-ve", "=x", "@584@447@", "'Ohi'a", "'+ve"]
    make(" ".join(f"{name}.png" for name in names), {})
    write_csv("t.csv", [{"path": f"{name}.png", "label": name} for name in names])
    assert sorted(facts(read_data("t.csv"), "label")) == sorted((f"{n}.png", n) for n in names)


def test_labels_joined_by_spaces(make):
    cells = ["haze primary road", "primary", "haze primary", "primary road"]
    make("0 1 2 3", {"t.csv": "path,labels|" + "|".join(f"{i},{c}" for i, c in enumerate(cells))})
    assert [e.labels for e in read_data("t.csv")] == [cell.split() for cell in cells]
    assert [e.label for e in read_data("t.csv", columns={"label": "labels"})] == cells


@pytest.mark.parametrize(
    "text",
    [
        "family,genus,label|bird,gull,herring|bird,gull,ivory|bird,corvus,crow",
        "id,genus,label,family|1,gull,herring,bird|2,gull,ivory,bird|3,corvus,crow,bird",
        "label,family,genus|herring,bird,gull|ivory,bird,gull|crow,bird,corvus|crow,Bird,corvus",
        "label,genus,family,row|herring,gull,bird,1|crow,corvus,bird,2|crow,corvus,bird,3",
    ],
)
def test_a_taxonomy_in_any_order(make, text):
    make("", {"k.csv": text})
    assert read_taxonomy("k.csv", ["herring", "crow"]) == {
        "levels": ["genus", "family"],
        "kinds": {"herring": ["gull", "bird"], "crow": ["corvus", "bird"]},
    }


def test_rows_on_a_second_sheet_are_not_lost(make):
    from openpyxl import load_workbook

    make("a.png", {})
    book = load_workbook(workbook("t.xlsx", ["path", "label"], ["a.png", "x"]))
    book.copy_worksheet(book.worksheets[1])
    book.save("t.xlsx")
    with pytest.raises(ValueError, match="have the same header"):
        read_data("t.xlsx")


TWINS = [{"id": 1, "name": "crane"}, {"id": 5, "name": "crane"}]
YOLO = {"data.yaml": "train: images|names: [crane, crane]"}
ENTITY = '<!DOCTYPE annotation [<!ENTITY a SYSTEM "name.txt">]>' + voc("&a;")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": "images/a.png,0|images/b.png,1"}, "train.txt, line 1: expected a photo"),
        ({"train.txt": "0 a.png|1 b.png|c.png"}, "train.txt, line 3: expected a photo"),
        ({"test.txt": "images/a.png"}, "no list names the others"),
        ({"train.txt": ""}, "train.txt is empty"),
        ({"a.xml": ""}, r"a\.xml cannot be read as XML"),
        ({"annotations.json": {"a.png": "crow"}}, "is not COCO JSON"),
        ({"c.json": BOXES | {"categories": TWINS}}, "classes 1 and 5 are both named 'crane'"),
        (YOLO | {"labels/a.txt": "0 .5 .5 1 1|1 .5 .5 1 1"}, "0 and 1 are both named 'crane'"),
        (CUB | {"classes.txt": "1 crane|2 crane"}, "1 and 2 are both named 'crane'"),
        (YOLO | {"labels/a.txt": "0 .5 .5 .5 .25 .4 .5 .6 .5"}, "keypoints, or a polygon"),
        (YOLO, "no photo has a file of labels"),
        ({"data.yaml": "images: here"}, "is not YOLO's data.yaml"),
        ({"metadata.csv": "file_name,species|a.png,crow"}, "--column label=species"),
        ({"annotations.xml": "<annotations/>"}, "is not Pascal VOC"),
        ({"Annotations/a.xml": "<annotation>"}, r"a\.xml cannot be read as XML"),
        ({"Annotations/a.xml": ENTITY, "Annotations/name.txt": "crow"}, "undefined entity"),
        ({"Annotations/a.xml": " " * 2**23}, "over the limit of 4 MiB"),
        ({"Annotations/a.xml": voc("x").replace(">1<", "><")}, "xmin of object 1: expected a"),
        ({"labels/t.csv": "path,label|a.png,x"}, "give labels/t.csv as the data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_understood_is_an_error_until_the_layout_is_named(make, files, message):
    make("images/a.png images/b.png", files)
    with pytest.raises(ValueError, match=message):
        read_data(".")
    assert len(read_data(".", layout="folders")) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {"layout": "pascal"}, "no layout 'pascal'; choose from .*voc"),
        ("", {"layout": "cub"}, "does not fit the layout cub, which needs a folder with"),
        ("", {"images": "absent"}, "--images must name a folder"),
        ("path,label|z.png,x", {}, "z.png, which are not found near it; add --images"),
        ("path,label|/x/a.png,x|/y/a.png,y", {}, "'/x/a.png' and '/y/a.png' would both be"),
        ("path,label|test/c.png,x", {}, "test/c.png, which are not found"),
        ("path,labels|a.png,haze road|b.png,haze", {}, "line 2: 'haze road' may be one label or"),
        ('path,labels|a.png,"haze,road"', {}, "may be one label or several"),
    ],
)
def test_options_and_tables_that_do_not_fit(make, text, options, message):
    make("images/a.png images/b.png train/c.png", {"t.csv": text})
    with pytest.raises(ValueError, match=message):
        read_data("t.csv", **options)


def test_images_is_refused_where_no_file_names_photos(make):
    make(BIRDS, {})
    for read in (read_data, gather):
        with pytest.raises(ValueError, match="give the file that names them"):
            read(".", images="crow")
