"""The device that this process has."""

import os
import time
from dataclasses import replace
from functools import cache

import torch

from shardtune.configs.devices import GIB, Device, find_gpu, named_gpu
from shardtune.data.storage.free_memory import free_on_host
from shardtune.trainers.distributed.ranks import Ranks

_UNKNOWN_LINK_GB_PER_SECOND = 16


@cache
def device_at_hand() -> Device:
    """Ranks on CPU share the node's memory. A device with no data sheet here has its speed measured."""
    if not torch.cuda.is_available():
        memory = free_on_host()[0] / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return Device(
            "CPU", memory / GIB, measured_tflops(torch.ones(768, 768)), _UNKNOWN_LINK_GB_PER_SECOND, is_cpu=True
        )
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    if gpu := find_gpu(card.name):
        return replace(gpu, memory_gib=card.total_memory / GIB)
    tflops = measured_tflops(torch.ones(4096, 4096, dtype=torch.float16, device="cuda"))
    return Device(card.name, card.total_memory / GIB, tflops, _UNKNOWN_LINK_GB_PER_SECOND)


def smallest_device(ranks: Ranks) -> Device:
    """All ranks plan for the same device, so that they choose the same batch size."""
    return min(ranks.gather(device_at_hand()), key=lambda device: device.memory_gib)


def device_to_plan_for(name: str | None) -> Device:
    if name and name.lower() != "cpu":
        return named_gpu(name)
    return device_at_hand() if name or torch.cuda.is_available() else named_gpu("H100")


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes bf16 in hardware, as GPUs do from Ampere on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def measured_tflops(matrix: torch.Tensor) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    return 2.0 * len(matrix) ** 3 / min(seconds() for _ in range(4)) / 1e12
