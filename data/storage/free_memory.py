"""How much memory is free: on the host, in the container and on the device."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from shardtune.data.storage.container import cgroups

# The controller as /proc/self/cgroup names it -> the names of its limit, its use and its file cache.
_CGROUP_VERSIONS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_on_host(root: Path = Path("/")) -> tuple[int, str]:
    """The bytes that can still be taken, and what limits them. psutil alone would see the host of a container."""
    machine = psutil.virtual_memory().available
    container = min(_free_in_cgroups(root), default=machine)
    return (container, "under the container's limit") if container < machine else (machine, "of RAM")


def free_on_device(device: torch.device) -> int | None:
    """The device's free bytes, or None if it is no GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for controller, folder in cgroups(root):
        if controller not in _CGROUP_VERSIONS:
            continue
        limit, used, caches = _CGROUP_VERSIONS[controller]
        with suppress(OSError, ValueError):  # no such group in this namespace, or the limit is "max"
            counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            reclaimable = sum(int(counts.get(name, 0)) for name in caches)
            yield int((folder / limit).read_text()) - int((folder / used).read_text()) + reclaimable
