"""Whether a run fits its devices, what it sends, and how long it takes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from shardtune.configs.devices import GIB, Device
from shardtune.configs.errors import RunError, first_line
from shardtune.configs.train import TrainSettings
from shardtune.configs.zero import engine_config
from shardtune.data.examples import RankBatches
from shardtune.trainers.estimate.memory import DataBounds, Footprint, Memory, Part, bytes_of, memory_of

PRESETS = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")

GPUS_PER_NODE = 8

# These rates are round numbers of what is usual, and a cluster's own may be far off.
_SHARE_OF_PEAK = {"gpu": 0.35, "cpu": 0.5}
_SHARE_OF_LINK = 0.6
_NODE_BYTES_PER_SECOND = 200e9
_OVERHEAD_FLOPS_PER_PARAMETER = 1500
"""However few its tokens, a micro-batch reads every weight and adds to every gradient, in the time of these flops."""
_HOST_LINK_BYTES_PER_SECOND = 20e9
_HOST_UPDATES_PER_SECOND = 0.5e9

_USABLE = 0.9
"""The share of a device's memory that training can have. The rest goes to its context, to NCCL and to fragmentation."""
_HOST_TO_DEVICE_MEMORY = 3
"""That is about 2 TB of RAM for 8 H100s, and 70 GiB for one card of 24 GB."""
_PROCESS_BYTES = GIB // 2
"""The host memory that Python and the libraries take."""


@dataclass(frozen=True)
class Work:
    """A full step, and how many such steps the run comes to."""

    step: RankBatches = field(default_factory=lambda: RankBatches([], 0, 0, 0))
    rows: float = 1
    """The step's size over all ranks, in units of --batch_size."""
    steps: float | None = None
    """None where there is no data."""
    picture_tokens: float = 0
    """Those of the step's that stand for pictures."""


@dataclass(frozen=True)
class Estimate:
    settings: TrainSettings
    model: Footprint
    device: Device
    world_size: int
    bounds: Callable[[int], DataBounds] = lambda groups: DataBounds()
    """For a step that is cut into so many parts."""
    work: Work = field(default_factory=Work)
    beside: int = 0
    """The bytes that another model's weights take on each rank."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return engine_config(self.settings, self.micro_batches, self.world_size)

    @property
    def zero(self) -> dict[str, Any]:
        return dict(self.config["zero_optimization"])

    @property
    def groups(self) -> int:
        """The micro-batches that run side by side."""
        return self.world_size // self.settings.sequence_parallel

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.work.rows / self.groups / self.settings.batch_size)

    @cached_property
    def parts(self) -> list[Part]:
        return self.model.parts(self.settings, self.world_size)

    @cached_property
    def memory(self) -> Memory:
        own = memory_of(self.model, self.settings, self.zero, self.bounds(self.groups), self.world_size)
        return replace(own, weights=own.weights + self.beside)

    @property
    def fits(self) -> bool:
        needed = self._rank_host_bytes if self.device.is_cpu else self.memory.peak
        return needed <= _USABLE * self.device.memory_gib * GIB

    @property
    def host_bytes(self) -> int:
        """The host memory of the first node, whose first rank also reads the model, and gathers it for export."""
        model, settings = self.model, self.settings
        whole = model.trained if settings.load_in_4bit and not settings.merge_lora else model.parameters
        return min(self.world_size, GPUS_PER_NODE) * self._rank_host_bytes + whole * bytes_of(settings.precision)

    @property
    def fits_usual_host(self) -> bool:
        """A plan is made on another machine than the run's, so a node's RAM is judged by its GPUs."""
        gpus = min(self.world_size, GPUS_PER_NODE)
        return self.host_bytes <= _HOST_TO_DEVICE_MEMORY * gpus * self.device.memory_gib * GIB

    @property
    def _rank_host_bytes(self) -> int:
        return _PROCESS_BYTES + self.memory.offloaded + (self.memory.peak if self.device.is_cpu else 0)

    @property
    def checkpoint_bytes(self) -> int:
        """The weight in fp32, and the optimiser's state. Stages 1 and 2 write the model's own copy as well.

        They do not where experts are spread. Frozen weights are written too, unless they are an adapter's base.
        """
        copied = self.model.trained if self.zero["stage"] < 3 and self.settings.expert_parallel == 1 else 0
        frozen = 0 if self.settings.use_lora else self.model.parameters - self.model.trained
        in_optimizer = round(self.model.trained * (4 + self.model.state_bytes))
        return in_optimizer + (copied + frozen) * bytes_of(self.settings.precision)

    @property
    def sent_bytes(self) -> int:
        """What a rank sends in a step, with collectives that pass their parts round a ring."""
        return int(sum(map(self._sent_by_zero, self.parts)) + self._sent_all_to_all())

    def _sent_by_zero(self, part: Part) -> float:
        zero, precision = self.zero, self.settings.precision
        gradients = part.trained * bytes_of(self.config.get("communication_data_type", precision))
        if not zero.get("reduce_scatter", True) or (zero["stage"] < 3 and zero.get("use_multi_rank_bucket_allreduce")):
            gradients *= 2  # an all-reduce
        if zero["stage"] < 3:
            sent = gradients * (self.micro_batches if zero["stage"] == 2 else 1) + part.trained * bytes_of(precision)
        else:  # the last layers' weights are needed again so soon that they are kept for the backward pass
            kept = min(zero.get("stage3_max_reuse_distance", 10**9) / 2 / sum(each.held for each in self.parts), 1)
            sent = self.micro_batches * (gradients + (2 - kept) * part.held * bytes_of(precision))
        return float(sent * (part.ranks - 1) / part.ranks)

    def _sent_all_to_all(self) -> float:
        """Tokens go to their experts and back, and are traded for heads around attention, in every pass."""
        settings, tokens = self.settings, self.work.step.tokens
        routed = 2 * self.model.experts.routed_bytes * tokens / self.world_size * (1 - 1 / settings.expert_parallel)
        traded = self.model.activations(settings).exchanged_bytes * tokens / self.groups
        return (3 if settings.activation_checkpointing else 2) * (routed + traded)

    @property
    def seconds(self) -> float | None:
        """Of the run. A frozen tower's pass over the pictures counts as if nothing were in the cache."""
        if not (steps := self.work.steps):
            return steps
        vision = self.model.vision
        stored = min(vision.load.tokens, steps * self.work.picture_tokens) if vision.load else 0
        return steps * self.step_seconds + self._arithmetic_seconds(stored * vision.stored_token_flops)

    @property
    def step_seconds(self) -> float:
        """Arithmetic and traffic are not taken to overlap."""
        return self._compute_seconds() + self._offload_seconds() + self._link_seconds()

    @property
    def _flops_per_second(self) -> float:
        return self.device.tflops * 1e12 * _SHARE_OF_PEAK["cpu" if self.device.is_cpu else "gpu"]

    def _arithmetic_seconds(self, flops: float) -> float:
        rate = self._flops_per_second
        if self.settings.precision == "fp32" and not self.device.is_cpu:  # fp32 runs on tensor cores only as TF32
            rate /= 2 if self.settings.tf32 else 15
        return flops / self.world_size / rate

    def _compute_seconds(self) -> float:
        settings, model = self.settings, self.model
        own_parameters = model.parameters - model.experts.parameters * (1 - 1 / settings.expert_parallel)
        overhead = 0 if self.device.is_cpu else self.micro_batches * own_parameters * _OVERHEAD_FLOPS_PER_PARAMETER
        flops = model.flops(self.work.step) + self.work.picture_tokens * model.vision.token_flops
        flops *= 4 / 3 if settings.activation_checkpointing else 1
        return overhead / self._flops_per_second + self._arithmetic_seconds(flops)

    def _offload_seconds(self) -> float:
        """The time to move and update the whole model, which the ranks divide among them."""
        if not self.memory.offloaded:
            return 0
        model, settings, batches = self.model, self.settings, self.micro_batches
        moved = model.trained * bytes_of(settings.grad_accum_dtype) * batches
        held = sum(part.held * self.world_size // part.ranks for part in self.parts)
        moved += held * bytes_of(settings.precision) * (2 * batches if self.zero["stage"] == 3 else 1)
        return (moved / _HOST_LINK_BYTES_PER_SECOND + model.trained / _HOST_UPDATES_PER_SECOND) / self.world_size

    def _link_seconds(self) -> float:
        link = self.device.link_gb_per_second * 1e9
        if self.world_size > GPUS_PER_NODE:
            link = min(link, _NODE_BYTES_PER_SECOND)
        return self.sent_bytes / (link * _SHARE_OF_LINK)

    def but(self, **changes: Any) -> "Estimate":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def largest_batch_size(self, most: int) -> int:
        """The largest up to `most` that fits; 1 if none does."""
        return max(1, bisect_left(range(1, most + 1), True, key=lambda size: not self.but(batch_size=size).fits))

    def with_fewest_micro_batches(self) -> "Estimate":
        """The batch size that was asked for is kept if no other is better."""
        rows = self.work.rows / self.groups
        count = (largest := self.but(batch_size=self.largest_batch_size(math.ceil(rows)))).micro_batches
        if self.fits and self.micro_batches <= count:
            return self
        even = self.but(batch_size=math.ceil(rows / count))
        return even if even.fits else largest  # a smaller micro-batch may be too small for tiles, and so need more


@contextmanager
def explaining_memory(settings: TrainSettings) -> Iterator[None]:
    """Turns running out of device memory into an error that names the settings which would save some."""
    try:
        yield
    except Exception as error:
        if not any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__)):
            raise
        may_share = settings.task != "features" and not settings.train_projector  # pictures rule it out
        helps = {
            f"a --batch_size below {settings.batch_size}": settings.batch_size > 1,
            "--activation_checkpointing": not settings.activation_checkpointing,
            "--deepspeed zero2": settings.deepspeed == "zero1",
            "--deepspeed zero3": not settings.deepspeed.startswith("zero3"),
            "--deepspeed zero3_offload": settings.deepspeed != "zero3_offload",
            "--load_mode disk": settings.load_mode in ("auto", "gpu"),
            "a higher --sequence_parallel": may_share and settings.batch_size == 1,
            "more GPUs": True,
        }
        lighter = "--load_in_4bit" if settings.use_lora else "--use_lora"
        raise RunError(
            f"The device ran out of memory. These save some, and leave the update as it is: "
            f"{'; '.join(fix for fix, applies in helps.items() if applies)}. A new run could also take a lower "
            f"--max_length, or {lighter}. ({first_line(error.__cause__ or error)})"
        ) from error
