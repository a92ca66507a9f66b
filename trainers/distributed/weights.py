"""What a module's weights are like, also where ZeRO-3 has partitioned them."""

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.trainers.distributed.deepspeed_private import full_shape


def count_parameters(module: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters())


def decoder_layers(lm: PreTrainedModel) -> list[nn.Module]:
    return [layer for layer in lm.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]


def expert_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """The blocks that route tokens among experts, by name."""
    return {name: block for name, block in module.named_modules() if "experts" in dict(block.named_children())}
