"""Batches of sets and clips of uneven length."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


def collate_sets(samples: Sequence[Any]) -> dict[str, Any]:
    """Pad samples to one length: a DataLoader's `collate_fn`.

    A sample is `x`, `(x, label)`, or a mapping with `input`, optionally its own `mask`, and any
    targets; `x` is (T, C, H, W) or (N, D). The batch is a mapping with `input`, `mask` and the
    targets, which suits `calibrate` and serves as an objective's targets.
    """
    rows = [_as_mapping(sample) for sample in samples]
    inputs = [torch.as_tensor(row.pop("input")) for row in rows]
    shapes = {tuple(x.shape[1:]) for x in inputs}
    if len(shapes) != 1 or inputs[0].ndim < 2:
        raise ValueError(
            "samples must be (T, C, H, W) or (N, D) and differ only in length, "
            f"got members of shapes {sorted(shapes)}"
        )
    padded = inputs[0].new_zeros(len(inputs), max(1, *map(len, inputs)), *inputs[0].shape[1:])
    mask = torch.zeros(padded.shape[:2], dtype=torch.bool, device=padded.device)
    for index, (x, row) in enumerate(zip(inputs, rows, strict=True)):
        padded[index, : len(x)] = x
        mask[index, : len(x)] = row.pop("mask", True)
    return {"input": padded, "mask": mask, **default_collate(rows)}


def _as_mapping(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Tensor):
        return {"input": sample}
    if isinstance(sample, Mapping) and "input" in sample:
        return dict(sample)
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return {"input": sample[0], "label": sample[1]}
    raise ValueError(
        "a sample must be a tensor, (tensor, label) or a mapping with 'input', "
        f"got {type(sample).__name__}"
    )
