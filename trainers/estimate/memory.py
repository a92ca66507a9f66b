"""The memory that training takes, worked out part by part from a model's sizes and the engine's config."""

from dataclasses import dataclass
from typing import Any

from shardtune.configs.train import TrainSettings


@dataclass(frozen=True)
class Footprint:
    """What a task knows of its model before any weights load. A row is one unit of --batch_size."""

    parameters: int
    trained: int
    largest_module: int
    """The most parameters that are gathered, and whose whole gradient exists, at once."""
    activation_bytes: int
    """Of a row."""
    recomputed_activation_bytes: int
    """The same under --activation_checkpointing."""
    logit_bytes: int = 0
    """Of a row."""
    most_logit_bytes: int = 0
    """Of one chunk, which is all that exists at a time."""
    head_gradient_bytes: int = 0
    """Of the copy in fp32 in which the chunks' gradients are summed."""


@dataclass(frozen=True)
class Memory:
    """Bytes, per rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    scratch: int
    """For reducing gradients, or for the optimiser's step. Activations and logits are gone by then."""
    offloaded: int
    """In host memory."""

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + max(self.activations + self.logits, self.scratch)


def bytes_of(dtype: str) -> int:
    return 4 if dtype == "fp32" else 2


def checkpoint_bytes(model: Footprint, settings: TrainSettings, stage: int) -> int:
    """The weight and Adam's two moments in fp32. Stages 1 and 2 write the model's own copy as well."""
    return model.trained * (12 + bytes_of(settings.precision) * (stage < 3))


def sent_bytes(
    model: Footprint, settings: TrainSettings, config: dict[str, Any], world_size: int, micro_batches: int
) -> int:
    """What a rank sends in a step, with collectives that pass their parts round a ring. `config` is the engine's."""
    zero, weight = config["zero_optimization"], bytes_of(settings.precision)
    gradients = model.trained * bytes_of(config.get("communication_data_type", settings.precision))
    if not zero.get("reduce_scatter", True) or (zero["stage"] < 3 and zero.get("use_multi_rank_bucket_allreduce")):
        gradients *= 2  # an all-reduce
    if zero["stage"] < 3:
        sent = gradients * (micro_batches if zero["stage"] == 2 else 1) + model.trained * weight
    else:  # the last layers' weights are needed again so soon that they are kept for the backward pass
        kept = min(model.parameters, zero.get("stage3_max_reuse_distance", 10**9) // 2)
        sent = micro_batches * (gradients + (2 * model.parameters - kept) * weight)
    return int(sent * (world_size - 1) // world_size)


def memory_of(model: Footprint, settings: TrainSettings, zero: dict[str, Any], world_size: int) -> Memory:
    """`zero` is the engine's zero_optimization. Where it is silent, the defaults here are DeepSpeed's."""
    weight, summed = bytes_of(settings.precision), bytes_of(settings.grad_accum_dtype)
    own = -(-model.trained // world_size)
    offloads = {part: (zero.get(f"offload_{part}") or {}).get("device") == "cpu" for part in ("optimizer", "param")}
    bucket = min(zero.get("reduce_bucket_size", 500_000_000), model.trained)
    in_flight = (min(model.trained, model.largest_module) + bucket) * weight
    offloaded = 0

    if zero["stage"] < 3:
        weights, gradients, update = model.parameters * weight, own * summed, own * 4
    else:
        gathered = model.largest_module + zero.get("stage3_prefetch_bucket_size", 50_000_000)
        gathered = max(
            gathered, min(zero.get(f"stage3_max_{key}", 10**9) for key in ("live_parameters", "reuse_distance"))
        )
        partition = -(-model.parameters // world_size) * weight
        offloaded += partition * offloads["param"]
        weights = partition * (not offloads["param"]) + min(gathered, model.parameters) * weight * (world_size > 1)
        gradients, update = own * summed, min(own, zero.get("sub_group_size", 10**9)) * 4
    optimizer = own * 12
    if offloads["optimizer"]:
        offloaded += optimizer + own * (summed + 4)
        optimizer = update = 0
        gradients = own * summed if zero["stage"] < 3 and summed > weight else 0  # it sums in fp32 on the device
    if zero["stage"] == 1:  # each rank sums all gradients until the step ends
        gradients += model.trained * summed

    per_row = model.recomputed_activation_bytes if settings.activation_checkpointing else model.activation_bytes
    logits = min(settings.batch_size * model.logit_bytes, model.most_logit_bytes) + model.head_gradient_bytes
    scratch = max(update, bucket * summed + own * weight * (zero["stage"] < 3))
    return Memory(weights, gradients + in_flight, optimizer, settings.batch_size * per_row, logits, scratch, offloaded)
