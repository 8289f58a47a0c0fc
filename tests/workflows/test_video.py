import av
import numpy as np
import pytest
import torch
from PIL import Image

from fgblocks import build_model
from fgblocks.workflows.video import FLOW_UNIT, read_clip
from tests.helpers import TINY


@pytest.fixture(scope="module")
def model():
    return build_model(f"each({TINY})+actionvlad", in_chans=7, input_size=64)


def write(path, frames):
    """A reddish texture that moves 2 pixels right and 1 up in each frame."""
    noise = np.random.default_rng(0).integers(0, (256, 128, 64), (24, 24, 3), "uint8")
    texture = Image.fromarray(noise).resize((128, 128))
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=64, height=64, bit_rate=10**6)
        for t in range(frames):
            window = texture.crop((40 - 2 * t, t, 104 - 2 * t, 64 + t))
            video.mux(stream.encode(av.VideoFrame.from_image(window)))
        video.mux(stream.encode())
    return path


def test_a_clip_holds_rgb_and_the_true_motion(tmp_path, model):
    clip = read_clip(write(tmp_path / "é.mp4", 12), model, frames=4)
    assert clip.shape == (4, 7, 64, 64)
    mean, std = (torch.tensor(model.pretrained_cfg[key][:3]) for key in ("mean", "std"))
    assert (clip[:, :3].mean((0, 2, 3)) * std + mean).tolist() == pytest.approx(
        [0.5, 0.25, 0.125], abs=0.04
    )
    motion = clip[:, 3:, 16:48, 16:48].mean((0, 2, 3)) * FLOW_UNIT * 64
    assert motion.tolist() == pytest.approx([2, -1, 2, -1], abs=0.2)
    assert len(read_clip(tmp_path / "é.mp4", model)) == 10


def test_an_unusable_video_is_named(tmp_path, model):
    (tmp_path / "cut.mp4").write_bytes(write(tmp_path / "short.mp4", 2).read_bytes()[:500])
    (tmp_path / "empty.mp4").touch()
    for name in ("cut.mp4", "empty.mp4"):
        with pytest.raises(ValueError, match=f"{name} cannot be read as a video"):
            read_clip(tmp_path / name, model)
    with pytest.raises(ValueError, match="has 2 frames, and this model needs 3"):
        read_clip(tmp_path / "short.mp4", model)
