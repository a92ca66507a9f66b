"""A picture's bytes -> upright RGB, as a viewer shows it."""

import warnings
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
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)


class BadPictureError(UserError):
    """The message names the picture. Whoever catches it knows the record."""


def check(file: IO[bytes], name: str, most_pixels: int) -> None:
    """All that its header shows."""
    with _opened(file, name, most_pixels):
        pass


def decoded(file: IO[bytes], name: str, most_pixels: int) -> "Image":
    with _opened(file, name, most_pixels) as image:
        from PIL import ExifTags, Image

        image.load()
        # `ImageOps.exif_transpose` also writes the other tags anew, and fails on those of many a camera.
        if turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)):
            image = image.transpose(Image.Transpose[turn])
        if image.mode.startswith("I"):  # `convert` would make all above 255 white
            image = Image.fromarray(np.rint(np.asarray(image) / np.float32(257)).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        plain = image.convert("RGB")
        plain.info = {}
        return plain


@cache
def _formats() -> list[str]:
    pillow = import_extra("PIL.Image", "Reading pictures")
    pillow.init()
    warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
    return [name for name in _FORMATS if name in pillow.OPEN]


@contextmanager
def _opened(file: IO[bytes], name: str, most_pixels: int) -> Iterator["Image"]:
    formats = _formats()
    from PIL import Image, UnidentifiedImageError

    # Pillow's own limit is kept, as it also holds for what some formats make before their size can be asked for.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, most_pixels)
    try:
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > most_pixels:
                raise BadPictureError(
                    f"{name} has {image.width:,} x {image.height:,} pixels, more than --max_image_pixels {most_pixels}."
                )
            # The further frames of a camera's JPEG are previews and depth maps.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise BadPictureError(f"{name} has several frames or pages. Save the one that is meant on its own.")
            if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
                raise BadPictureError(f"{name} has signed or 32-bit levels, so white is unknown. Save it as a PNG.")
            yield image
    except Image.DecompressionBombError as error:
        raise BadPictureError(f"{name} has more pixels than --max_image_pixels {most_pixels}.") from error
    except UnidentifiedImageError as error:
        raise BadPictureError(f"{name} is no picture in any of the formats {', '.join(formats)}.") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decoder raises its own kinds
        raise BadPictureError(f"{name} is damaged or cut off ({first_line(error)}).") from error
