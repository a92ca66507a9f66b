"""How a picture stands in a turn's text and in a sample's ids: by its number among the data's pictures.

Equal pictures have one number. So whatever compares texts or ids shares a picture, and tells two apart.
"""

import re

import numpy as np
from numpy.typing import NDArray

MARK = re.compile("\ud801(\\d+)\ud802")
"""Text that was read holds no lone surrogate, so no user's text is taken for a picture."""


def mark(number: int) -> str:
    return f"\ud801{number}\ud802"


def numbers_in(text: str) -> list[int]:
    return [] if text.isascii() else list(map(int, MARK.findall(text)))


def shown(text: str) -> str:
    return MARK.sub("<image>", text)


def id_of(number: int) -> int:
    """Each token that the model fills in with the picture has this id. No real token's is negative."""
    return -1 - number


def numbers_of(ids: NDArray[np.integer]) -> list[int]:
    """The pictures that the ids show, each once."""
    return list(tokens_by_picture(ids))


def tokens_by_picture(ids: NDArray[np.integer]) -> dict[int, int]:
    """For the number of each picture among the ids, how many stand for it."""
    shown, counts = np.unique(ids[ids < 0], return_counts=True)
    return dict(zip(map(id_of, shown.tolist()), counts.tolist(), strict=True))
