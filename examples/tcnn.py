"""T-CNN with boxes and two embedding spaces, then zero-shot on classes left out of training.

FOLDER holds images.csv (path, label, split, x, y, width, height) and class_attributes.csv (label,
then percentages in columns named relation::value). Needs the `knowledge` extra. With
`--texts FILE`, a list of the classes, SigLIP's vectors of their names take the attributes' place.
"""

import csv
import tempfile
from pathlib import Path

import torch
from common import arguments
from PIL import Image
from torch import Tensor

import fgblocks
from fgblocks.workflows import knowledge


def embeddings(table: Path, names: list[str]) -> list[dict[str, Tensor]]:
    """TransR over the attributes that 30% of a class or more have, and the table itself."""
    with table.open() as source, tempfile.TemporaryDirectory() as folder:
        triples = [
            (row["label"], column.partition("::")[0], column)
            for row in csv.DictReader(source)
            for column in row
            if "::" in column and float(row[column]) >= 30
        ]
        with (path := Path(folder, "triples.csv")).open("w", newline="") as file:
            csv.writer(file).writerows(triples)
        return [knowledge.from_triples(path, names), knowledge.from_table(table, names)]


def main() -> None:
    args = arguments(__doc__, size=160, epochs=5, unseen=10, texts="")
    with (args.folder / "images.csv").open() as file:
        rows = [r | {"path": args.folder.resolve() / r["path"]} for r in csv.DictReader(file)]
    names = sorted({row["label"] for row in rows})
    unseen = names[:: len(names) // args.unseen][: args.unseen]
    if args.texts:
        tables = [knowledge.from_texts(args.texts, names)]
    else:
        tables = embeddings(args.folder / "class_attributes.csv", names)
    dims = [len(table[names[0]]) for table in tables]
    spec = (
        f"product({args.backbone}(stage=layer3)+avg+linear(dim=512)+box,"
        f"{args.backbone}+avg+linear(dim=512))+semantic(dims={dims})"
    )

    with tempfile.TemporaryDirectory() as folder:
        with (seen := Path(folder, "seen.csv")).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row for row in rows if row["label"] not in unseen)
        trained = fgblocks.train(
            spec,
            seen,
            class_embeddings=tables,
            pretrained=args.pretrained,
            input_size=args.size,
            resize="squash",  # so that no box is cropped
            epochs=args.epochs,
            head_epochs=args.epochs,
            lr=1e-3,
            batch_size=16,
        )
    print(f"{trained.model.num_classes} classes: top-1 {trained.test['top1']:.1f}")
    print(f"box overlap {trained.test['box_overlap']:.3f}")

    model = fgblocks.swap_classes(trained.model, unseen, tables)
    transform, right = model.create_transform(), []
    for row in rows:
        if row["split"] == "test" and row["label"] in unseen:
            with torch.no_grad():
                scores = model(transform(Image.open(row["path"]))[None])
            right.append(unseen[scores.argmax()] == row["label"])
    print(f"{len(unseen)} unseen classes: top-1 {100 * sum(right) / len(right):.1f}")


if __name__ == "__main__":
    main()
