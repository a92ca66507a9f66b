"""Any number of shards as one run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardtune.data.rows import Array, Rows, StoredArray

_MAPPED_AT_ONCE = 128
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
        """It lets go of the shards that it does not reach, lest they be loaded into memory."""
        stop = min(self.start + count, self.stop)
        reached = self.shards[: self.tokens.starts.searchsorted(stop)]
        return Stream(self.tokens if reached == self.shards else Rows(reached, _MAPPED_AT_ONCE), self.start, stop)

    def shard_at(self, position: int) -> StoredArray:
        return self.shards[self.tokens.starts.searchsorted(self.start + position, "right") - 1]

    def rows(self, starts: NDArray[np.int64], length: int) -> Array:
        """The `length` tokens from each of `starts`, which ascend. The stream's last token stands in for any beyond."""
        places = (self.start + starts)[:, None] + np.arange(length)
        places[-1:] = places[-1:].clip(max=self.stop - 1)
        return self.tokens.take(places, np.int64)
