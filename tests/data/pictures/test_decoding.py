"""Pictures as people have them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from shardtune.data.io.records import as_plain
from shardtune.data.pictures.decoding import BadPictureError, check, decoded

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8))
RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return io.BytesIO(file.getvalue())


def seen(file):
    return decoded(file, "it", 10**8)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_as_its_camera_says(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x112] = orientation
        upright = ImageOps.exif_transpose(Image.open(file := file_of(NOISE, kind, exif=exif)))
        assert upright.size == ((3, 5) if 5 <= orientation <= 8 else (5, 3))
        in_memory = io.BytesIO(as_plain(Image.open(file))["bytes"])
        for image in (seen(file), seen(in_memory)):
            assert np.array_equal(image, upright) and not image.getexif()


def palette():
    (image := Image.new("P", (1, 1))).putpalette(RED)
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("RGBA", (1, 1), (255, 0, 0, 127)), "PNG", {}, (255, 128, 128)),
        (Image.new("LA", (1, 1), (0, 127)), "PNG", {}, GREY),
        (Image.new("RGB", (1, 1), RED), "PNG", {"transparency": RED}, WHITE),
        (Image.new("1", (1, 1), 1), "BMP", {}, WHITE),
        (Image.new("L", (1, 1), 128), "JPEG", {}, GREY),
        (Image.new("I;16", (1, 1), 128 * 257), "PNG", {}, GREY),
        (Image.new("I;16", (1, 1), 128 * 257), "PPM", {}, GREY),
        (Image.frombytes("I;16B", (1, 1), b"\x80\x80"), "TIFF", {}, GREY),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", {}, RED),
        (palette(), "GIF", {}, RED),
        (palette(), "PNG", {"transparency": 0}, WHITE),
        (Image.new("RGB", (1, 1), GREY), "MPO", {"save_all": True, "append_images": [NOISE]}, GREY),
    ],
)
def test_each_kind_has_the_colour_that_a_viewer_shows(image, kind, options, colour):
    image = seen(file_of(image, kind, **options))
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", colour)


def test_the_size_is_refused_by_the_header_and_by_our_limit_alone(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    small, header = file_of(NOISE).getvalue(), b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    for limit in (10**8, 4 * 10**8 - 1):
        with pytest.raises(BadPictureError, match=f"--max_image_pixels {limit}"):
            check(io.BytesIO(huge), "it", limit)
    check(io.BytesIO(huge), "it", 4 * 10**8)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_off_is_refused(kind):
    whole = file_of(NOISE.resize((64, 64)), kind).getvalue()
    for length in (0, 5, 20, len(whole) // 2):
        with pytest.raises(BadPictureError, match=r"it is (no picture|damaged or cut off)"):
            seen(io.BytesIO(whole[:length]))


def test_levels_with_no_known_white_are_refused():
    with pytest.raises(BadPictureError, match="white is unknown"):
        seen(file_of(Image.new("F", (1, 1), 0.5), "TIFF"))
