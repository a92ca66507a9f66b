"""Records -> items. A record is one item, or one person with all their items."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from shardtune.configs.errors import UserError
from shardtune.data.dialogue.items import Item, Person, Turn
from shardtune.data.records import Record, read_records

M = TypeVar("M", bound=BaseModel)


def _as_text(value: Any) -> Any:
    """Null is no text and a number is its digits. Half a surrogate pair, left of a cut emoji, becomes U+FFFD."""
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


Text = Annotated[str, BeforeValidator(_as_text)]


class _Turn(BaseModel):
    source: Text
    content: Text


class _Item(BaseModel):
    context: list[_Turn] | None
    continuation: Text
    continuation_prefix: Text = ""
    target_speaker: Text = ""
    conversation_id: Text = ""


class _Personality(BaseModel):
    structured: dict[str, Any] | None = None
    unstructured: Text = ""


class _User(BaseModel):
    profile: dict[str, Any] | None = None
    personality: _Personality | None = None


class _Collection(BaseModel):
    data: list[_Item] | None


class _Task(BaseModel):
    description: Text = ""
    task_behavior_collections: list[_Collection] | None = None


class _Person(BaseModel):
    user_hash: Text = ""
    user: _User | None = None
    task: _Task | None = None


def read_items(paths: Sequence[Path], target_speaker: str | None = None) -> Iterator[Item]:
    for path in paths:
        for record in read_records(path):
            yield from _items_of(record, target_speaker or "")


def _items_of(record: Record, target_speaker: str) -> Iterator[Item]:
    if not isinstance(record.value, dict):
        raise UserError(f"{record.place}: expected an object, found {json.dumps(record.value)[:40]}.")
    owner = _validate(_Person, record)
    user, task = owner.user or _User(), owner.task or _Task()
    if task.task_behavior_collections is not None:
        raw_items = [item for collection in task.task_behavior_collections for item in collection.data or ()]
    elif record.value.keys() & {"context", "continuation"}:
        raw_items = [_validate(_Item, record)]
    else:
        raise UserError(
            f'{record.place}: expected "context" and "continuation", or "task.task_behavior_collections", '
            f"but the keys are {', '.join(record.value) or 'none'}."
        )

    profile = _describe(user)
    person = Person(owner.user_hash or profile, profile, task.description.strip())
    name = str((user.profile or {}).get("name") or "")
    for raw in raw_items:
        turns = raw.context or []
        targets = _target_names([_folded(turn.source) for turn in turns], raw.target_speaker or target_speaker, name)
        yield Item(
            context=tuple(Turn(turn.source.strip(), turn.content, _folded(turn.source) in targets) for turn in turns),
            continuation=raw.continuation,
            prefix=raw.continuation_prefix,
            person=person,
            conversation_id=raw.conversation_id or None,
            target_known=bool(targets),
            place=record.place,
        )


def _target_names(speakers: Sequence[str], chosen: str, profile_name: str) -> set[str]:
    """The sources under which the target speaks."""
    if chosen:
        return {_folded(chosen)}
    if profile_name or "user" in speakers:
        return {"user", _folded(profile_name or "user")}
    if len(set(speakers)) == 2:
        return set(speakers) - {speakers[-1]}
    return set()


def _folded(name: str) -> str:
    return name.strip().casefold()


def _describe(user: _User) -> str:
    personality = user.personality or _Personality()
    sections = {
        "Profile": list(_facts(user.profile)),
        "Personality": [*_facts(personality.structured), *filter(None, [personality.unstructured.strip()])],
    }
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)


def _facts(value: Any, path: str = "") -> Iterator[str]:
    """A line `key: value` for each value that is there. Nested keys are joined with dots."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _facts(inner, f"{path}.{key}" if path else key)
    elif value not in (None, "", []):
        parts = value if isinstance(value, list) else [value]
        words = (part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts)
        yield _as_text(f"{path}: {', '.join(words)}")


def _validate(shape: type[M], record: Record) -> M:
    try:
        return shape.model_validate(record.value)
    except ValidationError as error:
        fault = error.errors()[0]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
        if fault["type"] == "missing":
            raise UserError(f'{record.place}: "{field}" is missing.') from error
        expected = {"string_type": "text", "list_type": "a list"}.get(fault["type"], "an object")
        found = json.dumps(fault["input"])[:40]
        raise UserError(f'{record.place}: "{field}" must be {expected}, but is {found}.') from error
