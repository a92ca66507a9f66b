"""Records -> items. A format is the fields that mark it, and one function that reads it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError, suggestion
from shardtune.data.dialogue.formats.fields import BadFieldError, Fields, Renames, folded_key, shown
from shardtune.data.dialogue.formats.messages import item_of_turns, read_turns
from shardtune.data.dialogue.formats.people import read_item, read_person
from shardtune.data.dialogue.items import Item, Turn
from shardtune.data.io.records import OnBad, Record, read_records, refuse

log = logging.getLogger(__name__)

_MESSAGES = ("messages", "conversations", "conversation")
_COLLECTIONS = "task_behavior_collections"
_FIELDS = (
    *("context", "continuation", "continuation_prefix", "target_speaker", "source", "content"),
    *("messages", "conversations", "role", "from", "value", "weight", "reasoning", "tool_calls", "tools"),
    *("instruction", "input", "output", "response", "history", "prompt", "completion"),
    *("system", "task", "conversation_id", "timestamp", "user_hash"),
)


def read_messages(record: Fields) -> Item:
    return item_of_turns(record, read_turns(record.objects(record.require(*_MESSAGES))))


def read_instruction(record: Fields) -> Item:
    """Alpaca and Dolly."""
    turns = []
    for pair in record.members("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise record.fault("history", f"must hold pairs of a question and its answer, but holds {shown(pair)}")
        said = Fields(dict(zip(("question", "answer"), pair, strict=True)), "history")
        turns += [Turn("user", said.text("question")), Turn("assistant", said.text("answer"))]
    asked = (record.text("instruction"), record.text(record.filled("input", "context")))
    answer = record.text(record.require("output", "response", "completion"))
    return item_of_turns(
        record, [*turns, Turn("user", "\n\n".join(filter(str.strip, asked))), Turn("assistant", answer)]
    )


def read_completion(record: Fields) -> Item:
    """Each side is text or a list of messages."""
    messages = []
    for name, role in (("prompt", "user"), (record.require("completion", "response", "output"), "assistant")):
        has_roles = record.holds_nested(name, r"""\[\s*\{\s*['"](role|content)['"]""")
        messages += record.objects(name) if has_roles else [Fields({"role": role, "content": record.text(name)})]
    return item_of_turns(record, read_turns(messages))


class Reader:
    def __init__(self, columns: Sequence[str] = (), target_speaker: str = "", on_bad: OnBad = refuse) -> None:
        self.renames, self.target_speaker, self.on_bad = _renames(columns), target_speaker, on_bad
        self.formats: dict[str, Callable[[Fields], Item]] = {
            "continuation": lambda record: read_item(record, read_person(record), target_speaker),
            **dict.fromkeys(_MESSAGES, read_messages),
            "instruction": read_instruction,
            "prompt": read_completion,
        }

    def items(self, paths: Sequence[Path]) -> Iterator[Item]:
        for path in paths:
            for record in read_records(path, self._is_record, self.on_bad):
                try:
                    yield from self._items_of(record)
                except BadFieldError as fault:
                    self.on_bad(UserError(f"{record.place}: {fault}"))

    def check_columns(self) -> None:
        """Once all is read: a name that never came up is misspelt."""
        for ours in sorted(self.renames.keys() - self.renames.met):
            raise UserError(f"--columns {ours}={self.renames[ours]}: no record has a field {self.renames[ours]}.")

    def _items_of(self, record: Record) -> Iterator[Item]:
        fields = Fields(
            {"messages": record.value} if isinstance(record.value, list) else record.value, "", self.renames
        )
        if not _is_person(fields):
            read = self._format(fields)
            if read is None:
                raise BadFieldError(
                    f"no known format has the keys {fields.listed()}. Expected context and continuation, messages, "
                    "conversations, instruction and output, or prompt and completion. --columns maps other names, "
                    "as in --columns prompt=question completion=answer."
                )
            yield _placed(read(fields), fields, record.place)
            return

        person = read_person(fields)
        person = person._replace(key=person.key or record.place)
        for collection in fields.object("task").objects(_COLLECTIONS):
            for index, raw in enumerate(collection.members(collection.require("data"))):
                try:  # a bad item does not cost the person's others
                    item = Fields(raw, f"{collection.path}.data[{index}]", self.renames)
                    yield _placed(read_item(item, person, self.target_speaker), item, record.place)
                except BadFieldError as fault:
                    self.on_bad(UserError(f"{record.place}: {fault}"))

    def _format(self, record: Fields) -> Callable[[Fields], Item] | None:
        """Where a record has several formats' marks, the one that --columns names wins, else the first filled in."""
        marks = [mark for mark in (*self.renames, *self.formats) if mark in self.formats and mark in record]
        return self.formats[record.filled(*marks) or marks[0]] if marks else None

    def _is_record(self, value: Any) -> bool:
        """Strict enough to tell {"conversations": [a message]} from {"conversations": [a record]}."""
        if isinstance(value, list):
            first = value[0] if value and isinstance(value[0], dict) and not self._is_record(value[0]) else {}
            return Fields(first, "", self.renames).filled("role", "from") is not None
        if not isinstance(value, dict):
            return False
        fields = Fields(value, "", self.renames)
        if self._format(fields) is read_messages:
            members = fields.values[fields.require(*_MESSAGES)]
            return not (isinstance(members, list) and members and self._is_record(members[0]))
        return self._format(fields) is not None or _is_person(fields)


def _renames(columns: Sequence[str]) -> Renames:
    """A pair that can only be meant the other way round is turned."""
    renames = Renames()
    for pair in columns:
        ours, theirs = map(folded_key, pair.split("=", 1))
        if ours not in _FIELDS and theirs in _FIELDS:
            ours, theirs = theirs, ours
            log.warning("--columns %s is read as %s=%s: the field comes first, then your name.", pair, ours, theirs)
        if ours not in _FIELDS:
            raise UserError(f"--columns {pair}: {ours} is none of {', '.join(_FIELDS)}.{suggestion(ours, _FIELDS)}")
        renames[ours] = theirs
    return renames


def _is_person(record: Fields) -> bool:
    task = record.values.get("task")
    if isinstance(task, str):
        return _COLLECTIONS in task
    return isinstance(task, dict) and _COLLECTIONS in record.object("task")


def _placed(item: Item, fields: Fields, place: str) -> Item:
    """`item` with the fields that every format may have."""
    key = item.person.key or fields.label(fields.filled("user_hash", "user_id"))
    return item._replace(
        person=item.person._replace(key=key),
        conversation_id=fields.label("conversation_id"),
        timestamp=fields.label("timestamp"),
        place=place,
    )
