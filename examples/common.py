"""The arguments and the training loop that the examples share."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import fgblocks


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
    torch.manual_seed(0)
    return parser.parse_args()


def fit(
    objective: fgblocks.Objective,
    batches: Callable[[], Iterable[Mapping[str, Any]]],
    epochs: int,
    lr: float = 2e-3,
) -> None:
    """AdamW on a cosine schedule. Each batch holds `input`, the targets and perhaps `mask`."""
    optimizer = torch.optim.AdamW(objective.parameters(), lr, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in batches():
            optimizer.zero_grad()
            objective.train()(batch["input"], batch, batch.get("mask")).loss.backward()
            optimizer.step()
        schedule.step()
    objective.eval()


def percent(right: torch.Tensor) -> str:
    return f"{100 * right.float().mean():.1f}"
