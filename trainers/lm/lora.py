"""Low-rank adapters, through peft: what is adapted, and putting new or stored adapters into a model."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.pytorch_utils import Conv1D

from shardtune.configs.errors import UserError, first_line, suggestion
from shardtune.configs.extras import import_extra
from shardtune.configs.train import LoraSettings
from shardtune.data.tokenizer import loading
from shardtune.trainers.distributed.deepspeed_private import full_shape
from shardtune.trainers.distributed.weights import expert_blocks, gathered, indexers, stacked_experts, towers
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.lm.vocabulary import tables

log = logging.getLogger(__name__)

_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses that layer in these, since Mamba's kernel reads its weight directly."""
_STACKS_OF_NAME = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), ("gate_up_proj", "up_proj")),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj",)),
}
"""What people call an expert's matrices -> the stacks of all experts that transformers keeps them in."""


def peft() -> Any:
    return import_extra("peft", "LoRA")


def new_config(lm: PreTrainedModel, settings: LoraSettings, special_ids: Sequence[int]) -> Any:
    modules = _text_modules(lm)
    saved = _saved_modules(lm, modules, settings.lora_modules_to_save)
    modules = {name: part for name, part in modules.items() if not f"{name}.".startswith(_within(saved))}
    layers, stacks = _targets(lm, modules, settings)
    return peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=layers,
        target_parameters=stacks or None,
        modules_to_save=saved or None,
        ensure_weight_tying=_is_tied(lm) and any(lm.get_submodule(name) is lm.get_input_embeddings() for name in saved),
        trainable_token_indices={name: list(special_ids) for name in tables(lm) if special_ids and name not in saved}
        or None,
    )


def add_adapters(lm: PreTrainedModel, config: Any, seed: int) -> None:
    torch.manual_seed(seed)  # loading draws other amounts of random numbers under each stage
    try:
        with _injecting(lm, config):
            peft().get_peft_model(lm, config, autocast_adapter_dtype=False)  # ZeRO keeps the fp32 copy
    except ValueError as error:
        raise UserError(f"peft cannot adapt this model so: {first_line(error)}") from error


def stored_config(folder: str) -> Any:
    with loading("adapter", folder):
        config = peft().PeftConfig.from_pretrained(folder)
    config.inference_mode = False
    return config


def stored_settings(folder: str, asked: LoraSettings) -> dict[str, Any]:
    """The settings for training an adapter further. It keeps its shape, so flags that would change that are refused."""
    config = stored_config(folder)
    stored: dict[str, Any] = {"use_lora": True} | {
        name: getattr(config, key, None) or 0
        for name, key in (("lora_rank", "r"), ("lora_alpha", "lora_alpha"), ("lora_dropout", "lora_dropout"))
    }
    merge = f"merge it: shardtune export --model {shlex.quote(folder)} --output_dir MERGED"
    if adapter_folder.has_frozen_tables(folder):
        raise UserError(f"{folder} holds whole embeddings that are no part of its adapter. To train it, first {merge}")
    kept = stored | {"lora_target_modules": [], "lora_modules_to_save": [], "from_scratch": False}
    kept["lora_experts"] = bool(getattr(config, "target_parameters", None))
    if name := next((name for name, value in asked.given().items() if kept.get(name, value) != value), None):
        raise UserError(f"{folder} is an adapter, and is trained as it is. Leave out --{name}, or first {merge}")
    return stored


def load_adapter(lm: PreTrainedModel, folder: str | Path, trains: bool) -> Any:
    config = stored_config(str(folder))
    with loading("adapter", str(folder)), _injecting(lm, config):
        options = {"is_trainable": trains, "autocast_adapter_dtype": False, "torch_device": "cpu"}
        return peft().PeftModel.from_pretrained(lm, folder, config=config, **options)


def is_of_base(name: str, tensor: torch.Tensor) -> bool:
    """For an entry in the state dict of a `LanguageModel` with adapters."""
    return name.startswith("lm.") and not tensor.requires_grad and ".modules_to_save." not in name


@contextmanager
def _injecting(lm: PreTrainedModel, config: Any) -> Iterator[None]:
    unset_hf_deepspeed_config()  # or peft would gather tokens' rows itself, in a way that needs CUDA
    targets, names = config.target_modules, dict(lm.named_modules())
    keeps_targets = expert_blocks(lm) and not isinstance(targets, str) and all(name in names for name in targets or ())
    targets = set(targets or ())
    with gathered((weight for table in tables(lm).values() for weight in table.parameters()), changes=True):
        yield
    if keeps_targets:  # peft shortens them to such as gate_proj, and in loading would take those for the experts'
        cast(Any, lm).peft_config["default"].target_modules = targets
    for block in expert_blocks(lm).values():
        # peft adds the adapters to a copy of all experts' weights, which would be kept for the backward pass.
        if hasattr(experts := block.get_submodule("experts"), "parameter_name"):
            experts.forward = partial(checkpoint, experts.forward, use_reentrant=False)


def _text_modules(lm: PreTrainedModel) -> dict[str, nn.Module]:
    unused = {part for each in (*towers(lm), *indexers(lm)) for part in each.modules()}
    return {name: module for name, module in lm.named_modules() if module not in unused}


def _saved_modules(lm: PreTrainedModel, modules: dict[str, nn.Module], wanted: Sequence[str]) -> list[str]:
    """Those that are trained whole. Embeddings and a head that are tied stay so."""
    names = [name for name, module in modules.items() if next(module.parameters(recurse=False), None) is not None]
    _check_known("--lora_modules_to_save", wanted, [*filter(None, modules)], names, "module of the text model")
    saved = [name for name in modules if _ends_in(name, wanted)]
    tied = [name for name, part in modules.items() if part in (lm.get_input_embeddings(), lm.get_output_embeddings())]
    return list(dict.fromkeys([*tied, *saved])) if _is_tied(lm) and set(tied) & set(saved) else saved


def _targets(lm: PreTrainedModel, modules: dict[str, nn.Module], settings: LoraSettings) -> tuple[list[str], list[str]]:
    """The linear layers to adapt, and the stacks of experts. The head is left out, as the loss reads its weight."""
    wanted = [] if settings.lora_target_modules == ["all-linear"] else settings.lora_target_modules
    blocks = {name: block for name, block in expert_blocks(lm).items() if name in modules}
    left = [f"{name}.{router}" for name in blocks for router in ("gate", "router", "shared_expert_gate")]
    left += [name for name in modules if name.endswith(".out_proj") and lm.config.model_type in _WITHOUT_OUT_PROJ]
    layers = [
        name
        for name, layer in modules.items()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not lm.get_output_embeddings()
        and not f"{name}.".startswith(_within(left))
    ]
    stacks = [
        f"{name}.experts.{stack}"
        for name, block in blocks.items()
        if f"{name}.experts" in modules and (experts := stacked_experts(block))
        for stack, weight in experts.named_parameters(recurse=False)
        if len(full_shape(weight)) == 3
    ]
    if wanted:
        of_stacks = {name: _STACKS_OF_NAME.get(name.removeprefix("experts."), (name,)) for name in wanted}
        others = [name for name in wanted if not any(_ends_in(stack, of_stacks[name]) for stack in stacks)]
        _check_known("--lora_target_modules", others, layers, [*layers, *stacks], "layer that can be adapted")
        layers = [name for name in layers if _ends_in(name, wanted)]
        stacks = [stack for stack in stacks if any(_ends_in(stack, endings) for endings in of_stacks.values())]

    if settings.lora_experts and stacks and settings.lora_dropout:
        raise UserError("Adapters on experts have no dropout. Leave out --lora_dropout, or --lora_experts.")
    is_implied = settings.lora_experts is None and bool(wanted)
    if is_implied and stacks and settings.lora_dropout:
        if lm.device.type == "meta":  # in the plan, and not again as weights load
            log.warning("The experts get no adapters, as those can have no --lora_dropout.")
    elif is_implied or settings.lora_experts:
        return layers, stacks
    of_experts = [f"{name}.experts" if hasattr(block, "self_attn") else name for name, block in blocks.items()]
    if not (layers := [name for name in layers if not name.startswith(_within(of_experts))]):
        raise UserError("Without the experts, --lora_target_modules names no layer.")
    return layers, []


def _check_known(flag: str, wanted: Sequence[str], names: list[str], shown: list[str], what: str) -> None:
    kinds = sorted({name.rpartition(".")[2] for name in shown})
    for ending in wanted:
        if not any(_ends_in(name, [ending]) for name in names):
            raise UserError(
                f"{flag} {ending} is no {what}. This model has {', '.join(kinds)}.{suggestion(ending, kinds)}"
            )


def _ends_in(name: str, endings: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def _within(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names)


def _is_tied(lm: Any) -> bool:
    return lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
