"""Messages -> turns, and turns -> an item."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from shardtune.data.dialogue.formats.calls import read_calls, read_tools, read_written_calls
from shardtune.data.dialogue.formats.fields import NO_FIELD, Fields, as_json, shown
from shardtune.data.dialogue.formats.speakers import CALL_ROLES, Speaker, cast, role_of, spelling_of, stated_speaker
from shardtune.data.dialogue.formats.spellings import CONTENT, LABEL
from shardtune.data.dialogue.items import Item, Person, ToolCall, Turn


def read_turns(messages: Sequence[Fields], speakers: Sequence[Speaker] = ()) -> list[Turn]:
    """Without `speakers`, each message must state its role."""
    turns: list[Turn] = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        turn = _turn(message, speakers[number] if speakers else stated_speaker(message))
        if turn.calls:
            unanswered = [
                call._replace(id=call.id or f"call{number:03}{index:02}") for index, call in enumerate(turn.calls)
            ]
            turn = turn._replace(calls=tuple(unanswered))
            if turns and turns[-1].role == "assistant":  # ShareGPT gives a reply's words and its calls a turn each
                words = turns.pop()
                unanswered = [*words.calls, *turn.calls]
                text = "\n".join(filter(None, [words.text, turn.text]))
                reasoning, weight = words.reasoning + turn.reasoning, _joint(words.weight, turn.weight)
                turn = turn._replace(text=text, reasoning=reasoning, calls=tuple(unanswered), weight=weight)
        elif turn.role == "tool" and unanswered:
            call = next((call for call in unanswered if call.id == turn.call_id), unanswered[0])
            unanswered.remove(call)
            turn = turn._replace(speaker=call.name, call_id=call.id)
        turns.append(turn)
    return turns


def read_conversation(record: Fields, messages: Sequence[Fields], target_speaker: str) -> Item:
    speakers, basis = cast(messages, record.label("target_speaker") or target_speaker)
    replies = (message for message, speaker in zip(messages, speakers, strict=True) if speaker.role == "assistant")
    item = item_of_turns(record, read_turns(messages, speakers))
    return item._replace(basis=basis, unwanted=sum(map(is_labelled_false, replies)))


def is_labelled_false(fields: Fields) -> bool:
    """Words such as no may be classes, so they are verdicts only in a field that --columns names as the label."""
    if fields.values.keys().isdisjoint(LABEL):
        return False
    label = fields.label(fields.find(*LABEL)).lower()
    return label == "false" or (fields.is_renamed("label") and label in ("no", "bad", "negative", "-1"))


def item_of_turns(record: Fields, turns: Sequence[Turn]) -> Item:
    """The last trained reply is the continuation, and the system messages at the start are the task."""
    start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    system = [record.text(record.filled("system", "system_prompt")), *(turn.text for turn in turns[:start])]
    person = Person(task="\n\n".join(filter(None, dict.fromkeys(system))), tools=read_tools(record))
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    if not replies:
        return Item(tuple(turns[start:]), Turn("assistant", ""), person=person, from_messages=True)
    end = replies[-1]
    return Item(tuple(turns[start:end]), turns[end], person=person, from_messages=True, tail=tuple(turns[end + 1 :]))


def _turn(message: Fields, speaker: Speaker) -> Turn:
    role, has_text = speaker.role, isinstance(message.values.get("content"), str)
    # Nearly all messages are such, so it is worth being quick.
    if len(message.values) == 2 and "role" in message and role_of(speaker.name) == speaker.name and has_text:
        return Turn(role, message.text("content"))
    reasoning = message.text(message.filled("reasoning_content", "reasoning", "thinking"))
    if role == "assistant" and spelling_of(speaker.name) in CALL_ROLES:
        text, thought, calls = read_written_calls(message, message.require(*CONTENT))
        return Turn(role, text, "", reasoning + thought, calls, weight=_weight(message))

    calls = read_calls(message, message.filled("tool_calls", "function_call")) if role == "assistant" else ()
    content = message.filled(*CONTENT, "refusal") if calls or "refusal" in message else message.require(*CONTENT)
    value = message.take(content)
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        text = as_json(value)
    elif isinstance(value, list):
        text, thought, called = _parts(value, message.path_of(content))
        reasoning, calls = reasoning + thought, calls + called
    else:
        text = message.text(content)
    name = message.text("name").strip() if role_of(speaker.name) else speaker.name
    weight = _weight(message) if role == "assistant" else 1.0
    return Turn(role, text, name, reasoning, calls, message.text("tool_call_id"), weight)


def _are_parts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value)


def _parts(parts: list[object], path: str) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The text, the reasoning and the calls of content that is a list."""
    text, reasoning, calls = "", "", tuple[ToolCall, ...]()
    for index, raw in enumerate(parts):
        part = Fields({"text": raw} if isinstance(raw, str) else raw, f"{path}[{index}]")
        kind = part.text("type").strip().lower() or "text"
        if kind in ("text", "input_text", "output_text", "refusal"):
            text += part.text(part.require("text", "value", "content", kind))
        elif kind in ("reasoning", "thinking"):
            reasoning += part.text(part.require("text", "value", kind))
        elif kind == "tool_call":
            calls += read_calls(part, part.require("value"))
        else:
            raise part.fault("type", f"is {shown(kind)}, but only text can be trained on")
    return text, reasoning, calls


def _read_weight(fields: Fields, *names: str) -> float:
    if not (name := fields.filled(*names)) or fields.column(name) == NO_FIELD:
        return 1.0
    written = str(fields.take(name)).strip().lower()
    with suppress(ValueError):
        if 0 <= (weight := float({"true": 1, "false": 0}.get(written, written))) < math.inf:
            return weight
    raise fields.fault(name, f"is {written[:40]}, but a weight is a number from 0 up")


def stated_weight(fields: Fields) -> float:
    """Outside a message, a field of this name that is no number may be about something else."""
    is_number = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", str(fields.values.get("weight")).strip(), re.IGNORECASE)
    return _read_weight(fields, "weight") if is_number or fields.is_renamed("weight") else 1.0


def _weight(message: Fields) -> float:
    """`train` and `loss` only switch a reply on or off."""
    if is_labelled_false(message):
        return 0.0
    if message.filled("weight", "loss_weight"):
        return _read_weight(message, "weight", "loss_weight")
    return float(_read_weight(message, "train", "loss") > 0)


def _joint(first: float, second: float) -> float:
    """The weight of a reply that is given in two turns, of which one may say nothing of it."""
    return second if first == 1 else first if second == 1 else min(first, second)
