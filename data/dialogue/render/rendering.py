"""Samples -> token ids, as the model will see them at inference, and short enough for it."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.items import Item, Turn
from shardtune.data.dialogue.render.bound_template import ARGUMENT, CALL, QUESTION, TEMPLATE_FAULTS
from shardtune.data.dialogue.render.encoding import CUT, NO_IDS, RunningEncoder
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.prompts import Prompt, Prompter
from shardtune.data.dialogue.render.replies import Written
from shardtune.data.dialogue.render.search import common_chars, last_true
from shardtune.data.dialogue.render.splicing import DivergedError, Splicers
from shardtune.data.dialogue.render.stripping import Stripper
from shardtune.data.dialogue.render.tags import turn_as_text
from shardtune.data.dialogue.render.template import ChatTemplate, Need
from shardtune.data.pictures.marks import numbers_in
from shardtune.data.sample import Ids, common_length

_LIKELY_CHARS, _MOST_CHARS = 6, 100
"""Characters per token. Text beyond the first is probably too long, and text beyond the second cannot fit."""
_ALWAYS_TOKENISED = 1 << 17
_FEW_TURNS = 9


class Rendered(NamedTuple):
    """A sample's ids are the first `shared` of the sample before it, and then its `own`."""

    shared: int = 0
    own: Ids = NO_IDS
    prompt_length: int = 0
    """0 where its system text and target leave no space for any context."""
    cuts: tuple[str, ...] = ()
    """The reasons for which it lost something."""
    whole_length: int = 0
    """Its tokens if nothing were cut to fit."""
    is_estimated: bool = False
    fault: str = ""
    """Why the template does not take it."""
    needs: tuple[Need, ...] = ()


class Renderer:
    def __init__(self, template: ChatTemplate, prompting: Prompting, reply_tokens: int = 0) -> None:
        """With `reply_tokens`, a sample is its prompt alone, and leaves space for so many."""
        self.reply_tokens = reply_tokens
        self.max_prompt_length = prompting.max_prompt_length or prompting.max_length
        self.encoder, self.max_length = template.encoder, prompting.max_length
        self.prompter = Prompter(template, prompting)
        self.most_chars = max(_MOST_CHARS * self.max_length, _ALWAYS_TOKENISED)
        self.stripped: Callable[[Item], Item] = Stripper(template) if prompting.strip_template else lambda item: item
        """An item as it was before the template was applied to its text, if it has been."""

    def render(self, samples: Callable[[], Iterable[Item]]) -> list[Rendered]:
        """The samples of one conversation, the shortest first; a pair gives both sides. They may be asked for twice."""
        try:
            splicers = Splicers(self.prompter)
            rendered = self._render(samples(), splicers.text_of)
            splicers.check()
        except (DivergedError, *TEMPLATE_FAULTS):
            return self._render(samples(), self.prompter.text, faults=TEMPLATE_FAULTS)
        return rendered

    def _render(
        self, samples: Iterable[Item], text_of: Callable[[Prompt], str], faults: tuple[type[Exception], ...] = ()
    ) -> list[Rendered]:
        running, before = RunningEncoder(self.encoder, self.most_chars), NO_IDS
        results: list[Rendered] = []
        ends: list[tuple[Prompt, Turn]] = []  # the samples between the first and the last have no other turns
        for sample in samples:
            try:
                prompt, needs = self.prompter.to_train(sample)
                sides = self._whole_or_cut(sample, prompt, text_of(prompt), running)
                ends[1:] = [(prompt, sample.rival if sample.rival and sample.rival.calls else sample.reply)]
            except UserError as error:  # of a picture
                sides, needs = [Rendered(fault=f"{sample.place}: {error}") for _ in sample.sides()], ()
            except faults as error:
                fault = f"{sample.place}: the template refuses it: {first_line(error)}"
                sides, needs = [Rendered(fault=fault) for _ in sample.sides()], ()
            for side in sides:
                shared, before = common_length(before, side.own), side.own
                results.append(side._replace(shared=shared, own=side.own[shared:].copy(), needs=needs))
        if any(self.prompter.needs_fitting(*end) for end in ends):
            return [rendered._replace(needs=(*rendered.needs, "fitting")) for rendered in results]
        return results

    def _whole_or_cut(self, sample: Item, prompt: Prompt, text: str, running: RunningEncoder) -> list[Rendered]:
        """One for each side. Both of a pair leave space for the longer, so that they lose the same context."""
        targets = [
            Written("") if self.reply_tokens else self.prompter.target(prompt, text, side) for side in sample.sides()
        ]
        text = self.prompter.with_prefix(prompt, text, sample.prefix)
        ids, cuts = running.encode(text), prompt.cuts
        length, is_estimated = self._length(text) if ids is None else len(ids), ids is None
        if any(len(target.text) > self.most_chars for target in targets):
            length += max(self._length(target.text) for target in targets)
            return [Rendered(whole_length=length, is_estimated=True) for _ in targets]
        replies = [self.encoder.encode(target.text) for target in targets]
        length += (longest := max(self.reply_tokens, *map(len, replies)))
        budget = min(self.max_length - longest, self.max_prompt_length)
        if ids is None or len(ids) > budget:
            ids, cuts = self.fitted(prompt, budget, sample.prefix)
        if len(ids):
            return [
                Rendered(0, np.concatenate([ids, reply]), len(ids), cuts + target.cuts, length, is_estimated)
                for target, reply in zip(targets, replies, strict=True)
            ]
        sides = [Rendered() for _ in targets]
        if (
            prompt.instructions
            and (flat := _without_last_call(prompt)) != prompt
            and _pictures(flat) == _pictures(prompt)
        ):
            sides = self._whole_or_cut(sample, flat, self.prompter.text(flat), running)
            sides = [side._replace(cuts=tuple(dict.fromkeys(("max_length", *side.cuts)))) for side in sides]
        return [side._replace(whole_length=length, is_estimated=is_estimated) for side in sides]

    def fitted(self, prompt: Prompt, budget: int, prefix: str = "") -> tuple[Ids, tuple[str, ...]]:
        """The ids of as much of `prompt` as fits in `budget` tokens, if any does, and the reasons for its losses.

        The oldest turns go first, then the oldest history, then the start of the last turn, or of the last results,
        and last of all the end of a trace's instructions. A prompt that would lose a picture does not fit, as its reply
        may be about that.
        """
        budget = min(budget, self.max_prompt_length)
        turns, history, shortest, shown = prompt.turns, prompt.person.history, prompt.last(1), _pictures(prompt)
        ending = [turn for turn in shortest.turns if turn.role == "tool"] or shortest.turns[-1:]

        def longest(most: int, guess: int, shortened: Callable[[int], Prompt]) -> tuple[int, Ids]:
            ids = cache(
                lambda size: self._ids(short, prefix) if _pictures(short := shortened(size)) == shown else NO_IDS
            )
            size = last_true(lambda size: len(ids(size)) <= budget, most, guess) if budget > 0 else 0
            return size, ids(size) if size else NO_IDS

        def with_history(count: int) -> Prompt:
            return shortest._replace(person=prompt.person._replace(history=history[len(history) - count :]))

        def with_characters(count: int) -> Prompt:
            cut = [turn._replace(text=turn.text[-count:]) for turn in ending]
            return with_history(0)._replace(turns=shortest.turns[: -len(cut)] + cut)

        def with_openings(count: int) -> Prompt:
            short = with_characters(count)
            for at in (at for at in short.instructions if at < len(short.turns) - 1):
                short.turns[at] = short.turns[at]._replace(text=short.turns[at].text[:count])
            return short

        kept, ids = longest(len(turns) or 1, self._turns_that_fit(prompt, budget), prompt.last)
        if kept >= max(len(turns), 1):
            return ids, prompt.cuts
        if not kept:
            kept, ids = longest(len(history), 1, lambda size: with_history(size - 1))
        if not kept:
            kept, ids = longest(max((len(turn.text) for turn in ending), default=1) - 1, budget, with_characters)
        if not kept and prompt.instructions:
            kept, ids = longest(max(len(turn.text) for turn in shortest.turns), budget, with_openings)
        return ids, (*prompt.cuts, "max_length")

    def after_call(self, prompt: Prompt, results: Sequence[Turn]) -> Ids:
        """What the template writes from the token that ends a reply's calls up to the model's next turn.

        A marked call stands in for the model's own, which may hold anything.
        """
        [marked], asked = CALL.calls, prompt._replace(turns=[QUESTION], named=False, instructions=())
        call = CALL._replace(calls=(marked._replace(name=results[0].speaker),))
        answered = [result._replace(call_id=f"call_{number}") for number, result in enumerate(results)]
        writer = self.prompter.writer(asked, self.prompter.text(asked))
        text = self.prompter.text(asked._replace(turns=[QUESTION, call, *answered])).partition(ARGUMENT)[2]
        stop = writer.call_stop if writer.bound.call_shape else writer.stop
        _, is_there, after = text.partition(stop)
        if not is_there:  # the template ends only a conversation's last reply in that token
            after = text[common_chars(writer.target(call).text.partition(ARGUMENT)[2].removesuffix(stop), text) :]
        return self.encoder.encode(CUT + after)

    def _turns_that_fit(self, prompt: Prompt, budget: int) -> int:
        """A close guess, from the tokens of each turn's text and those that two short prompts add to them."""
        latest = [turn.text for turn in reversed(prompt.turns[-max(budget, 1) :])]
        del latest[bisect_right(list(accumulate(len(text) + 8 for text in latest)), _LIKELY_CHARS * budget) :]
        if len(latest) <= _FEW_TURNS:
            return len(latest)
        costs = list(accumulate(map(len, self.encoder.encode_each(latest))))
        one, few = (len(self._ids(prompt.last(size))) - costs[size - 1] for size in (1, _FEW_TURNS))
        per_turn = (few - one) / (_FEW_TURNS - 1)
        return bisect_right(range(len(costs)), budget, key=lambda index: costs[index] + one + int(per_turn * index))

    def _ids(self, prompt: Prompt, prefix: str = "") -> Ids:
        """A text that cannot fit gets a stand-in that does not fit either."""
        text = self.prompter.with_prefix(prompt, self.prompter.text(prompt), prefix)
        may_fit = len(text) <= _MOST_CHARS * self.max_length
        return self.encoder.encode(text) if may_fit else np.zeros(self.max_length + 1, np.int32)

    def _length(self, text: str) -> int:
        """In tokens. A text that is too long to tokenise is judged by its middle."""
        if len(text) <= self.most_chars:
            return len(self.encoder.encode(text))
        middle = text[len(text) // 2 :][:4096]
        return max(self.max_length + 1, len(self.encoder.encode(middle)) * len(text) // len(middle))


def _pictures(prompt: Prompt) -> int:
    return sum(len(numbers_in(turn.text)) for turn in prompt.turns)


def _without_last_call(trace: Prompt) -> Prompt:
    """For a trace whose last call is too long: its instructions and its last turn."""
    *earlier, last = trace.turns
    kept = [earlier[at] for at in trace.instructions if at < len(earlier)]
    return trace._replace(turns=[*kept, turn_as_text(last)], instructions=tuple(range(len(kept))))
