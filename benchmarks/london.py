"""Place recall of untrained heads on ResNet-18's layer3, calibrated on the database.

    python benchmarks/london.py FOLDER

FOLDER holds images.csv with path, role (query or database), easting and northing.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch

import fgblocks
from fgblocks.workflows.evaluate import read_places
from fgblocks.workflows.images import open_image
from fgblocks.workflows.places import recall_at


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (queries, here), (database, there) = read_places(
        parser.parse_args().folder / "images.csv"
    ).values()
    spec = "resnet18.a1_in1k(stage=layer3)"
    backbone = fgblocks.build_model(spec, pretrained=True, input_size=(240, 320)).eval()
    backbone.to(memory_format=torch.channels_last)
    transform = backbone.create_transform(crop_mode="squash", crop_pct=1.0)
    maps = [
        torch.cat([backbone(transform(open_image(p.path))[None]) for p in photos]).split(50)
        for photos in (queries, database)
    ]
    for head, seeds in (("avg+l2", 1), ("netvlad", 3)):
        recalls = []
        for seed in range(seeds):
            model = fgblocks.build_head(head, backbone.output_shape).eval()
            fgblocks.calibrate(model, maps[1], seed=seed)
            found, stored = (torch.cat([model(batch) for batch in part]) for part in maps)
            recalls.append(recall_at(found, stored, here, there)[1])
        print(f"{head}: recall@1 {fmean(recalls):.1f}; by seed", *(f"{r:.1f}" for r in recalls))


if __name__ == "__main__":
    main()
