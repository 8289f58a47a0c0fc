"""One descriptor for each photo, set or clip: in memory, or streamed to a file."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.examples import Example
from ..data.opening import inputs_for, open_model, open_photos
from ..data.patches import stream_patches
from ..models.model import Model
from ..ops.nearest import finite_lengths
from ..options.commands import EmbedOptions
from ..options.declaring import command
from ..runtime import Runtime
from ..saving.descriptors import check_output, paths_file, write_descriptors
from .predict import draw

log = logging.getLogger("fgblocks")


@command(EmbedOptions)
def embed(options: EmbedOptions) -> np.ndarray:
    """Return one float32 descriptor for each photo, (n, D). The keywords are the command's flags.

    With `out`, they are streamed to that .npy file, the array is mapped from it, and a photo that
    cannot be read is skipped. Without, it is an error, since nothing would say which row is whose.
    `local` also stores the patches that `search` needs to re-rank.
    """
    npy = None if options.out is None else Path(options.out)
    if npy:
        check_output(npy, options.local)
    elif options.local:
        raise ValueError("local=True stores patches beside the descriptors, so it needs out")
    runtime, loaded = Runtime.of(options), open_model(options.model)
    examples = open_photos(loaded, options.photos, options, "skip" if npy else "refuse")
    paths = [example.path for example in examples]
    if npy and (odd := [path for path in paths if "\n" in str(path)]):
        raise ValueError(f"{str(odd[0])!r} has a line break, so it cannot be listed; rename it")
    inputs = inputs_for(loaded, examples, runtime, frames=options.frames)
    plain = ((rows,) for rows, _ in inputs.run(loaded, embed=True))
    pca, parts = stream_patches(inputs) if options.local else (None, plain)
    batches = _checked(parts, examples, options.normalize)
    if not npy:
        rows = torch.cat([batch[0] for batch in batches]).numpy()
    else:
        if runtime.is_first:
            write_descriptors(npy, paths, batches, pca, _origin(loaded, examples))
        deque(batches, maxlen=0)  # The other processes only take their share of the pass.
        runtime.wait()
        rows = np.load(npy, mmap_mode="r")
        log.info("Wrote %d × %d to %s, and paths to %s", *rows.shape, npy, paths_file(npy))
    if options.explain and runtime.is_first:
        draw(loaded, examples, [path.name for path in paths], Path(options.explain))
    return rows


def _origin(model: Model, examples: Sequence[Example]) -> dict[str, Any]:
    """Return what lets `search` tell another model, or a changed photo."""
    photos = [None if e.item or not e.path.exists() else e.short_digest for e in examples]
    origin = {"spec": model.spec, "fingerprint": model.fingerprint(), "photos": photos}
    if any(example.cropped for example in examples):
        origin["boxes"] = [example.record().get("box") for example in examples]
    return origin


def _checked(
    batches: Iterable[Sequence[Tensor]], examples: Sequence[Example], normalize: bool
) -> Iterator[Sequence[Tensor]]:
    """Pass on batches of rows, and of patches if any, once they are finite."""
    done = 0
    for rows, *patches in batches:
        finite_lengths(rows, lambda row: f"the descriptor of {examples[row].path}", done)
        done += len(rows)
        yield (torch.nn.functional.normalize(rows) if normalize else rows).float(), *patches
