"""T-CNN with boxes and two embedding spaces, then zero-shot on classes left out of training.

FOLDER holds images.csv (path, label, split, x, y, width, height) and class_attributes.csv (label,
then percentages in columns named relation::value). Needs the `knowledge` extra.
"""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import arguments, fit, percent
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.ops import box_convert, box_iou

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
    args = arguments(__doc__, size=160, epochs=5, unseen=10)
    with (args.folder / "images.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["label"] for row in rows})
    unseen = names[:: len(names) // args.unseen][: args.unseen]
    seen = [name for name in names if name not in unseen]
    tables = embeddings(args.folder / "class_attributes.csv", names)

    model = fgblocks.build_model(
        f"product({args.backbone}(stage=layer3)+avg+linear(dim=512)+box,"
        f"{args.backbone}+avg+linear(dim=512))+semantic(dims=[120,{len(tables[1][names[0]])}])",
        class_names=seen,
        pretrained=args.pretrained,
        input_size=args.size,
    )
    model.freeze_backbone()
    # With no crop, a box keeps its fractions of the image.
    transform = model.create_transform(crop_mode="squash", crop_pct=1.0)

    def batches(split: str, classes: list[str]) -> Iterator[dict[str, Any]]:
        chosen = [row for row in rows if row["split"] == split and row["label"] in classes]
        for indices in torch.randperm(len(chosen)).split(16):
            samples = []
            for row in (chosen[i] for i in indices):
                image = Image.open(args.folder / row["path"]).convert("RGB")
                pixels = torch.tensor([float(row[key]) for key in ("x", "y", "width", "height")])
                box = box_convert(pixels, "xywh", "cxcywh") / torch.tensor(image.size * 2)
                label = classes.index(row["label"])
                samples.append({"input": transform(image), "label": label, "box": box})
            yield default_collate(samples)

    def overlap(a: Tensor, b: Tensor) -> float:
        return float(box_iou(*(box_convert(x, "cxcywh", "xyxy") for x in (a, b))).diag().mean())

    fgblocks.calibrate(model, [], resources={"class_embeddings": tables})
    fit(fgblocks.Objective(model), lambda: batches("train", seen), args.epochs, lr=1e-3)

    with torch.no_grad():
        results = []
        for batch in batches("test", seen):
            scores, aux = model.forward_aux(batch["input"])
            found = aux["product.branch1.box.box"]
            results.append((scores.argmax(1) == batch["label"], found, batch["box"]))
        right, found, true = map(torch.cat, zip(*results, strict=True))
        constant = overlap(true.mean(0).expand_as(true), true)
        print(f"{len(seen)} classes: top-1 {percent(right)}")
        print(f"box overlap {overlap(found, true):.3f}; the mean box has {constant:.3f}")

        other = fgblocks.swap_classes(model, unseen, tables)
        right = torch.cat(
            [other(b["input"]).argmax(1) == b["label"] for b in batches("test", unseen)]
        )
        print(f"{len(unseen)} unseen classes: top-1 {percent(right)}")


if __name__ == "__main__":
    main()
