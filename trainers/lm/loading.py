"""A causal language model's config and weights, from the hub or a folder."""

import logging
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from shardtune.configs.errors import UserError
from shardtune.configs.train import LanguageModelSettings
from shardtune.data.tokenizer import loading
from shardtune.trainers.lm import lora

log = logging.getLogger(__name__)

_DROPOUT = re.compile(r"dropout|pdrop")


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    name = lora.base_of(name) or name
    with loading("model", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", ()
    ):
        raise UserError(f"{name} is a {config.model_type} model, which is not a causal language model.")
    return config


def load_weights(
    settings: LanguageModelSettings, config: PreTrainedConfig, dtype: torch.dtype, seed: int, recomputes: bool
) -> PreTrainedModel:
    config = with_dropout(config, dict.fromkeys(dropout_rates(config), settings.dropout))
    caps_attention = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {
        "dtype": dtype,
        "attn_implementation": "eager" if caps_attention else None,  # SDPA cannot cap
        "trust_remote_code": settings.trust_remote_code,
    }
    if settings.from_scratch:
        lm = _initialised(config, options, seed)
    else:
        lm = load_pretrained(settings.model, config, options)
    if recomputes:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{type(lm).__name__} does not support --activation_checkpointing.")
        # transformers renamed this between the versions that we run on.
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if settings.use_lora:
        lora.add_adapters(lm, settings, seed)
    return lm


def empty_model(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """A model with the layers and shapes of the real one, which takes no memory."""
    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
    return cast(PreTrainedModel, lm)


def load_pretrained(name: str, config: PreTrainedConfig, options: Mapping[str, Any]) -> PreTrainedModel:
    """A model, or an adapter on its base."""
    if base := lora.base_of(name):
        lm = load_pretrained(base, config, options)
        with loading("adapter", name):
            lora.peft().PeftModel.from_pretrained(lm, name, autocast_adapter_dtype=False)
        return lm
    with loading("weights of", name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, config=config, output_loading_info=True, **options)
    if missing := sorted(loaded[1]["missing_keys"]):
        log.warning("%s lacks %d weights, such as %s. They start at random.", name, len(missing), missing[0])
    return cast(PreTrainedModel, loaded[0])


def _initialised(config: PreTrainedConfig, options: Mapping[str, Any], seed: int) -> PreTrainedModel:
    """The weights that plain transformers draws on the CPU from this seed, under any stage and on any ranks."""
    import deepspeed  # slow to import, and not needed for a plan

    def build() -> PreTrainedModel:
        torch.manual_seed(seed)
        return cast(PreTrainedModel, AutoModelForCausalLM.from_config(deepcopy(config), **options))

    lm = build()
    if is_deepspeed_zero3_enabled():
        # A partitioned model draws other numbers, and on the device. So one rank builds a whole one in host memory,
        # as it does for every export, and hands out its weights.
        unset_hf_deepspeed_config()
        whole = build() if torch.distributed.get_rank() == 0 else None
        for name, parameter in lm.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                if whole is not None:
                    parameter.data.copy_(whole.get_parameter(name).data)
    return lm


def dropout_rates(config: PreTrainedConfig) -> dict[str, float]:
    values = vars(config.get_text_config())
    return {name: rate for name, rate in values.items() if _DROPOUT.search(name) and type(rate) in (int, float)}


def with_dropout(config: PreTrainedConfig, rates: Mapping[str, float]) -> PreTrainedConfig:
    config = deepcopy(config)
    config.get_text_config().update(dict(rates))
    return config
