"""Which items belong together, and which are trained on, validated on or left out."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import IO

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.data import DataSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import HELD_OUT
from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.tokenised import arrays_of, turns_of
from shardtune.data.io.files import has_splits, named, names_splits, split_in
from shardtune.data.order import shuffled
from shardtune.data.pictures.marks import numbers_in

Numbers = NDArray[np.int64]

MARKS = ("", "train", "val", "test")
"""What a record's `split` field may say."""

_OPENINGS_AT_ONCE = 1 << 18
_MOST_BY_PICTURES = 64
"""More items than this show a logo or a map, say, and could not be shuffled or held out in their share."""


def digest(text: str) -> int:
    return next(running_digests("", [text]))


def running_digests(start: str, texts: Iterable[str]) -> Iterator[int]:
    """A digest of the first text, of the first two, and so on: all prefixes are compared in linear time."""
    state = hashlib.blake2b(start.encode(errors="surrogatepass") + b"\xff", digest_size=8)
    for text in texts:
        state.update(text.encode(errors="surrogatepass") + b"\xff")  # a byte that UTF-8 never holds
        yield int.from_bytes(state.digest(), signed=True)


def exchanges(item: Item, conversation: int) -> list[int]:
    """For each turn, the reply last, a digest of it and the turn before."""
    return [digest(repr((conversation, texts))) for texts in pairwise(["", *_texts(item)])]


def _texts(item: Item) -> list[str]:
    """Ids count as two turns at least, so that equal samples are one conversation."""
    if item.tokenised:
        ids, _ = arrays_of(item.tokenised[0])
        return ["", *(ids[turn].tobytes().hex() for turn in turns_of(item.tokenised[0]))]
    return [*(turn.words for turn in item.context), item.prefix + item.reply.words]


class Conversations:
    """Items are one conversation when they share an id, or when one's whole dialogue, of two turns or more, opens
    the other's under the same person. Pairs with no id have their prompt for one. Items with no id are also one
    conversation when they show the same picture."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.openings = scratch
        """Pairs of an item and the digest of one of its openings. There is one for each turn, so they stay on disk."""
        self.ids, self.dialogues = array("q"), array("q")  # 0 for none
        self.showing = array("q")
        """Pairs of an item and a picture. A negative number stands for all the pictures of an item with several."""

    def add(self, item: Item, source: int = 0) -> None:
        """Each `source` has ids of its own."""
        digests = list(running_digests(item.person.key, texts := _texts(item)))
        index, openings = len(self.ids), digests[1:]
        self.openings.write(array("q", [number for opening in openings for number in (index, opening)]))
        self.dialogues.append(openings[-1] if openings else 0)
        of_prompt = digests[-2] if item.rival and (item.context or len(digests) > 2) else 0
        self.ids.append(digest(f"{source} {item.conversation_id}") if item.conversation_id else of_prompt)
        if not item.conversation_id and (pictures := sorted(set(numbers_in("".join(texts))))):
            whole = [-abs(digest(repr(pictures)))] if len(pictures) > 1 else []
            self.showing.extend(number for key in (*whole, *pictures) for number in (index, key))

    def numbers(self) -> Numbers:
        """Each item's conversation, numbered from 0 in order of appearance."""
        parent = array("q", range(len(self.ids)))

        def root(index: int) -> int:
            while parent[index] != index:
                parent[index] = parent[parent[index]]
                index = parent[index]
            return index

        for left, right in self._links():
            first, second = sorted((root(left), root(right)))
            parent[second] = first
        sizes = np.bincount(np.fromiter(map(root, range(len(parent) if self.showing else 0)), np.int64))
        for group in self._by_picture():
            first, *others = roots = sorted(set(map(root, group)))
            if (size := sizes[roots].sum()) <= _MOST_BY_PICTURES:
                sizes[first] = size
                for other in others:
                    parent[other] = first
        return np.unique(np.fromiter(map(root, range(len(parent))), np.int64), return_inverse=True)[1]

    def _by_picture(self) -> Iterator[list[int]]:
        """Those with all their pictures in common come first, as a chain of single ones may reach the limit."""
        items, keys = np.asarray(self.showing).reshape(-1, 2).T
        order = np.argsort(keys, kind="stable")
        _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True):
            yield items[order[start : start + count]].tolist()

    def _links(self) -> Iterator[tuple[int, int]]:
        ids = np.asarray(self.ids)
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        yield from ((int(index), int(firsts[groups[index]])) for index in np.flatnonzero(ids))

        dialogues, firsts = np.unique(np.asarray(self.dialogues), return_index=True)
        self.openings.seek(0)
        while block := self.openings.read(16 * _OPENINGS_AT_ONCE):
            items, openings = np.frombuffer(block, np.int64).reshape(-1, 2).T
            found = dialogues.searchsorted(openings) % len(dialogues)
            linked = (dialogues[found] == openings) & (firsts[found] != items)
            yield from zip(items[linked].tolist(), firsts[found[linked]].tolist(), strict=True)


def marks_of_data(found: set[str], settings: DataSettings) -> tuple[set[str], set[str]]:
    """Of the marks `found` in --data, those to train on and those to validate on. No mark is as good as train."""
    split, val = settings.split, set[str]()
    if split == HELD_OUT or (split == "train" and found == {"val"}):  # on its own, val is just a name
        split = next((mark for mark in ("val", "test") if mark in found), "train")
    train = found if split == "all" else _asked_for(found, split, "--split", settings)
    if not settings.val_data and settings.val_split and names_splits(settings.val_split):
        if split != "all" and train & _named(settings.val_split):
            raise UserError(f"--val_split {settings.val_split} is also trained on. Name another, or use --val_ratio.")
        val = set() if has_splits(settings.data) else _asked_for(found, settings.val_split, "--val_split", settings)
    elif not settings.val_data and settings.val_ratio and settings.val_split != "none":
        val = (found - train) & {"val"}
    return train - val, val


def marks_of_val_data(found: set[str], settings: DataSettings) -> set[str]:
    """Of the marks `found` in the validation files, those to validate on."""
    if settings.val_split == "any":
        return found
    return found & _named(settings.val_split if settings.val_split not in (None, "none") else "val") or found


def _asked_for(found: set[str], choice: str, flag: str, settings: DataSettings) -> set[str]:
    """All that are `found`, where it is the files' names that have the split."""
    if "train" in (asked := _named(choice)):
        return found & {*asked, ""}
    if found & asked or not names_splits(choice) or has_splits(settings.data):
        return found & asked or found
    known = ", ".join(sorted({mark or "train" for mark in found}))
    raise UserError(f"{flag} {choice}: {named(settings.data)} has no split {choice}, only {known}.")


def _named(choice: str | None) -> set[str]:
    return {split_in(name) or "train" for name in (choice or "").split("+")}


def hold_out(conversations: int, ratio: float, seed: int) -> NDArray[np.bool_]:
    """Whether each conversation is for validation. Each side gets at least one, if there are two."""
    count = min(max(1, round(conversations * ratio)), conversations - 1) if ratio else 0
    return shuffled(np.arange(conversations), conversations, seed, "split") < count
