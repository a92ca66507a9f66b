"""The limits of the container that this process runs in."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    return math.ceil(min([len(os.sched_getaffinity(0)), *cpu_quotas(root)]))


def cpu_quotas(root: Path) -> Iterator[float]:
    for controllers, folder in cgroups(root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        with suppress(OSError, ValueError):  # another controller's folder, or the quota is "max"
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                yield quota / period


def cgroups(root: Path) -> Iterator[tuple[str, Path]]:
    """The controllers' names, empty under version 2, and a folder, for the process's own groups and all above them.
    Slurm and Kubernetes set their limits on any of these."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        yield from ((controllers, root / "sys/fs/cgroup" / controllers / level) for level in (own, *own.parents))
