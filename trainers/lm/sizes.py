"""A language model's memory and arithmetic, from an empty one that has its shapes."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardtune.configs.train import TrainSettings
from shardtune.trainers.distributed.weights import count_parameters, decoder_layers, expert_blocks
from shardtune.trainers.estimate.memory import Footprint, bytes_of
from shardtune.trainers.lm import loss
from shardtune.trainers.lm.loading import empty_model
from shardtune.trainers.lm.lora import adapted_layers

_BYTES_PER_LOGIT = 12
"""A logit and its gradient in 16 bits, and the logit and its log-softmax in fp32."""


def footprint_of(config: PreTrainedConfig, settings: TrainSettings) -> Footprint:
    lm, text = empty_model(config, settings.trust_remote_code), config.get_text_config()
    parameters = trained = count_parameters(lm)
    if settings.use_lora:
        layers = map(lm.get_submodule, adapted_layers(lm, settings.lora_target_modules))
        trained = sum(settings.lora_rank * sum(layer.get_parameter("weight").shape) for layer in layers)
        parameters += trained
    whole = [*decoder_layers(lm), *expert_blocks(lm).values()]
    size, head, depth = bytes_of(settings.precision), text.vocab_size * text.hidden_size, text.num_hidden_layers
    layer = _layer_bytes(lm, text, size)
    passes = 2 if settings.use_lora else 3  # forward; backward to the inputs; backward to the weights
    return Footprint(
        parameters,
        trained,
        largest_module=max(*map(count_parameters, whole), 0, *(each.numel() for each in lm.parameters())),
        row_activation_bytes=settings.max_length * depth * layer,
        row_recomputed_bytes=settings.max_length * (depth * text.hidden_size * size + 2 * layer),
        target_flops=2 * passes * head,
        token_flops=2 * passes * _active_parameters(lm, text),
        attention_flops=12 * _attention_widths(text)[0] * depth,
        row_logit_bytes=settings.max_length * text.vocab_size * _BYTES_PER_LOGIT,
        chunk_logit_bytes=loss.LOGITS_AT_ONCE * _BYTES_PER_LOGIT,
        head_gradient_bytes=4 * head * (settings.precision != "fp32" and not settings.use_lora),
    )


def _active_parameters(lm: PreTrainedModel, config: Any) -> float:
    """The parameters that a token is multiplied by, before the head."""
    active = float(count_parameters(lm.base_model))
    for name, module in lm.base_model.named_modules():
        if isinstance(module, nn.Embedding):
            active -= count_parameters(module)
        elif name.endswith(".experts") and (experts := _count_experts(module)):
            active -= count_parameters(module) * (1 - getattr(config, "num_experts_per_tok", experts) / experts)
    return active


def _attention_widths(config: Any) -> tuple[int, int]:
    """The width of the queries, and that of the keys."""
    if not (heads := getattr(config, "num_attention_heads", 0)):
        return 0, 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * size, (getattr(config, "num_key_value_heads", None) or heads) * size


def _layer_bytes(lm: PreTrainedModel, config: Any, size: int) -> int:
    """What one uncompiled layer keeps of a token for the backward pass, with `size` bytes to a value."""
    hidden, (queries, keys) = config.hidden_size, _attention_widths(config)
    normed = 2 * hidden + (queries + keys) * any(name.endswith("q_norm") for name, _ in lm.named_modules())
    is_rms = any("RMSNorm" in type(module).__name__ for module in lm.modules())
    norms = normed * (4 + size if is_rms else size) + 2 * hidden * size
    attention = (3 * queries + 2 * keys) * size
    width = getattr(config, "intermediate_size", None) or 4 * hidden
    if chosen := getattr(config, "num_experts_per_tok", 0):
        width = chosen * ((getattr(config, "moe_intermediate_size", None) or width) + hidden // 2)
    tensors = 5 if getattr(config, "activation_function", "") == "gelu_new" else 4
    return int(norms + attention + tensors * width * size)


def _count_experts(experts: nn.Module) -> int:
    stacked = next(experts.parameters(recurse=False), None)
    return len(list(experts.children())) if stacked is None else len(stacked)
