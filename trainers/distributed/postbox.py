"""Messages to the main rank that need no collective."""

import itertools
import json
import math
import time
from typing import Any

import torch.distributed as dist

from shardtune.configs.errors import RunError
from shardtune.trainers.distributed.ranks import Ranks

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 3.0
_BOXES = itertools.count()


class Postbox:
    """It goes through the job's store, so a thread may use it while another trains. All ranks make one together.

    In each round every rank posts once, and the main rank collects.
    """

    def __init__(self, ranks: Ranks) -> None:
        group: Any = dist.group.WORLD
        self.store, self.ranks, self.name = group.get_group_store(), ranks, f"shardtune/post/{next(_BOXES)}"
        self.round, self.deadline = 0, math.inf

    def post(self, message: dict[str, Any]) -> None:
        self.round += 1
        self.store.set(self._key(self.ranks.rank), json.dumps(message))

    def collect(self) -> list[dict[str, Any]]:
        keys = list(map(self._key, range(self.ranks.world_size)))
        while not self.store.check(keys):  # the store's own `wait` would keep other threads from it
            if time.monotonic() > self.deadline:
                raise RunError("A rank has not answered.")
            time.sleep(_POLL_SECONDS)
        messages = [json.loads(self.store.get(key)) for key in keys]
        for key in keys:
            self.store.delete_key(key)
        return messages

    def give_up_soon(self) -> None:
        """The job is ending, perhaps because a rank has died."""
        self.deadline = time.monotonic() + _GRACE_SECONDS

    def _key(self, rank: int) -> str:
        return f"{self.name}/{self.round}/{rank}"
