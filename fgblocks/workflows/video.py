"""Clips for two-stream models: RGB frames and optical flow, stacked on channels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.model import Model

__all__ = ["read_clip"]

# A move of this share of the image's side in one frame counts as 1.
FLOW_UNIT = 0.05


def read_clip(path: str | PathLike[str], model: Model, *, frames: int = 25) -> Tensor:
    """Evenly spaced frames of a video file as `model`'s input, (at most `frames`, C, H, W).

    The first three channels are RGB. A model with 3 + 2n channels also gets the horizontal and
    vertical flow of the n steps after each frame.
    """
    import av
    import cv2

    config = model.pretrained_cfg
    channels, height, width = config.get("input_size", (0, 0, 0))
    if channels < 3 or channels % 2 == 0 or frames < 1:
        raise ValueError(
            "read_clip needs frames >= 1, and a model with in_chans of 3, or 3 + 2n for n flow "
            f"fields; got {frames} and {channels}"
        )
    steps = (channels - 3) // 2
    with _decoded(av, path) as decoded:
        count = sum(1 for _ in decoded)  # Headers often state none, or a wrong one.
    if count <= steps:
        raise ValueError(f"{path} has {count} frames, and this model needs {steps + 1} or more")
    starts = np.unique(np.linspace(0, count - steps - 1, frames).round().astype(int))
    wanted = {int(start) + step for start in starts for step in range(steps + 1)}
    with _decoded(av, path) as decoded:
        pixels = {i: _fit(frame, height, width) for i, frame in enumerate(decoded) if i in wanted}

    mean, std = (torch.tensor(config[key][:3])[:, None, None] for key in ("mean", "std"))
    clip = []
    for start in starts:
        parts = [(torch.from_numpy(pixels[start]).permute(2, 0, 1) / 255 - mean) / std]
        grey = [cv2.cvtColor(pixels[start + i], cv2.COLOR_RGB2GRAY) for i in range(steps + 1)]
        for i in range(steps):
            flow = cv2.calcOpticalFlowFarneback(
                grey[i], grey[i + 1], None, 0.5, 3, 15, 3, 5, 1.2, 0
            )  # type: ignore[call-overload]
            parts.append(torch.from_numpy(flow).permute(2, 0, 1) / (FLOW_UNIT * min(height, width)))
        clip.append(torch.cat(parts))
    return torch.stack(clip)


@contextmanager
def _decoded(av: Any, path: str | PathLike[str]) -> Iterator[Iterator[Any]]:
    try:
        # An absolute path, so that FFmpeg never takes the name for a network address.
        with av.open(os.path.abspath(path)) as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream")
            yield container.decode(video=0)
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read as a video: {error.strerror}") from None


def _fit(frame: Any, height: int, width: int) -> np.ndarray:
    """The upright centre of a frame, as RGB of the given size."""
    from PIL import ImageOps

    image = frame.to_image().rotate(frame.rotation, expand=True)
    return np.array(ImageOps.fit(image, (width, height)))
