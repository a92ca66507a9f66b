"""Which of a file's fields may play which part, judged by their names and values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

from shardtune.data.dialogue.formats.fields import BadFieldError, Fields, is_null
from shardtune.data.dialogue.formats.logs import NESTED, rows_of
from shardtune.data.dialogue.formats.speakers import role_of
from shardtune.data.dialogue.formats.spellings import CHOSEN, CONTENT, REJECTED, SPEAKER, TIME, TURN
from shardtune.data.dialogue.formats.transcripts import is_transcript
from shardtune.data.dialogue.formats.unused import is_prose

Columns = dict[str, str]
"""As --columns gives them: our names -> the file's."""


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({pattern})(_|$)")


_ASKS = _words("question|query|q|input|instruction|prompt|problem|request|src|user|human")
_ANSWERS = _words("answer|a|output|response|reply|completion|solution|target|tgt|assistant|bot")
_BETTER, _WORSE = _words("good|better|preferred|accepted|winner|chosen"), _words("bad|worse|loser|rejected")
_SPEAKS = _words("|".join([*SPEAKER, "who|by|user|username|nick|name|actor|person|party|side"]))
_GROUPS = _words(r"id|key|conv\w*|dialog\w*|chat|session|thread|ticket|call|episode|scene")
_NAME_CHARS = 40


class ColumnValues:
    """The fields that hold a text or a number, each with its values in some records."""

    def __init__(self, records: Sequence[Fields]) -> None:
        names = dict.fromkeys(name for record in records for name in record.values)
        cells = {name: [record.values.get(name) for record in records] for name in names}
        self.values = {
            name: ["" if is_null(cell) else str(cell).strip().removesuffix(".0") for cell in column]
            for name, column in cells.items()
            if not any(isinstance(cell, list | dict) for cell in column)
        }
        columns = {name: column for name, column in self.values.items() if name not in TIME}
        self.worded = [name for name, column in columns.items() if any(map(str.isalpha, "".join(column)))]
        self.texts = [name for name, column in columns.items() if any(map(is_prose, column))]

    def named(self, words: re.Pattern[str]) -> list[str]:
        return [name for name in self.values if words.search(name) and not re.search(r"(^|_)(id|idx|type)$", name)]

    def longest(self, *besides: str | None) -> str | None:
        names = [name for name in self.worded if name not in besides]
        return max(
            names, key=lambda name: (name in CONTENT, name in self.texts, len("".join(self.values[name]))), default=None
        )

    def labels(self, *besides: str | None) -> dict[str, list[str]]:
        """The fields that are short, and filled in each record."""
        return {
            name: column
            for name, column in self.values.items()
            if name not in (*besides, *TIME, *TURN) and all(0 < len(cell) <= _NAME_CHARS for cell in column)
        }

    def stated_speaker(self) -> str | None:
        labels = {name: column for name, column in self.labels().items() if len(set(column)) > 1}
        by_value = (name for name, column in labels.items() if all(map(role_of, column)))
        return next(by_value, None) or next(filter(_SPEAKS.search, labels), None)

    def speaker(self, *besides: str | None) -> str | None:
        """Failing its name and its values, the one of two values that changes in most turns."""
        return self.stated_speaker() or next(
            (
                name
                for name, column in self.labels(*besides).items()
                if len(set(column)) == 2 and 2 * sum(a != b for a, b in pairwise(column)) >= len(column)
            ),
            None,
        )

    def conversation(self, *besides: str | None) -> str | None:
        """A field whose values repeat, if it is named or written like an id, or changes only between runs of rows."""
        scores = {}
        for name, column in self.labels(*besides).items():
            runs = [len(list(run)) for _, run in groupby(column)]
            is_named, are_runs = bool(_GROUPS.search(name)), len(runs) == len(set(column)) and min(runs[:-1] or [0]) > 1
            are_codes = all(re.search(r"[^\W\d].*\d", cell) for cell in column)
            if 1 < len(set(column)) < len(column) and not _SPEAKS.search(name) and (is_named or are_runs or are_codes):
                scores[name] = (is_named, are_runs)
        return max(scores, key=scores.__getitem__, default=None)

    def turn(self, conversation: str, *besides: str | None) -> str | None:
        """Numbers that differ within each conversation, and start again in the next."""
        for name, column in self.labels(conversation, *besides).items():
            is_unique = len(set(zip(self.values[conversation], column, strict=True))) == len(column)
            if is_unique and all(map(str.isdecimal, column)) and len(set(column)) < len(column):
                return name
        return None

    def links(self) -> Columns:
        """An id, and a field that holds other rows' ids or nothing."""
        for own, ids in self.labels().items():
            for parent, column in self.values.items():
                if len(set(ids)) == len(ids) and "" in column and set() < set(column) - {""} <= set(ids):
                    return {"message_id": own, "parent_id": parent}
        return {}


def guesses(values: Sequence[Any]) -> Iterator[Columns]:
    """For the first records of a file, the likeliest first."""
    records = [
        Fields({"messages": value} if isinstance(value, list) else value)
        for value in values
        if isinstance(value, dict | list)
    ]
    if not records:
        return
    for guess in _guesses(records):
        if None not in guess.values():
            yield {ours: theirs for ours, theirs in guess.items() if theirs and ours != theirs}
    inner = [value for value in records[0].values.values() if isinstance(value, dict | list) and value]
    if len(records) == 1 and inner:  # an object around the records, or one that holds them by id
        yield from guesses(inner if len(inner) > 1 or isinstance(inner[0], dict) else inner[0])


def _guesses(records: Sequence[Fields]) -> Iterator[Mapping[str, str | None]]:
    """None is for a field that is needed and not found, and "" for one that can be done without."""
    table = ColumnValues(records)
    asks, answers = next(iter(table.named(_ASKS)), None), table.named(_ANSWERS)
    chosen, rejected = records[0].find(*CHOSEN), records[0].find(*REJECTED)
    better, worse = chosen or next(iter(table.named(_BETTER)), None), rejected or next(iter(table.named(_WORSE)), None)
    logs = [log for log in _logs(records) if log.get("messages", "") not in (chosen, rejected) or not rejected]
    if better and worse:
        sides = {"chosen": better, "rejected": worse}
        yield from ({**log, **sides} for log in logs if log.get("role") and "messages" in log)
        yield {"prompt": asks or table.longest(better, worse) or "", **sides}
    yield from (log for log in logs if log.get("role"))
    yield {"prompt": asks, "completion": next((name for name in answers if name not in (asks, rejected)), None)}
    yield from (log for log in logs if not log.get("role"))

    speaker = table.stated_speaker()
    texts = [name for name in table.texts if name not in (speaker, rejected)]
    content = table.longest(speaker)
    conversation = table.conversation(speaker, content)
    rows: dict[str, str | None] = {
        "conversation_id": conversation or "",
        "role": table.speaker(content, conversation) or "",
        "content": content,
    }
    rows |= table.links() or {"turn": (conversation and table.turn(conversation, rows["role"])) or ""}
    if (speaker and (conversation or len(texts) < 2)) or (len(texts) < 2 and (conversation or "parent_id" in rows)):
        yield rows
    if len(pair := texts if len(texts) > 1 else [name for name in table.worded if name != rejected][-2:]) > 1:
        yield {"prompt": pair[0], "completion": pair[-1]}


def _logs(records: Sequence[Fields]) -> Iterator[Mapping[str, str | None]]:
    """Lists of objects come before transcripts, and those before lists of texts, which may be anything."""
    members = {name: [member for record in records for member in _members(record, name)] for name in records[0].values}
    for name, found in members.items():
        turns = [Fields(member) for member in found if isinstance(member, dict)]
        is_tree = any(name in turn for turn in turns)
        table = ColumnValues([*records, *turns] if is_tree else turns)
        if table.texts or table.stated_speaker():
            content = table.longest(table.stated_speaker())
            yield {"replies" if is_tree else "messages": name, "role": table.speaker(content) or "", "content": content}
    yield from (
        {"messages": name}
        for name, value in records[0].values.items()
        if isinstance(value, str) and is_transcript(value)
    )
    lines = {name: found for name, found in members.items() if found and all(isinstance(line, str) for line in found)}
    yield from ({"messages": name} for name in sorted(lines, key=lambda name: -len("".join(lines[name]))))


def _members(record: Fields, name: str) -> list[Any]:
    with suppress(BadFieldError):
        if record.holds_nested(name, NESTED):
            value = record.nested(name)
            return rows_of(value) if isinstance(value, dict) else list(value)
    return []
