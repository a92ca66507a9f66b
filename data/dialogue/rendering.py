"""Samples -> token ids, as the model will see them at inference."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from jinja2 import TemplateError

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.template import ChatTemplate, Message, message


@dataclass(frozen=True)
class Rendered:
    prompt: list[int]
    target: list[int]
    cuts: tuple[str, ...] = ()
    """The reasons for which it lost context."""


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    max_length: int
    max_context_turns: int | None = None

    def render(self, samples: Sequence[Item]) -> list[Rendered | None]:
        """Each sample's ids, or None where its system text and target leave no room for any context."""
        contexts = [_as_lines(sample) for sample in samples]
        kept = [_last(lines, self.max_context_turns) for lines in contexts]
        prompts = self.template.encoder.encode([self._prompt(*pair) for pair in zip(samples, kept, strict=True)])
        targets = self.template.encoder.encode([self.template.target(s.continuation, bool(s.prefix)) for s in samples])

        rendered: list[Rendered | None] = []
        for sample, context, lines, prompt, target in zip(samples, contexts, kept, prompts, targets, strict=True):
            cuts: tuple[str, ...] = ("max_context_turns",) if len(lines) < len(context) else ()
            if len(prompt) + len(target) > self.max_length:
                prompt, cuts = self._shortened(sample, lines, self.max_length - len(target)), (*cuts, "max_length")
            rendered.append(Rendered(prompt, target, cuts) if prompt else None)
        return rendered

    def _shortened(self, sample: Item, lines: list[Message], room: int) -> list[int]:
        """The prompt without its oldest turns. If the last turn alone is too long, without the start of that."""

        def longest_that_fits(most: int, context_of: Callable[[int], list[Message]]) -> list[int]:
            def prompt(size: int) -> list[int]:
                return self.template.encoder.encode([self._prompt(sample, context_of(size))])[0]

            size = bisect_left(range(1, most + 1), True, key=lambda size: len(prompt(size)) > room)
            return prompt(size) if size else []

        if not lines:
            return []
        last = lines[-1]["content"]
        return longest_that_fits(len(lines) - 1, lambda turns: lines[-turns:]) or longest_that_fits(
            len(last) - 1, lambda characters: [message("user", last[-characters:])]
        )

    def _prompt(self, sample: Item, lines: list[Message]) -> str:
        system = "\n\n".join(filter(None, [sample.person.task, sample.person.profile]))
        messages = [
            message(role, "\n".join(line["content"] for line in run if line["content"]))
            for role, run in groupby(lines, key=lambda line: line["role"])
        ]
        try:
            return self.template.prompt(system, messages, sample.prefix)
        except TemplateError as error:
            raise UserError(f"{sample.place}: the chat template refuses it: {first_line(error)}") from error


def _as_lines(sample: Item) -> list[Message]:
    """A message for each turn. Blank turns are left out, but for the last, because a prompt ends on a user turn."""
    turns = [turn for turn in sample.context[:-1] if turn.text.strip()] + list(sample.context[-1:])
    named = len({turn.speaker.casefold() for turn in turns if not turn.by_target}) > 1
    return [
        message("assistant", turn.text)
        if turn.by_target
        else message("user", f"{turn.speaker}: {turn.text}" if named and turn.speaker else turn.text)
        for turn in turns
    ]


def _last(lines: list[Message], count: int | None) -> list[Message]:
    return lines if count is None else lines[max(0, len(lines) - count) :]
