"""Whether a run fits its devices, how long it takes, and the settings under which it would be fastest."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardtune.configs.devices import GIB, Device
from shardtune.configs.train import TrainSettings
from shardtune.configs.zero import engine_config
from shardtune.trainers.estimate import time
from shardtune.trainers.estimate.memory import Footprint, Memory, bytes_of, memory_of
from shardtune.trainers.estimate.time import Work

PRESETS = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_USABLE = 0.9
"""The share of a device's memory that training can have. The rest goes to its context, to NCCL and to fragmentation."""
_PROCESS_BYTES = GIB // 2
"""The host memory that Python and the libraries take."""


@dataclass(frozen=True)
class Estimate:
    settings: TrainSettings
    model: Footprint
    device: Device
    world_size: int
    work: Work = field(default_factory=Work)

    @cached_property
    def config(self) -> dict[str, Any]:
        return engine_config(self.settings, self.micro_batches, self.world_size)

    @property
    def zero(self) -> dict[str, Any]:
        return dict(self.config["zero_optimization"])

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.work.rows / self.settings.batch_size)

    @property
    def sent_bytes(self) -> int:
        return time.sent_bytes(self.model, self.settings.precision, self.config, self.world_size)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.model, self.settings, self.zero, self.settings.batch_size, self.world_size)

    @property
    def fits(self) -> bool:
        needed = self.memory.peak + self.device.is_cpu * (self.memory.offloaded + _PROCESS_BYTES)
        return needed <= _USABLE * self.device.memory_gib * GIB

    @property
    def host_bytes(self) -> int:
        """The host memory of the first node, whose first rank also gathers the model for export."""
        per_rank = _PROCESS_BYTES + self.memory.offloaded + self.device.is_cpu * self.memory.peak
        gathered = self.model.parameters * bytes_of(self.settings.precision)
        return min(self.world_size, time.GPUS_PER_NODE) * per_rank + gathered

    @property
    def checkpoint_bytes(self) -> int:
        """The weight and Adam's two moments in fp32. Stages 1 and 2 write the model's own copy as well.

        Frozen weights are written too, unless they are an adapter's base.
        """
        size, frozen = bytes_of(self.settings.precision), self.model.parameters - self.model.trained
        return self.model.trained * (12 + size * int(self.zero["stage"] < 3)) + frozen * size * (
            not self.settings.use_lora
        )

    @property
    def step_seconds(self) -> float:
        model, settings, ranks, batches = self.model, self.settings, self.world_size, self.micro_batches
        seconds = time.compute_seconds(model, settings, self.device, self.work.flops / ranks, batches)
        if self.memory.offloaded:
            seconds += time.offload_seconds(model, settings, self.zero["stage"], batches) / ranks
        return seconds + time.link_seconds(self.sent_bytes, self.device, ranks)

    def but(self, **changes: Any) -> "Estimate":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def largest_batch_size(self, most: int) -> int:
        """The largest up to `most` that fits; 1 if none does."""
        return max(1, bisect_left(range(1, most + 1), True, key=lambda size: not self.but(batch_size=size).fits))

    def recommended(self) -> dict[str, Any] | None:
        """The flags of the fastest way that fits. Of two that are as fast, the lower stage is taken if it is not 1."""
        ways = (
            self.but(deepspeed=preset, activation_checkpointing=recomputes)._with_fewest_micro_batches()
            for preset in sorted(PRESETS, key=lambda preset: preset == "zero1")
            for recomputes in (False, True)
        )
        best = min((way for way in ways if way.fits), key=lambda way: way.step_seconds, default=None)
        flags = {"deepspeed", "activation_checkpointing", "batch_size"}
        return best.settings.model_dump(include=flags) if best else None

    def _with_fewest_micro_batches(self) -> "Estimate":
        """The batch size that was asked for is kept if no other is better."""
        count = self.but(batch_size=self.largest_batch_size(math.ceil(self.work.rows))).micro_batches
        if self.fits and self.micro_batches <= count:
            return self
        return self.but(batch_size=math.ceil(self.work.rows / count))
