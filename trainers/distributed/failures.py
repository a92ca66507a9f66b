"""When one rank fails, all end soon, on every node, and each node is told why."""

import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shardtune.configs.errors import RunError, UserError, first_line
from shardtune.trainers.distributed.torchrun import report_once

_KEY = "shardtune/failure"
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0
_GO_ON = "The same command, with the run's folder as --output_dir, goes on from the newest checkpoint."
_ECHO = re.compile(r"gloo|closed by peer|reset by peer|timed out|pair closure|remote process|ncclRemoteError", re.I)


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
