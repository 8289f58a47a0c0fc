from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from fgblocks import build_model
from fgblocks.data import video
from fgblocks.data.examples import Example
from fgblocks.data.video import FLOW_UNIT
from fgblocks.data.views import Views
from fgblocks.workflows.video import read_clip
from tests.data.configs import config
from tests.helpers import TINY
from tests.photos import write_clip


@pytest.fixture(scope="module")
def model():
    return build_model(f"each({TINY})+actionvlad", in_chans=7, input_size=64)


def write(path, images, times=None, pixel_shape=1, title=""):
    with av.open(path, "w", metadata_encoding="latin-1") as file:
        file.metadata["title"] = title
        width, height = images[0].size
        stream = file.add_stream("mpeg4", rate=10, width=width, height=height, bit_rate=10**6)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        for image, time in zip(images, times or range(len(images)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def motion(clip):
    return (clip[:, 3:, 16:48, 16:48].mean((0, 2, 3)) * FLOW_UNIT * 64).tolist()


def test_a_clip_holds_rgb_and_the_true_motion(tmp_path, model):
    clip = read_clip(write_clip(tmp_path / "é.mp4", 12), model, frames=4)
    assert clip.shape == (4, 7, 64, 64)
    mean, std = (torch.tensor(model.pretrained_cfg[key][:3]) for key in ("mean", "std"))
    assert (clip[:, :3].mean((0, 2, 3)) * std + mean).tolist() == pytest.approx(
        [0.5, 0.25, 0.125], abs=0.04
    )
    assert motion(clip) == pytest.approx([2, -1, 2, -1], abs=0.2)
    assert len(read_clip(tmp_path / "é.mp4", model)) == 10


def test_views_of_a_clip_move_as_they_show(tmp_path, model):
    path = write_clip(tmp_path / "a.mp4", 8)
    views = Views([Example(path)], model.pretrained_cfg, frames=3)
    assert torch.equal(views[0, 0]["input"], read_clip(path, model, frames=3))
    assert torch.equal(torch.cat(list(views.chunks(0, 2)), 1)[0], views[0, 0]["input"])
    assert motion(views[0, 1]["input"]) == pytest.approx([-2, -1, -2, -1], abs=0.2)
    across, down, *_ = motion(views[0, 2]["input"])  # A crop enlarges the move.
    assert 1.8 < abs(across) < 4 and -2 < down < -0.9


def test_chunks_decode_only_as_far_as_they_are_read(tmp_path, monkeypatch):
    views = Views([Example(write_clip(tmp_path / "a.mp4", 40))], config(channels=5), frames=1000)
    upright, seen = video._upright, []
    monkeypatch.setattr(video, "_upright", lambda *frame: seen.append(1) or upright(*frame))
    chunks = views.chunks(0, 4)
    assert next(chunks).shape == (1, 4, 5, 32, 32) and len(seen) == 5
    assert sum(chunk.shape[1] for chunk in chunks) == 35


def test_a_latin_1_title_is_no_obstacle(tmp_path):
    path = write(tmp_path / "a.avi", [Image.new("RGB", (32, 32))] * 3, title="Überall")
    assert b"\xdcberall" in path.read_bytes()
    assert len(video.frame_times(path)) == 3


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    image = Image.new("RGB", (32, 64))
    image.paste("white", (8, 16, 24, 48))
    path = write(tmp_path / "a.mp4", [image], pixel_shape=2)
    (frame,) = video.clip_frames(path, config(64, 64), 1)
    assert [(frame[0] > 0.5).any(axis).sum() for axis in (0, 1)] == [32, 32]


def test_a_variable_frame_rate_is_sampled_evenly_in_time(tmp_path):
    times = [*range(10), 10, 20, 30, 40]
    images = [Image.new("RGB", (32, 32), (5 * time,) * 3) for time in times]
    frames = video.clip_frames(write(tmp_path / "a.mp4", images, times), config(), 5)
    assert np.allclose([x.mean() * 255 / 5 for x in frames], [0, 10, 20, 30, 40], atol=1)


def test_an_unusable_video_is_named(tmp_path, model):
    (tmp_path / "cut.mp4").write_bytes(write_clip(tmp_path / "short.mp4", 2).read_bytes()[:500])
    (tmp_path / "empty.mp4").touch()
    for name in ("cut.mp4", "empty.mp4"):
        with pytest.raises(ValueError, match=f"{name} cannot be read as a video"):
            read_clip(tmp_path / name, model)
    with pytest.raises(ValueError, match="has 2 frames, and this model needs 3"):
        read_clip(tmp_path / "short.mp4", model)
    with pytest.raises(ValueError, match="has 2 frames"):
        Views([Example(tmp_path / "short.mp4")], model.pretrained_cfg)
