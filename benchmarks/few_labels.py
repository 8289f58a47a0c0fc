"""Score `fit` from the names of the classes, with few labels and with uneven or thin photos.

FOLDER has train/<class>/ and test/<class>/. Each case writes a table of its rows and fits it. The
backbone runs once, since the cases share a cache. "Plain" is `--no-self-train` with no label.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import fgblocks

SIGLIP = "transformers:google/siglip-base-patch16-224"
Classes = list[list[Path]]


def uneven(classes: Classes) -> Classes:
    """Make the largest class 20 times the smallest."""
    shares = (20 ** -(index / (len(classes) - 1)) for index in range(len(classes)))
    return [own[: max(1, round(len(own) * s))] for own, s in zip(classes, shares, strict=True)]


def cases(train: Classes, test: Classes) -> dict[str, tuple[Classes, Classes, int]]:
    """Return each case's training and test photos, and its number of labels a class."""
    half, fifth = len(train) // 2, len(train) // 5
    thin = [own if index < fifth else own[: index % 4] for index, own in enumerate(train)]
    return {
        "even": (train, test, 0),
        "uneven": (uneven(train), uneven(test), 0),
        "half absent": (train[:half], test[:half], 0),
        "most have 0 to 3 photos": (thin, test, 0),
        "two photos a class": ([own[:2] for own in train], test, 0),
        "one label": (train, test, 1),
        "three labels": (train, test, 3),
        "every label": (train, test, 10**9),
    }


def write_table(path: Path, train: Classes, test: Classes, labels: int) -> Path:
    rows = [
        [photo.resolve(), photo.parent.name if split == "test" or index < labels else "", split]
        for split, classes in (("train", train), ("test", test))
        for own in classes
        for index, photo in enumerate(own)
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["path", "label", "split"], *rows])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--classes", type=Path, help="By default, the names of the folders.")
    parser.add_argument("--backbone", default=SIGLIP)
    parser.add_argument("--cache", default="features")
    parser.add_argument("--precision", default="no")
    args = parser.parse_args()
    names = sorted(folder.name for folder in (args.folder / "train").iterdir())
    generator = random.Random(0)
    order = generator.sample(names, len(names))
    train, test = (
        [sorted((args.folder / split / name).iterdir()) for name in order]
        for split in ("train", "test")
    )
    for photos in (*train, *test):
        generator.shuffle(photos)
    options = {"classes": args.classes or names, "cache": args.cache, "precision": args.precision}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases(train, test).items():
            table = write_table(Path(folder, "rows.csv"), *case)
            fitted = fgblocks.fit(args.backbone, table, **options)
            line = f"{name}: {fitted.test['top1']:.1f}"
            line += f", calibration error {fitted.test['calibration_error']:.3f}"
            if name in ("even", "uneven", "half absent"):
                plain = fgblocks.fit(args.backbone, table, self_train=False, **options)
                line += f"; plain {plain.test['top1']:.1f}"
            if fitted.folds:
                line += f"; folds {fitted.folds.value:.1f}"
            print(f"{line}. {fitted.details['labels']}", flush=True)


if __name__ == "__main__":
    main()
