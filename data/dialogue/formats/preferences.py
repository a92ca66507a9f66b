"""Records with a chosen and a rejected reply, and records whose reply is labelled good or bad."""

import re
from os.path import commonprefix

from shardtune.data.dialogue.formats.fields import NO_FIELD, BadFieldError, Fields
from shardtune.data.dialogue.formats.instructions import instruction_messages, said
from shardtune.data.dialogue.formats.logs import read_log
from shardtune.data.dialogue.formats.messages import read_conversation
from shardtune.data.dialogue.formats.speakers import role_of
from shardtune.data.dialogue.formats.spellings import (
    ANSWER,
    CHOSEN,
    CONTENT,
    LABEL,
    MESSAGES,
    QUESTION,
    REJECTED,
    SPEAKER,
)
from shardtune.data.dialogue.formats.transcripts import is_chat, read_transcript
from shardtune.data.dialogue.formats.unused import unused_fields
from shardtune.data.dialogue.items import Dropped, Item, Turn

_MARKS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_HOLDS_MESSAGES = (
    r"""(?is)\s*(\[\s*)?\{\s*(?=['"](role|content|from|value)['"])"""
    r""".*['"](role|from)['"]\s*:\s*['"](user|human|assistant|gpt|bot|model|system)['"]"""
)
"""A reply may be JSON itself, so a speaker must be in it."""


def is_preference(record: Fields) -> bool:
    """Not where --columns takes one side for the answer or the conversation, nor where `chosen` is only a mark."""
    chosen, rejected = record.find(*CHOSEN), record.find(*REJECTED)
    if chosen is None or not record.filled(chosen, rejected or chosen):
        return False
    takes_a_side = any(record.column(name) in (chosen, rejected or chosen) for name in MESSAGES)
    if takes_a_side or any(map(record.is_renamed, (*ANSWER, "continuation"))):
        return False
    is_mark = str(record.values[chosen]).strip().lower() in _MARKS
    return not is_mark or bool(rejected and not _has_answer(record))


def is_unchosen(record: Fields) -> bool:
    """For a record in which `chosen` is only a mark."""
    return record.find(*CHOSEN) == "chosen" and _MARKS.get(record.label("chosen").lower()) is False


def read_preference(record: Fields, target_speaker: str) -> Item:
    return _read_side(record, record.require(*CHOSEN), record.find(*REJECTED), target_speaker)


def read_pair(record: Fields, target_speaker: str) -> Item | Dropped:
    """The sides are the first replies in which the two conversations differ. What follows those is left out."""
    names = record.require(*CHOSEN), record.find(*REJECTED) or REJECTED[0]
    if not all(map(record.filled, names)):
        return "no_pair"
    chosen, rejected = (_read_side(record, side, other, target_speaker) for side, other in (names, names[::-1]))
    better, worse = chosen.turns, rejected.turns
    both = list(zip(better, worse, strict=False))
    replies = [at for at, (turn, _) in enumerate(both) if turn.role == "assistant"]
    differing = [at for at, (one, other) in enumerate(both) if _essence(one) != _essence(other)]
    at = next(iter(differing or replies[-1:]), None)
    if at is not None and (chosen.person != rejected.person or at not in replies or worse[at].role != "assistant"):
        return "sides_differ_in_prompt"
    if at is None or worse[at].is_blank:
        return "no_pair"
    tail = (*better[at + 1 :], *worse[at + 1 :])
    return chosen._replace(context=better[:at], reply=better[at], rival=worse[at]._replace(weight=1.0), tail=tail)


def verdict(record: Fields) -> str:
    """The record's label in lower case, or "" if it has none."""
    return record.label(record.find(*LABEL)).lower()


def _has_answer(record: Fields) -> bool:
    """Whether the record has a reply besides its sides."""
    name = record.filled(*MESSAGES)
    last = read_log(Fields(record.values, "", record.renames), name)[-1:] if name else []
    return bool(record.filled(*ANSWER)) or any(_role(message) != "user" for message in last)


def _essence(turn: Turn) -> tuple[str, ...]:
    """Two copies of a turn may differ in their spacing, weights and the ids of their calls."""
    return turn.role, turn.words, turn.reasoning.strip()


def _read_side(record: Fields, side: str, other: str | None, target_speaker: str) -> Item:
    """The conversation that ends with the reply in `side`."""
    record.take(other)
    if record.holds_nested("input", r"""\s*\{\s*['"](messages|tools)['"]"""):  # OpenAI's
        request = record.object("input")
        asked = read_log(request, request.require(*MESSAGES))
        return read_conversation(request, asked + _reply(record, side, asked), target_speaker)

    prompt = _prompt(record)
    reply = _reply(record, side, prompt or [])
    if prompt and other and _is_reply(prompt[-1]) and side != record.find(*CHOSEN):  # it may end with the chosen one
        prompt = prompt[: -1 if list(map(_words, _reply(record, other, prompt)))[-1:] == [_words(prompt[-1])] else None]
    if prompt is not None:
        return read_conversation(record, _joined(prompt, reply), target_speaker)
    return read_conversation(record, reply if len(reply) > 1 else _parted(record, side, other), target_speaker)


def _prompt(record: Fields) -> list[Fields] | None:
    if name := record.filled(*MESSAGES):
        return read_log(record, name)
    if record.filled("instruction") and not record.is_renamed("prompt"):
        return instruction_messages(record)
    if (name := record.find(*QUESTION, "instruction")) is None:
        return None
    if record.holds_nested(name, _HOLDS_MESSAGES):
        return read_log(record, name)
    turns = read_transcript(text) if is_chat(text := record.text(name)) else []
    if turns and not turns[-1]["text"]:  # it ends with the label of the one who is to answer
        return [Fields(turn, name) for turn in turns[:-1]]
    return [said("user", text)]


def _reply(record: Fields, side: str, prompt: list[Fields]) -> list[Fields]:
    """A text that looks like a chat is one only if it repeats the prompt, or there is none."""
    if record.holds_nested(side, _HOLDS_MESSAGES):
        value = record.nested(side)
        is_one = isinstance(value, dict) and not all(isinstance(inner, list) for inner in value.values())
        return record.adopt(side, [value]) if is_one else read_log(record, side)
    text, asked = record.text(side), set(filter(None, map(_words, prompt)))
    turns = read_log(record, side) if is_chat(text) else []
    return turns if turns and (not asked or asked & set(map(_words, turns[:2]))) else [said("assistant", text)]


def _joined(prompt: list[Fields], reply: list[Fields]) -> list[Fields]:
    """Either may hold the other already: a side may repeat the prompt, and the messages may end with the chosen one."""
    asked, answered = ([_words(message) for message in messages] for messages in (prompt, reply))
    if len(reply) > 1 and not any(asked):
        return reply
    if len(reply) > 1 and answered[0] and answered[0] in asked:
        return [*prompt[: asked.index(answered[0])], *reply]
    if len(prompt) == 1 and asked[0] in answered[:-1]:
        return reply
    if len(reply) > 1 and _role(reply[0]) in ("system", "user") and not any(map(_is_reply, prompt)):  # reworded
        return [message for message in prompt if _role(message) == "system" != _role(reply[0])] + reply
    ends_with_reply = asked[-1:] == answered and _is_reply(prompt[-1])
    return prompt if ends_with_reply else prompt + reply


def _parted(record: Fields, side: str, other: str | None) -> list[Fields]:
    """Two texts that begin with their prompt are cut before the first word in which they differ."""
    is_text = not record.holds_nested(side, _HOLDS_MESSAGES)
    text, rival = (record.text(side), record.text(other)) if is_text else ("", "")
    shared = commonprefix([text, rival])  # noqa: RUF071
    prompt = re.sub(r"\s+\S*\Z", "", shared) if re.search(r"\s", shared) else "" if shared.isascii() else shared
    record.take("system")
    may_be_elsewhere = unused_fields([record], ()) and record.column("prompt") != NO_FIELD
    if not prompt or may_be_elsewhere:
        raise BadFieldError(f'"{side}" answers no prompt. The keys are: {record.listed()}.')
    return [said("user", prompt), said("assistant", text[len(prompt) :].lstrip())]


def _is_reply(message: Fields) -> bool:
    return _role(message) == "assistant"


def _role(message: Fields) -> str | None:
    return role_of(message.label(message.find(*SPEAKER)))


def _words(message: Fields) -> str:
    return message.label(message.find(*CONTENT))
