"""Small generated data sets in the layouts that the examples and commands read."""

import csv

import numpy as np
from PIL import Image

COLOURS = {
    "blue": (30, 60, 220),
    "green": (30, 200, 60),
    "red": (220, 40, 30),
    "yellow": (230, 220, 30),
}


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_photos(root, train=6, test=3):
    """Coloured squares on noise: class folders, images.csv with boxes, and class attributes."""
    rng, rows = np.random.default_rng(0), [["path", "label", "split", "x", "y", "width", "height"]]
    for split, count in (("train", train), ("test", test)):
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels, (x, y) = rng.integers(90, 140, (48, 64, 3), "uint8"), rng.integers(2, 12, 2)
                pixels[y : y + 34, x : x + 44] = colour
                Image.fromarray(pixels).save(root / split / name / f"{index}.jpg")
                rows.append([f"{split}/{name}/{index}.jpg", name, split, x, y, 44, 34])
    write_rows(root / "images.csv", rows)
    attributes = [[name, *(value / 2.55 for value in rgb)] for name, rgb in COLOURS.items()]
    write_rows(
        root / "class_attributes.csv", [["label", "has::r", "has::g", "has::b"], *attributes]
    )
    return root


def write_places(root, alike=0):
    """Places 100 m apart, each with two database images and a query; the first `alike` as twins."""
    rng, rows = np.random.default_rng(0), [["path", "role", "easting", "northing"]]
    root.mkdir(exist_ok=True)
    for place in range(10):
        if not 0 < place < alike:
            scene = rng.integers(0, 200, (6, 8, 3)).repeat(8, 0).repeat(8, 1)
        for view, role in enumerate(("database", "database", "query")):
            pixels = (scene + rng.integers(0, 20, scene.shape)).astype("uint8")
            Image.fromarray(pixels).save(root / f"{place}-{view}.png")
            rows.append([f"{place}-{view}.png", role, 695_000 + 100 * place, 5_711_000 + 3 * view])
    write_rows(root / "images.csv", rows)
    return root
