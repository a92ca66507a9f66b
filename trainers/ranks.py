"""The processes of a job, and the few things that they agree on outside DeepSpeed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Self, TypeVar

import torch
import torch.distributed as dist

from shardtune.configs.errors import UserError

T = TypeVar("T")

# One node may still be tokenising or downloading when the others are ready.
_START_UP_LIMIT = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> Self:
        """The place that torchrun gave this process. Without torchrun it is the only rank."""
        rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
        world_size, local_size = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        if not torch.cuda.is_available():
            return cls(rank, world_size, local_rank, local_size, torch.device("cpu"))
        if local_size > (gpus := torch.cuda.device_count()):
            raise UserError(f"{local_size} ranks were started on a node with {gpus} GPUs. Use --nproc_per_node {gpus}.")
        return cls(rank, world_size, local_rank, local_size, torch.device("cuda", local_rank))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Join the process group, unless the caller has one already."""
        os.environ["LOCAL_RANK"] = str(self.local_rank)  # DeepSpeed looks for MPI when this is not set
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if dist.is_initialized():
            yield
            return
        backend = dist.get_default_backend_for_device(self.device)
        store = None if "MASTER_ADDR" in os.environ and "RANK" in os.environ else dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_START_UP_LIMIT
        )
        yield
        dist.destroy_process_group()  # not after a failure, when it could wait for a rank that has gone

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values
