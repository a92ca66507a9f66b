"""Changes to the text of a JSON value, which leave the rest as it was written: its spacing, numbers and escapes."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

_MARKS = re.compile(r"\s*[,:]?\s*")
_DECODER = json.JSONDecoder()


def members_of(text: str) -> Iterator[tuple[str | int, range]]:
    """The key or the index of each member of an object or array, and where its value stands."""

    def after(position: int) -> int:
        marks = _MARKS.match(text, position)
        assert marks
        return marks.end()

    start = after(1)
    for key in count():
        if start == len(text) - 1:
            return
        if text[0] == "{":
            key, stop = _DECODER.raw_decode(text, start)
            start = after(stop)
        _, stop = _DECODER.raw_decode(text, start)
        yield key, range(start, stop)
        start = after(stop)


def with_member(text: str, name: str, value: Any) -> str:
    """The object `text` with `value` under `name`, indented as its other members are."""
    inside = text[1:-1]
    lead, tail = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
    indent = lead.removeprefix(tail) if "\n" in lead else None
    written = json.dumps(value, ensure_ascii=text.isascii() and "\\u" in text, indent=indent).replace("\n", lead)
    if span := dict(members_of(text)).get(name):
        return text[: span.start] + written + text[span.stop :]
    before = f"{inside.rstrip()},{lead or ' '}" if inside.strip() else ""
    return f"{{{before}{json.dumps(name)}: {written}{tail}}}"
