"""NetVLAD for places: recall before training, after it, and with whitening added.

FOLDER holds images.csv with path, role (query or database), easting and northing. The pool trains
on stored maps of the western half, and is scored on the eastern half.
"""

import csv
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import arguments, fit
from PIL import Image
from torch import Tensor

import fgblocks
from fgblocks.workflows.places import HardNegativeMiner, ranking_loss, recall_at


@torch.no_grad()
def read(folder: Path, backbone: fgblocks.Model) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's map, its position, and whether it is a query."""
    with (folder / "images.csv").open() as file:
        rows = list(csv.DictReader(file))
    transform = backbone.eval().create_transform(crop_mode="squash", crop_pct=1.0)
    images = (transform(Image.open(folder / row["path"]).convert("RGB")) for row in rows)
    maps = torch.cat([backbone(x[None].to(memory_format=torch.channels_last)) for x in images])
    places = [(float(row["easting"]), float(row["northing"])) for row in rows]
    is_query = torch.tensor([row["role"] == "query" for row in rows])
    return maps, torch.tensor(places, dtype=torch.float64), is_query


@torch.no_grad()
def describe(model: fgblocks.Model, maps: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in maps.split(32)])


def main() -> None:
    args = arguments(__doc__, size=240, epochs=4, clusters=64, whiten=256)
    random.seed(0)
    spec, size = f"{args.backbone}(stage=layer3)", (args.size, args.size * 4 // 3)
    backbone = fgblocks.build_model(spec, pretrained=args.pretrained, input_size=size)
    maps, places, is_query = read(args.folder, backbone)
    # Training stops 25 m short of the border, so that no place is on both sides.
    border = places[is_query, 0].median()
    west, east = places[:, 0] < border - 25, places[:, 0] >= border

    def report(stage: str, model: fgblocks.Model) -> None:
        queries, database = east & is_query, east & ~is_query
        found, stored = describe(model, maps[queries]), describe(model, maps[database])
        recall = recall_at(found, stored, places[queries], places[database])
        print(
            f"{stage}: " + ", ".join(f"recall@{n} {r:.1f}" for n, r in recall.items()), flush=True
        )

    model = fgblocks.build_head(f"netvlad(clusters={args.clusters})", backbone.output_shape)
    fgblocks.calibrate(model, maps[west].split(32))
    report("calibrated", model)

    queries, database = maps[west & is_query], maps[west & ~is_query]
    miner = HardNegativeMiner(places[west & is_query], places[west & ~is_query])

    def batches() -> Iterator[dict[str, Any]]:
        mined = miner.mine(describe(model, queries), describe(model, database))
        print(f"  {len(mined.tuples)} tuples; {mined.without_positive} queries have no positive")
        tuples = random.sample(mined.tuples, len(mined.tuples))
        for group in (tuples[i : i + 4] for i in range(0, len(tuples), 4)):
            x = [[queries[[t.query]], database[[t.positive, *t.negatives]]] for t in group]
            roles = [role for t in group for role in t.roles]
            yield {
                "input": torch.cat([p for pair in x for p in pair]),
                "label": torch.tensor(roles),
            }

    fit(fgblocks.Objective(model, ranking_loss), batches, args.epochs, lr=1e-3)
    report("trained", model)

    model = fgblocks.extend_model(model, f"whiten(dim={args.whiten})")
    fgblocks.calibrate(model, maps[west].split(32), only="whiten")
    report("whitened", model)


if __name__ == "__main__":
    main()
