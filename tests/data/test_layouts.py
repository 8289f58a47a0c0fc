"""Data sets in the layouts in which they are published."""

import logging

import pytest
from PIL import ExifTags, Image

import fgblocks
from fgblocks.data.reading import gather, read_data
from tests.data.layouts import BOXES, CUB, coco, facts, jsonl
from tests.helpers import TINY


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        ("{}2017", "annotations/instances_{}2017.json"),
        ("images/{}", "annotations/{}.json"),
        ("{}", "{}/_annotations.coco.json"),
    ],
)
def test_coco(make, caplog, folder, file):
    caplog.set_level(logging.INFO, "fgblocks")
    train, val = folder.format("train"), folder.format("val")
    crowd = coco({"category_id": 5, "image_id": 3}, {"category_id": 1, "iscrowd": 1})
    files = {file.format("train"): BOXES, file.format("val"): crowd}
    files["annotations/info_test.json"] = coco()
    make(f"{train}/a.png {train}/b.png {val}/a.png {val}/b.png stray.png", files)
    assert facts(read_data("."), "label", "box", "split", "cropped") == [
        (f"{train}/a.png", "crow", (1, 2, 3, 4), "train", True),
        (f"{train}/a.png", "gull", (4, 4, 2.5, 3), "train", True),
        (f"{val}/b.png", "gull", (1, 2, 3, 4), "val", True),
    ]
    for said in ("as COCO JSON", "marks a crowd", "b.png: with no annot", "stray.png: not listed"):
        assert said in caplog.text
    assert facts(read_data(file.format("val")), "split") == [(f"{val}/b.png", "all")]
    assert not read_data(".", crop_to_box=False)[0].cropped


@pytest.mark.parametrize(
    ("given", "content"),
    [
        ("train.csv", "path,label|a.png,crow"),
        ("train.txt", "a.png crow"),
        ("train.json", coco({"category_id": 1})),
    ],
)
def test_every_layout_finds_photos_by_name_and_prefers_its_own_split(make, given, content):
    make("photos/train/a.png photos/test/a.png", {given: content})
    assert facts(read_data(given), "label") == [("photos/train/a.png", "crow")]


def test_coco_may_label_whole_photos(make):
    entries = [{"category_id": 1, "bbox": None}, {"image_id": 3, "category_id": 5, "bbox": []}]
    make("images/a.png images/b.png", {"c.json": coco(*entries)})
    assert facts(read_data("c.json"), "label", "cropped") == [
        ("images/a.png", "crow", False),
        ("images/b.png", "gull", False),
    ]


@pytest.mark.parametrize(
    ("config", "photos"),
    [
        ("path: ../elsewhere|train: images/train|val: [images/val]|test:", "images/{}"),
        ("train: ../train/images|val: ../val/images|nc: 2", "{}/images"),
        ("train: train.txt|val: val.txt", "images/{}"),
    ],
)
@pytest.mark.parametrize("names", ["[crow, gull]", "{1: gull, 0: crow}"])
def test_yolo(make, caplog, config, photos, names):
    train, val, labels = *map(photos.format, ("train", "val")), photos.replace("images", "labels")
    files = {
        "data.yaml": f"{config}|names: {names}",
        "train.txt": f"./{train}/a.png|{train}/b.png",
        "val.txt": f"{val}/a.png",
        f"{labels.format('train')}/a.txt": "0 .5 .25 .5 .25||1 .25 .5 .75 .5 .5 1",
        f"{labels.format('val')}/a.txt": "1 .5 .5 1 .5 0.93",
    }
    make(f"{train}/a.png {train}/b.png {val}/a.png", files)
    for data in (".", "data.yaml"):
        assert facts(read_data(data), "label", "box", "split", "cropped") == [
            (f"{train}/a.png", "crow", (2, 1, 4, 2), "train", True),
            (f"{train}/a.png", "gull", (2, 4, 4, 4), "train", True),
            (f"{val}/a.png", "gull", (0, 2, 8, 4), "val", True),
        ]
    assert "b.png: it has no box in" in caplog.text


def test_yolo_boxes_are_of_the_upright_photo_and_keypoints_are_no_polygon(make, caplog):
    config = "train: images|val: images|kpt_shape: [1, 3]|names: [crow]"
    make("images/a.jpg", {"data.yaml": config, "labels/a.txt": "0 .5 .5 .5 .5 .1 .1 2"})
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save("images/a.jpg", exif=exif)
    assert facts(read_data("."), "box", "split") == [("images/a.jpg", (5, 10, 10, 20), "all")]
    assert "val is left out" in caplog.text


def test_class_folders_stay_so_beside_a_data_yaml(make):
    make("train/crow/a.png train/gull/b.png", {"data.yaml": "train: train|names: [crow, gull]"})
    assert [e.label for e in read_data(".")] == ["crow", "gull"]


@pytest.mark.parametrize(
    ("given", "files", "crop"),
    [
        ("c.json", {"c.json": coco({"score": 0.9}, categories=[])}, None),
        (".", {"annotations/c.json": coco({"category_id": 1})}, True),
        ("d.yaml", {"d.yaml": "test: images", "labels/a.txt": "0 .3125 .5 .375 .5 .9"}, None),
        (".", {"labels/a.txt": "0 .3125 .5 .375 .5 .9"}, True),
        ("t.csv", {"t.csv": "path,x,y,width,height|images/a.png,1,2,3,4"}, True),
        ("t.csv", {"t.csv": "filename,width,height,xmin,ymin,xmax,ymax|a.png,8,8,1,2,4,6"}, True),
    ],
)
def test_a_detectors_output_gives_the_same_crops_in_every_format(make, given, files, crop):
    make("images/a.png", files)
    found = gather(given, crop_to_box=crop)
    assert facts(found, "box", "cropped", "label") == [("images/a.png", (1, 2, 3, 4), True, "")]
    assert facts(gather("."), "box") == [("images/a.png", None)]


def test_cub(make):
    make("images/x/a.png images/x/b.png images/y/c.png", CUB)
    assert facts(read_data("."), "label", "split", "box", "cropped") == [
        ("images/x/a.png", "002.Gull", "train", (1, 2, 3, 4), False),
        ("images/x/b.png", "001.Fish Crow", "train", (0, 0, 5, 5), False),
        ("images/y/c.png", "001.Fish Crow", "test", (0, 0, 6, 6), False),
    ]


@pytest.mark.parametrize(
    ("photos", "files", "given"),
    [
        (
            "train/a.png train/b.png test/c.png",
            {"metadata.jsonl": jsonl(**{"test/c": "gull", "train/a": "crow", "train/b": "gull"})},
            ". metadata.jsonl",
        ),
        (
            "train/a.png train/b.png test/c.png",
            {
                "train/metadata.jsonl": jsonl(a="crow", b="gull"),
                "test/metadata.csv": "file_name,label|c.png,gull",
            },
            ".",
        ),
        (
            "train/a.png train/b.png test/c.png",
            {
                "train/_classes.csv": "filename, gull, crow|a.png, 0, 1|b.png, 1, 0",
                "test/_classes.csv": "gull,Filename,remarks|1,c.png,checked",
            },
            ".",
        ),
        (
            "images/a.png images/b.png images/c.png",
            {"train.txt": "images/a.png crow|images/b.png\tgull", "test.txt": "images/c.png gull"},
            ".",
        ),
        (
            "all/crow/a.png all/gull/b.png all/gull/c.png",
            {"train_list.txt": "crow/a.png 0|gull/b.png 1", "test_list.txt": "gull/c.png 1"},
            ".",
        ),
        (
            "train/a.tif train/b.tif train/c.png test/a.tif",
            {"train_labels.csv": "id,label,split|a,crow,train|b,gull,train|c,gull,test"},
            "train_labels.csv",
        ),
        (
            "a.tif b.tif c.tif",
            {"t.csv": "id,label,split|a,crow,train|b,gull,train|c,gull,test", "a.xml": ""},
            "t.csv",
        ),
    ],
)
def test_labels_and_splits_beside_loose_photos(make, photos, files, given):
    make(photos, files)
    truth = [("crow", "train"), ("gull", "train"), ("gull", "test")]
    for data in given.split():
        expected = [(path, *rest) for path, rest in zip(photos.split(), truth, strict=False)]
        assert facts(read_data(data), "label", "split") == expected


def test_one_list_is_data_too(make):
    make("images/a.png images/b.png", {"test.txt": "images/a.png 0|images/b.png 1"})
    assert facts(read_data("test.txt"), "label") == [("images/a.png", "0"), ("images/b.png", "1")]


def test_several_ones_in_any_split_make_several_labels(make):
    files = {"train/_classes.csv": "filename,x,y|a.png,1,0|b.png,0,0"}
    files["test/_classes.csv"] = "filename,x,y|c.png,1,1"
    make("train/a.png train/b.png test/c.png", files)
    data = read_data(".")
    assert data.several_labels
    assert [(e.labels, e.split) for e in data] == [
        (["x"], "train"),
        ([], "train"),
        (["x", "y"], "test"),
    ]


def test_tiny_imagenet(make):
    lines = "v0.JPEG\tn2\t0\t1\t5\t6|v1.JPEG\tn1\t0\t1\t5\t6"
    photos = "train/n1/images/a.JPEG train/n2/images/b.JPEG val/images/v0.JPEG val/images/v1.JPEG"
    make(f"{photos} test/images/t.JPEG", {"val/val_annotations.txt": lines})
    truth = ["n1", "n2", "n2", "n1"], ["train", "train", "val", "val"]
    assert facts(read_data("."), "label", "split") == list(zip(photos.split(), *truth, strict=True))


def test_market(make):
    gallery = ["-1_c2s1_1", "0000_c2s1_1", "0002_c1s1_2", "0002_c2s1_1"]
    photos = [f"bounding_box_test/{name}.jpg" for name in gallery]
    make(" ".join([*photos, "bounding_box_train/0007_c3s1_1.jpg query/0002_c1s1_1.jpg"]), {})
    assert [row[1:] for row in facts(read_data("."), "label", "camera", "split", "role")] == [
        ("0007", "3", "train", ""),
        ("-1", "2", "test", "database"),
        ("0000", "2", "test", "database"),
        ("0002", "1", "test", "database"),
        ("0002", "2", "test", "database"),
        ("0002", "1", "test", "query"),
    ]
    # Nearest are its own camera and the junk, which are ignored. Then comes the distractor.
    for path, grey in zip([*photos, "query/0002_c1s1_1.jpg"], (21, 60, 22, 250, 20), strict=True):
        Image.new("L", (8, 8), grey).save(path, "PNG")
    model = fgblocks.build_model(f"{TINY}(stage=layer1)+avg", input_size=32)
    result = fgblocks.evaluate(model, ".", ranks=[1, 2])
    assert (result["recall@1"], result["recall@2"]) == (0, 100)


YAML = {"data.yaml": "train: images|names: [crow]"}
FLAGS = "path,label,split,is_query,is_gallery|images/a.png,x,val,1,0|images/b.png,x,val,"


@pytest.mark.parametrize(
    ("given", "files", "message"),
    [
        ("c.json", {"c.json": '{"images": |[,'}, "c.json is not valid JSON: .* line 2"),
        ("c.json", {"c.json": "[" * 100_000}, "c.json is not valid JSON"),
        ("c.json", {"c.json": BOXES["annotations"]}, "c.json is not COCO JSON"),
        ("c.json", {"c.json": coco({}, {"image_id": 9})}, "annotation 2: its image_id"),
        ("c.json", {"c.json": coco({"category_id": 9})}, "annotation 1: its category_id 9"),
        ("c.json", {"c.json": coco({"bbox": [1, 2, "x", 4]})}, "annotation 1: bbox must be"),
        ("c.json", {"c.json": coco(images=[{"id": 1}])}, "entry 1 of images: it needs"),
        ("c.json", {"c.json": coco(images=[{"id": 1, "file_name": "z"}])}, "z, which are not"),
        ("c.json", {"c.json": BOXES, "data/a.png": ""}, "may be data/a.png or images/a.png"),
        (
            "c.json",
            {"c.json": coco({}, images=[BOXES["images"][0] | {"width": 16}])},
            "it is 8×8 when upright, but its boxes are for 16×8",
        ),
        (".", {"annotations/a.json": BOXES, "annotations/b.json": BOXES}, "Give the one"),
        (".", YAML | {"annotations/a.json": BOXES, "labels/a.txt": "0 .5 .5 1 1"}, "both COCO"),
        (".", YAML | {"labels/a.txt": "|1 .5 .5 1 1"}, "a.txt, line 2: the class 1 is not"),
        (".", YAML | {"labels/a.txt": "0 4 4 8 8"}, "a.txt, line 1: .* fractions"),
        (".", YAML | {"labels/a.txt": "0 0,5 .5 1 1"}, "line 1: expected a number, found '0,5'"),
        (".", {"data.yaml": "train: gone"}, "train names gone, but gone does not exist"),
        (".", {"data.yaml": "train: images|names: [yes, no]"}, "put quotes"),
        ("d.yml", {"d.yml": "train: !!python/name:os.getcwd"}, "d.yml is not valid YAML"),
        ("d.yml", {"d.yml": "#" * 2**21}, "over the limit of 1 MiB"),
        (".", CUB | {"classes.txt": "1 crow"}, "labels.txt, line 1: the id 2 is not in classes"),
        (".", CUB | {"train_test_split.txt": "2 7"}, "split.txt, line 1: expected 1 for train"),
        (".", {"train.txt": "images/a.png 0|images/b.png 0 1"}, "train.txt, line 2: expected"),
        (".", {"train1.txt": "a.png 0", "train2.txt": "b.png 0"}, "several lists for one split"),
        (".", {"_classes.csv": "filename,x|images/a.png,2"}, "line 2: expected 1 or 0"),
        (".", {"metadata.jsonl": jsonl(a="x") + "|{"}, "line 2 is not valid JSON"),
        (
            ".",
            {"metadata.jsonl": jsonl(**{"gull/a": "crow"}), "gull/a.png": ""},
            "add --column label=label",
        ),
        ("t.csv", {"t.csv": "id,label|a,x", "a.tif": ""}, "'a' may be a.tif or images/a.png"),
        ("t.csv", {"t.csv": FLAGS + "0,0"}, "line 3: is_query or is_gallery must be true"),
        ("t.csv", {"t.csv": FLAGS + "maybe,0"}, "line 3: expected 1 or 0"),
        ("t.xlsx", {"t.xlsx": "path,label"}, "t.xlsx cannot be read as a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_layouts(make, given, files, message):
    make("images/a.png images/b.png", files)
    with pytest.raises(ValueError, match=message):
        read_data(given)


def test_a_named_column_is_followed_or_refused(make):
    make("a.png", {"t.csv": "path,label,probe|a.png,x,1", "c.json": BOXES})
    with pytest.raises(ValueError, match="line 2: role must be query or database, found '1'"):
        read_data("t.csv", columns={"role": "probe"})
    with pytest.raises(ValueError, match="--column names the headers of a table"):
        read_data("c.json", columns={"label": "supercategory"})
