"""Low-rank adapters, through peft: putting them into a model, and exporting them alone or merged."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.extras import import_extra
from shardtune.configs.files import read_config
from shardtune.configs.train import LanguageModelSettings
from shardtune.data.tokenizer import loading
from shardtune.trainers.distributed.weights import expert_blocks

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def peft() -> Any:
    return import_extra("peft", "LoRA")


def base_of(model: str) -> str | None:
    """The model that `model` adapts, if it is an adapter's folder."""
    path = Path(model) / ADAPTER_CONFIG
    return str(read_config(path).get("base_model_name_or_path")) if path.is_file() else None


def adapted_layers(lm: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """The linear layers whose names end in one of `wanted`. Experts and their routers stay frozen, and so does the
    head, whose weight the loss reads directly."""
    mixtures = tuple(f"{name}." for name in expert_blocks(lm))
    layers = [
        name
        for name, layer in lm.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not lm.get_output_embeddings()
        and not name.startswith(mixtures)
    ]
    if not wanted or list(wanted) == ["all-linear"]:
        return layers
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            raise UserError(
                f"--lora_target_modules {ending} is no layer that can be adapted. This model has "
                f"{', '.join(kinds)}.{suggestion(ending, kinds)}"
            )
    return [name for name in layers if f".{name}".endswith(tuple(f".{ending}" for ending in wanted))]


def add_adapters(lm: PreTrainedModel, settings: LanguageModelSettings, seed: int) -> None:
    config = peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=adapted_layers(lm, settings.lora_target_modules),
    )
    torch.manual_seed(seed)  # loading draws other amounts of random numbers under each stage
    peft().get_peft_model(lm, config, autocast_adapter_dtype=False)  # ZeRO keeps the fp32 copy


def write_adapter_config(lm: Any, folder: Path) -> None:
    lm.peft_config["default"].save_pretrained(folder)


def write_adapter(settings: LanguageModelSettings, weights: dict[str, Tensor], folder: Path) -> None:
    """Make a described folder one that peft, transformers and vLLM take for an adapter."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": settings.model, "inference_mode": True}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    state = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in weights.items()}
    save_file(state, folder / _ADAPTER_WEIGHTS, {"format": "pt"})


def take_merged_weights(settings: LanguageModelSettings, config: PreTrainedConfig, folder: Path) -> dict[str, Tensor]:
    """The base's weights with the adapter in `folder` added in. The adapter's files are removed."""
    with loading("base model", settings.model):
        base = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=config.dtype, trust_remote_code=settings.trust_remote_code
        )
    merged = peft().PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    for name in (ADAPTER_CONFIG, _ADAPTER_WEIGHTS):
        (folder / name).unlink()
    return dict(merged.state_dict())
