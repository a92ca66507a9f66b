"""The memory that training takes, worked out part by part from a model's sizes and the engine's config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardtune.configs.train import TrainSettings
from shardtune.data.examples import RankBatches
from shardtune.trainers.fast_paths import FastPaths

_EXPERTS_IN_A_GROUP = 178_956_971
"""Below stage 3, DeepSpeed updates spread experts in groups of so many parameters."""


class Experts(NamedTuple):
    """The stacks of experts, which --expert_parallel spreads."""

    parameters: int = 0
    trained: int = 0
    in_layer: int = 0
    largest_other: int = 0
    """The largest module, if experts do not count."""
    routed_bytes: int = 0
    """A token's copies for the experts that it chooses, over all layers."""


class FourBits(NamedTuple):
    """The weights that --load_in_4bit quantises."""

    parameters: int = 0
    scale_bytes: int = 0
    """ZeRO-3 leaves the scales whole on every rank."""
    largest: int = 0
    """One matrix at a time is dequantised."""
    unquantised: Mapping[str, int] = {}
    """The other frozen parameters, by kind."""


class PictureLoad(NamedTuple):
    """What the data's pictures ask of a vision tower. Their tokens are those that the text model gets."""

    fullest_share: float
    """The most of a sample's tokens that they are."""
    tokens: int
    """Those of all different pictures."""
    token_pixels: float
    """The pixel values for each token."""
    tile_pixels: int
    """Those within which the tower attends."""


class VisionCost(NamedTuple):
    """What the tower and the projector add, for a row that is as full of pictures as any sample."""

    load: PictureLoad | None = None
    row_activation_bytes: int = 0
    row_recomputed_bytes: int = 0
    token_flops: float = 0
    """For each of a step's picture tokens."""
    stored_token_flops: float = 0
    """The same in a frozen tower's pass before step 1."""


class Activations(NamedTuple):
    """Those of one rank. Under --sequence_parallel, the ranks of a group share each row."""

    row_bytes: int
    tile_bytes: int = 0
    """Those of the one tile that an MLP works on."""
    exchanged_bytes: int = 0
    """For each token of the group, the heads that attention trades in one pass, over all layers."""


class Part(NamedTuple):
    """Weights that so many ranks have in common, and that ZeRO partitions among those."""

    held: int
    """In numbers of the run's precision, as DeepSpeed counts. Several weights in 4 bits are packed into one."""
    trained: int
    ranks: int


@dataclass(frozen=True)
class Footprint:
    """What is known of a model before any weights load. A row is one unit of --batch_size."""

    parameters: int
    trained: int
    largest_module: int
    """The most parameters that are gathered, and whose whole gradient exists, at once."""
    row_activation_bytes: int
    row_recomputed_bytes: int
    """A row's activations under --activation_checkpointing."""
    target_flops: float
    """A step's arithmetic, forward and backward, is the sum of these for each target, token and attended pair."""
    token_flops: float = 0
    attention_flops: float = 0
    row_logit_bytes: int = 0
    chunk_logit_bytes: int = 0
    """The logits of one chunk are all that exist at a time."""
    head_gradient_bytes: int = 0
    """The chunks' gradients are summed in a copy of the head in fp32."""
    repeated_token_flops: float = 0
    """For each token that is shared, the arithmetic that is done for it again, by layers that run on whole paths."""
    example_rows: int = 1
    """The rows that an example may fill. It is never parted, whatever --batch_size says."""
    state_bytes: float = 8
    """The optimiser's state for each trained weight, besides its master copy in fp32."""
    paths: FastPaths = field(default_factory=FastPaths)
    """The paths that all this is worked out for."""
    experts: Experts = field(default_factory=Experts)
    four_bits: FourBits = field(default_factory=FourBits)
    vision: VisionCost = field(default_factory=VisionCost)
    shared: Callable[[TrainSettings], Activations] | None = None
    """For a model that takes --sequence_parallel."""

    def parts(self, settings: TrainSettings, world_size: int) -> list[Part]:
        """A rank's weights: those that all ranks have, and then its own experts, if they are spread."""
        quantised, experts, size = self.four_bits.parameters, self.experts, settings.expert_parallel
        held = self.parameters - quantised + quantised // (2 * bytes_of(settings.precision))
        if size == 1:
            return [Part(held, self.trained, world_size)]
        own = Part(experts.parameters // size, experts.trained // size, world_size // size)
        return [Part(held - experts.parameters, self.trained - experts.trained, world_size), own]

    def activations(self, settings: TrainSettings) -> Activations:
        if self.shared and settings.sequence_parallel > 1:
            return self.shared(settings)
        if settings.activation_checkpointing:
            return Activations(self.row_recomputed_bytes + self.vision.row_recomputed_bytes)
        return Activations(self.row_activation_bytes + self.vision.row_activation_bytes)

    def flops(self, step: RankBatches) -> float:
        in_layers = self.token_flops * step.tokens + self.attention_flops * step.attended
        in_layers += self.repeated_token_flops * step.shared_tokens
        return self.target_flops * (step.targets or step.supervised) + in_layers


@dataclass(frozen=True)
class DataBounds:
    """The most that the data can put into any micro-batch of a run, whatever --batch_size allows."""

    rows: float = math.inf
    target_rows: float = math.inf
    """The rows that its targets alone would fill."""
    row_share: float = 1
    """The share of a row that the longest padded sample fills."""


@dataclass(frozen=True)
class Memory:
    """Bytes, per rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    scratch: int
    """Space for reducing gradients, or for the optimiser's step. Activations and logits are gone by then."""
    offloaded: int
    """What offloading keeps in host memory."""

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + max(self.activations + self.logits, self.scratch)


def bytes_of(dtype: str) -> int:
    return 4 if dtype == "fp32" else 2


def memory_of(
    model: Footprint, settings: TrainSettings, zero: dict[str, Any], bounds: DataBounds, world_size: int
) -> Memory:
    """`zero` is the engine's zero_optimization. Where it is silent, the defaults here are DeepSpeed's."""
    weight, summed = bytes_of(settings.precision), bytes_of(settings.grad_accum_dtype)
    parts, experts = model.parts(settings, world_size), model.experts
    held, trained = sum(part.held for part in parts), sum(part.trained for part in parts)
    own = -(-model.trained // world_size)
    offloads = {part: (zero.get(f"offload_{part}") or {}).get("device") == "cpu" for part in ("optimizer", "param")}
    bucket = min(zero.get("reduce_bucket_size", 500_000_000), trained)
    elsewhere = experts.in_layer - experts.in_layer // settings.expert_parallel
    largest_module = max(model.largest_module - elsewhere, experts.largest_other)
    in_flight = (min(trained, largest_module) + bucket) * weight
    offloaded = 0

    if zero["stage"] < 3:
        groups = [parts[0], *(part._replace(trained=min(part.trained, _EXPERTS_IN_A_GROUP)) for part in parts[1:])]
        at_once = max(-(-group.trained // group.ranks) for group in groups)
        weights, gradients, update = held * weight, own * summed, at_once * 4
    else:
        gathered = largest_module + zero.get("stage3_prefetch_bucket_size", 50_000_000)
        gathered = max(
            gathered, min(zero.get(f"stage3_max_{key}", 10**9) for key in ("live_parameters", "reuse_distance"))
        )
        partition = sum(-(-part.held // part.ranks) for part in parts) * weight
        weights = min(gathered, held) * weight if world_size > 1 else 0
        if offloads["param"]:
            offloaded += partition
        else:
            weights += partition
        at_once, gradients, update = 0, own * summed, min(own, zero.get("sub_group_size", 10**9)) * 4
    weights += model.four_bits.scale_bytes + model.four_bits.largest * weight
    if settings.keeps_start:
        weights += (own if zero["stage"] == 3 else trained) * weight
    optimizer = round(own * (4 + model.state_bytes))
    if offloads["optimizer"]:
        offloaded += optimizer + own * (summed + 4)
        optimizer = update = 0
        gradients = own * summed if zero["stage"] < 3 and summed > weight else 0  # it sums in fp32 on the device
    if zero["stage"] == 1:  # each rank sums all gradients until the step ends
        gradients += trained * summed

    rows = min(max(settings.batch_size, model.example_rows), bounds.rows) * bounds.row_share
    row_bytes, tile_bytes, _ = model.activations(settings)
    target_rows = min(rows / settings.sequence_parallel, bounds.target_rows)
    logits = min(math.ceil(target_rows * model.row_logit_bytes), model.chunk_logit_bytes) + model.head_gradient_bytes
    scratch = max(update, bucket * summed + at_once * weight)
    activations = math.ceil(rows * row_bytes) + tile_bytes
    return Memory(weights, gradients + in_flight, optimizer, activations, logits, scratch, offloaded)
