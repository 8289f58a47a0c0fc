"""Local features: the patches of a backbone's map, from the pass that gives the descriptors.

Patches are centred, reduced by a PCA of the database, and kept at unit length in half precision.
"""

import heapq
import math
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, pad

from ..backbones.readout import read_map, tokens_to_map
from ..graph.chain import is_backbone
from ..graph.step import MAP
from ..ops.nearest import finite_lengths
from ..ops.whitening import principal_directions
from .inputs import Inputs, compares_by_cosine

WIDTH = 64
PCA_PHOTOS = 128  # Their maps are the only ones that are held whole.
MOST_PATCHES = 1600  # Matching takes the square of this, so a finer map is averaged down.


class Described(NamedTuple):
    descriptors: Tensor  # (n, D), ready to compare by Euclidean distance
    patches: Tensor  # (n, H, W, 64), mapped from a file
    pca: Tensor  # (1 + 64, C): the mean, then the directions


def describe(inputs: Inputs, pca: Tensor | None = None, database: Sequence[int] = ()) -> Described:
    """Collect all that `stream_patches` yields, with the patches in a temporary file."""
    (pca, photos), rows = stream_patches(inputs, pca, database), []
    with tempfile.TemporaryFile() as file:
        for descriptor, patches in photos:
            rows.append(descriptor)
            file.write(patches.numpy().tobytes())
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, np.half)).view(len(rows), *patches.shape[1:])
    descriptors = torch.cat(rows)
    if compares_by_cosine(inputs.model):
        normalize(descriptors, out=descriptors)
    return Described(descriptors, mapped, pca)


def stream_patches(
    inputs: Inputs, pca: Tensor | None = None, database: Sequence[int] = ()
) -> tuple[Tensor, Iterator[tuple[Tensor, Tensor]]]:
    """Return a PCA, and each photo's descriptor (1, D) and patches (1, H, W, 64), in order.

    Unless `pca` is given, it is fitted on photos spread over the rows in `database`, or over all.
    Those run first, so that no photo runs twice.
    """
    every, first = range(len(inputs)), []
    if pca is None:
        database = database or every
        first = list(_maps(inputs, database[:: math.ceil(len(database) / PCA_PHOTOS)]))
        points = torch.cat([patches.flatten(0, 2) for _, _, patches in first])
        directions, _, mean = principal_directions(points, WIDTH)
        pca = pad(torch.cat([mean[None].float(), directions]), (0, 0, 0, WIDTH - len(directions)))
    rest = _maps(inputs, sorted(set(every) - {row for row, _, _ in first}))
    return pca, (
        (descriptor, normalize((patches - pca[0]) @ pca[1:].T, dim=3).half())
        for _, descriptor, patches in heapq.merge(first, rest, key=lambda photo: photo[0])
    )


def _maps(inputs: Inputs, rows: Sequence[int]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each row with its descriptor, (1, D), and its first backbone's map, (1, H, W, C)."""
    model = inputs.model
    step = next((step for _, step in model.named_steps() if is_backbone(step)), None)
    if step is None or model.config.input_kind != "image":
        raise ValueError(f"local features need a backbone on single photos, unlike {model.spec!r}")
    if step.module.readout.readers:
        # A head that reads only taps still has the network run up to some last map.
        step.module.readout.readers.setdefault(MAP, read_map)
    own: list[Tensor] = []

    def keep(_: Any, arguments: Any, output: Any) -> None:
        own.append(_grid(output[MAP] if isinstance(output, dict) else output, step.gives.shape))

    some, maps, done = inputs.take(rows), deque[Tensor](), 0
    with step.module.register_forward_hook(keep):
        for descriptors, _ in some.run(model, embed=True) if rows else ():
            if not maps:  # Each process has just run one batch.
                maps.extend(inputs.runtime.gather(own))
                own.clear()
            finite_lengths(
                descriptors, lambda n: f"the descriptor of {some.examples[n].path}", done
            )
            for descriptor, patches in zip(descriptors, maps.popleft(), strict=True):
                yield rows[done], descriptor[None], patches[None]
                done += 1


def _grid(x: Any, shape: Sequence[int]) -> Tensor:
    """A map, or the tokens of one of `shape` -> (B, H, W, C) in float32 on the CPU."""
    if isinstance(x, Tensor) and x.ndim == 3 and x.shape[1] >= math.prod(shape[1:]):
        x = tokens_to_map(x, *shape[1:])
    if not isinstance(x, Tensor) or x.ndim != 4:
        raise ValueError(
            "this backbone gives no map on the way to what its head reads, so it has no local "
            "features; use a head that pools the map, such as +gem"
        )
    shrink = math.ceil(math.sqrt(x.shape[2:].numel() / MOST_PATCHES))
    rows, columns = (math.ceil(side / shrink) for side in x.shape[2:])
    return adaptive_avg_pool2d(x.float().cpu(), (rows, columns)).permute(0, 2, 3, 1)
