"""A tokenizer's chat template, and what it takes to train on it unedited.

Templates differ in what they accept and in what they put around a reply. None of that is written down per model:
it is found out once, by rendering a few marked conversations.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.items import Role, ToolCall, Turn
from shardtune.data.dialogue.render.encoding import CUT, PromptEncoder
from shardtune.data.dialogue.render.tools import CALL_SHAPES, CallShape, tools_as_text, turn_as_text
from shardtune.data.tokenizer import Tokenizer

OPENING_TURN = "Start the conversation."
"""Leads a context that is empty or opens with the target, where the template needs a user turn first."""

PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""The template for base models, which have none."""

TEMPLATE_FAULTS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError)
"""A template is a program, and fails like one."""

_MARK = "shardtune0"
_HELLO, _REPLY = Turn("user", "Hello."), f"{_MARK}reply"
_FUNCTION = {"name": f"{_MARK}tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])
_CALL = Turn("assistant", "", calls=(ToolCall("call_0", f"{_MARK}call", f'{{"text": "{_MARK}argument"}}'),))
_RESULT = Turn("tool", f"{_MARK}result", f"{_MARK}call", call_id="call_0")

_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")
_LAST_THINK_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_END_OF_THOUGHT = "\n</think>\n\n"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, opening_turn: str = OPENING_TURN, in_data: Sequence[str] = ()) -> None:
        """`in_data` are special tokens that users' text may hold, and that are meant as tokens there."""
        self.tokenizer, self.opening_turn, self.in_data = tokenizer, opening_turn, list(in_data)
        self.call_shape: CallShape | None = None
        self.reasoning_key: str | None = None
        self.shield: Callable[[str], str] = str  # until the markers are known
        try:
            greeting = self._render([_HELLO], generation_prompt=True)
            self.lead, closing = self._around_reply(greeting)
        except TEMPLATE_FAULTS as error:
            cause = first_line(error).rstrip(".")
            raise UserError(f"The chat template cannot be used: {cause}. Give another with --chat_template.") from error
        self.after_last_message = greeting.partition(_HELLO.text)[2]
        self.closing, self.end_of_turn_id = self._up_to_stop_token(closing)
        self.trimmed_left = self._trimmed(lambda space: space + _REPLY)
        self.trimmed_right = self._trimmed(lambda space: _REPLY + space)

        self.has_system_role = self._accepts("system", "user")
        self.may_open_with_reply = self._accepts("assistant", "user")
        self.may_end_on_system = self.has_system_role and self._accepts("system")
        self.takes_later_system = self._accepts("system", "user", "assistant", "system", "user")
        self.lists_tools = f"{_MARK}tool" in self._attempt([_HELLO], _TOOLS)
        self._find_call_shape()
        self._find_reasoning_key()
        self.opens_thought = _opens_thought(greeting)
        self.thinks = bool(self.reasoning_key) or "think>" in self.after_last_message
        self.trains_reasoning = self.opens_thought or (bool(self.reasoning_key) and not self._closes_thought())

        system = [Turn("system", "Hello.")] if self.has_system_role else []
        frame = self._render([*system, _HELLO, Turn("assistant", "Hello."), _HELLO], generation_prompt=True)
        calls = self._attempt([_HELLO, _CALL, _RESULT], _TOOLS) if self.call_shape else ""
        self.encoder = PromptEncoder(tokenizer, frame + self.closing + calls, in_data)
        self.shield = self.encoder.shield

    def prompt(self, system: str, turns: Sequence[Turn], tools: str = "", prefix: str = "") -> str:
        """The text that the model is given: the template's own, generation prompt included, and then `prefix`."""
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
            messages.insert(0, Turn("user", self.opening_turn))
        if system and self.has_system_role:
            messages.insert(0, Turn("system", system))
        elif system:
            messages[0] = Turn("user", f"{system}\n\n{messages[0].text}")
        text = self._render(messages, tools, generation_prompt=True)
        return text + CUT + self.lead + self.shield(prefix.lstrip(self.trimmed_left)) if prefix else text

    def target(self, prompt: str, reply: Turn, tools: str = "", after_prefix: bool = False) -> str:
        """The text that the model is to generate after `prompt`: the reply and the end of its turn."""
        if after_prefix:
            return CUT + self.shield(reply.text.rstrip(self.trimmed_right)) + self.closing
        reply = self.with_reasoning_apart(reply if self.call_shape else turn_as_text(reply))
        if not self.trains_reasoning:
            reply = reply._replace(reasoning="")
        if reply.calls or reply.reasoning:
            text = self._as_written(reply, tools if self.lists_tools else "")
            if _opens_thought(prompt) and "</think>" not in text:
                text = self.shield(reply.reasoning.strip()) + _END_OF_THOUGHT + text
            return CUT + text
        lead = self.lead if _opens_thought(prompt) or not self.opens_thought else ""
        return CUT + lead + self.shield(reply.text.lstrip(self.trimmed_left).rstrip(self.trimmed_right)) + self.closing

    def with_reasoning_apart(self, reply: Turn) -> Turn:
        """To a template that thinks, a think block at the start of a reply is its reasoning. To others it is text."""
        thought, closed, text = reply.text.lstrip().partition("</think>")
        if self.thinks and closed and (self.opens_thought or thought.startswith("<think>")):
            return reply._replace(text=text.lstrip("\n"), reasoning=thought.removeprefix("<think>").strip())
        return reply

    def _in_known_roles(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        """What the template has no place for is said as text."""
        may_be_result = False
        for index, turn in enumerate(turns):
            if turn.role == "system" and not (index and self.takes_later_system):
                turn = turn._replace(role="user")
            elif not self.call_shape or (turn.role == "tool" and not may_be_result):
                turn = turn_as_text(turn)
            may_be_result = bool(turn.calls) or turn.role == "tool"
            yield turn

    def _render(self, turns: Sequence[Turn], tools: str = "", generation_prompt: bool = False) -> str:
        text = self.tokenizer.apply_chat_template(
            list(map(self._message, turns)),
            tools=json.loads(self.shield(tools)) if tools else None,
            tokenize=False,
            add_generation_prompt=generation_prompt,
        )
        return str(text)

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": self.shield(turn.text)}
        if turn.reasoning and self.reasoning_key:
            message[self.reasoning_key] = self.shield(turn.reasoning)
        if (shape := self.call_shape) and turn.role == "tool":
            message |= {"name": self.shield(turn.speaker), "tool_call_id": shape.id(self.shield(turn.call_id))}
        elif shape and turn.calls:
            message["tool_calls"] = [shape.call(ToolCall(*map(self.shield, call))) for call in turn.calls]
        return message

    def _as_written(self, reply: Turn, tools: str) -> str:
        """The template's own text for a reply that is more than words, as far as the end of its turn."""
        prompt, whole = self._render([_HELLO], tools, generation_prompt=True), self._render([_HELLO, reply], tools)
        start = prompt if whole.startswith(prompt) else _LAST_THINK_TAGS.sub("", prompt)
        if not whole.startswith(start):
            raise TemplateError("it does not write this reply after its own generation prompt")
        text = whole.removeprefix(start)
        if empty := _EMPTY_THOUGHT.match(text):
            text = text[empty.end() :]
        stop = str(self.tokenizer.convert_ids_to_tokens(self.end_of_turn_id))
        text, found, _ = text.partition(stop)
        if found:
            return text + stop
        specials = tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return text.rstrip() if text.rstrip().endswith(specials) else text.rstrip() + stop  # gpt-oss ends on <|call|>

    def _attempt(self, turns: Sequence[Turn], tools: str = "", generation_prompt: bool = True) -> str:
        """The rendered text, or none where the template refuses."""
        try:
            return self._render(turns, tools, generation_prompt)
        except TEMPLATE_FAULTS:
            return ""

    def _accepts(self, *roles: Role) -> bool:
        """Whether the template takes messages of these roles. Some refuse, and some drop one without a word."""
        turns = [Turn(role, f"{_MARK}{index}") for index, role in enumerate(roles)]
        text = self._attempt(turns)
        return all(turn.text in text for turn in turns)

    def _find_call_shape(self) -> None:
        for self.call_shape in CALL_SHAPES:
            try:
                written = self._as_written(_CALL, _TOOLS)
            except TEMPLATE_FAULTS:
                continue
            if f"{_MARK}argument" in written and _RESULT.text in self._attempt([_HELLO, _CALL, _RESULT], _TOOLS):
                return
        self.call_shape = None

    def _find_reasoning_key(self) -> None:
        reply = Turn("assistant", _REPLY, reasoning=f"{_MARK}thought")
        for self.reasoning_key in ("reasoning_content", "thinking", "reasoning"):
            if reply.reasoning in self._attempt([_HELLO, reply], generation_prompt=False):
                return
        self.reasoning_key = None

    def _closes_thought(self) -> bool:
        """Whether thinking is off: the generation prompt then leaves no place for it."""
        reply = Turn("assistant", _REPLY, reasoning=f"{_MARK}thought")
        prompt, whole = self._attempt([_HELLO]), self._attempt([_HELLO, reply], generation_prompt=False)
        return not whole.startswith(prompt) or reply.reasoning not in whole.removeprefix(prompt)

    def _render_reply(self, reply: str) -> str:
        return self._render([_HELLO, Turn("assistant", reply)])

    def _around_reply(self, prompt: str) -> tuple[str, str]:
        """What the template writes between the generation prompt and a reply, and what it writes after one."""
        before, found, after = self._render_reply(_REPLY).partition(_REPLY)
        if not found or _HELLO.text not in prompt:
            raise TemplateError("it leaves out the text of messages")
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if _opens_thought(prompt) and "</think>" not in lead:  # the thought must end before the reply
            return _END_OF_THOUGHT, after
        return _EMPTY_THOUGHT.sub("", lead), after

    def _up_to_stop_token(self, closing: str) -> tuple[str, int]:
        """`closing` as far as the token that ends a turn, and that token's id."""
        added = self.tokenizer.get_added_vocab()
        found = [(closing.index(token), -len(token), token) for token in added if token.strip() and token in closing]
        if found:
            start, _, token = min(found)
            return closing[:start] + token, added[token]
        if self.tokenizer.eos_token is None:
            raise UserError("Neither the chat template nor the tokenizer has a token that ends a reply.")
        return closing.rstrip() + str(self.tokenizer.eos_token), self.tokenizer.eos_token_id

    def _trimmed(self, padded: Callable[[str], str]) -> str | None:
        """The characters that the template strips from one side of a reply, as an argument for `str.strip`."""
        bare = self._render_reply(_REPLY)
        if self._render_reply(padded("\t")) == bare:
            return None
        return "".join(space for space in " \n" if self._render_reply(padded(space)) == bare)


def _opens_thought(prompt: str) -> bool:
    return prompt[-32:].rstrip().endswith("<think>")


def _joined_runs(turns: Iterator[Turn]) -> Iterator[Turn]:
    """A run of turns with one role is one message, except that each tool's result stays its own."""
    for role, group in groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        if len(run) == 1 or role == "tool":
            yield from run
        else:
            calls = tuple(call for turn in run for call in turn.calls)
            yield run[0]._replace(text="\n".join(turn.text for turn in run if turn.text), calls=calls)
