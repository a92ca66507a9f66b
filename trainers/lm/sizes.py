"""A language model's memory and arithmetic, from an empty one that has its shapes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardtune.configs.train import TrainSettings
from shardtune.data.examples import RankBatches
from shardtune.trainers.distributed.weights import count_parameters, decoder_layers, expert_blocks
from shardtune.trainers.estimate.memory import Footprint, bytes_of
from shardtune.trainers.lm import loss
from shardtune.trainers.lm.lora import adapted_layers

_BYTES_PER_LOGIT = 12
"""A logit and its gradient in 16 bits, and the logit and its log-softmax in fp32."""


@dataclass(frozen=True)
class Sizes:
    lm: PreTrainedModel
    settings: TrainSettings

    @cached_property
    def config(self) -> Any:
        return self.lm.config.get_text_config()

    def footprint(self) -> Footprint:
        config, settings = self.config, self.settings
        parameters = trained = count_parameters(self.lm)
        if settings.use_lora:
            layers = map(self.lm.get_submodule, adapted_layers(self.lm, settings.lora_target_modules))
            trained = sum(settings.lora_rank * sum(layer.get_parameter("weight").shape) for layer in layers)
            parameters += trained
        whole = [*decoder_layers(self.lm), *expert_blocks(self.lm).values()]
        largest = max(*map(count_parameters, whole), 0, *(each.numel() for each in self.lm.parameters()))
        layer, stream = self._layer_bytes(), config.hidden_size * bytes_of(settings.precision)
        sums_head_apart = settings.precision != "fp32" and not settings.use_lora
        return Footprint(
            parameters,
            trained,
            largest,
            activation_bytes=settings.max_length * config.num_hidden_layers * layer,
            recomputed_activation_bytes=settings.max_length * (config.num_hidden_layers * stream + 2 * layer),
            logit_bytes=settings.max_length * config.vocab_size * _BYTES_PER_LOGIT,
            most_logit_bytes=loss.LOGITS_AT_ONCE * _BYTES_PER_LOGIT,
            head_gradient_bytes=4 * config.vocab_size * config.hidden_size * sums_head_apart,
        )

    def flops(self, batches: RankBatches) -> float:
        passes = 2 if self.settings.use_lora else 3  # forward; backward to the inputs; backward to the weights
        config = self.config
        in_weights = (
            self._active_parameters * batches.tokens + config.vocab_size * config.hidden_size * batches.supervised
        )
        in_attention = 2 * self._attention_widths[0] * config.num_hidden_layers * batches.attended
        return float(2 * (passes * in_weights + 3 * in_attention))

    @cached_property
    def _active_parameters(self) -> float:
        """Those that a token is multiplied by, before the head."""
        active = float(count_parameters(self.lm.base_model))
        for name, module in self.lm.base_model.named_modules():
            if isinstance(module, nn.Embedding):
                active -= count_parameters(module)
            elif name.endswith(".experts") and (experts := _count_experts(module)):
                active -= count_parameters(module) * (
                    1 - getattr(self.config, "num_experts_per_tok", experts) / experts
                )
        return active

    @cached_property
    def _attention_widths(self) -> tuple[int, int]:
        """Of the queries, and of the keys."""
        if not (heads := getattr(self.config, "num_attention_heads", 0)):
            return 0, 0
        size = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return heads * size, (getattr(self.config, "num_key_value_heads", None) or heads) * size

    def _layer_bytes(self) -> int:
        """What one uncompiled layer keeps of a token for the backward pass."""
        config, size = self.config, bytes_of(self.settings.precision)
        hidden, (queries, keys) = config.hidden_size, self._attention_widths
        names = [name for name, _ in self.lm.named_modules()]
        normed = 2 * hidden + (queries + keys) * any(name.endswith("q_norm") for name in names)
        is_rms = any("RMSNorm" in type(module).__name__ for module in self.lm.modules())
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
