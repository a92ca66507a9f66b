"""Which items belong together, and which of those groups are held out for validation."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardtune.data.dialogue.items import Item
from shardtune.data.order import shuffled


def running_digests(start: str, texts: Iterable[str]) -> Iterator[bytes]:
    """A digest of the first text, of the first two, and so on: all prefixes are compared in linear time."""
    digest = hashlib.blake2b(start.encode(), digest_size=16).digest()
    for text in texts:
        digest = hashlib.blake2b(digest + text.encode(), digest_size=16).digest()
        yield digest


def number_conversations(items: Sequence[Item]) -> list[int]:
    """Each item's conversation, numbered from 0 in order of appearance.

    Items are one conversation when they share an id, or when one's whole dialogue, of two turns or more, opens the
    other's under the same person.
    """
    parent = list(range(len(items)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    by_id: dict[str, int] = {}
    by_dialogue: dict[bytes, int] = {}
    for index, item in enumerate(items):
        if item.conversation_id is not None:
            parent[index] = by_id.setdefault(item.conversation_id, index)
        if item.context:
            by_dialogue.setdefault(_openings(item)[-1], index)
    for index, item in enumerate(items):
        for opening in by_dialogue.keys() & _openings(item):
            parent[root(index)] = root(by_dialogue[opening])

    numbers: dict[int, int] = {}
    return [numbers.setdefault(root(index), len(numbers)) for index in range(len(items))]


def hold_out(conversations: int, ratio: float, seed: int) -> NDArray[np.bool_]:
    """Whether each conversation is for validation. Each side gets at least one, if there are two."""
    count = min(max(1, round(conversations * ratio)), conversations - 1) if ratio else 0
    return shuffled(np.arange(conversations), conversations, seed, "split") < count


def _openings(item: Item) -> list[bytes]:
    texts = [*(turn.text for turn in item.context), item.prefix + item.continuation]
    return list(running_digests(item.person.key, (text.strip() for text in texts)))
