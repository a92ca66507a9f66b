"""Numbers as they are written in CSV cells."""

import math
import re
from dataclasses import dataclass

_WORDS = dict.fromkeys(("", "-", "?", "na", "n/a", "#n/a", "<na>", "null", "none"), math.nan)
_WORDS |= {"true": 1.0, "false": 0.0}
_SIGNS_AND_SPACES = str.maketrans({"\u2212": "-", "\ufeff": None})
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:([,'\u2019\s])\d{3})(?:\1\d{3})*(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:([.'\u2019\s])\d{3})(?:\1\d{3})*(?:,\d*)?"),
}


def to_number(cell: str, decimal_mark: str) -> float | None:
    """NaN for a missing value, and None for what is no number."""
    text = cell.translate(_SIGNS_AND_SPACES).strip().lower()
    if text in _WORDS:
        return _WORDS[text]
    if grouped := _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if "_" in text or (decimal_mark == "," and "." in text):
        return None
    try:
        return float(text.replace(decimal_mark, "."))
    except ValueError:
        return None


def is_text(cell: str) -> bool:
    return to_number(cell, ".") is None and to_number(cell, ",") is None


def is_number(cell: str) -> bool:
    """A missing value is neither this nor text."""
    return any(number is not None and not math.isnan(number) for number in (to_number(cell, mark) for mark in ".,"))


@dataclass
class DecimalMark:
    """The mark is found from all of a file's numbers, because 1,234 alone may be a thousand or about one."""

    proven: str | None = None
    doubtful: tuple[int, str] | None = None
    """The line and text of the first number that has a comma and two readings."""

    def consider(self, cell: str, line: int) -> None:
        with_point, with_comma = to_number(cell, ".") is not None, to_number(cell, ",") is not None
        if with_point != with_comma:
            self.proven = self.proven or ("." if with_point else ",")
        elif with_point and "," in cell:
            self.doubtful = self.doubtful or (line, cell)
