import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from fgblocks import build_model
from fgblocks.data.reading import gather
from fgblocks.photos import images
from fgblocks.photos.preprocessing import create_transform
from tests.data.configs import config
from tests.helpers import TINY

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 32, 3), "uint8")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.fixture(scope="module")
def without_range():
    return build_model(f"{TINY}+avg", input_size=32)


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
    assert images.decode(example.path).image.getpixel((4, 4)) == pytest.approx(colour, abs=3)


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
def test_deep_values_are_scaled_by_a_guess_and_named(tmp_path, caplog, without_range, white, dtype):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / "a.tif")
    (example,) = gather([tmp_path], model=without_range)
    assert np.allclose(images.decode(example.path).image.getchannel(0), 255 * RAMP, atol=1)
    assert "white is guessed" in caplog.text and "a.tif" in caplog.text


def test_twelve_bit_colour_is_brightened(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(struct.pack(">BHHH", 0, 4095, 2048, 0)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    photo = images.decode(tmp_path / "a.png")
    assert photo.image.getpixel((0, 0)) == (255, 136, 0) and "white is guessed" in photo.note
    with Image.open(tmp_path / "a.png") as file:
        assert (255 * create_transform(config())(file)[:, 0, 0]).round().tolist() == [255, 136, 0]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.new("L", (20000, 1)), "20000×1 is over the limit of 100 to 1"),
        (Image.fromarray((RAMP - 0.5).astype("float32")), "run from -0.5 to 0.5"),
        (Image.fromarray((RAMP * 1e6).astype("int32")), "run from 0 to 1e"),
        (Image.fromarray(np.full((8, 8), np.nan, "float32")), "run from nan"),
    ],
)
def test_unusable_images_give_their_cause(tmp_path, without_range, image, message):
    image.save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=f"a.tif: .*{message}"):
        gather([tmp_path], model=without_range)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(NOISE).save(path, exif=exif)
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
    assert np.array_equal(images.decode(path).image, upright)
    assert images.decode(path, at_least=1).size == upright.size
    transform = create_transform(config())
    expected = transform(Image.fromarray(np.asarray(upright)))
    with Image.open(path) as file:
        # However it was opened, and whether or not it was already turned, it is turned once.
        for image in (file, file, file.convert("RGB"), upright, images.decode(path).image):
            assert transform(image).equal(expected)


def test_malformed_exif_costs_no_photo(tmp_path):
    rotation, text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + rotation + text + bytes(4)
    Image.new("RGB", (32, 16)).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    Image.new("RGB", (32, 16)).save(tmp_path / "b.png", exif=b"no tags at all")
    assert [images.decode(e.path).image.size for e in gather([tmp_path])] == [(16, 32), (32, 16)]


def test_given_bytes_are_decoded_in_place_of_the_file(tmp_path):
    Image.fromarray(NOISE).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    Image.new("RGB", (8, 8)).save(path)
    assert np.array_equal(images.decode(path, content=content).image, NOISE)
    with pytest.raises(ValueError, match=r"a.png: it is no image"):
        images.decode(path, content=b"")


def test_an_image_in_memory_is_read_like_its_file(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(NOISE).save(path := tmp_path / "a.jpg", exif=exif, icc_profile=SWAPPED)
    with Image.open(path) as file:
        assert images.decode_image(file.copy()) == images.decode(path)


@pytest.mark.parametrize(
    ("name", "tags", "cause"),
    [
        ("a.dng", {254: 1}, "raw file"),
        ("a.NEF", {254: 1}, "raw file"),
        ("a.cr2", {}, "raw file"),
        ("a.tif", {254: 1}, "only a thumbnail"),
        ("a.tif", {255: 2}, "only a thumbnail"),
    ],
)
def test_raw_files_and_their_thumbnails_are_skipped(tmp_path, caplog, name, tags, cause):
    Image.fromarray(NOISE).save(tmp_path / name, "TIFF", tiffinfo=tags)
    Image.fromarray(NOISE).save(tmp_path / "page.tif", tiffinfo={254: 2})
    assert [example.path.name for example in gather([tmp_path])] == ["page.tif"]
    assert name in caplog.text and cause in caplog.text


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB"), ("a.tif", "RGB")],
)
def test_a_colour_profile_is_applied_once(tmp_path, name, mode):
    stored = Image.new("RGB", (32, 32), (51, 102, 204)).convert(mode)
    stored.save(tmp_path / name, icc_profile=SWAPPED)
    photo = images.decode(tmp_path / name, at_least=8)
    assert photo.image.getpixel((0, 0)) == pytest.approx((204, 102, 51), abs=2) and not photo.note
    with Image.open(tmp_path / name) as file:
        for image in (file, file, photo.image):
            x = create_transform(config())(image)
            assert (255 * x[:, 0, 0]).tolist() == pytest.approx((204, 102, 51), abs=2)


def profile(space, connection, tag, content):
    """An ICC profile of version 2 with one tag."""
    header = bytes(4) + b"\x02\x10\0\0" + b"prtr" + space + connection + SRGB[24:128]
    table = struct.pack(">I4sII", 1, tag, 144, len(content))
    return (144 + len(content)).to_bytes(4) + header + table + content


def test_grey_and_cmyk_profiles_are_applied(tmp_path):
    linear = profile(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    Image.new("L", (8, 8), 51).save(tmp_path / "grey.png", icc_profile=linear)
    Image.new("I;16", (8, 8), 51 * 257).save(tmp_path / "deep.png", icc_profile=linear)
    # A press on which cyan alone prints, and prints black. Lab's lightness 80 is sRGB's 198.
    corners = bytes([255, 128, 128] * 8 + [0, 128, 128] * 8)
    matrix, ramp = (65536 * np.eye(3)).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * ramp + corners + 3 * ramp
    press = profile(b"CMYK", b"Lab ", b"A2B0", table)
    Image.new("CMYK", (8, 8), (51, 255, 0, 0)).save(tmp_path / "press.tif", icc_profile=press)
    encoded = 255 * (1.055 * 0.2 ** (1 / 2.4) - 0.055)
    for name, grey in (("grey.png", encoded), ("deep.png", encoded), ("press.tif", 198)):
        colour = images.decode(tmp_path / name).image.getpixel((0, 0))
        assert colour == pytest.approx((grey,) * 3, abs=2)


@pytest.mark.parametrize("icc", [SRGB, SRGB[:200], b"no profile"], ids=["sRGB", "cut", "junk"])
def test_an_srgb_or_damaged_profile_changes_no_pixel(tmp_path, icc):
    Image.fromarray(NOISE).save(tmp_path / "a.png", icc_profile=icc)
    photo = images.decode(tmp_path / "a.png")
    assert np.array_equal(photo.image, NOISE)
    assert photo.note is None if icc == SRGB else "colour profile" in photo.note
