"""Test accuracy of each head on a frozen pretrained ResNet-18, with one optimiser setting.

    python benchmarks/birds.py FOLDER

FOLDER holds train/<class>/, test/<class>/ and class_attributes.csv.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from torch import nn

import fgblocks
from fgblocks.workflows import knowledge
from fgblocks.workflows.compare import Plan, compare
from fgblocks.workflows.data import read_splits
from fgblocks.workflows.engine import Settings

LAST, THIRD = "resnet18.a1_in1k", "resnet18.a1_in1k(stage=layer3)"


class Uncalibrated(nn.Sequential):
    """Keeps calibration from the blocks inside it."""

    def calibrate(self, data: object) -> None:
        pass


@fgblocks.block(takes="map", gives="vector")
def uncalibrated_aken(ctx: fgblocks.Context) -> nn.Module:
    return Uncalibrated(ctx.build("aken"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("specs", nargs="*", help="instead of the built-in heads")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=Plan.epochs)
    parser.add_argument("--views", type=int, default=Plan.views)
    arguments = parser.parse_args()

    splits = read_splits(arguments.folder, needs_test=True)
    table = knowledge.from_table(arguments.folder / "class_attributes.csv", splits.class_names)
    width = len(table[splits.class_names[0]])
    specs = arguments.specs or [
        f"{LAST}+avg",
        f"{LAST}+max",
        f"{LAST}+gem",
        f"{LAST}+avg+semantic(dims=[{width}])",
        f"{THIRD}+netvlad",
        f"{THIRD}+ghostvlad",
        f"{LAST}+aken",
        f"{THIRD}+acnet",
        f"{LAST}+uncalibrated_aken",
    ]
    if not arguments.specs and "bilinear" in fgblocks.list_blocks():
        specs += [f"{LAST}+{name}" for name in ("compact_bilinear", "isqrt_cov", "bilinear")]
    fgblocks.register("uncalibrated_aken", uncalibrated_aken)
    plan = Plan(arguments.epochs, arguments.views, input_size=224)
    scores = defaultdict(list)
    seeds, resources = range(arguments.seeds), {"class_embeddings": table}
    for outcome in compare(specs, splits, plan, Settings(), seeds, resources):
        scores[outcome.spec].append(outcome.test.top1)
        print(
            f"{outcome.spec}, seed {outcome.seed}: validation {outcome.validation[-1]:.1f}, "
            f"test {outcome.test.top1:.1f}, {outcome.seconds:.0f} s",
            flush=True,
        )
    for spec, values in scores.items():
        mean = statistics.fmean(values)
        print(f"| `{spec}` | {mean:.1f} | {min(values):.1f} to {max(values):.1f} |")


if __name__ == "__main__":
    main()
