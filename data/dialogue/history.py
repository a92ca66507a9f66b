"""A person's earlier answers, for prompts that show them."""

from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.data.dialogue.formats.times import seconds
from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.split import Numbers, digest

_RATING_CHARS = 3
_MOST_REPEATS = 100  # of a sample's own answer that are looked past, so that a file of equal answers stays quick


class Timelines:
    """Each person's items in order of time. Those without a timestamp form a line of their own, in file order,
    because nothing says whether they came before the others."""

    def __init__(self) -> None:
        self.lines, self.times = array("q"), array("d")

    def add(self, item: Item) -> None:
        time = seconds(item.timestamp) if item.timestamp else 0.0
        if time is None:
            raise UserError(
                f'{item.place}: the timestamp "{item.timestamp[:40]}" cannot be put in order. '
                "Write it as 2024-01-31T12:00:00, or as a number."
            )
        self.lines.append(digest(f"{bool(item.timestamp)} {item.person.identity}"))
        self.times.append(time)


class History:
    """Answers from the `shown` items only, which for training prompts are the training items."""

    def __init__(
        self, timelines: Timelines, conversations: Numbers, shown: Numbers, answer_of: Callable[[int], str], most: int
    ) -> None:
        lines = np.asarray(timelines.lines)[shown]
        order = np.lexsort((np.asarray(timelines.times)[shown], lines))
        self.items, lines = shown[order], lines[order]
        self.places = np.empty(len(conversations), np.int64)
        self.places[self.items] = np.arange(len(shown))
        self.line_starts = lines.searchsorted(lines)
        self.line_stops = lines.searchsorted(lines, side="right")
        self.conversations = conversations[self.items]
        keys = self.line_starts * len(conversations) + self.conversations
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        self.conversation_starts = firsts[groups]
        # Where each stretch of one conversation's items starts, so that a long one is passed in a single step.
        self.run_starts = np.maximum.accumulate(np.where(np.diff(keys, prepend=-1), np.arange(len(keys)), 0))
        self.answer_of, self.most = lru_cache(maxsize=4096)(answer_of), most

    def before(self, index: int, own_answer: str, derived: bool) -> tuple[str, ...]:
        """The answers before item `index`. A derived sample has no time, so its conversation's start counts."""
        place = self.places[index]
        stop = self.conversation_starts[place] if derived else place
        answers = self._latest_first(self.line_starts[place], stop, self.conversations[place])
        # A bare rating stays, since a history that never held the right one would give it away.
        allowed = (
            answer
            for answer in islice(answers, self.most + _MOST_REPEATS)
            if answer != own_answer or len(answer) <= _RATING_CHARS
        )
        return tuple(islice(allowed, self.most))[::-1]

    def latest(self, index: int) -> tuple[str, ...]:
        """The history for a new conversation with the person of item `index`."""
        place = self.places[index]
        return tuple(islice(self._latest_first(self.line_starts[place], self.line_stops[place], -1), self.most))[::-1]

    def _latest_first(self, start: int, stop: int, left_out: int) -> Iterator[str]:
        while stop > start:
            stop -= 1
            if self.conversations[stop] == left_out:
                stop = self.run_starts[stop]
            elif answer := self.answer_of(int(self.items[stop])):
                yield answer
