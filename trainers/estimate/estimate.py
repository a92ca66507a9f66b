"""Will it fit, and how long will it take? Computed, not measured, for the chosen engine and for each preset."""

import math
from bisect import bisect_left
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from shardtune.configs.devices import GIB, Device
from shardtune.configs.train import TrainSettings
from shardtune.configs.zero import engine_config
from shardtune.trainers.estimate.memory import Footprint, Memory, bytes_of, checkpoint_bytes, memory_of, sent_bytes

_PRESETS = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_USABLE = 0.9
"""Of a device's memory. The rest goes to its context, to NCCL and to fragmentation."""
_PROCESS_BYTES = GIB // 2
"""Of host memory, for Python and the libraries."""
_GPUS_PER_NODE = 8

# The rates that the time rests on. They are round numbers of what is usual, and a cluster's own may be far off.
_SHARE_OF_PEAK = {"gpu": 0.35, "cpu": 0.5}
_SHARE_OF_LINK = 0.6
_NETWORK_BYTES_PER_SECOND = 200e9
"""Of a node."""
_FLOPS_A_PARAMETER_AND_MICRO_BATCH = 1500
"""However few its tokens, a micro-batch reads every weight and adds to every gradient. That takes as long as these."""
_HOST_LINK_BYTES_PER_SECOND = 20e9
_HOST_UPDATES_PER_SECOND = 0.5e9


@dataclass(frozen=True)
class Work:
    """A full step, and how many such steps the run comes to."""

    flops: float
    rows: float
    """On each rank, in units of --batch_size."""
    steps: float | None
    """None where there is no data."""


@dataclass(frozen=True)
class Estimate:
    settings: TrainSettings
    model: Footprint
    device: Device
    world_size: int
    work: Work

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
        return sent_bytes(self.model, self.settings, self.config, self.world_size, self.micro_batches)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.model, self.settings, self.zero, self.world_size)

    @property
    def fits(self) -> bool:
        needed = self.memory.peak + self.device.is_cpu * (self.memory.offloaded + _PROCESS_BYTES)
        return needed <= _USABLE * self.device.memory_gib * GIB

    @property
    def host_bytes(self) -> int:
        """Of the first node, whose first rank also gathers the model for export."""
        per_rank = _PROCESS_BYTES + self.memory.offloaded + self.device.is_cpu * self.memory.peak
        return min(self.world_size, _GPUS_PER_NODE) * per_rank + self.model.parameters * bytes_of(
            self.settings.precision
        )

    @property
    def seconds(self) -> float | None:
        """Of the training steps alone."""
        return None if self.work.steps is None else self.step_seconds * self.work.steps

    @property
    def step_seconds(self) -> float:
        """Communication is not taken to overlap with computing."""
        settings, model, ranks = self.settings, self.model, self.world_size
        weight = bytes_of(settings.precision)
        rate = self.device.tflops * 1e12 * _SHARE_OF_PEAK["cpu" if self.device.is_cpu else "gpu"]
        seconds = (
            self.micro_batches * model.parameters * _FLOPS_A_PARAMETER_AND_MICRO_BATCH / rate * (not self.device.is_cpu)
        )
        if weight == 4 and not self.device.is_cpu:  # fp32 runs on tensor cores only as TF32
            rate /= 2 if settings.tf32 else 15
        seconds += self.work.flops * (4 / 3 if settings.activation_checkpointing else 1) / (rate * ranks)

        link = self.device.link_gb_per_second * 1e9
        link = min(link, _NETWORK_BYTES_PER_SECOND) if ranks > _GPUS_PER_NODE else link
        seconds += self.sent_bytes / (link * _SHARE_OF_LINK)
        if self.memory.offloaded:
            moved = model.trained * bytes_of(settings.grad_accum_dtype) * self.micro_batches
            moved += model.parameters * weight * (2 * self.micro_batches if self.zero["stage"] == 3 else 1)
            seconds += (moved / _HOST_LINK_BYTES_PER_SECOND + model.trained / _HOST_UPDATES_PER_SECOND) / ranks
        return seconds

    def but(self, **changes: Any) -> "Estimate":
        return Estimate(self.settings.model_copy(update=changes), self.model, self.device, self.world_size, self.work)

    def largest_batch_size(self, most: int) -> int:
        """The largest up to `most` that fits; 1 if none does."""
        return max(1, bisect_left(range(1, most + 1), True, key=lambda size: not self.but(batch_size=size).fits))

    def recommended(self) -> dict[str, Any] | None:
        """The flags of the fastest way that fits. Of two that are as fast, the lower stage is taken if it is not 1."""
        ways = (
            self.but(deepspeed=preset, activation_checkpointing=recomputes)._with_fewest_micro_batches()
            for preset in sorted(_PRESETS, key=lambda preset: preset == "zero1")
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

    def as_json(self) -> dict[str, Any]:
        return {
            "parameters": self.model.parameters,
            "trained_parameters": self.model.trained,
            "device": self.device.name,
            "estimates": {name: each._row() for name, each in self._alternatives().items()},
            "recommended": self.recommended(),
        }

    def lines(self) -> list[str]:
        header = [
            "",
            "weights",
            "gradients",
            "optimiser",
            "activations",
            "logits",
            "peak",
            "fits",
            "host",
            "checkpoint",
            "sent",
        ]
        table = [[*header, "time"]]
        for name, each in self._alternatives().items():
            row, memory = each._row(), each.memory
            parts = (memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.logits, memory.peak)
            sizes = [
                f"{size / GIB:.1f}" for size in (*parts, row["host_bytes"], row["checkpoint_bytes"], each.sent_bytes)
            ]
            time = "-" if each.seconds is None else str(timedelta(seconds=round(each.seconds)))
            mark = "*" if name == self.settings.deepspeed else " "
            table.append([f"{mark} {name}", *sizes[:6], "yes" if each.fits else "no", *sizes[6:], time])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        trained = f", {self.model.trained:,} of them trained" * (self.model.trained != self.model.parameters)
        return [
            f"Size: {self.model.parameters:,} parameters{trained}. Computed for {self.world_size} x {self.device.name} "
            f"of {self.device.memory_gib:.0f} GiB and full micro-batches, in GiB "
            "(host: of a node; sent: by a rank in a step):",
            *("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table),
            f"Recommended: {self._advice()}",
        ]

    def _alternatives(self) -> dict[str, "Estimate"]:
        return {name: self.but(deepspeed=name) for name in (*_PRESETS, self.settings.deepspeed)}

    def _row(self) -> dict[str, Any]:
        return {
            **{f"{part}_bytes": size for part, size in asdict(self.memory).items()},
            "peak_bytes": self.memory.peak,
            "fits": self.fits,
            "host_bytes": self.host_bytes,
            "checkpoint_bytes": checkpoint_bytes(self.model, self.settings, self.zero["stage"]),
            "sent_bytes": self.sent_bytes,
            "seconds": self.seconds,
        }

    def _advice(self) -> str:
        if (flags := self.recommended()) is None:
            return "as no preset fits, more GPUs, a lower --max_length or --use_lora"
        recomputes = " --activation_checkpointing" * flags["activation_checkpointing"]
        recomputes = recomputes or " --activation_checkpointing false" * self.settings.activation_checkpointing
        return f"--deepspeed {flags['deepspeed']} --batch_size {flags['batch_size']}{recomputes}"
