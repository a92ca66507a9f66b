"""A tokenizer's chat template, and what it takes to train on it unedited."""

import inspect
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from shardtune.configs.dialogue import PromptSettings
from shardtune.configs.errors import UserError, first_line
from shardtune.configs.text import read_text
from shardtune.data.dialogue.items import Turn
from shardtune.data.dialogue.render.dialect import ANSWER, CALL, QUESTION, RESULT, TEMPLATE_FAULTS, TOOLS, Dialect
from shardtune.data.dialogue.render.encoding import PromptEncoder, any_of
from shardtune.data.dialogue.render.replies import ReplyWriter
from shardtune.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

OPENING_TURN = "Start the conversation."
"""Leads a context that is empty or opens with the target, where the template needs a user turn first."""

PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""The template for base models, which have none."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, opening_turn: str = OPENING_TURN, in_data: Sequence[str] = ()) -> None:
        """`in_data` are special tokens that users' text may hold, and that are meant as tokens there."""
        self.tokenizer, self.opening_turn, self.in_data = tokenizer, opening_turn, list(in_data)
        self.source, self.tool_source = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        added = tokenizer.get_added_vocab()
        self.tokens = re.compile(any_of(sorted(filter(str.strip, added), key=len, reverse=True)))
        try:
            plain, with_tools = (Dialect(tokenizer, source, "", str) for source in (self.source, self.tool_source))
            self.usual = ReplyWriter(plain, self.tokens, [QUESTION])
            stops, frame = [self.usual.stop], self.usual.closing
            frame += plain.render([Turn("system", "a")] * plain.has_system_role + [QUESTION, ANSWER, QUESTION])
            if with_tools.call_shape:
                stops.append(ReplyWriter(with_tools, self.tokens, [QUESTION], TOOLS).call_stop)
                frame += with_tools.render([QUESTION, CALL, RESULT], TOOLS)
        except UserError:
            raise
        except TEMPLATE_FAULTS as error:
            cause = first_line(error).rstrip(".")
            raise UserError(f"The chat template cannot be used: {cause}. Give another with --chat_template.") from error
        self.stop_ids = [added.get(stop, tokenizer.eos_token_id) for stop in dict.fromkeys(stops)]
        """The tokens that end a reply, and a call."""
        self.encoder = PromptEncoder(tokenizer, frame, self.source + self.tool_source, in_data)
        self._dialect = lru_cache(maxsize=64)(self._new_dialect)
        self._writer = lru_cache(maxsize=256)(self._new_writer)

    @classmethod
    def chosen(cls, tokenizer: Tokenizer, settings: PromptSettings, in_data: Sequence[str]) -> Self:
        """The tokenizer gets the template that the settings ask for, so that it is exported with the model."""
        if settings.chat_template:
            tokenizer.chat_template = read_text(settings.chat_template)
        elif not tokenizer.chat_template:
            log.info("%s has no chat template, so a plain one is used.", tokenizer.name_or_path)
            tokenizer.chat_template = PLAIN_TEMPLATE
        tokenizer.chat_template = with_variables(tokenizer, settings.template_variables)
        return cls(tokenizer, in_data=in_data)

    def dialect(self, tools: str, variables: str) -> Dialect:
        return self._dialect(self.tool_source if tools else self.source, variables)

    def writer(
        self, dialect: Dialect, prompt: str, has_tools: bool, after_result: bool, context: Callable[[], list[Turn]]
    ) -> ReplyWriter:
        """The writer of replies to `prompt`. Only where that ends as no usual one does, its own `context` is used."""
        tools = TOOLS * (has_tools and dialect.lists_tools)
        stand_ins = [(QUESTION, CALL, RESULT)] * (after_result and bool(dialect.call_shape)) + [(QUESTION,)]
        for stand_in in stand_ins:
            if prompt.endswith((writer := self._writer(dialect, stand_in, tools)).cue):
                return writer
        try:
            return self._writer(dialect, tuple(context()), tools)
        except TEMPLATE_FAULTS:  # some take no reply straight after the system text
            return writer

    def _new_writer(self, dialect: Dialect, context: tuple[Turn, ...], tools: str) -> ReplyWriter:
        return ReplyWriter(dialect, self.tokens, context, tools)

    def _new_dialect(self, source: str, variables: str) -> Dialect:
        _check_names(json.loads(variables or "{}"), self.tokenizer)
        return Dialect(self.tokenizer, source, variables, self.encoder.shield)


def with_variables(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> str | dict[str, str]:
    """The tokenizer's templates with these defaults written into them, so that inference needs no setting."""
    _check_names(variables, tokenizer)
    lines = "".join(f"{{%- set {name} = {name} | default({_literal(value)}) %}}" for name, value in variables.items())
    sources: str | dict[str, str] = tokenizer.chat_template
    for name in variables:
        if not re.search(rf"\b{name}\b", str(sources).replace("\\n", " ")):
            log.warning("The chat template has no variable %s, so setting it has no effect.", name)
    return lines + sources if isinstance(sources, str) else {name: lines + source for name, source in sources.items()}


def _literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


def _check_names(variables: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """An argument of the renderer would not reach the template, and might replace it."""
    taken = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    for name in variables:
        if name in taken or not name.isidentifier():
            raise UserError(f"chat_template_kwargs cannot set {name[:40]!r}. Leave it out.")
