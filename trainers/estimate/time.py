"""The time of a step, from its arithmetic and its traffic. The two are not taken to overlap."""

from dataclasses import dataclass
from typing import Any

from shardtune.configs.devices import Device
from shardtune.configs.train import EngineSettings
from shardtune.trainers.estimate.memory import Footprint, bytes_of

GPUS_PER_NODE = 8

# These rates are round numbers of what is usual, and a cluster's own may be far off.
_SHARE_OF_PEAK = {"gpu": 0.35, "cpu": 0.5}
_SHARE_OF_LINK = 0.6
_NODE_BYTES_PER_SECOND = 200e9
_FLOPS_A_PARAMETER_AND_MICRO_BATCH = 1500
"""However few its tokens, a micro-batch reads every weight and adds to every gradient, in the time of these flops."""
_HOST_LINK_BYTES_PER_SECOND = 20e9
_HOST_UPDATES_PER_SECOND = 0.5e9


@dataclass(frozen=True)
class Work:
    """A full step, and how many such steps the run comes to."""

    flops: float = 0
    rows: float = 1
    """Each rank's part of the step, in units of --batch_size."""
    steps: float | None = None
    """None where there is no data."""


def sent_bytes(model: Footprint, precision: str, config: dict[str, Any], world_size: int) -> int:
    """What a rank sends in a step, with collectives that pass their parts round a ring. `config` is the engine's."""
    zero, micro_batches = config["zero_optimization"], config["gradient_accumulation_steps"]
    gradients = model.trained * bytes_of(config.get("communication_data_type", precision))
    if not zero.get("reduce_scatter", True) or (zero["stage"] < 3 and zero.get("use_multi_rank_bucket_allreduce")):
        gradients *= 2  # an all-reduce
    if zero["stage"] < 3:
        sent = gradients * (micro_batches if zero["stage"] == 2 else 1) + model.trained * bytes_of(precision)
    else:  # the last layers' weights are needed again so soon that they are kept for the backward pass
        kept = min(model.parameters, zero.get("stage3_max_reuse_distance", 10**9) // 2)
        sent = micro_batches * (gradients + (2 * model.parameters - kept) * bytes_of(precision))
    return int(sent * (world_size - 1) // world_size)


def compute_seconds(model: Footprint, settings: EngineSettings, device: Device, flops: float, batches: int) -> float:
    """The time of one rank's `flops`, in so many micro-batches."""
    rate = device.tflops * 1e12 * _SHARE_OF_PEAK["cpu" if device.is_cpu else "gpu"]
    overhead = 0 if device.is_cpu else batches * model.parameters * _FLOPS_A_PARAMETER_AND_MICRO_BATCH / rate
    if settings.precision == "fp32" and not device.is_cpu:  # fp32 runs on tensor cores only as TF32
        rate /= 2 if settings.tf32 else 15
    return overhead + flops * (4 / 3 if settings.activation_checkpointing else 1) / rate


def link_seconds(sent: int, device: Device, world_size: int) -> float:
    link = device.link_gb_per_second * 1e9
    return sent / ((min(link, _NODE_BYTES_PER_SECOND) if world_size > GPUS_PER_NODE else link) * _SHARE_OF_LINK)


def offload_seconds(model: Footprint, settings: EngineSettings, stage: int, batches: int) -> float:
    """The time to move and update the whole model, which the ranks divide among them."""
    moved = model.trained * bytes_of(settings.grad_accum_dtype) * batches
    moved += model.parameters * bytes_of(settings.precision) * (2 * batches if stage == 3 else 1)
    return moved / _HOST_LINK_BYTES_PER_SECOND + model.trained / _HOST_UPDATES_PER_SECOND
