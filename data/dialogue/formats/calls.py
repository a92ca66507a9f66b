"""Tools, and calls of them."""

import json
import re
from contextlib import suppress

from shardtune.data.dialogue.formats.fields import BadFieldError, Fields, as_json, shown
from shardtune.data.dialogue.items import ToolCall

_THOUGHT = re.compile(r"([^{]*?)<think>(.*?)</think>", re.DOTALL)
_CALL_START = re.compile(r'(?:<tool_call>\s*|```\w*\s*)?(?=(?:\[\s*)?\{\s*")')
_CALL_END = re.compile(r"\s*(?:</tool_call>|```)?")


def read_tools(record: Fields) -> str:
    """The record's tools in OpenAI's form, which is the one that templates take."""
    name = record.filled("tools", "functions")
    tools = [
        tool
        if Fields(tool, f"{record.path_of(name)}[{index}]").filled("function")
        else {"type": "function", "function": tool}
        for index, tool in enumerate(record.members(name))
    ]
    return as_json(tools) if tools else ""


def read_calls(message: Fields, name: str | None) -> tuple[ToolCall, ...]:
    if name is None:
        return ()
    return tuple(
        map(_call, [message.object(name)] if isinstance(message.nested(name), dict) else message.objects(name))
    )


def read_written_calls(message: Fields, name: str) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The words, the reasoning and the calls of a turn that is the JSON of its calls, or text around that JSON."""
    try:
        return "", "", read_calls(message, name)
    except BadFieldError:
        if isinstance(message.values[name], str) and (found := _calls_in_text(message, name)):
            return found
        raise


def _calls_in_text(message: Fields, name: str) -> tuple[str, str, tuple[ToolCall, ...]] | None:
    text, reasoning, words, calls = message.text(name), "", [], tuple[ToolCall, ...]()
    if thought := _THOUGHT.match(text):
        text, reasoning = thought[1] + text[thought.end() :], thought[2].strip()
    while start := _CALL_START.search(text):
        try:
            value, stop = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            return None
        calls += read_calls(Fields({name: value}, message.path), name)
        words.append(text[: start.start()].strip())
        text = _CALL_END.sub("", text[stop:], count=1)
    said = "\n".join(filter(None, [*words, text.strip()]))
    return (said, reasoning, calls) if calls and "<tool_call>" not in said else None


def _call(call: Fields) -> ToolCall:
    function = call.object("function") if call.filled("function") else call
    arguments = function.nested(function.filled("arguments", "parameters"))
    with suppress(ValueError, RecursionError):
        while arguments and isinstance(arguments, str):  # some writers encode what was JSON already
            arguments = json.loads(arguments)
    if arguments and not isinstance(arguments, dict):
        raise function.fault("arguments", f"must be an object, but is {shown(arguments)}")
    return ToolCall(call.text("id"), function.text(function.require("name")), as_json(arguments or {}))
