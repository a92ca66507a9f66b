"""The processes of a job, and the few things that they agree on outside DeepSpeed.

They also agree on failure: when one rank fails, all end soon, on every node, and each node is told why.
"""

import atexit
import itertools
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from shardtune.configs.errors import RunError, UserError, first_line
from shardtune.trainers.distributed.torchrun import report_once

T = TypeVar("T")

_KEY = "shardtune/failure"
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0
_GO_ON = "The same command, with the run's folder as --output_dir, goes on from the newest checkpoint."
_ECHO = re.compile(r"gloo|closed by peer|reset by peer|timed out|pair closure|remote process|ncclRemoteError", re.I)

# One node may still be tokenising or downloading when the others are ready.
_START_UP_LIMIT = timedelta(hours=24)
_CHECK_INS = itertools.count()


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
        store, backend = self.open_store(), dist.get_default_backend_for_device(self.device)
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_START_UP_LIMIT
        )
        with Watchdog(store, self.rank, self.world_size > self.local_size).watching():
            yield
        # DeepSpeed remembers its groups, so a later run in this process needs this one. After a failure it is never
        # closed, as that could wait for a rank that has gone.
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def open_store(self) -> Store:
        """The job's, under a name of this attempt's own. All ranks call it."""
        if self.world_size == 1:
            return HashStore()
        store, *_ = next(rendezvous("env://", timeout=_START_UP_LIMIT))
        return PrefixStore(self._name_this_attempt(store), store)

    def _name_this_attempt(self, store: Store) -> str:
        """torchrun's store outlives a restart, with the addresses of dead ranks in it, and nodes count restarts
        differently. So the main rank offers a new name, and the others take the first that they have not had yet."""
        offer = f"shardtune/attempt/{self.world_size}"
        if self.is_main:
            store.set(offer, name := secrets.token_hex(8))
            store.wait([f"{name}/{rank}" for rank in range(1, self.world_size)])
            store.set(f"{name}/agreed", "")
            return name
        name = ""
        while not (name and store.check([f"{name}/agreed"])):
            offered = store.get(offer).decode()
            name = offered if store.add(f"{offered}/{self.rank}", 1) == 1 else name
            time.sleep(0.05)
        return name

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total

    def highest(self, number: int) -> int:
        value = torch.tensor(int(number), device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def wait_for_all(self) -> None:
        self.highest(0)

    def check_in(self) -> Callable[[float], bool]:
        """Note that this rank has come here, and give a way to wait so many seconds for all to.

        It goes through the job's store, so it is safe while others may be in any collective. All ranks call it.
        """
        group: Any = dist.group.WORLD
        store, key = group.get_group_store(), f"shardtune/check-in/{next(_CHECK_INS)}"
        store.add(key, 1)

        def all_are_here(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while (is_short := store.add(key, 0) < self.world_size) and time.monotonic() < deadline:
                time.sleep(0.05)
            return not is_short

        return all_are_here

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_on_node(self, value: T) -> list[T]:
        """The `value` of each rank on this node. The ranks of all nodes call it together."""
        first = self.rank - self.local_rank
        return self.gather(value)[first : first + self.local_size]

    def first(self, complaint: str | None) -> str | None:
        """That of the lowest rank which has one."""
        return next(filter(None, self.gather(complaint)), None)

    def from_main(self, work: Callable[[], T]) -> T:
        """What `work` gives on the main rank, which alone does it."""
        return cast(T, self.gather(work() if self.is_main else None)[0])

    def sharing(self, folder: Path, patience: float = 0) -> list[int]:
        """The ranks whose `folder` is this rank's: all on a shared file system, and else those of this node.

        All call it. A network file system may show a new file late, so each looks for the others `patience` seconds.
        """
        marks = [folder / f".shared-{name}" for name in self.gather(secrets.token_hex(8))]
        with suppress(OSError):  # this node may lack the folder
            marks[self.rank].touch()
        self.wait_for_all()
        deadline = time.monotonic() + patience
        while not (seen := {marks[self.rank], *folder.glob(".shared-*")}) >= {*marks} and time.monotonic() < deadline:
            time.sleep(0.2)
        self.wait_for_all()
        with suppress(OSError):
            marks[self.rank].unlink()
        return [rank for rank, mark in enumerate(marks) if mark in seen]

    def check_same(self, what: str, value: object) -> None:
        values = self.gather(value)
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise UserError(f"Rank {others[0]} has other {what} than rank 0. Give all nodes the same files and flags.")


def lost_contact(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's failure. NCCL's other errors name a cause of their own."""
    is_general = type(error) is RuntimeError or isinstance(error, dist.DistError)
    return isinstance(error, dist.DistNetworkError) or (is_general and bool(_ECHO.search(str(error))))


class Watchdog:
    """A rank that waits in a collective cannot be interrupted, so a thread watches the job's store for bad news."""

    def __init__(self, store: Store, rank: int, has_other_nodes: bool) -> None:
        self.store, self.rank, self.has_other_nodes = store, rank, has_other_nodes
        self.cause: RunError | None = None
        self.over = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="watch", daemon=True)
        thread.start()
        try:
            yield
        except Exception as error:
            if not lost_contact(error):
                self._post(error)
                raise
            cause = self._look() or RunError(
                f"Rank {self.rank} lost contact with another, which was killed or stalled for longer than "
                f"--stall_timeout. {_GO_ON} ({first_line(error)})"
            )
            self._post(cause)  # the one that has stalled must end too
            raise cause from error
        finally:
            self.over.set()
            thread.join(_GRACE_SECONDS)

    def _post(self, error: Exception) -> None:
        self.over.set()
        message = str(error) if isinstance(error, RunError) else f"Rank {self.rank} failed: {error!r}"
        with suppress(dist.DistError):
            self.store.compare_set(_KEY, "", json.dumps([message, isinstance(error, UserError)]))
        if self.has_other_nodes:  # the store may end with this node
            time.sleep(2 * _POLL_SECONDS)

    def _look(self) -> RunError | None:
        with suppress(dist.DistError):
            self._ask_store()
        return self.cause

    def _ask_store(self) -> None:
        if self.cause is None and self.store.check([_KEY]):
            message, is_mistake = json.loads(self.store.get(_KEY))
            self.cause = (UserError if is_mistake else RunError)(message)

    def _watch(self) -> None:
        while self.cause is None and not self.over.wait(_POLL_SECONDS):
            try:
                self._ask_store()
            except dist.DistError:
                self.cause = RunError(f"The job's first node has gone. {_GO_ON}")
        if self.cause and not self.over.wait(_GRACE_SECONDS):
            report_once(f"error: {self.cause}")
            os._exit(self.cause.exit_status)
