"""What an optimiser in host memory needs of its node: cores, and pinned memory."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from shardtune.data.storage.container import cpu_quotas
from shardtune.trainers.distributed.ranks import Ranks


def cores_of_rank(ranks: Ranks, root: Path = Path("/")) -> int:
    """This rank's share of the cores that it may run on, within its container's quota. Call it on all ranks."""
    own, first = os.sched_getaffinity(0), ranks.rank - ranks.local_rank
    users = Counter(core for cores in ranks.gather(own)[first : first + ranks.local_size] for core in cores)
    shares = [sum(1 / users[core] for core in own), *(quota / ranks.local_size for quota in cpu_quotas(root))]
    return max(torch.get_num_threads(), round(min(shares)))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def pin_exact_sizes() -> None:
    """torch rounds a pinned buffer up to a power of two, so that 33 GiB would take 64. Older versions always do."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        with suppress(ValueError, RuntimeError):
            if "pinned_max_round_threshold_mb" not in (chosen := read()):
                torch._C._accelerator_setAllocatorSettings(f"{chosen},pinned_max_round_threshold_mb:128".lstrip(","))
