"""A causal language model's config and weights, from the hub or a folder."""

import logging
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.tokenizer import loading

log = logging.getLogger(__name__)

_DROPOUT = re.compile(r"dropout|pdrop")


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    with loading("model", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", ()
    ):
        raise UserError(f"{name} is a {config.model_type} model, which is not a causal language model.")
    return config


def load_weights(settings: TrainSettings, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    config = with_dropout(config, dict.fromkeys(dropout_rates(config), settings.dropout))
    caps_attention = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with loading("weights of", settings.model):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model,
            config=config,
            dtype=dtype,
            attn_implementation="eager" if caps_attention else None,  # SDPA cannot cap
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    lm: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        log.warning("%s lacks %d weights, such as %s. They start at random.", settings.model, len(missing), missing[0])
    if settings.activation_checkpointing:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{type(lm).__name__} does not support --activation_checkpointing.")
        # transformers renamed this between the versions that we run on.
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return lm


def dropout_rates(config: PreTrainedConfig) -> dict[str, float]:
    values = vars(config.get_text_config())
    return {name: rate for name, rate in values.items() if _DROPOUT.search(name) and type(rate) in (int, float)}


def with_dropout(config: PreTrainedConfig, rates: Mapping[str, float]) -> PreTrainedConfig:
    config = deepcopy(config)
    config.get_text_config().update(dict(rates))
    return config
