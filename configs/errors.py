"""Failures that are explained in one message, with no traceback, and the wording of such messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Sequence

_MAX_WORD, _MAX_MESSAGE = 1000, 20_000


class RunError(Exception):
    """A job cannot go on, for a cause that the message names."""

    exit_status = 1
    label = "error: "

    def __str__(self) -> str:
        """Messages quote what users wrote, which may be of any size."""
        message = shortened(super().__str__(), _MAX_MESSAGE)
        return re.sub(r"\S+", lambda word: shortened(word[0], _MAX_WORD), message)


class UserError(RunError, ValueError):
    """A mistake in settings or data. The message names the cause and the mend."""

    exit_status = 2


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join([*map(shortened, names[:most]), *["..."] * (len(names) > most)])


def shortened(value: object, most: int = 200) -> str:
    """`value` for a message: its start and end if it is long, and of a collection only the first items."""
    if isinstance(value, list | tuple | set | dict):
        outline = reprlib.Repr()
        outline.maxlevel, outline.maxstring = 3, most
        value = outline.repr(value)
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the pages of advice that may follow."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} bytes"
