"""Any number of shards as one run of tokens."""

import mmap
import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import RunError
from shardtune.data.tokens.shards import Ids, Shard

_MAPPED_AT_ONCE = 128
"""Each mapping holds a file descriptor, and some systems give a process only 1,024."""


class Stream:
    """Shards are mapped when first read, so opening costs nothing for each token."""

    def __init__(self, shards: Sequence[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = [shard for shard in shards if shard.tokens]
        self._edges = np.cumsum([0, *(shard.tokens for shard in self.shards)], dtype=np.int64)
        self.start, self.stop = start, int(self._edges[-1]) if stop is None else stop
        self._mapped = lru_cache(_MAPPED_AT_ONCE)(_map)

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Stream":
        return Stream(self.shards, self.start + start, min(self.start + stop, self.stop))

    def shard_at(self, position: int) -> Shard:
        return self.shards[int(self._edges.searchsorted(self.start + position, "right")) - 1]

    def rows(self, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """The `length` tokens from each of `starts`, across the ends of shards. Past the stream's end they are 0."""
        rows = np.zeros((len(starts), length), np.int64)
        order = starts.argsort()  # so that each shard is looked at once
        places = starts[order] + self.start
        indices = self._edges.searchsorted(places, "right") - 1
        offsets, counts = places - self._edges[indices], np.minimum(length, self.stop - places)
        current, ids = -1, np.zeros(0, np.int64)
        for row, index, offset, count in np.stack([order, indices, offsets, counts], 1).tolist():
            filled = 0
            while filled < count:
                if index != current:
                    current, ids = index, self._ids(self.shards[index])
                piece = ids[offset : offset + count - filled]
                rows[row, filled : filled + len(piece)] = piece
                filled, index, offset = filled + len(piece), index + 1, 0
        return rows

    def _ids(self, shard: Shard) -> Ids:
        try:
            # Touching a mapped page of a file that has shrunk would kill the process without a word.
            if os.stat(shard.path).st_size != shard.bytes:  # noqa: PTH116 (twice as fast)
                raise RunError(f"{shard.path} was changed during the run. Put it back as it was, and resume.")
            return self._mapped(shard)
        except OSError as error:
            raise RunError(f"Cannot read {shard.path} any more: {error.strerror}. Put it back, and resume.") from error


def _map(shard: Shard) -> Ids:
    with shard.path.open("rb", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # else each window of a cold shard reads far ahead
    return np.frombuffer(mapping, shard.dtype, shard.tokens, shard.offset)
