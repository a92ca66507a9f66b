"""Verifies each block of some shards once, when a row in it is first read."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from shardtune.data.storage.block_checksums import CheckedArray
from shardtune.data.storage.checksums import checksum_number
from shardtune.data.storage.stored_array import StoredArray

Numbers = NDArray[np.int64]
ReaderOf = Callable[[int], Callable[[slice], bytes | memoryview]]
"""A part's index -> what gives a span of the bytes of its values."""


class Verifier:
    """Rows and blocks are numbered through all parts. It needs no lock: at worst two threads verify one block."""

    def __init__(self, parts: Sequence[StoredArray], starts: Numbers) -> None:
        self.starts = starts
        self._checked = {index: part for index, part in enumerate(parts) if isinstance(part, CheckedArray)}
        self.unverified = set(self._checked)
        """The parts that have blocks yet to be verified."""
        self._row_bytes = np.array([part.nbytes // max(part.shape[0], 1) for part in parts])
        self._block_bytes = np.array([max(part.nbytes, 1) for part in parts])
        for index, part in self._checked.items():
            self._block_bytes[index] = part.block_bytes
        counts = -(-np.diff(starts) * self._row_bytes // self._block_bytes)
        self._first_blocks = np.concatenate([[0], counts.cumsum()])
        self._is_due = bytearray(np.repeat([index in self._checked for index in range(len(parts))], counts).data)

    def verify(self, firsts: Numbers, lasts: Numbers, reader_of: ReaderOf) -> None:
        """The runs of rows from each of `firsts` to each of `lasts`."""
        lowest, highest = self._block_of(firsts, at_end=False), self._block_of(lasts, at_end=True)
        blocks = np.minimum(lowest[:, None] + np.arange((highest - lowest).max(initial=0) + 1), highest[:, None])
        due = blocks[np.frombuffer(self._is_due, bool)[blocks]]
        if len(due):
            self._verify_blocks(np.unique(due), reader_of)

    def _block_of(self, rows: Numbers, at_end: bool) -> Numbers:
        index = self.starts.searchsorted(rows, "right") - 1
        byte = (rows - self.starts[index] + at_end) * self._row_bytes[index] - at_end
        return np.asarray(self._first_blocks[index] + byte // self._block_bytes[index])

    def _verify_blocks(self, blocks: Numbers, reader_of: ReaderOf) -> None:
        indices = self._first_blocks.searchsorted(blocks, "right") - 1
        file = None
        for index, group in groupby(zip(indices.tolist(), blocks.tolist(), strict=True), itemgetter(0)):
            part, read = self._checked[index], reader_of(index)
            if part.checksums is not file:
                file, expected = part.checksums, part.checksums.numbers()
            size, first, end = part.block_bytes, self._first_blocks.item(index), self._first_blocks.item(index + 1)
            for _, block in group:
                start = (own := block - first) * size
                if checksum_number(read(slice(start, start + size))) != expected.item(part.first_checksum + own):
                    raise part.damage(own)
                self._is_due[block] = False
            if self._is_due.find(True, first, end) < 0:
                self.unverified.discard(index)
