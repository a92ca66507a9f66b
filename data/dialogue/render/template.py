"""A tokenizer's chat template, and what it takes to train on it unedited."""

import inspect
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

from shardtune.configs.dialogue import PromptSettings
from shardtune.configs.errors import UserError, first_line
from shardtune.configs.text import read_text
from shardtune.data.dialogue.items import Turn
from shardtune.data.dialogue.render.bound_template import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    TEMPLATE_FAULTS,
    TOOLS,
    BoundTemplate,
)
from shardtune.data.dialogue.render.encoding import PromptEncoder, any_of
from shardtune.data.dialogue.render.preamble import Preamble, as_defaults, defaults_in, without_preamble
from shardtune.data.dialogue.render.replies import ReplyWriter
from shardtune.data.dialogue.render.tags import THOUGHT_END, THOUGHT_START, with_thought_apart
from shardtune.data.pictures.processor import Processor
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

Sources = str | dict[str, str]
"""A tokenizer's template, or its templates by name."""
Need = Literal["thinking_on", "thinking_off", "fitting"]
"""What a template must be told, or be given, to write a sample's prompt from its messages."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        opening_turn: str = OPENING_TURN,
        in_data: Sequence[str] = (),
        processor: Processor | None = None,
    ) -> None:
        """`in_data` are special tokens that users' text may hold, and that are meant as tokens there."""
        self.tokenizer, self.opening_turn, self.in_data = tokenizer, opening_turn, list(in_data)
        self.processor = processor
        """For data with pictures."""
        sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        self.source, self.tool_source = map(without_preamble, sources)
        self.preamble = Preamble.of(sources[0])
        """That of an earlier export. It is not run here: what it does to messages is done to turns."""
        added = tokenizer.get_added_vocab()
        self.tokens = re.compile(any_of(sorted(filter(str.strip, added), key=len, reverse=True)))
        try:
            plain, with_tools = (
                BoundTemplate(tokenizer, source, "", str) for source in (self.source, self.tool_source)
            )
            self.usual = ReplyWriter(plain, self.tokens, [QUESTION])
            stops, frame = [self.usual.stop], self.usual.closing
            system = [Turn("system", "a")] if plain.has_system_role else []
            frame += plain.render([*system, QUESTION, ANSWER, QUESTION])
            if with_tools.call_shape:
                stops.append(ReplyWriter(with_tools, self.tokens, [QUESTION], TOOLS).call_stop)
                frame += with_tools.render([QUESTION, CALL, RESULT], TOOLS)
        except UserError:
            raise
        except TEMPLATE_FAULTS as error:
            cause = first_line(error).rstrip(".")
            raise UserError(f"The chat template cannot be used: {cause}. Give another with --chat_template.") from error
        switch = plain.thinking_switch()
        self.switch = None if switch in defaults_in(self.source) else switch
        """The variable that turns thinking on and off, unless the user has set it."""
        self.stop_ids = [added.get(stop, tokenizer.eos_token_id) for stop in dict.fromkeys(stops)]
        """The tokens that end a reply, and a call."""
        self.encoder = PromptEncoder(tokenizer, frame, self.source + self.tool_source, in_data, processor)
        self._bound = lru_cache(maxsize=64)(self._new_bound)
        self._writer = lru_cache(maxsize=256)(self._new_writer)

    @classmethod
    def chosen(
        cls, tokenizer: Tokenizer, settings: PromptSettings, in_data: Sequence[str], processor: Processor | None = None
    ) -> Self:
        """The tokenizer gets the template that the settings ask for, so that it is exported with the model."""
        if settings.chat_template:
            tokenizer.chat_template = read_text(settings.chat_template)
        elif processor:  # some tokenizers have a template of their own, for text alone
            if not processor.own.chat_template:
                raise UserError("The model has no chat template, which pictures need. Give one with --chat_template.")
            tokenizer.chat_template = processor.own.chat_template
        elif not tokenizer.chat_template:
            log.info("%s has no chat template, so a plain one is used.", tokenizer.name_or_path)
            tokenizer.chat_template = PLAIN_TEMPLATE
        own, variables = str(tokenizer.chat_template).replace("\\n", " "), settings.template_variables
        tokenizer.chat_template = with_variables(tokenizer, variables)
        template = cls(tokenizer, in_data=in_data, processor=processor)
        if settings.auto_thinking and (switched := template._with_switch(variables.get("enable_thinking"))):
            tokenizer.chat_template, own = switched, f"{own} enable_thinking"
            template = cls(tokenizer, in_data=in_data, processor=processor)
        for name in variables:
            if not re.search(rf"\b{name}\b", own):
                log.warning("The chat template has no variable %s, so setting it has no effect.", name)
        return template

    def _with_switch(self, enable_thinking: object) -> Sources | None:
        """The templates, if they must be changed for `enable_thinking` to work.

        One that has no switch gets one if it writes an empty thought before replies, or is asked not to think.
        """
        switch, lead = self.usual.bound.thinking_switch(), self.usual.lead
        if switch == "thinking" and enable_thinking is not None:
            return with_variables(self.tokenizer, {switch: enable_thinking})
        if switch or THOUGHT_END not in lead or not (THOUGHT_START in lead or enable_thinking is False):
            return None
        closed = f"{{% if add_generation_prompt and enable_thinking is false %}}{{{{ {lead!r} }}}}{{% endif %}}"
        return _each(self.tokenizer, lambda source: source.removesuffix("\n") + closed)

    def export(self, needs: Collection[str]) -> None:
        """Give the tokenizer templates that write the trained prompts by themselves, as far as `needs` go."""
        thinks = "thinking_on" in needs if {"thinking_on", "thinking_off"} & set(needs) else self.preamble.thinks
        if self.bound("", "", thinks).attempt([QUESTION]) == self.usual.bound.attempt([QUESTION]):
            thinks = None
        preamble = Preamble(thinks, self.preamble.fits or "fitting" in needs)

        def exported(source: str) -> str:
            if (own := without_preamble(source)) not in (self.source, self.tool_source):
                return source
            return preamble.text(self._bound(own, "", None), self.switch, self.opening_turn) + own

        self.tokenizer.chat_template = _each(self.tokenizer, exported)

    def bound(self, tools: str, variables: str, thinks: bool | None = None) -> BoundTemplate:
        """`thinks` sets the thinking switch, where `variables` do not."""
        thinks = self.preamble.thinks if thinks is None else thinks
        return self._bound(self.tool_source if tools else self.source, variables, thinks)

    @cached_property
    def cues(self) -> list[str]:
        """What follows a question's last words in a prompt, with thinking on and off. The longest is first."""
        prompts = (self.bound("", "", thinks).attempt([QUESTION]) for thinks in (True, False))
        return sorted({prompt.partition(QUESTION.text)[2] for prompt in prompts}, key=len, reverse=True)

    def without_cue(self, prompt: str) -> str:
        return prompt.removesuffix(next(filter(prompt.endswith, self.cues), ""))

    def writes_reasoning(self, reply: Turn) -> bool:
        """Whether the reply has reasoning, and the template a place for it with thinking on."""
        if not (reply.reasoning or THOUGHT_END in reply.text):
            return False
        writer = self._writer(self.bound("", "", thinks=True), (QUESTION,), "", False)
        reply = with_thought_apart(reply, may_be_open=bool(writer.thought_end))
        return bool(reply.reasoning.strip()) and "reasoning" not in writer.lost(reply)

    def writer(
        self,
        bound: BoundTemplate,
        prompt: str,
        has_tools: bool,
        after_result: bool,
        context: Callable[[], list[Turn]],
        omits_empty_thought: bool,
    ) -> ReplyWriter:
        """The writer of replies to `prompt`. Only where that ends as no usual one does, its own `context` is used."""
        tools = TOOLS if has_tools and bound.lists_tools else ""
        stand_ins = [(QUESTION, CALL, RESULT), (QUESTION,)] if after_result and bound.call_shape else [(QUESTION,)]
        for stand_in in stand_ins:
            if prompt.endswith((writer := self._writer(bound, stand_in, tools, omits_empty_thought)).cue):
                return writer
        try:
            return self._writer(bound, tuple(context()), tools, omits_empty_thought)
        except TEMPLATE_FAULTS:  # some take no reply straight after the system text
            return writer

    def _new_writer(self, bound: BoundTemplate, context: tuple[Turn, ...], tools: str, omits: bool) -> ReplyWriter:
        return ReplyWriter(bound, self.tokens, context, tools, omits)

    def _new_bound(self, source: str, variables: str, thinks: bool | None) -> BoundTemplate:
        _check_names(values := json.loads(variables or "{}"), self.tokenizer)
        if self.switch and thinks is not None:
            variables = json.dumps({self.switch: thinks} | values, ensure_ascii=False)
        placeholder = self.processor.placeholder if self.processor else ""
        return BoundTemplate(self.tokenizer, source, variables, self.encoder.shield, placeholder)


def with_variables(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Sources:
    """The tokenizer's templates with these defaults written into them, so that inference needs no setting."""
    _check_names(variables, tokenizer)
    return _each(tokenizer, lambda source: as_defaults(variables) + source)


def _each(tokenizer: Tokenizer, change: Callable[[str], str]) -> Sources:
    sources: Sources = tokenizer.chat_template
    return change(sources) if isinstance(sources, str) else {name: change(each) for name, each in sources.items()}


def _check_names(variables: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """An argument of the renderer would not reach the template, and might replace it."""
    taken = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    for name in variables:
        if name in taken or not name.isidentifier():
            raise UserError(f"chat_template_kwargs cannot set {name[:40]!r}. Leave it out.")
