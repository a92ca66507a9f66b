"""An epoch's order: the shards in a fresh order, and their rows mixed within a window that moves over them.

With a window of w, each shard's rows are dealt at random into w pieces. Stretch t of the epoch is one piece from each
of the shards t to t + w - 1, shuffled together; the first and last stretches also take the pieces that would fall
outside. So any position can be found from seed and epoch alone, by looking at w shards.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from shardtune.data.features.selection import MIX, PIECES, SHARD_ORDER, Indices, Selection
from shardtune.data.order import permutation


class EpochOrder:
    def __init__(
        self, selection: Selection, window: int | None, seed: int, epoch: int, read_ahead: Callable[[int], None]
    ) -> None:
        """Without a window, rows keep their order. `read_ahead` is told of each shard a stretch before it is needed."""
        self.selection, self.is_shuffled, self.key = selection, window is not None, (seed, epoch)
        self.epoch, self.read_ahead = epoch, read_ahead
        sizes = selection.sizes(epoch)
        shards = np.flatnonzero(sizes)
        self.shards = shards[permutation(len(shards), SHARD_ORDER, *self.key)] if window else shards
        self.window = min(window or 1, len(shards))

        pieces = np.arange(self.window)
        self.cuts = sizes[self.shards, None] * np.arange(self.window + 1) // self.window
        self.stretch_of = (np.arange(len(shards))[:, None] - pieces[::-1]).clip(0, len(shards) - self.window)
        lengths = np.bincount(self.stretch_of.ravel(), np.diff(self.cuts).ravel()).astype(np.int64)
        self.starts = np.concatenate([[0], lengths.cumsum()])
        self.dealt = lru_cache(self.window + 2)(self._deal)
        self.stretch = lru_cache(2)(self._mix)
        self.announced: set[int] = set()

    def __getitem__(self, positions: range) -> Indices:
        first, end = self.starts.searchsorted(positions.start, "right") - 1, self.starts.searchsorted(positions.stop)
        parts = [
            self.stretch(number)[max(positions.start - start, 0) : positions.stop - start]
            for number, start in enumerate(self.starts[first:end].tolist(), int(first))
        ]
        return np.concatenate(parts)

    def _deal(self, place: int) -> Indices:
        shard = int(self.shards[place])
        rows = self.selection.rows(shard, self.epoch)
        return rows[permutation(len(rows), PIECES, *self.key, shard)] if self.window > 1 else rows

    def _mix(self, number: int) -> Indices:
        for shard in self.shards[number : number + self.window + 1].tolist() if self.is_shuffled else ():
            if shard not in self.announced:
                self.announced.add(shard)
                self.read_ahead(shard)
        pieces = [
            self.dealt(place)[self.cuts[place, piece] : self.cuts[place, piece + 1]]
            for place in range(number, number + self.window)
            for piece in np.flatnonzero(self.stretch_of[place] == number)
        ]
        rows = np.concatenate([np.empty(0, np.int64), *pieces])
        return rows[permutation(len(rows), MIX, *self.key, number)] if self.is_shuffled else rows
