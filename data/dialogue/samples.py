"""Tokenised samples on disk: one flat array of ids, and a table of where each sample lies in it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardtune.data.storage.rows import Rows
from shardtune.data.storage.stored_array import StoredArray

Ids = NDArray[np.int32]

_ID = np.dtype("<i4")
_ROW = np.dtype([("start", "<i8"), ("length", "<i4"), ("prompt_length", "<i4"), ("conversation", "<i8")])


@dataclass(frozen=True)
class Sample:
    ids: Ids
    prompt_length: int
    """The ids after the prompt are the target."""


@dataclass(frozen=True)
class Samples:
    """The table is mapped from disk, and the ids are where --load_mode says: one copy for the ranks of a node."""

    ids: Rows
    table: NDArray[np.void]

    @classmethod
    def open(cls, folder: Path, split: str) -> Self:
        def stored(path: Path, dtype: np.dtype[Any]) -> StoredArray:
            return StoredArray(path, dtype, (path.stat().st_size // dtype.itemsize,))

        return cls(Rows([stored(folder / f"{split}.ids", _ID)]), stored(folder / f"{split}.table", _ROW).map())

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        start, length, prompt_length, _ = self.table[index].item()
        return Sample(self.ids.read(start, start + length), prompt_length)


class SampleWriter:
    def __init__(self, folder: Path, split: str, files: ExitStack) -> None:
        self.ids = files.enter_context((folder / f"{split}.ids").open("wb"))
        self.table = files.enter_context((folder / f"{split}.table").open("wb"))
        self.samples = self.tokens = self.highest_id = 0

    def add(self, prompt: list[int], target: list[int], conversation: int) -> None:
        ids = np.array(prompt + target, _ID)
        self.ids.write(ids.tobytes())
        self.table.write(np.array([(self.tokens, len(ids), len(prompt), conversation)], _ROW).tobytes())
        self.samples += 1
        self.tokens += len(ids)
        self.highest_id = max(self.highest_id, int(ids.max()))
