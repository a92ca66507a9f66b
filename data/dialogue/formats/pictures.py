"""The pictures of a record, in parts of its messages or in a field beside them -> marks in its turns' text."""

import base64
import re
from collections.abc import Callable
from itertools import count
from typing import Any
from urllib.parse import unquote

from shardtune.configs.text import without_surrogates
from shardtune.data.dialogue.formats.fields import NO_FIELD, BadFieldError, Fields, is_null, shown
from shardtune.data.dialogue.formats.spellings import IMAGES
from shardtune.data.dialogue.items import Item
from shardtune.data.io.files import PICTURE_SUFFIXES
from shardtune.data.io.records import BASE64, as_plain
from shardtune.data.pictures.marks import mark
from shardtune.data.pictures.store import Picture, Source

PARTS = ("image", "image_url", "input_image")
_HOLDERS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "value", "file_id")
"""The fields of a part, or of an object inside it, that may hold its picture. Bytes come before their former path."""
_ORIGINS: dict[str | None, set[str]] = {"image": {"image_path", "image_url"}, "images": {"image_paths", "image_urls"}}
"""Beside a field of pictures, these only say where they came from."""
_TAG = "<image>"
_OPEN, _CLOSE = "\ud803", "\ud804"
_SLOT = re.compile(f"{_OPEN}(\\d*):([^{_CLOSE}]*){_CLOSE}")
"""Until its record is read whole, a picture stands in the text as its path or data URL. An empty slot is filled from
the record's field, and may say with which of its pictures."""
_EMPTY_SLOT = f"{_OPEN}:{_CLOSE}"
_TAGS = "<(image|video|audio|speech)>"
_LIKE_A_TAG = re.compile(rf"\A\s*{_TAGS}(?:[\n\w]| [A-Z]|<(?:image|video|audio)>)|[\n.?!\u3002\uff1f]{_TAGS}\s*\Z")
_NAMING_TAG = re.compile(rf"(?i)<img>[^<>\n]{{1,999}}({'|'.join(map(re.escape, PICTURE_SUFFIXES))})</img>")
"""That of the first Qwen-VL, which ms-swift still reads."""
_NO_PICTURE = re.compile(r"\s*(-?[\d.]+|true|false|none|null|nan|\[\s*\]|)\s*", re.I)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[^.]{32,}")
"""That of a JPEG, PNG, GIF or WebP file."""


def slot_of(part: Fields) -> str:
    part.read.update(part.values.keys() - {"text", "content"})
    if source := _held(part):
        return _slot(source)
    return f"{_OPEN}{index}:{_CLOSE}" if re.fullmatch("[0-9]{1,6}", index := part.label("index")) else _EMPTY_SLOT


def has_own_picture(text: str) -> bool:
    return any(source for _, source in _SLOT.findall(text))


def with_own_slots(text: str, message: Fields) -> str:
    """A message may have a field of pictures itself, as Ollama's and the rows of a table of turns do."""
    if not (name := _field(message)) or not (slots := list(map(_slot, _listed(message, name)))):
        return text
    first, *others = text.split(_EMPTY_SLOT if _OPEN in text else _TAG)
    if not others:
        return "".join(slots) + text
    if len(others) != len(slots):
        raise message.fault(name, f"holds {len(slots)}, but its message has {_places(len(others))}")
    return first + "".join(slot + other for slot, other in zip(slots, others, strict=True))


def picture_field(record: Fields) -> str | None:
    """Not one that has been read as a message's."""
    return None if (name := _field(record)) in record.read else name


def with_pictures(item: Item, record: Fields, name: str | None, find: Callable[[Source], Picture] | None) -> Item:
    """Each mark has its picture's place in `item.pictures`. There is no `find` for a model that takes none."""
    listed = _listed(record, name) if name and (find or "*" not in record.renames.ignored) else []
    record.read.update(_ORIGINS.get(name, ()) if listed else ())
    turns = (*item.context, item.reply, *item.tail, item.rival or item.reply)
    has_slots = _OPEN in item.person.task or any(_OPEN in turn.text or _OPEN in turn.reasoning for turn in turns)
    if find and "*" not in record.renames.ignored:
        _check_none_is_missed(item, record, has_some=bool(listed or has_slots))
    if not (listed or has_slots):
        return item
    if not find:
        way = "" if has_slots else f", or train on its text with --ignore_fields {record.renamed.get(name or '', name)}"
        raise BadFieldError(f"it has a picture, and the model takes none. Choose one that does{way}.")
    if item.tokenised:
        raise BadFieldError("it has a picture beside token ids. --ignore_fields input_ids reads its text instead.")
    unshown = (item.person.task, *(turn.reasoning for turn in turns), *(t.text for t in turns if not t.may_show))
    if any(_OPEN in text for text in unshown):
        raise _misplaced()
    item, numbers = item if has_slots else _with_slots(item, len(listed)), count()
    sources = _sources(item, listed, name)
    if item.rival:
        item = item._replace(tail=tuple(turn._replace(text=_SLOT.sub("", turn.text)) for turn in item.tail))
    item = item.with_texts(lambda text: _SLOT.sub(lambda slot: mark(next(numbers)), text))
    return item._replace(pictures=tuple(map(find, sources)))


def _slot(source: Source) -> str:
    return f"{_OPEN}:{as_plain(source) if isinstance(source, bytes) else source}{_CLOSE}"


def _places(number: int) -> str:
    return "a place for 1 picture" if number == 1 else f"places for {number} pictures"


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
    turns, end = [*item.context, *item.tail], len(item.context)
    if (at := next((at for at, turn in enumerate(turns) if turn.role == "user"), None)) is None:
        raise BadFieldError("it has a picture, but no turn of a user to show it in.")
    turns[at] = turns[at]._replace(text=_EMPTY_SLOT * pictures + turns[at].text)
    return item._replace(context=tuple(turns[:end]), tail=tuple(turns[end:]))


def _sources(item: Item, listed: list[Source], name: str | None) -> list[Source]:
    """One for each slot. The field fills those that are empty, unless it only repeats the others.

    A pair's tail is never shown. It has what follows on both sides, so its slots need not be filled.
    """
    turns = item.context if item.rival else (*item.context, *item.tail)
    slots = [slot for turn in turns for slot in _SLOT.findall(turn.text)]
    own = [_source(source) for _, source in slots if source]
    wanted = [int(index or place) for place, index in enumerate(index for index, source in slots if not source)]
    spare = sum(turn.text.count(_OPEN) for turn in item.tail) if item.rival else 0
    places = len(set(wanted))
    if not places <= len(listed) <= places + spare and (wanted or list(map(_source, listed)) != own):
        has = f'"{name}" holds {len(listed)}' if name else f'it has no field "{IMAGES[0]}"'
        way = "" if listed else f" --columns {IMAGES[0]}=YOUR_FIELD names another."
        raise BadFieldError(f"its turns have {_places(places)}, but {has}.{way}")
    if wanted and max(wanted) >= len(listed):
        raise BadFieldError(f'a part has the index {max(wanted)}, but those of "{name}" end at {len(listed) - 1}.')
    given, held = (_source(listed[index]) for index in wanted), iter(own)
    return [next(held) if source else next(given) for _, source in slots]


def _check_none_is_missed(item: Item, record: Fields, has_some: bool) -> None:
    """A tag at the edge of a question is where LLaVA and LLaMA-Factory put it. Elsewhere it is spoken of."""
    is_declined = not record.renames.ignored.isdisjoint(IMAGES) or record.renames.get(IMAGES[0]) == NO_FIELD
    if is_declined and not has_some:
        return
    by_name = not (has_some or _field(record))
    for name in sorted(record.values.keys() - record.read - {*IMAGES, *record.renamed.values()}):
        if name in (record.renames.for_rewards or ()):
            continue
        if _is_a_picture(record.values[name], by_name) and IMAGES[0] not in record.renamed:
            ways = f"--columns {IMAGES[0]}={name} or --reader reads it, and --ignore_fields {name} leaves it out"
            raise record.fault(name, f"is not read, but holds a picture. {ways}")
    for text in (turn.text for turn in item.context if turn.may_show and "<" in turn.text and not has_some):
        if found := _NAMING_TAG.search(text):
            raise BadFieldError(
                f"a turn names a picture as {shown(found[0])}, which is not read. Write {_TAG} there and list it in "
                f'"{IMAGES[0]}", as --reader can. --ignore_fields {IMAGES[0]} takes it for text.'
            )
        kind = (found := _LIKE_A_TAG.search(text)) and (found[1] or found[2])
        if kind and f"</{kind}>" not in text and record.renames.ignored.isdisjoint((kind, f"{kind}s")):
            cause = f"the record has no picture. --columns {IMAGES[0]}=YOUR_FIELD names the field that holds it"
            raise BadFieldError(
                f"a turn begins or ends with <{kind}>, but "
                f"{cause if kind == 'image' else 'only text and pictures are trained on'}, "
                f"and --ignore_fields {kind} takes <{kind}> for text."
            )


def _is_a_picture(value: Any, by_name: bool) -> bool:
    """Beside a record's field of pictures, a file's name may only say where they came from."""
    if isinstance(value, list):
        return bool(value) and _is_a_picture(value[0], by_name)
    if isinstance(value, dict) and ("path" in value or len(value) == 1):
        return bool(value.get("bytes")) or ("bytes" in value and _is_a_picture(value.get("path"), by_name))
    if not isinstance(text := as_plain(value[:64]) if isinstance(value, bytes) else value, str):
        return False
    is_name = by_name and text[-5:].lower().endswith(PICTURE_SUFFIXES) and not re.search(r"\s|://", text)
    return is_name or text.startswith("data:image/") or bool(_BARE_BASE64.fullmatch(text[:99].removeprefix(BASE64)))


def _field(fields: Fields) -> str | None:
    return None if fields.values.keys().isdisjoint(IMAGES) else fields.find(*IMAGES)


def _listed(record: Fields, name: str) -> list[Source]:
    """A number there is an id, and no path."""
    value = record.take(name)
    if isinstance(value, int | float) or (isinstance(value, str) and _NO_PICTURE.fullmatch(value)):
        return []
    if record.holds_nested(name, r"""\s*(\[\s*(['"{]|None|null)|\{\s*['"])"""):
        value = record.nested(name)
    members = value if isinstance(value, list) else [value]
    return [source for member in members if (source := _value(member, record, name))]


def _held(holder: Fields) -> Source:
    if not (name := holder.filled(*_HOLDERS)):
        return ""
    if name == "file_id":
        raise holder.fault(name, "names a file that an API keeps, which is never fetched. Give a path or a data URL")
    value = _value(holder.values[name], holder, name)
    if name in ("bytes", "base64", "data") and isinstance(value, str) and not value.startswith("data:"):
        return BASE64 + value
    return value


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
    if written[:5].lower() == "data:" or _BARE_BASE64.fullmatch(written):
        try:
            return base64.urlsafe_b64decode(unquote(written.rpartition(",")[2]) + "==")
        except ValueError as error:
            raise BadFieldError(f"its picture {shown(written)} is not in base64.") from error
    if local := re.match(r"(?i)file:(//(localhost)?)?(?=/(?!/))", written):
        written = without_surrogates(unquote(written[local.end() :]))
    elif re.match(r"(?i)[a-z][\w+.-]*://", written):
        raise BadFieldError(
            f"its picture {shown(written)} is a web address, which is never fetched. Download it, and give its path."
        )
    if "\0" in written or len(written) > 4096:
        raise BadFieldError(f"its picture {shown(written)} is no path. Write base64 as data:image/png;base64,...")
    return written
