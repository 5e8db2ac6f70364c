"""A picture file gives its right pixels, or is named with the true cause."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from pictures import encoded, grey_tiff, smooth_picture, write
from PIL import Image, ImageFile, PngImagePlugin

from cil_jax._data.images import decoding
from cil_jax._data.images.decoding import BrokenImage, decode
from cil_jax._data.sources import folders, retrying
from cil_jax._data.sources.opening import open_data

COLOUR = smooth_picture(48, 64)
GREY = COLOUR[..., 0]
NOISE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def assert_shows(content, expected, tolerance=0):
    found = decode(content)
    assert found.shape[:2] == expected.shape[:2]
    assert np.abs(found - np.atleast_3d(expected).astype(int)).mean() <= tolerance


def tiff_tags(entries):
    """A little-endian TIFF directory of (tag, type, count, bytes)."""
    table = spill = b""
    for tag, kind, count, value in sorted(entries):
        offset = struct.pack("<I", 14 + 12 * len(entries) + len(spill))
        table += struct.pack("<HHI", tag, kind, count)
        table += offset if len(value) > 4 else value.ljust(4, b"\0")
        spill += value if len(value) > 4 else b""
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4) + spill


def shorts(values):
    return [(tag, 3, len(v), struct.pack(f"<{len(v)}H", *v)) for tag, v in values.items()]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_undone_once(kind):
    stored = {
        2: COLOUR[:, ::-1],
        3: COLOUR[::-1, ::-1],
        4: COLOUR[::-1],
        5: COLOUR.transpose(1, 0, 2),
        6: np.rot90(COLOUR),
        7: COLOUR[::-1, ::-1].transpose(1, 0, 2),
        8: np.rot90(COLOUR, -1),
    }
    for orientation, pixels in stored.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        quality = {"quality": 95} if kind in ("JPEG", "WEBP") else {}
        assert_shows(encoded(pixels, kind, exif=exif, **quality), COLOUR, 4)


def test_odd_metadata_spoils_no_picture():
    signed_resolution = (0x011A, 10, 1, struct.pack("<2i", -1, 0))
    exif = b"Exif\0\0" + tiff_tags([*shorts({0x0112: [6]}), signed_resolution])
    assert_shows(encoded(np.rot90(COLOUR), "JPEG", exif=exif, quality=95), COLOUR, 4)
    assert_shows(encoded(COLOUR, exif=b"Exif\0\0unreadable"), COLOUR)
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<li>edit</li>" * 95_000, zip=True)
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    assert_shows(encoded(COLOUR, pnginfo=notes), COLOUR)
    assert_shows(encoded(COLOUR, icc_profile=bytes(1_200_000)), COLOUR)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK < 1_200_000


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_floats_keep_their_scale_despite_a_stray_value(white):
    values = (GREY * (white / 255)).astype(np.float32)
    values[0, :2] = 1.02 * white, -0.02 * white
    assert_shows(encoded(values, "TIFF"), GREY, 0.2)


@pytest.mark.parametrize(
    "values",
    [
        GREY.astype(np.float32) - 255,
        GREY.astype(np.int32) * 8 - 1000,
        GREY.astype(np.int32) << 16,
        np.where(GREY > 100, np.nan, 0.5).astype(np.float32),
    ],
    ids=["negative", "signed", "32_bits", "nan"],
)
def test_values_with_no_black_and_white_are_named(values):
    with pytest.raises(BrokenImage, match="its values run from"):
        decode(encoded(values, "TIFF"))


def test_12_bits_in_16_are_warned_of_and_listed(cli, tmp_path):
    decoding._warn_once_of_darkness.cache_clear()
    write(tmp_path, "a/bright.png")
    (tmp_path / "a/dark.tif").write_bytes(encoded(GREY.astype(np.uint16) * 16, "TIFF"))
    printed = cli("check", tmp_path)
    assert "Nearly black pictures: 1\n  a/dark.tif" in printed.out
    assert "nearly black" in printed.err


def test_a_transparent_value_of_16_bits_goes_on_white():
    stored = np.where(GREY > 128, 100 * 257, 0).astype(np.uint16)
    assert_shows(encoded(stored, transparency=0), np.where(GREY > 128, 100, 255))


def test_an_unsupported_tiff_is_called_a_tiff():
    pixels = (COLOUR.astype("<u2") * 257).tobytes()
    tags = {256: [64], 257: [48], 258: [16] * 3, 259: [1], 262: [1], 273: [512], 277: [3]}
    tags |= {278: [48], 279: [len(pixels)], 338: [0, 0]}
    with pytest.raises(BrokenImage, match="kind of TIFF"):
        decode(tiff_tags(shorts(tags)).ljust(512, b"\0") + pixels)


@pytest.mark.parametrize("form", ["plain", "progressive", "turned", "cmyk"])
def test_a_jpeg_is_whole_if_its_pixels_are_there(form):
    exif = Image.Exif()
    exif[0x0112] = 6 if form == "turned" else 1
    image = Image.fromarray(NOISE).convert("CMYK" if form == "cmyk" else "RGB")
    image.save(saved := io.BytesIO(), "JPEG", exif=exif, progressive=form == "progressive")
    whole = saved.getvalue()
    for ending in (b"", bytes(999), b"\xff\xd9" + bytes(999), b"\xff\xd9 a video \xff\xda"):
        assert_shows(whole[:-2] + ending, decode(whole))
    half = whole[: len(whole) // 2]
    for cut in (half, half.ljust(len(whole), b"\0"), half + b"\xff\xd9"):
        with pytest.raises(BrokenImage, match="truncated"):
            decode(cut)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"])
def test_one_limit_on_pixels_holds_for_every_format(kind, monkeypatch):
    content = encoded(COLOUR, kind, **({"compression": "tiff_lzw"} if kind == "TIFF" else {}))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)  # Pillow's own has no say, and is left.
    monkeypatch.setattr(decoding, "MAX_PIXELS", 48 * 64)
    assert decode(content).shape == COLOUR.shape and Image.MAX_IMAGE_PIXELS == 10
    monkeypatch.setattr(decoding, "MAX_PIXELS", 48 * 64 - 1)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(BrokenImage, match="64x48 is past the limit"):
        decode(content)


def test_a_22000_pixel_square_is_refused_from_its_header():
    content = bytearray(encoded(COLOUR))
    content[16:24] = struct.pack(">II", 22_000, 22_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(BrokenImage, match="22000x22000 is past the limit of 250,000,000"):
        decode(bytes(content))


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_is_no_fault_of_the_file(error, monkeypatch):
    def fail(*_):
        raise error

    content = encoded(COLOUR)
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(MemoryError):
        decode(content)


def test_a_named_pipe_is_never_waited_for(cli, tmp_path):
    write(tmp_path, "a/1.png", "b/1.png")
    for name in ("a/pipe.jpg", "a/pipe", "labels.csv"):
        os.mkfifo(tmp_path / name)
    for given in (tmp_path, tmp_path / "labels.csv"):
        assert "labels.csv' is a pipe" in cli("check", given, status=2).err
    (tmp_path / "labels.csv").unlink()
    assert "a/pipe.jpg: it is a pipe" in cli("check", tmp_path, status=2).out
    with pytest.raises(BrokenImage, match="it is a pipe"):
        folders.read_picture(tmp_path / "a/pipe.jpg")


def test_a_shells_own_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, b"a picture")
    os.close(writing)
    assert folders.read_picture(f"/dev/fd/{reading}") == b"a picture"
    os.close(reading)


@pytest.mark.slow
def test_folders_of_any_depth_and_links_in_a_circle_are_walked(tmp_path):
    chain = [f"{tmp_path}{'/a' * depth}" for depth in range(1, 1101)]
    for folder in chain:
        os.mkdir(folder)
    try:
        write(tmp_path, "b/1.png").joinpath("b/1.png").rename(f"{chain[-1]}/1.png")
        (tmp_path / "b/round").symlink_to(tmp_path)
        (tmp_path / "b/again").symlink_to(chain[-1])
        assert open_data(tmp_path).names == ["a/" * 1100 + "1.png", "b/again/1.png"]
    finally:  # `shutil.rmtree` recurses.
        os.remove(f"{chain[-1]}/1.png")
        for folder in reversed(chain):
            os.rmdir(folder)


@pytest.mark.parametrize("photometric", [0, 1])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), ("<f4", 1)])
def test_a_grey_tiff_says_whether_zero_is_white(dtype, white, photometric):
    levels = np.arange(20, 212, 4).reshape(6, 8)
    stored = ((levels if photometric else 255 - levels) * (white / 255)).astype(dtype)
    found = decode(grey_tiff(stored, photometric))
    np.testing.assert_array_equal(found, np.dstack([levels] * 3))


def test_a_huge_file_is_broken_before_it_is_read(tmp_path):
    (tmp_path / "scan.tif").touch()
    os.truncate(tmp_path / "scan.tif", retrying.MAX_IMAGE_BYTES + 1)  # It takes no room.
    with pytest.raises(BrokenImage, match="past the limit of 2 GB"):
        retrying.read_file(str(tmp_path / "scan.tif"))
