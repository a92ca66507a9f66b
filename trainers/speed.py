"""Speed and memory of a step."""

import time

import psutil
import torch

from shardtune.data.examples import Share
from shardtune.trainers.ranks import Ranks

_GIB = 2**30

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that is part of the device's name counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
}


class Speedometer:
    def __init__(self, ranks: Ranks) -> None:
        self.device = ranks.device
        self.peak_flops = _peak_flops(ranks.device) * ranks.world_size
        self.process = psutil.Process()
        self.started = self.waited = 0.0

    def start(self) -> None:
        self.started = time.perf_counter()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)

    def data_is_ready(self) -> None:
        self.waited = time.perf_counter() - self.started

    def read(self, share: Share, flops: float) -> dict[str, float]:
        """The job's speed and this rank's memory. Reading the step's loss has already waited for the device."""
        seconds = time.perf_counter() - self.started
        device_bytes = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        return {
            "train/step_seconds": seconds,
            "train/data_wait_seconds": self.waited,
            "train/samples_per_second": share.samples / seconds,
            "train/tokens_per_second": share.tokens / seconds,
            "train/mfu": flops / seconds / self.peak_flops,
            "memory/device_gib": device_bytes / _GIB,
            "memory/host_gib": self.process.memory_info().rss / _GIB,
        }


def _peak_flops(device: torch.device) -> float:
    """From the data sheet; for any other device, the best rate that it shows in a large matrix product."""
    if device.type == "cpu":
        matrix = torch.ones(768, 768)
    else:
        name = torch.cuda.get_device_name(device)
        if tflops := next((rate for model, rate in _PEAK_TFLOPS.items() if model in name), None):
            return tflops * 1e12
        matrix = torch.ones(4096, 4096, dtype=torch.float16, device=device)

    def seconds() -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    return 2.0 * len(matrix) ** 3 / min(seconds() for _ in range(4))
