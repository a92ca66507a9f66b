"""One chat template with one set of variables, and the messages that it takes.

Templates differ in what they accept. None of that is written down per model: it is found out once, by rendering a
few marked conversations.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any

from jinja2 import TemplateError

from shardtune.data.dialogue.items import Role, ToolCall, Turn
from shardtune.data.dialogue.render.tags import THOUGHT_END, tools_as_text, turn_as_text, untagged, with_thought_apart
from shardtune.data.pictures.marks import MARK as PICTURE
from shardtune.data.pictures.marks import mark, numbers_in
from shardtune.data.tokenizer import Tokenizer

TEMPLATE_FAULTS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
"""A template is a program, and fails like one."""

MARK = "shardtune0"
QUESTION, ANSWER = Turn("user", f"{MARK}question"), Turn("assistant", f"{MARK}answer")
THOUGHTFUL = ANSWER._replace(reasoning=f"{MARK}thought")
ARGUMENT = f"{MARK}argument"
CALL = Turn("assistant", "", calls=(ToolCall("call_0", f"{MARK}tool", json.dumps({"text": ARGUMENT})),))
RESULT = Turn("tool", f"{MARK}result", f"{MARK}tool", call_id="call_0")
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
_FUNCTION = {"name": f"{MARK}tool", "description": "A tool.", "parameters": _PARAMETERS}
TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])


@dataclass(frozen=True)
class CallShape:
    short_ids: bool
    """Some templates insist on nine letters or digits."""
    arguments_as_text: bool

    def id(self, call_id: str) -> str:
        if not self.short_ids or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    def call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.arguments_as_text else json.loads(call.arguments)
        return {"id": self.id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}


class BoundTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str, variables: str, shield: Callable[[str], str], placeholder: str = ""
    ) -> None:
        """`variables` are a JSON object. All of users' text goes through `shield`.

        `placeholder` is what the template writes for a picture.
        """
        self.tokenizer, self.source, self.shield, self.placeholder = tokenizer, source, shield, placeholder
        self.variables = json.loads(shield(variables) or "{}")
        self.call_shape: CallShape | None = None
        self.reasoning_key: str | None = None
        self._find_content_shape()
        self.has_system_role = self._accepts("system", "user")
        self.may_open_with_reply = self._accepts("assistant", "user")
        self.may_end_on_system = self.has_system_role and self._accepts("system")
        self.takes_later_system = self._accepts("system", "user", "assistant", "system", "user")
        self.lists_tools = f"{MARK}tool" in self.attempt([QUESTION], TOOLS)
        self._find_call_shape()
        self._find_reasoning_key()
        self.has_own_thought_tags = bool(self.reasoning_key) and THOUGHT_END not in source

    @property
    def takes(self) -> dict[str, bool]:
        """All that `fitting` and `render` go by, for a preamble that does the same in Jinja."""
        return {
            "system": self.has_system_role,
            "system_alone": self.may_end_on_system,
            "later_system": self.takes_later_system,
            "reply_first": self.may_open_with_reply,
            "tools": self.lists_tools,
            "calls": bool(self.call_shape),
            "arguments_as_text": bool(self.call_shape and self.call_shape.arguments_as_text),
            "parts": self.takes_parts,
            "thoughts_apart": self.has_own_thought_tags,
        }

    @cached_property
    def drops_later_calls(self) -> bool:
        second = CALL.calls[0]._replace(id="call_1", arguments=json.dumps({"text": f"{MARK}second"}))
        text = self.attempt([QUESTION, CALL._replace(calls=(*CALL.calls, second))], TOOLS, generation_prompt=False)
        return ARGUMENT in text and f"{MARK}second" not in text

    @cached_property
    def takes_usual_calls(self) -> bool:
        """Whether a call is written rightly as programs give it: with no content, and its arguments as an object."""
        if not self.call_shape:
            return False
        messages = list(map(self._message, turns := [QUESTION, CALL, RESULT]))
        messages[1] |= {"content": None, "tool_calls": [CallShape(self.call_shape.short_ids, False).call(*CALL.calls)]}
        try:
            return self._applied(messages, TOOLS) == self.render(turns, TOOLS)
        except TEMPLATE_FAULTS:
            return False

    def thinking_switch(self) -> str | None:
        """The name of the variable that turns thinking on and off, if there is one."""

        def prompt(name: str, is_on: bool) -> str:
            switched = copy(self)
            switched.variables = self.variables | {name: is_on}
            return switched.attempt([QUESTION])

        names = (name for name in ("enable_thinking", "thinking") if name in self.source)
        return next((name for name in names if prompt(name, True) != prompt(name, False)), None)

    def fitting(self, system: str, turns: Sequence[Turn], tools: str, opening_turn: str) -> tuple[list[Turn], str]:
        """The messages and tools of a prompt, as the template takes them."""
        if tools and not self.lists_tools:
            system, tools = "\n\n".join(filter(None, [system, tools_as_text(tools)])), ""
        messages = list(_joined_runs(self._in_known_roles(turns)))
        if messages:
            needs_opening = messages[0].role == "assistant" and not (
                self.may_open_with_reply and (self.has_system_role or not system) and not tools
            )
        else:
            needs_opening = bool(tools) or not (system and self.may_end_on_system)
        if needs_opening:
            messages.insert(0, Turn("user", opening_turn))
        if system and self.has_system_role:
            messages.insert(0, Turn("system", system))
        elif system:
            messages[0] = Turn("user", f"{system}\n\n{messages[0].text}")
        return messages, tools

    def render(self, messages: Sequence[Turn], tools: str = "", generation_prompt: bool = True) -> str:
        """Pictures have their marks in it."""
        text = self._applied(list(map(self._message, messages)), tools, generation_prompt)
        if not self.placeholder or not (marks := [mark(each) for turn in messages for each in numbers_in(turn.text)]):
            return text
        if len(between := text.split(self.placeholder)) != len(marks) + 1:
            raise TemplateError(f"it shows {len(between) - 1} of {len(marks)} pictures")
        return "".join(map(str.__add__, between, [*marks, ""]))

    def _applied(self, messages: list[dict[str, Any]], tools: str, generation_prompt: bool = True) -> str:
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=json.loads(self.shield(tools)) if tools else None,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=generation_prompt,
            **self.variables,
        )
        return str(text)

    def attempt(self, messages: Sequence[Turn], tools: str = "", generation_prompt: bool = True) -> str:
        """The rendered text, or none where the template refuses."""
        try:
            return self.render(messages, tools or self.least_tools, generation_prompt)
        except TEMPLATE_FAULTS:
            return ""

    def _in_known_roles(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        """What the template has no place for is said as text."""
        takes_results = False
        for index, turn in enumerate(turns):
            if turn.role == "assistant" and self.has_own_thought_tags:
                turn = with_thought_apart(turn)
            if turn.role == "tool" and takes_results:
                yield from untagged(turn)
                continue
            takes_results = bool(turn.calls and self.call_shape)
            if turn.role == "system" and not (index and self.takes_later_system):
                yield turn._replace(role="user")
            else:
                yield turn if takes_results else turn_as_text(turn)

    def _message(self, turn: Turn) -> dict[str, Any]:
        text = self.shield(turn.text)
        content = [{"type": "text", "text": text}] if self.takes_parts else text
        message: dict[str, Any] = {"role": turn.role, "content": _parts(text) if numbers_in(text) else content}
        if turn.reasoning and self.reasoning_key:
            message[self.reasoning_key] = self.shield(turn.reasoning)
        if (shape := self.call_shape) and turn.role == "tool":
            message |= {"name": self.shield(turn.speaker), "tool_call_id": shape.id(self.shield(turn.call_id))}
        elif shape and turn.calls:
            message["tool_calls"] = [shape.call(ToolCall(*map(self.shield, call))) for call in turn.calls]
        return message

    def _accepts(self, *roles: Role) -> bool:
        """Whether the template takes messages of these roles. Some refuse, and some drop one without a word."""
        messages = [Turn(role, f"{MARK}{index}") for index, role in enumerate(roles)]
        text = self.attempt(messages)
        return all(message.text in text for message in messages)

    def _find_content_shape(self) -> None:
        """Some templates want lists of parts, and one for tool use may not do without tools."""
        for self.least_tools, self.takes_parts in product(("", TOOLS), (False, True)):
            if self._accepts("user", "assistant", "user"):
                return
        self.takes_parts = False
        self.render([QUESTION, ANSWER, QUESTION])  # raises the template's own error, if it has one
        raise TemplateError("it leaves out the text of messages")

    def _find_call_shape(self) -> None:
        for self.call_shape in (CallShape(*choices) for choices in product((False, True), repeat=2)):
            writes_call = ARGUMENT in self.attempt([QUESTION, CALL], TOOLS, generation_prompt=False)
            if writes_call and RESULT.text in self.attempt([QUESTION, CALL, RESULT], TOOLS):
                return
        self.call_shape = None

    def _find_reasoning_key(self) -> None:
        """Some templates write reasoning only beside a call."""
        replies = [THOUGHTFUL, CALL._replace(reasoning=THOUGHTFUL.reasoning)]
        for self.reasoning_key, reply in product(("reasoning_content", "thinking", "reasoning"), replies):
            if reply.reasoning in self.attempt([QUESTION, reply], generation_prompt=False):
                return
        self.reasoning_key = None


def _parts(text: str) -> list[dict[str, str]]:
    pieces = enumerate(PICTURE.split(text))
    return [{"type": "image"} if number % 2 else {"type": "text", "text": piece} for number, piece in pieces if piece]


def _joined_runs(turns: Iterator[Turn]) -> Iterator[Turn]:
    """A run of turns with one role is one message, except that each tool's result stays its own."""
    for role, group in groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        if len(run) == 1 or role == "tool":
            yield from run
        else:
            calls = tuple(call for turn in run for call in turn.calls)
            yield run[0]._replace(text="\n".join(turn.text for turn in run if turn.text), calls=calls)
