"""Conversations with roles: OpenAI's `messages` and ShareGPT's `conversations` differ only in their spellings."""

from collections.abc import Sequence

from shardtune.data.dialogue.formats.fields import Fields, as_json, folded_key, shown
from shardtune.data.dialogue.items import Item, Person, Role, ToolCall, Turn

_CALL_ROLES = ("function_call", "tool_call")
_ALIASES: dict[Role, tuple[str, ...]] = {
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", *_CALL_ROLES),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in aliases}
_CONTENT = ("content", "value", "text")


def read_turns(messages: Sequence[Fields]) -> list[Turn]:
    turns: list[Turn] = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        turn = _turn(message)
        if turn.calls:
            unanswered = [
                call._replace(id=call.id or f"call{number:03}{index:02}") for index, call in enumerate(turn.calls)
            ]
            turn = turn._replace(calls=tuple(unanswered))
            if turns and turns[-1].role == "assistant":  # ShareGPT gives a reply's words and its calls a turn each
                words = turns.pop()
                unanswered = [*words.calls, *turn.calls]
                text = "\n".join(filter(None, [words.text, turn.text]))
                reasoning, trained = words.reasoning + turn.reasoning, words.trained and turn.trained
                turn = turn._replace(text=text, reasoning=reasoning, calls=tuple(unanswered), trained=trained)
        elif turn.role == "tool" and unanswered:
            call = next((call for call in unanswered if call.id == turn.call_id), unanswered[0])
            unanswered.remove(call)
            turn = turn._replace(speaker=call.name, call_id=call.id)
        turns.append(turn)
    return turns


def item_of_turns(record: Fields, turns: Sequence[Turn]) -> Item:
    """The last trained reply is the continuation, and the system messages at the start are the task."""
    start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    system = [record.text(record.filled("system", "system_prompt")), *(turn.text for turn in turns[:start])]
    person = Person(task="\n\n".join(filter(None, dict.fromkeys(system))), tools=_tools(record))
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    if not replies:
        return Item(tuple(turns[start:]), Turn("assistant", ""), person=person, from_messages=True)
    end = replies[-1]
    return Item(tuple(turns[start:end]), turns[end], person=person, from_messages=True, has_tail=end < len(turns) - 1)


def _turn(message: Fields) -> Turn:
    role_field = message.require("role", "from")
    written = message.text(role_field)
    spelling = folded_key(written.lower())
    if spelling not in _ROLES:
        raise message.fault(role_field, f"is the unknown role {shown(written)}. Use user, assistant, system or tool")
    role = _ROLES[spelling]
    if spelling in _CALL_ROLES:
        return Turn(role, "", trained=_is_trained(message), calls=_calls(message, message.require(*_CONTENT)))

    calls = _calls(message, message.filled("tool_calls", "function_call")) if role == "assistant" else ()
    content = message.filled(*_CONTENT, "refusal") if calls or "refusal" in message else message.require(*_CONTENT)
    reasoning = message.text(message.filled("reasoning_content", "reasoning", "thinking"))
    value = message.values.get(content or "")
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        text = as_json(value)
    elif isinstance(value, list):
        text, thought, called = _parts(value, message.path_of(content))
        reasoning, calls = reasoning + thought, calls + called
    else:
        text = message.text(content)
    trained = role != "assistant" or _is_trained(message)
    return Turn(role, text, message.text("name").strip(), trained, reasoning, calls, message.text("tool_call_id"))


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
            calls += _calls(part, part.require("value"))
        else:
            raise part.fault("type", f"is {shown(kind)}, but only text can be trained on")
    return text, reasoning, calls


def _calls(message: Fields, name: str | None) -> tuple[ToolCall, ...]:
    if name is None:
        return ()
    calls = []
    for call in [message.object(name)] if isinstance(message.nested(name), dict) else message.objects(name):
        function = call.object("function") if call.filled("function") else call
        arguments = function.nested(function.filled("arguments", "parameters")) or {}
        if not isinstance(arguments, dict):
            raise function.fault("arguments", f"must be an object, but is {shown(arguments)}")
        calls.append(ToolCall(call.text("id"), function.text(function.require("name")), as_json(arguments)))
    return tuple(calls)


def _is_trained(message: Fields) -> bool:
    name = message.filled("weight", "loss_weight", "train", "loss")
    weight = str(message.values[name]).strip().lower() if name else "1"
    if weight not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise message.fault(name, f"is {weight[:40]}, but a reply is either trained (1) or not (0)")
    return weight in ("1", "1.0", "true")


def _tools(record: Fields) -> str:
    """The record's tools in OpenAI's form, which is the one that templates take."""
    name = record.filled("tools", "functions")
    tools = [
        raw if "function" in tool else {"type": "function", "function": raw}
        for raw, tool in zip(record.members(name), record.objects(name), strict=True)
    ]
    return as_json(tools) if tools else ""
