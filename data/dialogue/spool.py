"""Items or rows kept in a nameless scratch file while they are grouped and split, so that memory holds only numbers."""

import os
import pickle
from array import array
from typing import IO, Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    def __init__(self, scratch: IO[bytes]) -> None:
        self.scratch = scratch
        self.offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def add(self, item: T) -> None:
        self.offsets.append(self.offsets[-1] + self.scratch.write(pickle.dumps(item)))

    def __getitem__(self, index: int) -> T:
        self.scratch.flush()
        start, stop = self.offsets[index], self.offsets[index + 1]
        item: T = pickle.loads(os.pread(self.scratch.fileno(), stop - start, start))
        return item
