"""Tool calls in the shapes that chat templates take, and as plain text for templates that take none."""

import hashlib
import json
from dataclasses import dataclass
from itertools import product
from typing import Any

from shardtune.data.dialogue.items import ToolCall, Turn


@dataclass(frozen=True)
class CallShape:
    short_ids: bool
    """Mistral's templates insist on nine letters or digits."""
    arguments_as_text: bool

    def id(self, call_id: str) -> str:
        if not self.short_ids or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    def call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.arguments_as_text else json.loads(call.arguments)
        return {"id": self.id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}


CALL_SHAPES = [CallShape(*choices) for choices in product((False, True), repeat=2)]


def tools_as_text(tools: str) -> str:
    lines = (json.dumps(tool, ensure_ascii=False) for tool in json.loads(tools))
    return "\n".join(["You may call these tools:", *lines])


def turn_as_text(turn: Turn) -> Turn:
    if turn.role == "tool":
        return Turn("user", f"<tool_response>\n{turn.text}\n</tool_response>")
    if not turn.calls:
        return turn
    values = ({"name": call.name, "arguments": json.loads(call.arguments)} for call in turn.calls)
    calls = (f"<tool_call>\n{json.dumps(value, ensure_ascii=False)}\n</tool_call>" for value in values)
    return turn._replace(text="\n".join(filter(None, [turn.text, *calls])), calls=())
