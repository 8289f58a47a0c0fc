"""What two taps cost beside one plain pass through the backbone. The target is at most 1.05.

python benchmarks/taps.py [--device cuda] [--seconds 10]

A CPU runs one thread at batch 4, and a GPU runs batch 64, both in float32 at 224 px.
"""

import argparse

import torch
from measure import forward, milliseconds

import fgblocks

HEADS = {
    "resnet18": "concat(tap(stage=layer2)+avg,tap(stage=layer3)+avg,avg)",
    "torchvision:resnet50": "concat(tap(stage=layer3)+avg,pooled,avg)",
    "vit_small_patch16_224": "concat(cls,tap(stage=blocks.8)+avg,avg)",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="for each model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    x = torch.randn(4 if arguments.device == "cpu" else 64, 3, 224, 224, device=arguments.device)
    print("| Backbone | Plain, ms | With two taps and their pools, ms | Ratio |\n|---|---|---|---|")
    for name, head in HEADS.items():
        plain, tapped = (fgblocks.build_model(spec) for spec in (name, f"{name}+{head}"))
        tapped.load_state_dict(plain.state_dict())
        plain, tapped = (model.to(x.device).eval() for model in (plain, tapped))
        with torch.no_grad():
            torch.testing.assert_close(tapped.forward_features(x)["map"], plain(x))
        jobs = {"plain": forward(plain, x), "tapped": forward(tapped, x)}
        alone, both = milliseconds(jobs, arguments.seconds).values()
        print(f"| {name} | {alone:.1f} | {both:.1f} | {both / alone:.3f} |", flush=True)


if __name__ == "__main__":
    main()
