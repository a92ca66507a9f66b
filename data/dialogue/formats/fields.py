"""The fields of a record, read as people write them: in any letter case, with numbers for text and null for none."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal

from shardtune.configs.errors import UserError
from shardtune.configs.text import without_surrogates
from shardtune.data.dialogue.formats.spellings import ARGUMENTS, CONTENT
from shardtune.data.io.files import split_in
from shardtune.data.io.records import without_padding
from shardtune.data.io.tables import value_in_cell

NO_FIELD = "none"
"""`--columns label=none` says that no field plays that part, whatever their names."""
WAYS = "Name your fields, as in --columns {}, or convert each record, as in --reader mine.py:convert"
_ESSENTIAL = {*CONTENT, *ARGUMENTS, "role", "type", "name", "output"}
"""--ignore_fields takes these from a record, but not from its messages and calls."""


class BadFieldError(UserError):
    """The message names the field. Whoever catches it knows the record."""


@lru_cache(maxsize=1024)
def folded_key(key: object) -> str:
    """`Target Speaker`, `target-speaker` and `targetSpeaker` are all `target_speaker`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])|(?<=[a-z])(?=ID)", "_", str(key).strip()).casefold()


class Renames(dict[str, str]):
    """Our names for fields -> the file's, with the fields that are left out and the user's --reader."""

    def __init__(self, ignored: Iterable[str] = (), reader: str | None = None) -> None:
        self.ignored, self.reader = set(map(folded_key, ignored)), reader
        self.met: set[str] = set()
        self.for_rewards: set[str] | None = None
        """If there are reward functions, the fields that they name."""
        self.reads_replies = True
        """False where the model draws them, so that a field which holds one cannot change what is trained."""


_AS_NAMED = Renames()


class Fields:
    __slots__ = ("inner", "part", "path", "place", "read", "renamed", "renames", "values", "written")

    def __init__(self, value: Any, path: str = "", renames: Renames = _AS_NAMED, place: str = "") -> None:
        """`place` is for a turn that is a record of its own."""
        if not isinstance(value, dict):
            what = f'"{path}"' if path else "a record"
            raise BadFieldError(f"{what} must be an object, but is {shown(value)}.")
        self.values = {folded_key(key): inner for key, inner in value.items()}
        self.written, self.path, self.renames, self.place = value, path, renames, place
        self.read: set[str | None] = set()
        self.inner: list[Fields] = []
        self.part: Literal["reply", "call"] | None = None
        """Where a field of any name may matter: in a reply, or in a call that seems to have no arguments."""
        self.renamed: dict[str, str] = {}
        if renames.ignored:
            for name in renames.ignored - _ESSENTIAL if path else renames.ignored:
                self.values.pop(name, None)
        if renames:
            self.renamed = {ours: theirs for ours, theirs in renames.items() if theirs in self.values}
            self.values |= {ours: self.values[theirs] for ours, theirs in self.renamed.items()}
            renames.met.update(self.renamed)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def filled(self, *names: str) -> str | None:
        """The first of these fields that holds something. A table has all its columns in every row."""
        for name in names:
            if name in self.values and ((value := self.values[name]) or value == 0) and not is_null(value):
                return name
        return None

    def find(self, *names: str) -> str | None:
        """The one of these spellings that the record uses. What --columns says of the first one holds."""
        if self.renames.get(names[0]) == NO_FIELD and names[0] not in self.renamed:
            self.read.update(names)
            return None
        if names[0] in self.renamed or (isinstance(usual := self.values.get(names[0]), str) and usual):
            return names[0]
        found = [*filter(self.values.__contains__, names)]
        return (len(found) > 1 and self.filled(*found)) or (found[0] if found else None)

    def require(self, *names: str) -> str:
        if (name := self.find(*names)) is None:
            raise self.missing(names[0])
        return name

    def missing(self, name: str) -> BadFieldError:
        return self.fault(name, f"is missing. The keys are: {self.listed()}. {WAYS.format(f'{name}=YOUR_FIELD')}")

    def listed(self) -> str:
        return ", ".join(self.values)[:200] or "none"

    def take(self, name: str | None) -> Any:
        """A field's value, which now counts as used."""
        self.read.add(name)
        return self.values.get(name or "")

    def unread(self) -> Iterator[tuple["Fields", str]]:
        """The filled fields that nothing has taken, under the file's names, with those of the objects inside it."""
        used = self.read
        if renamed := self.renamed:
            used = {renamed.get(name or "", name) for name in self.read} | (renamed.keys() - renamed.values())
        if not used.issuperset(self.values):
            names = (name for name in self.values if name not in used and self.renames.get(name) != NO_FIELD)
            yield from ((self, name) for name in names if self.filled(name))
        for member in self.inner:
            yield from member.unread()

    def text(self, name: str | None) -> str:
        value = self.take(name)
        if isinstance(value, str):
            return without_surrogates(value)
        if is_null(value):
            return ""
        if isinstance(value, int | float | Decimal | date) and not isinstance(value, bool):
            return str(value)
        raise self.fault(name, f"must be text, but is {shown(value)}")

    def label(self, name: str | None) -> str:
        """An id or a time, which may be of any type. A table with gaps turns 12 into 12.0."""
        if isinstance(value := self.take(name), str) and value.isalpha():  # as a role is, in every message
            return value
        return as_json(value) if isinstance(value, dict | list | bool) else self.text(name).strip().removesuffix(".0")

    def split(self) -> str:
        """train, val or test, if the record is marked as one. --ignore_fields '*' passes over the mark."""
        if not (name := self.find("split")) or "*" in self.renames.ignored:
            return ""
        return split_in(self.label(name)) or ""

    def nested(self, name: str | None) -> Any:
        """A list or an object, which a table's cell holds as JSON, or as Python prints it."""
        value = self.take(name)
        try:
            return value_in_cell(value) if isinstance(value, str) else None if is_null(value) else value
        except ValueError as error:
            raise self.fault(name, f"must be a list or an object, or the JSON of one, but is {shown(value)}") from error

    def parsed(self, name: str) -> Any:
        """A look at what `nested` would give. A text that is no list or object stays as it is."""
        if isinstance(value := self.values.get(name), str) and value.lstrip().startswith(("[", "{")):
            with suppress(ValueError):
                return value_in_cell(value)
        return value

    def holds_nested(self, name: str, opening: str = r"\[\s*(\{\s*['\"]|\]\s*$)") -> bool:
        """Whether a field that may also be plain text holds a list or an object."""
        value = self.values.get(name)
        return isinstance(value, list | dict) or (isinstance(value, str) and bool(re.match(opening, value)))

    def object(self, name: str) -> "Fields":
        return Fields(self.nested(name) or {}, self.path_of(name), self.renames)

    def child(self, name: str) -> "Fields":
        """As `object`, for one whose own fields must be read too."""
        self.inner.append(child := self.object(name))
        return child

    def members(self, name: str | None) -> list[Any]:
        members = self.nested(name) or []
        if not isinstance(members, list):
            raise self.fault(name, f"must be a list, but is {shown(members)}")
        return members

    def objects(self, name: str | None, members: list[Any] | None = None) -> list["Fields"]:
        """The members of a list, or `members` in their place."""
        path, members = self.path_of(name), self.members(name) if members is None else members
        objects = [Fields(member, f"{path}[{index}]", self.renames) for index, member in enumerate(members)]
        self.inner += objects
        return objects

    def path_of(self, name: str | None) -> str:
        return f"{self.path}.{name}" if self.path else str(name)

    def fault(self, name: str | None, cause: str) -> BadFieldError:
        return BadFieldError(f'"{self.path_of(name)}" {cause}.')


def as_json(value: Any) -> str:
    return without_surrogates(json.dumps(without_padding(value), ensure_ascii=False, default=_as_text))


def _as_text(value: Any) -> str | None:
    return None if isinstance(value, bytes) else str(value)


def shown(value: Any) -> str:
    return as_json(value)[:40]


def is_null(value: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))
