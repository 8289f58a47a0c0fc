"""The arguments that the examples share."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch


def arguments(about: str | None, *, size: int, epochs: int, **more: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    for name, value in {
        "backbone": "resnet18.a1_in1k",
        "size": size,
        "epochs": epochs,
        **more,
    }.items():
        parser.add_argument(f"--{name}", type=type(value), default=value, help=f"default: {value}")
    random.seed(0)
    torch.manual_seed(0)
    return parser.parse_args()
