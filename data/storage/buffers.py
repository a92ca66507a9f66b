"""Memory for batches, used again once nothing refers to it.

malloc hands large blocks back to the kernel when threads take turns, and faulting them in again costs more than the
copy that fills them.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_BYTES = 1 << 17
_MOST_SPARES = 8


class Buffers:
    def __init__(self) -> None:
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARES)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return np.empty(shape, dtype)
        try:
            block = self._spares.pop()
        except IndexError:
            block = None
        if block is None or len(block) < size:
            block = np.empty(size, np.uint8)
        lease = np.frombuffer(block.data[:size], dtype)  # every view and tensor of it keeps this array alive
        weakref.finalize(lease, self._spares.append, block)
        return lease.reshape(shape)
