import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fgblocks.data import images
from fgblocks.data.reading import gather

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.JPG", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("cmyk.jpeg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("palette.gif", Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), (0, 0, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 100 * 257, "uint16")), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((8, 8), 100 * 257, "uint16")), (100, 100, 100)),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("鳥.WebP", Image.new("RGB", (8, 8), (10, 200, 30)), (10, 200, 30)),
        ("phone.HEIC", Image.new("RGB", (64, 64), (10, 200, 30)), (10, 200, 30)),
        ("rare.tga", Image.new("RGB", (8, 8), (10, 200, 30)), (10, 200, 30)),
        ("raw.ppm", Image.new("RGB", (8, 8), (10, 200, 30)), (10, 200, 30)),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    (example,) = gather([tmp_path])
    assert images.open_image(example.path).getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_heic_without_its_plugin_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Image.init()
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    with pytest.raises(ValueError, match=r"a.heic: HEIC photos need .*fgblocks\[heic\]"):
        gather([tmp_path])


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(1, "float32"), (255, "float32"), (255, "int32"), (255, "uint16"), (4095, "uint16")],
)
def test_deep_values_are_scaled_by_their_range_and_named(tmp_path, caplog, white, dtype):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / "a.tif")
    (example,) = gather([tmp_path])
    assert np.allclose(images.open_image(example.path).getchannel(0), 255 * RAMP, atol=1)
    assert f"Took {white} for white" in caplog.text and "a.tif" in caplog.text


def test_twelve_bit_colour_is_brightened(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(struct.pack(">BHHH", 0, 4095, 2048, 0)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    assert images.open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 136, 0)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.new("L", (20000, 1)), "20000×1 is over the limit of 100 to 1"),
        (Image.fromarray((RAMP - 0.5).astype("float32")), "run from -0.5 to 0.5"),
        (Image.fromarray((RAMP * 1e6).astype("int32")), "run from 0 to 1e"),
        (Image.fromarray(np.full((8, 8), np.nan, "float32")), "run from nan"),
    ],
)
def test_unusable_images_give_their_cause(tmp_path, image, message):
    image.save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=f"a.tif: .*{message}"):
        gather([tmp_path])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (16, 32, 3), "uint8")
    Image.fromarray(noise).save(path, exif=exif)
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
    assert np.array_equal(images.open_image(path), upright)
    assert images.decode(path, at_least=1).size == upright.size


def test_malformed_exif_costs_no_photo(tmp_path):
    rotation, text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + rotation + text + bytes(4)
    Image.new("RGB", (32, 16)).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    Image.new("RGB", (32, 16)).save(tmp_path / "b.png", exif=b"no tags at all")
    assert [images.open_image(e.path).size for e in gather([tmp_path])] == [(16, 32), (32, 16)]
