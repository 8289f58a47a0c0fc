"""Small files in published layouts."""

import json

from openpyxl import Workbook


def facts(examples, *fields):
    return [(e.path.as_posix(), *(getattr(e, field) for field in fields)) for e in examples]


def coco(*annotations, **changes):
    images = [{"id": 7, "file_name": "a.png", "width": 8, "height": 8}]
    return {
        "images": [*images, {"id": 3, "file_name": "b.png"}],
        "categories": [{"id": 5, "name": "gull"}, {"id": 1, "name": "crow"}],
        "annotations": [{"image_id": 7, "bbox": [1, 2, 3, 4]} | a for a in annotations],
    } | changes


BOXES = coco({"category_id": 1}, {"category_id": 5, "bbox": [4, 4, 2.5, 3]})


CUB = {
    "images.txt": "2 x/b.png|1 x/a.png|3 y/c.png",
    "image_class_labels.txt": "1 2|2 1|3 1",
    "classes.txt": "1 001.Fish Crow|2 002.Gull",
    "train_test_split.txt": "3 0|1 1|2 1",
    "bounding_boxes.txt": "1 1.0 2.0 3.0 4.0|2 0 0 5 5|3 0 0 6 6",
}


def jsonl(**labels):
    return "|".join(json.dumps({"file_name": f"{k}.png", "label": v}) for k, v in labels.items())


def workbook(name, *rows):
    book = Workbook()
    book.active.append(["A sheet of notes"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(name)
    return name
