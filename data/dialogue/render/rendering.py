"""Samples -> token ids, as the model will see them at inference, and short enough for it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.prompts import Prompt, Prompter
from shardtune.data.dialogue.render.styles import as_chat
from shardtune.data.dialogue.render.template import TEMPLATE_FAULTS, ChatTemplate
from shardtune.data.dialogue.render.tools import turn_as_text

_LIKELY_CHARS, _MOST_CHARS = 6, 100
"""Characters per token. Text beyond the first is probably too long, and text beyond the second is not tokenised."""
_FEW_TURNS = 9


class RefusedError(UserError):
    """A template does not take one of the samples. The message names the first."""


@dataclass(frozen=True)
class Rendered:
    prompt: list[int]
    target: list[int]
    cuts: tuple[str, ...] = ()
    """The reasons for which it lost something."""


class Renderer:
    def __init__(self, template: ChatTemplate, prompting: Prompting) -> None:
        self.template, self.prompter, self.max_length = template, Prompter(template, prompting), prompting.max_length

    def render(self, samples: Sequence[Item]) -> list[Rendered | None]:
        """Each sample's ids, or None where its system text and target leave no room for any context."""
        try:
            return list(self._render(samples))
        except TEMPLATE_FAULTS as error:
            raise RefusedError(f"{samples[0].place}: the template refuses it: {first_line(error)}") from error

    def _render(self, samples: Sequence[Item]) -> Iterator[Rendered | None]:
        prompts = list(map(self.prompter.prompt, samples))
        # A context that is probably too long is not rendered whole. Its last turn shows how its prompt will end.
        drafts = [
            prompt
            if sum(len(turn.text) for turn in prompt.turns) <= _LIKELY_CHARS * self.max_length
            else prompt.last(1)
            for prompt in prompts
        ]
        texts = self.prompter.texts(drafts)
        targets = self._encode(list(map(self._target, samples, texts)))
        for sample, prompt, draft, ids, target in zip(
            samples, prompts, drafts, self._encode(texts), targets, strict=True
        ):
            cuts = prompt.cuts
            if draft is not prompt or len(ids) + len(target) > self.max_length:
                ids, cuts = self.fitted(prompt, self.max_length - len(target))
            if not self.template.trains_reasoning and self.template.with_reasoning_apart(sample.reply).reasoning:
                cuts += ("reasoning",)
            yield Rendered(ids, target, cuts) if ids else None

    def fitted(self, prompt: Prompt, room: int) -> tuple[list[int], tuple[str, ...]]:
        """The ids of as much of `prompt` as fits in `room` tokens, if any does, and the reasons for its losses.

        The oldest turns go first, then the oldest history, then the start of the last turn.
        """
        turns, history, shortest = prompt.turns, prompt.person.history, prompt.last(1)

        def longest(most: int, guess: int, shortened: Callable[[int], Prompt]) -> tuple[int, list[int]]:
            ids = cache(lambda size: self._ids(shortened(size)))
            size = _last_true(lambda size: len(ids(size)) <= room, most, guess) if room > 0 else 0
            return size, ids(size) if size else []

        def with_history(count: int) -> Prompt:
            return shortest._replace(person=prompt.person._replace(history=history[len(history) - count :]))

        def with_characters(count: int) -> Prompt:
            return with_history(0)._replace(turns=[turns[-1]._replace(text=turns[-1].text[-count:])])

        kept, ids = longest(len(turns) or 1, self._turns_that_fit(prompt, room), prompt.last)
        if kept >= max(len(turns), 1):
            return ids, prompt.cuts
        ids = ids or longest(len(history), 1, lambda size: with_history(size - 1))[1]
        ids = ids or longest(len(turns[-1].text) - 1 if turns else 0, room, with_characters)[1]
        return ids, (*prompt.cuts, "max_length")

    def _turns_that_fit(self, prompt: Prompt, room: int) -> int:
        """A close guess, from the tokens of each turn's text and those that two short prompts add to them."""
        latest = [turn.text for turn in reversed(prompt.last(room).turns)]
        del latest[bisect_right(list(accumulate(len(text) + 8 for text in latest)), _LIKELY_CHARS * room) :]
        if len(latest) <= _FEW_TURNS:
            return len(latest)
        costs = list(accumulate(map(len, self._encode(latest))))
        one, few = (len(self._ids(prompt.last(size))) - costs[size - 1] for size in (1, _FEW_TURNS))
        per_turn = (few - one) / (_FEW_TURNS - 1)
        return bisect_right(range(len(costs)), room, key=lambda index: costs[index] + one + int(per_turn * index))

    def _target(self, sample: Item, prompt: str) -> str:
        if self.prompter.style is as_chat:
            return self.template.target(prompt, sample.reply, sample.person.tools, bool(sample.prefix))
        return self.template.target(prompt, turn_as_text(sample.reply), after_prefix=bool(sample.prefix))

    def _ids(self, prompt: Prompt) -> list[int]:
        return self._encode([self.prompter.text(prompt)])[0]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A text that cannot fit gets a stand-in that does not fit either."""
        most = _MOST_CHARS * self.max_length
        encoded = iter(self.template.encoder.encode([text for text in texts if len(text) <= most]))
        return [next(encoded) if len(text) <= most else [0] * (self.max_length + 1) for text in texts]


def _last_true(holds: Callable[[int], bool], most: int, guess: int) -> int:
    """The largest of 1..most for which `holds`, or 0. The nearer the guess, the fewer are tried."""
    if most < 1:
        return 0
    low = high = min(max(guess, 1), most)
    step = 1
    while low and not holds(low):
        low, high, step = max(low - step, 0), low, 2 * step
    while high <= most and holds(high):
        low, high, step = high, min(high + step, most + 1), 2 * step
    return low + bisect_left(range(low + 1, high), True, key=lambda size: not holds(size))
