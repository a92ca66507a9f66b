"""A tokenizer's chat template, and what it takes to train on it unedited.

Templates differ in what they accept and in what they put around a reply. None of that is written down per model:
it is found out once, by rendering a few marked conversations.
"""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.encoding import CUT, Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, str]

OPENING_TURN = "Start the conversation."
"""Leads a context that is empty or opens with the target, where the template needs a user turn first."""

PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For base models, which have none."""

_REPLY = "shardtune0reply"
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        try:
            greeting = self._render([message("user", "Hello.")], generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template cannot render a conversation: {first_line(error)}") from error
        self.after_last_message = greeting.partition("Hello.")[2]
        self.has_system_role = self._accepts("system", "user")
        self.may_open_with_reply = self._accepts("assistant", "user")
        self.may_end_on_system = self.has_system_role and self._accepts("system")

        self.lead, closing = self._around_reply(greeting)
        self.closing, self.end_of_turn_id = self._up_to_stop_token(closing)
        self.trimmed_left = self._trimmed(lambda space: space + _REPLY)
        self.trimmed_right = self._trimmed(lambda space: _REPLY + space)
        frame = self._render(
            [message(role, "Hello.") for role in ("user", "assistant", "user")], generation_prompt=True
        )
        self.encoder = Encoder(tokenizer, frame)

    def prompt(self, system: str, turns: Sequence[Message], prefix: str = "") -> str:
        """The text that the model is given: the template's own, generation prompt included, and then `prefix`."""
        messages = list(turns)
        if messages:
            needs_opening = messages[0]["role"] == "assistant" and not (
                self.may_open_with_reply and (self.has_system_role or not system)
            )
        else:
            needs_opening = not (system and self.may_end_on_system)
        if needs_opening:
            messages.insert(0, message("user", OPENING_TURN))
        if system and self.has_system_role:
            messages.insert(0, message("system", system))
        elif system:
            messages[0] = message("user", f"{system}\n\n{messages[0]['content']}")
        shielded = [message(each["role"], self.encoder.shield(each["content"])) for each in messages]
        text = self._render(shielded, generation_prompt=True)
        return text + CUT + self.lead + self.encoder.shield(prefix) if prefix else text

    def target(self, reply: str, after_prefix: bool = False) -> str:
        """The text that the model is to generate: the reply and the end of its turn."""
        reply = reply.rstrip(self.trimmed_right)
        opened = reply if after_prefix else self.lead + reply.lstrip(self.trimmed_left)
        return CUT + self.encoder.shield(opened) + self.closing

    def _render(self, messages: list[Message], generation_prompt: bool = False) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation_prompt)
        )

    def _render_reply(self, reply: str) -> str:
        return self._render([message("user", "Hello."), message("assistant", reply)])

    def _accepts(self, *roles: str) -> bool:
        """Whether the template takes messages of these roles. Some refuse, and some drop one without a word."""
        try:
            text = self._render([message(role, f"shardtune0{role}") for role in roles], generation_prompt=True)
        except (TemplateError, TypeError):
            return False
        return all(f"shardtune0{role}" in text for role in roles)

    def _around_reply(self, prompt: str) -> tuple[str, str]:
        """What the template writes between the generation prompt and a reply, and what it writes after one."""
        before, found, after = self._render_reply(_REPLY).partition(_REPLY)
        if not found or "Hello." not in prompt:
            raise UserError("The chat template leaves out the text of messages. Give another with --chat_template.")
        if prompt.rstrip().endswith("<think>"):  # the prompt opens a thought, which must end before the reply
            return "\n</think>\n\n", after
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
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
