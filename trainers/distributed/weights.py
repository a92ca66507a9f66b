"""What a module's weights are like, also where ZeRO-3 has partitioned them."""

import math
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.trainers.distributed.deepspeed_private import full_shape, is_partitioned

_MERGER = re.compile(r"\w*merger(_list\.\d+)?")


def count_parameters(module: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters())


def is_finite(values: Tensor) -> bool:
    """Several times as fast as `isfinite`, and it takes no memory."""
    return not (values.is_floating_point() and values.numel()) or all(map(math.isfinite, values.aminmax()))


def gathered(weights: Iterable[nn.Parameter], changes: bool = False) -> AbstractContextManager[None]:
    """Within this the weights are whole, on all ranks. If it `changes` them, the main rank's values are kept."""
    if not is_partitioned(held := nn.ParameterList(dict.fromkeys(weights))):
        return nullcontext()
    import deepspeed  # slow to import, and not needed for a plan

    context: AbstractContextManager[None] = deepspeed.zero.GatheredParameters(list(held), 0 if changes else None)
    return context


def decoder_layers(lm: PreTrainedModel) -> list[nn.Module]:
    """The text model's layers. One that lies within another is a part of that."""
    inner = {part for tower in towers(lm) for part in tower.modules()}
    layers = [layer for layer in lm.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]
    inner |= {part for layer in layers for child in layer.children() for part in child.modules()}
    return [layer for layer in layers if layer not in inner]


def first_of_each_kind(lm: PreTrainedModel) -> list[nn.Module]:
    """Decoder layers are of a kind if they have the same parts, and the config gives them one type."""
    stated = chain(getattr(lm.config.get_text_config(), "layer_types", None) or (), repeat(None))
    firsts: dict[object, nn.Module] = {}
    for layer, kind in zip(decoder_layers(lm), stated, strict=False):
        firsts.setdefault((kind, *map(type, layer.modules())), layer)
    return list(firsts.values())


def towers(lm: PreTrainedModel) -> list[nn.Module]:
    """The parts of a multimodal model that text does not pass through, such as its vision encoder and projector."""
    text = lm.config.get_text_config()
    decoder, head = lm.get_decoder(), lm.get_output_embeddings()
    found: list[nn.Module] = [
        part
        for part in decoder.modules()
        if isinstance(part, PreTrainedModel) and part.config.model_type not in (text.model_type, lm.config.model_type)
    ]
    if text is not lm.config:
        kept = {decoder, head, lm.get_input_embeddings()}
        around = [module for module in lm.modules() if module not in kept and decoder in module.modules()]
        found += [part for module in around for part in module.children() if kept.isdisjoint(part.modules())]
    return found


def vision_towers(lm: PreTrainedModel) -> list[nn.Module]:
    return [part for part in vision_parts(lm).values() if isinstance(part, PreTrainedModel)]


def projectors(lm: PreTrainedModel) -> dict[str, nn.Module]:
    """What turns a vision tower's output into the text model's input, by name. Some towers hold theirs."""
    found = dict[str, nn.Module]()
    for name, part in vision_parts(lm).items():
        if isinstance(part, PreTrainedModel):
            found |= {f"{name}.{inner}": each for inner, each in part.named_modules() if _MERGER.fullmatch(inner)}
        else:
            found[name] = part
    return {name: part for name, part in found.items() if next(part.parameters(), None) is not None}


def vision_parts(lm: PreTrainedModel) -> dict[str, nn.Module]:
    """The towers and projectors that pictures pass through, by name."""
    parts = set(towers(lm))
    return {name: part for name, part in lm.named_modules() if part in parts and "audio" not in name}


def indexers(lm: PreTrainedModel) -> list[nn.Module]:
    """The modules that pick the keys for sparse attention."""
    return [module for name, module in lm.named_modules() if name.endswith(".indexer")]


def expert_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """The blocks that route tokens among experts, by name."""
    return {name: block for name, block in module.named_modules() if "experts" in dict(block.named_children())}


def stacked_experts(block: nn.Module) -> Any:
    """The block's experts, beneath any adapters, if they are transformers' stack of matrices. Else None."""
    return next((part for part in block.get_submodule("experts").modules() if hasattr(part, "is_transposed")), None)
