"""The pictures of a record, in parts of its messages or in a field beside them -> marks in its turns' text."""

import base64
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any
from urllib.parse import unquote

from shardtune.configs.text import without_surrogates
from shardtune.data.dialogue.formats.fields import NO_FIELD, BadFieldError, Fields, is_null, shown
from shardtune.data.dialogue.formats.spellings import IMAGES
from shardtune.data.dialogue.items import Item
from shardtune.data.pictures.marks import mark
from shardtune.data.pictures.store import Picture, Source

PARTS = ("image", "image_url", "input_image")
_HOLDERS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "value", "file_id")
"""The fields of a part, or of an object inside it, that may hold its picture. Bytes come before their former path."""
_TAG = "<image>"
_OPEN, _CLOSE = "\ud803", "\ud804"
_SLOT = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.S)
"""Until its record is read whole, a picture stands in the text as its path or data URL, or as an empty slot."""
_EMPTY_SLOT = _OPEN + _CLOSE
_LIKE_A_TAG = re.compile(rf"\A\s*{_TAG}[\n\w]|[\n.?!]{_TAG}\s*\Z")
_NO_PICTURE = re.compile(r"\s*(-?[\d.]+|true|false|none|null|nan|\[\s*\]|)\s*", re.I)


def slot_of(part: Fields) -> str:
    source = _held(part)
    part.read.update(part.values.keys() - {"text", "content"})
    text = f"data:;base64,{base64.b64encode(source).decode()}" if isinstance(source, bytes) else source
    return _OPEN + text + _CLOSE


def with_pictures(item: Item, record: Fields, find: Callable[[Source], Picture] | None) -> Item:
    """Each mark has its picture's place in `item.pictures`. There is no `find` for a model that takes none."""
    name = None if record.values.keys().isdisjoint(IMAGES) else record.find(*IMAGES)
    listed = list(_listed(record, name)) if name and not item.tokenised else []
    turns = (*item.context, item.reply, *item.tail, item.rival or item.reply)
    has_slots = _OPEN in item.person.task or any(_OPEN in turn.text or _OPEN in turn.reasoning for turn in turns)
    if not (listed or has_slots):
        if find:
            _check_none_is_meant(item, record)
        return item
    if not find:
        way = f"--ignore_fields {record.renamed.get(name or '', name)} trains on its text" if listed else ""
        raise BadFieldError(f"it has a picture, and the model takes none. Choose one that does{way and ', or '}{way}.")
    if not has_slots:
        item = _with_slots(item, len(listed))
    unshown = (item.person.task, *(turn.reasoning for turn in turns), *(t.text for t in turns if not t.may_show))
    if any(_OPEN in text for text in unshown):
        raise _misplaced()
    sources = _sources(item, listed, name)
    numbers = count()
    item = item.with_texts(lambda text: _SLOT.sub(lambda slot: mark(next(numbers)), text))
    return item._replace(pictures=tuple(map(find, sources)))


def _misplaced() -> BadFieldError:
    return BadFieldError("it has a picture in a reply or in system text. Only users and tools can show one.")


def _with_slots(item: Item, pictures: int) -> Item:
    """LLaMA-Factory's tags become slots. Without any, the pictures lead the first question, as in TRL."""
    tags = sum(turn.text.count(_TAG) for turn in item.turns if turn.may_show)
    others = item.person.task.count(_TAG) + sum(turn.text.count(_TAG) for turn in item.turns if not turn.may_show)
    if others and tags + others == pictures:
        raise _misplaced()
    if tags:
        return item.with_texts(lambda text: text.replace(_TAG, _EMPTY_SLOT))
    for side in ("context", "tail"):
        turns = list(getattr(item, side))
        if (at := next((at for at, turn in enumerate(turns) if turn.role == "user"), None)) is not None:
            turns[at] = turns[at]._replace(text=_EMPTY_SLOT * pictures + turns[at].text)
            return item._replace(context=tuple(turns)) if side == "context" else item._replace(tail=tuple(turns))
    raise BadFieldError("it has a picture, but no turn of a user to show it in.")


def _sources(item: Item, listed: list[Source], name: str | None) -> list[Source]:
    """One for each slot. The field fills those that are empty, unless it only repeats the others."""
    slots = [slot for turn in (*item.context, *item.tail) for slot in _SLOT.findall(turn.text)]
    own, empty = [_source(slot) for slot in slots if slot], slots.count("")
    if item.rival:  # the tail has what follows on both sides, and is never shown
        after = sum(turn.text.count(_EMPTY_SLOT) for turn in item.tail)
        listed = (listed + listed[-1:] * after)[:empty] if empty - after <= len(listed) <= empty else listed
    if len(listed) != empty and (empty or listed != own):
        has = f'"{name}" holds {len(listed)}' if name else f'it has no field "{IMAGES[0]}"'
        way = "" if listed else f" --columns {IMAGES[0]}=YOUR_FIELD names another."
        raise BadFieldError(f"its turns have places for {empty} picture{'s' * (empty != 1)}, but {has}.{way}")
    given, held = iter(listed), iter(own)
    return [next(held if slot else given) for slot in slots]


def _check_none_is_meant(item: Item, record: Fields) -> None:
    """A tag at the edge of a question is where LLaVA and LLaMA-Factory put it. Elsewhere it is spoken of."""
    texts = (turn.text for turn in item.context if _TAG in turn.text and turn.may_show)
    is_meant = any(_LIKE_A_TAG.search(text) and "</image>" not in text for text in texts)
    if is_meant and record.renames.ignored.isdisjoint((*IMAGES, "*")) and record.renames.get("images") != NO_FIELD:
        raise BadFieldError(
            f"a turn begins or ends with {_TAG}, but the record has no picture. --columns images=YOUR_FIELD names the "
            f"field that holds it, and --ignore_fields images takes {_TAG} for text."
        )


def _listed(record: Fields, name: str) -> Iterator[Source]:
    """A number there is an id, and no path."""
    value = record.values[name]
    if isinstance(value, int | float) or (isinstance(value, str) and _NO_PICTURE.fullmatch(value)):
        return
    value = record.nested(name) if record.holds_nested(name, r"""\s*(\[\s*['"{]|\{\s*['"])""") else record.take(name)
    for member in value if isinstance(value, list) else [value]:
        if source := _value(member, record, name):
            yield _source(source)


def _held(holder: Fields) -> Source:
    if not (name := holder.filled(*_HOLDERS)):
        return ""
    if name == "file_id":
        raise holder.fault(name, "names a file that an API keeps, which is never fetched. Give a path or a data URL")
    value = _value(holder.values[name], holder, name)
    is_bare = name in ("bytes", "base64", "data") and isinstance(value, str) and not value.startswith("data:")
    return f"data:;base64,{value!s}" if is_bare else value


def _value(value: Any, holder: Fields, name: str) -> Source:
    if isinstance(value, dict):
        inner = Fields(value, holder.path_of(name))
        if (source := _held(inner)) or not inner.filled(*inner.values.keys() - {"detail", "type"}):
            return source
    elif isinstance(value, str):
        return without_surrogates(value.strip())
    elif isinstance(value, bytes) or is_null(value):
        return value if isinstance(value, bytes) else ""
    raise holder.fault(name, f"must be a picture's path, data URL or bytes, but is {shown(value)}")


def _source(written: Source) -> Source:
    if isinstance(written, bytes):
        return written
    if written[:5].lower() == "data:":
        try:
            return base64.b64decode(written.partition(",")[2].replace("-", "+").replace("_", "/") + "==")
        except ValueError as error:
            raise BadFieldError(f"its picture {shown(written)} is not in base64.") from error
    if local := re.match(r"(?i)file:(//(localhost)?)?(?=/)", written):
        written = unquote(written[local.end() :])
    elif re.match(r"(?i)[a-z][\w+.-]*://", written):
        raise BadFieldError(
            f"its picture {shown(written)} is a web address, which is never fetched. Download it, and give its path."
        )
    if "\0" in written or len(written) > 4096:
        raise BadFieldError(f"its picture {shown(written)} is no path. Write base64 as data:image/png;base64,...")
    return written
