"""Any number of shards as one run of tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardtune.data.storage.rows import Array, Rows
from shardtune.data.storage.stored_array import StoredArray

_MAPPED_AT_ONCE = min(os.sysconf("SC_OPEN_MAX") // 4, 16_384)
"""Each mapping holds a file descriptor, and some systems give a process only 1,024."""


@dataclass(frozen=True)
class Stream:
    """A stretch of `tokens`. Shards are mapped when first read, so opening costs nothing for each token."""

    tokens: Rows
    start: int
    stop: int

    @classmethod
    def of(cls, shards: Sequence[StoredArray]) -> Self:
        tokens = Rows(shards, _MAPPED_AT_ONCE)
        return cls(tokens, 0, len(tokens))

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def shards(self) -> list[StoredArray]:
        return self.tokens.parts

    def first(self, count: int) -> "Stream":
        """The first `count` tokens, without the shards that they do not reach, lest they be loaded into memory."""
        stop = min(self.start + count, self.stop)
        reached = self.shards[: self.tokens.starts.searchsorted(stop)]
        return Stream(self.tokens if reached == self.shards else Rows(reached, _MAPPED_AT_ONCE), self.start, stop)

    def shard_at(self, position: int) -> StoredArray:
        return self.shards[self.tokens.starts.searchsorted(self.start + position, "right") - 1]

    def rows(self, starts: NDArray[np.int64], length: int) -> Array:
        """The `length` tokens from each of `starts`, which ascend. Past the stream's end they are padding."""
        places, held = self.start + starts, self.tokens.held
        if held is not None and not isinstance(held, np.ndarray):  # on a GPU
            return self.tokens.take((places[:, None] + np.arange(length)).clip(max=self.stop - 1), np.int64)
        # Copying a window at a time is several times faster than indexing each token.
        rows = np.zeros((len(places), length), self.tokens.dtype)
        edges = self.tokens.starts if held is None else np.array([0, len(held)])
        indices = edges.searchsorted(places, "right") - 1
        plan = np.stack([indices, places - edges[indices], np.minimum(length, self.stop - places)], 1).tolist()
        # With more shards than can stay mapped, shuffled windows would each map a file anew.
        is_scattered = (
            held is None and len(self.shards) > _MAPPED_AT_ONCE and len(set(indices.tolist())) > len(rows) / 4
        )
        current, ids = -1, rows
        for row, (index, offset, count) in zip(rows, plan, strict=True):
            filled = 0
            while filled < count:  # a window may run on into the next shards
                if is_scattered:
                    piece = self.shards[index].read(offset, count - filled)
                else:
                    if index != current:
                        current, ids = index, self.tokens.part(index) if held is None else held
                    piece = ids[offset : offset + count - filled]
                row[filled : filled + len(piece)] = piece
                filled, index, offset = filled + len(piece), index + 1, 0
        return rows
