"""Short runs of values from thousands of files, read with no mapping.

A mapped file must be checked for its size before each use, and mapping one anew costs many reads.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.data.storage.stored_array import StoredArray

OPEN_LIMIT = os.sysconf("SC_OPEN_MAX")
"""The files that this process may hold, open or mapped. Some systems allow only 1,024."""

_MOST_KEPT = max(OPEN_LIMIT // 8, OPEN_LIMIT - 8192)
_kept_by_all: set[int] = set()


class OpenFiles:
    """The first files to be read stay open. None is closed while it lives, so threads may share it."""

    def __init__(self, parts: Sequence[StoredArray]) -> None:
        self._parts = parts
        self._offsets, self._sizes = np.array([(part.offset, part.dtype.itemsize) for part in parts]).T
        self._is_mixed = not parts[0].dtype.isnative or len({part.dtype for part in parts}) > 1
        self._names = [os.fsencode(part.path) for part in parts]
        self._kept: dict[int, int] = {}
        weakref.finalize(self, _close, self._kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parts,)

    def read_into(self, values: NDArray[Any], pieces: NDArray[np.int64]) -> None:
        """Each piece is a flat part's index, an offset in that part, and a start and a stop in `values`."""
        indices, offsets, starts, stops = pieces.T
        sizes = self._sizes[indices]
        room = values.itemsize  # that of the widest part
        plan = [indices, self._offsets[indices] + offsets * sizes, starts * room, (stops - starts) * sizes]
        target, kept = values.data.cast("B"), self._kept
        passing: dict[int, int] = {}
        try:
            for index, position, start, size in np.stack(plan, 1).tolist():
                if (descriptor := kept.get(index) or passing.get(index)) is None:
                    descriptor = self._open(index, passing)
                if os.preadv(descriptor, (target[start : start + size],), position) < size:
                    raise self._parts[index].lost("it has been cut short")
        except OSError as error:
            raise self._parts[index].lost(error.strerror) from error
        finally:
            _close(passing)
        for index, _, start, stop in pieces.tolist() if self._is_mixed else ():  # each was read in its part's own type
            values[start:stop] = np.frombuffer(values[start:stop].data, self._parts[index].dtype, stop - start).copy()

    def reader(self, index: int) -> Callable[[slice], bytes]:
        """It gives a span of the bytes of a part's values."""
        part, kept = self._parts[index], self._kept.get(index)
        return lambda span: part.read_bytes(part.offset + span.start, min(part.offset + span.stop, part.end), kept)

    def _open(self, index: int, passing: dict[int, int]) -> int:
        """`passing` holds a file that is not kept, until the next is needed."""
        if passing:
            os.close(passing.popitem()[1])
        descriptor = os.open(self._names[index], os.O_RDONLY)
        if len(_kept_by_all) < _MOST_KEPT and self._kept.setdefault(index, descriptor) == descriptor:
            _kept_by_all.add(descriptor)
        else:
            passing[index] = descriptor
        return descriptor


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        _kept_by_all.discard(descriptor)
        os.close(descriptor)
