"""A rank's part of a checkpoint, between the engine and the disk."""

import io
import pickle
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shardtune.trainers.checkpoints.listing import Listing
from shardtune.trainers.checkpoints.partitions import RankFile, rank_path


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    rank: int
    pickles: dict[Path, Any]
    """What DeepSpeed would write to each of its files. Until `copied`, the tensors are the engine's own."""
    index: RankFile
    tensors: dict[str, Tensor]

    @property
    def bytes_to_copy(self) -> int:
        return sum(storage.nbytes() for storage in _storages(_tensors_in(self.pickles)).values())

    def copied(self) -> Self:
        """In host memory of its own, so that training may go on. Views of one buffer stay views of one."""
        tensors = _tensors_in(self.pickles)
        storages = _storages(tensors)
        on_host = {key: _host_copy(storage) for key, storage in storages.items()}
        views = {
            id(each): torch.empty(0, dtype=each.dtype).set_(
                on_host[id(each.untyped_storage())], each.storage_offset(), each.shape, each.stride()
            )
            for each in tensors
        }
        return replace(self, pickles=deepcopy(self.pickles, views))

    def write(self) -> Listing:
        """The memory of each file is given back once it is written."""
        listing = Listing(self.folder)
        for path in list(self.pickles):
            with listing.writing(path) as file:
                torch.save(self.pickles.pop(path), file)
        self.index.save(self.tensors, path := rank_path(self.folder, self.rank))
        self.tensors.clear()
        listing.add([path])
        return listing


class _TensorFinder(pickle.Pickler):
    """It sees into DeepSpeed's own classes, as `torch.save` does."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.found.append(value)
        return len(self.found)


def _tensors_in(content: Any) -> list[Tensor]:
    (finder := _TensorFinder()).dump(content)
    return finder.found


def _storages(tensors: list[Tensor]) -> dict[int, UntypedStorage]:
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}


def _host_copy(storage: UntypedStorage) -> UntypedStorage:
    """numpy asks for huge pages, which take a fifth of the time to fill."""
    copy = torch.from_numpy(np.empty(storage.nbytes(), np.uint8)).untyped_storage()
    copy.copy_(storage)
    return copy
