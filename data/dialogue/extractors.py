"""Items -> samples."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.split import Numbers, running_digests
from shardtune.data.dialogue.spool import Spool


class Extracted(NamedTuple):
    sample: Item
    origin: int
    """The index of its item."""
    derived: bool = False


def continuations(items: Spool[Item], indices: Numbers, dropped: Counter[str]) -> Iterator[Extracted]:
    """Each item's own sample, in file order. What is left out is counted in `dropped`."""
    for index in map(int, indices):
        yield from _own_sample(items[index], index, dropped)


def expanded(
    items: Spool[Item], indices: Numbers, conversations: Numbers, dropped: Counter[str]
) -> Iterator[Extracted]:
    """Each item's own sample, after the samples that its context holds."""
    members = indices[np.argsort(conversations[indices], kind="stable")]
    numbers = conversations[members]
    seen_in: dict[int, set[int]] = {}
    for index in map(int, indices):
        item, number = items[index], int(conversations[index])
        together = members[numbers.searchsorted(number) : numbers.searchsorted(number, side="right")]
        if number not in seen_in:
            # An item's own sample always stays, so a derived one gives way to it wherever the item stands.
            seen_in[number] = {_digests(items[other])[-1] for other in together} if len(together) > 1 else set()
        seen = seen_in.pop(number) if index == together[-1] else seen_in[number]

        digests = _digests(item)
        for end in earlier_replies(item):
            if digests[end] in seen:
                dropped["duplicate"] += 1
                continue
            seen.add(digests[end])
            yield Extracted(item.until(end), index, True)
        yield from _own_sample(item, index, dropped)


def earlier_replies(item: Item) -> list[int]:
    """Where in the context the target says something to be learnt, directly after another speaker."""
    turns = item.context if item.weight else ()
    return [
        index
        for index, turn in enumerate(turns)
        if index and turn.role == "assistant" != turns[index - 1].role and turn.trained and not turn.is_blank
    ]


def _own_sample(item: Item, index: int, dropped: Counter[str]) -> Iterator[Extracted]:
    if item.reply.is_blank:
        dropped["empty_continuation"] += 1
    elif not (item.weight and item.reply.trained):
        dropped["weight_0"] += 1
    elif item.context and item.context[-1].role == "assistant":
        dropped["context_ends_with_target"] += 1
    else:
        yield Extracted(item, index)


def _digests(item: Item) -> list[int]:
    """For each turn, the continuation last, what identifies the sample that ends with it."""
    turns = (*item.context, item.reply._replace(text=item.prefix + item.reply.text))
    lines = (f"{turn.role}\n{turn.speaker.casefold() * (turn.role == 'user')}\n{turn.words}" for turn in turns)
    return list(running_digests(repr(item.person), lines))
