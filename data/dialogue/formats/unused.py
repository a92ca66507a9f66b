"""The fields of a record that carry text and did not reach its items."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from shardtune.data.dialogue.formats.fields import Fields
from shardtune.data.dialogue.formats.spellings import ANSWER, CONTENT, QUESTION, TIME

_FOR_TEXT = {*ANSWER, *CONTENT, *QUESTION, "answer", "context", "instruction", "system", "task", "passage", "document"}
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|\w[.?!]$|[\u0e00-\u0e7f\u3040-\u9fff]{4}")
_CHARS_SEEN = 200


def unused_fields(records: Iterable[Fields], said: Collection[str]) -> set[str]:
    """A field that only repeats what is `said` loses nothing."""
    return {
        name
        for record in records
        for name, value in record.unread()
        if name not in TIME and _carries_text(value, said, any_word=name in _FOR_TEXT)
    }


def is_prose(text: str) -> bool:
    """As against an id, a date or the name of a category."""
    return bool(_PROSE.search(text.strip()[:_CHARS_SEEN]))


def _carries_text(value: Any, said: Collection[str], any_word: bool = False) -> bool:
    if isinstance(value, str):
        return (is_prose(value) or (any_word and bool(value.strip()))) and value.strip() not in said
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_carries_text(each, said, any_word and isinstance(value, list)) for each in inner)
