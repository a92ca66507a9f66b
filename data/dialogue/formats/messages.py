"""Messages -> turns -> an item. Also those of OpenAI's Responses, Anthropic, Bedrock's Converse and LangChain."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from shardtune.data.dialogue.formats.calls import read_call, read_calls, read_tools, read_written_calls
from shardtune.data.dialogue.formats.fields import Fields, as_json, shown
from shardtune.data.dialogue.formats.pictures import PARTS, slot_of, with_own_slots
from shardtune.data.dialogue.formats.speakers import CALL_ROLES, Speaker, cast, role_of, spelling_of, stated_speaker
from shardtune.data.dialogue.formats.spellings import CONTENT, LABEL, SPEAKER
from shardtune.data.dialogue.items import Item, Person, ToolCall, Turn

_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_SWITCHES = dict.fromkeys(("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), True)
_SWITCHES |= {"masked": False}
"""Each with the value under which a reply is trained."""
_ROLES = {"human": "user", "system": "system", "tool": "tool", "function": "tool", "function_call_output": "tool"}
_ROLES |= dict.fromkeys(("ai", "function_call", "reasoning"), "assistant")
"""By the `type` of a message that has no role."""
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_RESULTS = ("text", "input_text", *PARTS, "input_file", "document")
_MEDIA = ("input_audio", "audio_url", "input_video", "video_url")
_EMPTY = ("cache_point", "redacted_thinking", "redacted_content")


def read_turns(messages: Sequence[Fields], speakers: Sequence[Speaker] = ()) -> list[Turn]:
    """Without `speakers`, each message must state its role."""
    turns, unanswered, is_piece = list[Turn](), list[ToolCall](), False
    for number, message in enumerate(messages):
        turn = read_turn(message, speakers[number] if speakers else stated_speaker(message))
        is_after_piece, is_piece = is_piece, message.values.get("type") in ("message", "reasoning", "function_call")
        if turn.role == "assistant":
            if turn.calls:
                ids = (call.id or f"call{number:03}{index:02}" for index, call in enumerate(turn.calls))
                turn = turn._replace(calls=tuple(call._replace(id=next(ids)) for call in turn.calls))
            # ShareGPT and Responses give a reply's reasoning, words and calls a message each.
            if turns and turns[-1].role == "assistant" and (turn.calls or is_piece or is_after_piece):
                turn = _merged(turns.pop(), turn)
            unanswered = list(turn.calls) or unanswered
        elif turn.role == "tool" and unanswered:
            call = next((call for call in unanswered if call.id == turn.call_id), unanswered[0])
            unanswered.remove(call)
            turn = turn._replace(speaker=call.name, call_id=call.id)
        turns.append(turn)
    return _with_results_in_order(turns) if any(len(turn.calls) > 1 for turn in turns) else turns


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so a result is known by standing where its call does."""
    ordered, places = list[Turn](), dict[str, int]()
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        group = list(run)
        if are_results:
            group.sort(key=lambda turn: places.get(turn.call_id, len(places)))
        ordered += group
        places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
    return ordered


def _merged(first: Turn, second: Turn) -> Turn:
    """One of the two may say nothing of the reply's weight."""
    return second._replace(
        text="\n".join(filter(None, [first.text, second.text])),
        reasoning="\n\n".join(filter(None, [first.reasoning, second.reasoning])),
        calls=first.calls + second.calls,
        weight=min({first.weight, second.weight} - {1.0}, default=1.0),
    )


def read_conversation(record: Fields, messages: Sequence[Fields], target_speaker: str) -> Item:
    speakers, basis = cast(messages, record.label("target_speaker") or target_speaker)
    replies = (message for message, speaker in zip(messages, speakers, strict=True) if speaker.role == "assistant")
    item = item_of_turns(record, read_turns(messages, speakers))
    return item._replace(basis=basis, unwanted=sum(map(is_labelled_false, replies)))


def verdict(fields: Fields) -> str:
    """Its label in lower case, or "" if it has none."""
    return "" if fields.values.keys().isdisjoint(LABEL) else fields.label(fields.find(*LABEL)).lower()


def is_labelled_false(fields: Fields) -> bool:
    """Words such as no may be classes, so they are verdicts only in a field that --columns names as the label."""
    label = verdict(fields)
    return label == "false" or ("label" in fields.renamed and label in ("no", "bad", "negative", "-1", "0"))


def item_of_turns(record: Fields, turns: Sequence[Turn]) -> Item:
    """The last trained reply is the continuation, and the system messages at the start are the task."""
    start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    system = [_system_text(record), *(turn.text for turn in turns[:start])]
    person = Person(task="\n\n".join(filter(None, dict.fromkeys(system))), tools=read_tools(record))
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    if not replies:
        return Item(tuple(turns[start:]), Turn("assistant", ""), person=person, from_messages=True)
    end = replies[-1]
    return Item(tuple(turns[start:end]), turns[end], person=person, from_messages=True, tail=tuple(turns[end + 1 :]))


def _system_text(record: Fields) -> str:
    name = record.filled("system", "system_prompt", "instructions" if record.filled("input", "messages") else "")
    has_parts = name and record.holds_nested(name, r"""\s*\[\s*\{\s*['"](text|type)['"]""")
    return _read_parts(_parts_of(record, name))[0] if has_parts else record.text(name)


def read_turn(message: Fields, speaker: Speaker) -> Turn:
    role, has_text = speaker.role, isinstance(message.values.get("content"), str)
    # Nearly all messages are such, so it is worth being quick.
    if len(message.values) == 2 and "role" in message and role_of(speaker.name) == speaker.name and has_text:
        return Turn(role, message.text("content"))
    weight = _weight(message) if role == "assistant" else 1.0
    if role == "assistant" and not has_text and message.values.get("type") in ("reasoning", "function_call"):
        text, reasoning, calls = _read_parts([message])
        return Turn(role, text, "", reasoning, calls, weight=weight)
    reasoning = message.text(message.filled("reasoning_content", "reasoning", "thinking"))
    if role == "assistant" and spelling_of(speaker.name) in CALL_ROLES:
        text, thought, calls = read_written_calls(message, message.require(*CONTENT))
        return Turn(role, text, "", reasoning + thought, calls, weight=weight)

    calls = read_calls(message, message.filled("tool_calls", "function_call")) if role == "assistant" else ()
    content = message.filled(*CONTENT, "refusal") if calls or "refusal" in message else message.require(*CONTENT)
    value = message.take(content)
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(message, value):
        text = as_json(value)
    elif isinstance(value, list):
        text, thought, called = _read_parts(_parts_of(message, content))
        if called and role != "assistant":
            raise message.fault(content, "holds a call, which only the assistant can make")
        reasoning = thought if thought == reasoning else reasoning + thought
        calls += tuple(call for call in called if call not in calls)  # LangChain keeps them in both places
    else:
        text = message.text(content)
        if message.values.get("type") == "reasoning":
            text, reasoning = "", reasoning + text
    if role in ("user", "tool"):
        text = with_own_slots(text, message)
    name = message.text("name").strip() if role_of(speaker.name) else speaker.name
    call_id = message.text(message.filled("tool_call_id", "call_id", "tool_use_id"))
    return Turn(role, text, name, reasoning, calls, call_id, weight)


def _read_weight(fields: Fields, *names: str) -> float:
    if not (name := fields.find(*names)) or not fields.filled(name):
        return 1.0
    written = str(fields.take(name)).strip().lower()
    with suppress(ValueError):
        if 0 <= (weight := float({"true": 1, "false": 0}.get(written, written))) < math.inf:
            return weight
    raise fields.fault(name, f"is {written[:40]}, but a weight is a number from 0 up")


def stated_weight(fields: Fields) -> float:
    """Outside a message, a field of this name that is no number may be about something else."""
    is_number = "weight" in fields and re.fullmatch(r"(?i)\s*-?[\d.]+(e[-+]?\d+)?\s*", str(fields.values["weight"]))
    return _read_weight(fields, "weight") if is_number or "weight" in fields.renamed else 1.0


def _weight(message: Fields) -> float:
    message.part = "reply"
    if message.values.keys().isdisjoint((*LABEL, *_WEIGHTS, *_SWITCHES)):
        return 1.0
    off = [name for name, on in _SWITCHES.items() if message.filled(name) and bool(_read_weight(message, name)) != on]
    weight = 0.0 if off or is_labelled_false(message) else _read_weight(message, *_WEIGHTS)
    if weight and message.label(name := message.find(*LABEL)) == "0":
        raise message.fault(name, f"is 0, a class or a switch. Add --ignore_fields {name} or --columns weight={name}")
    message.read.update(LABEL, _WEIGHTS if not weight else ())
    return weight


def is_typed(message: Fields) -> bool:
    """Whether its `type` says that it is a message."""
    return "lc" in message or str(message.values.get("type")) in _ROLES


def standard_messages(messages: Iterable[Fields]) -> Iterator[Fields]:
    """Each with a role, and with the results of tools as messages of their own."""
    for written in messages:
        message = _with_role(written) if "type" in written else written
        if isinstance(parts := message.values.get("content"), list) and any(map(_is_result, parts)):
            for part in message.objects("content", list(filter(_is_result, parts))):
                result = part.child("tool_result") if part.filled("tool_result") else part
                result.values |= {"role": "tool", "content": result.values.get("content")}
                yield result
            message.values["content"] = [part for part in parts if not _is_result(part)]
            if not message.values["content"]:
                continue
        yield message


def _are_parts(result: Fields, value: Any) -> bool:
    """As against a list that is the tool's own JSON."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in value]
    known = (*_RESULTS, *_MEDIA, *(("audio", "video") if "text" in kinds else ()))
    return isinstance(value, list) and ("tool_use_id" in result or all(kind in known for kind in kinds))


def _parts_of(holder: Fields, name: str | None) -> list[Fields]:
    parts = holder.objects(name, [{"text": part} if isinstance(part, str) else part for part in holder.members(name)])
    for part in parts:
        part.part = holder.part
    return parts


def _read_parts(parts: Iterable[Fields]) -> tuple[str, str, tuple[ToolCall, ...]]:
    """Their text, reasoning and calls. A part of Converse has no type, but one field that is named for it."""
    text, thoughts, calls = "", [], []
    for part in parts:
        kind = part.text("type").strip().lower() or part.filled("text", *part.values) or "text"
        if kind in _TEXTS or kind in CONTENT:
            text += part.text(part.filled("text", "value", "content", kind) or part.require("text", *CONTENT, kind))
        elif kind in PARTS:
            text += slot_of(part)
        elif kind == "json":
            text += as_json(part.take(kind))
        elif kind == "guard_content":
            text += _read_parts([part.child(kind).child("text")])[0]
        elif kind == "citations_content":
            text += _read_parts(_parts_of(part.child(kind), "content"))[0]
        elif kind in ("reasoning", "thinking", "reasoning_content"):
            thoughts += _thoughts(part.child(kind) if kind == "reasoning_content" else part)
        elif kind in ("tool_use", "tool_call", "function_call"):
            calls.append(read_call(part.child(name) if (name := part.filled(kind, "value")) else part))
        elif kind not in _EMPTY:
            raise part.fault(
                "type", f"is {shown(kind)}, but only text, pictures and calls of functions can be trained on"
            )
    return text, "\n\n".join(filter(None, thoughts)), tuple(calls)


def _thoughts(part: Fields) -> list[str]:
    """A summary stands in for reasoning that the API withheld. What is encrypted is left out."""
    name = part.filled("text", "value", "thinking", "reasoning", "reasoning_text", "content", "summary")
    part.take("summary")
    if name == "reasoning_text" and part.holds_nested(name):
        return _thoughts(part.child(name))
    if isinstance(part.values.get(name or ""), list):
        return [_read_parts([each])[0] for each in _parts_of(part, name)]
    return [part.text(name)]


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") == "tool_result" or bool(part.get("toolResult")))


def _with_role(message: Fields) -> Fields:
    kind = message.label("type")
    if (name := message.filled("data", "kwargs")) and message.holds_nested(name) and not message.filled(*CONTENT):
        message = message.child(name)  # LangChain's messages_to_dict and dumpd
        kind = message.label("type") or kind
    if message.filled("additional_kwargs"):
        extras = Fields(message.nested("additional_kwargs") or {}, message.path_of("additional_kwargs"))
        for names in (("reasoning_content",), ("refusal",), ("tool_calls", "function_call")):
            if (name := extras.filled(*names)) and not message.filled(*names):
                message.values[name] = extras.values[name]
    if kind == "function_call_output" and not message.filled("content"):
        message.values["content"] = message.take(message.require("output"))
    if not message.filled(*SPEAKER):
        if kind in _ROLES:
            message.values["role"] = _ROLES[kind]
        elif kind and not message.find(*CONTENT):
            raise message.fault("type", f"is {shown(kind)}, but only messages and calls of functions can be trained on")
    return message
