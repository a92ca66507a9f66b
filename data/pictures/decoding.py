"""A picture's bytes -> upright RGB, as a viewer shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, TYPE_CHECKING

import numpy as np

from shardtune.configs.errors import UserError, first_line
from shardtune.configs.extras import import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Pillow knows more, but runs Ghostscript for EPS, and the size that an icon states need not be its own."""


class BadPictureError(UserError):
    """The message names the picture. Whoever catches it knows the record."""


def check(file: IO[bytes], name: str, most_pixels: int) -> None:
    """All that its header shows."""
    with _opened(file, name, most_pixels):
        pass


def decoded(file: IO[bytes], name: str, most_pixels: int) -> "Image":
    with _opened(file, name, most_pixels) as image:
        from PIL import Image, ImageOps

        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # `convert` would make all above 255 white
            image = Image.fromarray(_in_8_bits(image, name))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        plain = image.convert("RGB")
        plain.info = {}
        return plain


def _in_8_bits(image: "Image", name: str) -> "np.typing.NDArray[np.uint8]":
    levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise BadPictureError(f"{name} holds numbers outside 0 to {white}, so white is unknown. Save it in 8 bits.")
    return np.rint(levels * np.float32(255 / white)).astype(np.uint8)


@cache
def _formats() -> list[str]:
    pillow = import_extra("PIL.Image", "Reading pictures")
    pillow.init()
    pillow.MAX_IMAGE_PIXELS = None  # type: ignore[attr-defined]  # --max_image_pixels stands in for it
    return [name for name in _FORMATS if name in pillow.OPEN]


@contextmanager
def _opened(file: IO[bytes], name: str, most_pixels: int) -> Iterator["Image"]:
    formats = _formats()
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > most_pixels:
                raise BadPictureError(
                    f"{name} has {image.width:,} x {image.height:,} pixels, more than --max_image_pixels {most_pixels}."
                )
            # The further frames of a camera's JPEG are previews and depth maps.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise BadPictureError(f"{name} has several frames or pages. Save the one that is meant on its own.")
            yield image
    except UnidentifiedImageError as error:
        raise BadPictureError(f"{name} is no picture in any of the formats {', '.join(formats)}.") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decoder raises its own kinds
        raise BadPictureError(f"{name} is damaged or cut off ({first_line(error)}).") from error
