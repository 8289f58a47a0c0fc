"""Clips: RGB frames, evenly spaced in time, with optical flow stacked on their channels."""

import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import pairwise
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..models.preprocessing import Config, keeps_edges
from .framing import centre_view, normalised

if TYPE_CHECKING:
    from ..models.model import Model

# A move of this share of the image's side in one frame counts as 1.
FLOW_UNIT = 0.05


def read_clip(path: str | PathLike[str], model: "Model", *, frames: int = 25) -> Tensor:
    """Evenly spaced frames of a video file as `model`'s input, (at most `frames`, C, H, W).

    The first three channels are RGB. A model with 3 + 2n channels also gets the horizontal and
    vertical flow of the n steps after each frame.
    """
    return torch.stack(list(clip_frames(path, model.pretrained_cfg, frames)))


def clip_frames(
    path: str | PathLike[str],
    config: Config,
    frames: int,
    view: Callable[[Image.Image], Image.Image] | None = None,
) -> Iterator[Tensor]:
    """The frames of `read_clip` one by one, each (C, H, W). `view` replaces the centre crop."""
    steps, times = check_clip(path, config, frames), frame_times(path)
    starts = Counter(_even_in_time(times[: len(times) - steps], frames))
    wanted = {start + step for start in starts for step in range(steps + 1)}
    window = deque[Image.Image](maxlen=steps + 1)
    for index, (frame, pixel_shape) in enumerate(_decoded(path)):
        if index in wanted:
            image = _upright(frame, pixel_shape)
            window.append(view(image) if view else _centre(image, config))
        if (start := index - steps) in starts:
            flows = _flows(list(window), np.diff(times[start : index + 1])) if steps else []
            yield from [torch.cat([normalised(window[0], config), *flows])] * starts[start]


def check_clip(path: str | PathLike[str], config: Config, frames: int) -> int:
    """Refuse a clip that the model cannot take. Returns the number of flow fields in a frame."""
    channels = config.get("input_size", (0,))[0]
    if channels < 3 or channels % 2 == 0 or frames < 1:
        raise ValueError(
            "a clip needs frames >= 1, and a model with in_chans of 3, or 3 + 2n for n flow "
            f"fields; got {frames} and {channels}"
        )
    steps, count = (channels - 3) // 2, len(frame_times(path))
    if count <= steps:
        raise ValueError(f"{path} has {count} frames, and this model needs {steps + 1} or more")
    return steps


def mirrored_clip(clip: Tensor) -> Tensor:
    """(T, C, H, W) as a mirror shows it, where what moved right moves left."""
    clip = clip.flip(-1)
    clip[:, 3::2] *= -1
    return clip


def first_frame(path: str | PathLike[str]) -> Image.Image:
    with closing(_decoded(path)) as frames:
        return _upright(*next(frames))


def frame_times(path: str | PathLike[str]) -> Sequence[float]:
    """When each frame starts, in units of the usual gap between two frames."""
    status = os.stat(path)
    return _frame_times(os.fspath(path), (status.st_ino, status.st_size, status.st_mtime_ns))


@cache
def _frame_times(path: str, version: object) -> Sequence[float]:
    # By decoding, since headers often state no count, or a wrong one.
    stamps = [frame.pts for frame, _ in _decoded(path)]
    if not stamps:
        raise ValueError(f"{path} has no frames")
    if len(stamps) > 1 and None not in stamps:
        gaps = np.diff(sorted(stamps))
        if 0 < 1.1 * gaps.min() < gaps.max():  # Less is the rounding of a constant rate.
            return array("d", [0, *gaps.cumsum() / np.median(gaps)])
    return range(len(stamps))


def _even_in_time(times: Sequence[float], frames: int) -> list[int]:
    """The frames on show at evenly spaced moments. One that stays long may come twice."""
    moments = np.linspace(0, times[-1], min(frames, len(times)))
    if isinstance(times, range):  # a constant rate
        return moments.round().astype(int).tolist()
    return (np.searchsorted(times, moments + 1e-6) - 1).tolist()


def _decoded(path: str | PathLike[str]) -> Generator[tuple[Any, float], None, None]:
    """Each frame, with the width of its pixels over their height."""
    import av

    try:
        # An absolute path, so that FFmpeg never takes the name for a network address.
        with av.open(os.path.abspath(path), metadata_errors="replace") as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream")
            pixel_shape = float(container.streams.video[0].sample_aspect_ratio or 1)
            for frame in container.decode(video=0):
                yield frame, pixel_shape
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read as a video: {error.strerror}") from None


def _upright(frame: Any, pixel_shape: float) -> Image.Image:
    image = frame.to_image()
    image = image.resize((max(1, round(image.width * pixel_shape)), image.height))
    return image.rotate(frame.rotation, expand=True)


def _centre(image: Image.Image, config: Config) -> Image.Image:
    if keeps_edges(config):
        return centre_view(image, image.size, config)
    _, height, width = config["input_size"]
    return ImageOps.fit(image, (width, height))


def _flows(images: list[Image.Image], gaps: np.ndarray) -> list[Tensor]:
    """The flow from each image to the next, (2, H, W), as if the gaps in time were all 1."""
    import cv2

    grey = [cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2GRAY) for image in images]
    flows = []
    for (before, after), gap in zip(pairwise(grey), gaps.tolist(), strict=True):
        flow = cv2.calcOpticalFlowFarneback(before, after, None, 0.5, 3, 15, 3, 5, 1.2, 0)  # type: ignore[call-overload]
        flows.append(torch.from_numpy(flow).permute(2, 0, 1) / (gap * FLOW_UNIT * min(after.shape)))
    return flows
