"""Low-rank adapters, through peft: what is adapted, and putting new adapters into a model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.pytorch_utils import Conv1D

from shardtune.configs.errors import UserError, first_line, suggestion
from shardtune.configs.extras import import_extra
from shardtune.configs.model import LanguageModelSettings, LoraSettings
from shardtune.trainers.distributed.deepspeed_private import full_shape
from shardtune.trainers.distributed.weights import (
    expert_blocks,
    gathered,
    indexers,
    projectors,
    stacked_experts,
    towers,
    vision_towers,
)
from shardtune.trainers.lm.vocabulary import tables

_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses that layer in these, since Mamba's kernel reads its weight directly."""
_STACKS_OF_NAME = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), ("gate_up_proj", "up_proj")),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj",)),
}
"""What people call an expert's matrices -> the stacks of all experts that transformers keeps them in."""


def bitsandbytes() -> Any:
    """On some CPUs, importing it would fetch a kernel from the hub, for a layout of weights that is never used here."""
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)
    offline = patch("kernels.get_kernel", return_value=no_kernel) if find_spec("kernels") else nullcontext()
    with offline, torch.device("cpu"):  # its tables must have values, also if an empty model is being made
        return import_extra("bitsandbytes", "A model in 4 bits")


def peft() -> Any:
    if find_spec("bitsandbytes"):  # peft would import it
        bitsandbytes()
    return import_extra("peft", "LoRA")


def new_config(lm: PreTrainedModel, settings: LanguageModelSettings, tokens: Sequence[int]) -> Any:
    modules = _text_modules(lm)
    saved = _saved_modules(lm, modules, settings.lora_modules_to_save)
    saved += projectors(lm) if settings.train_projector else ()
    of_tower = {part for tower in vision_towers(lm) if settings.train_vision_tower for part in tower.modules()}
    modules |= {name: part for name, part in lm.named_modules() if part in of_tower}
    whole = _within([*saved, *projectors(lm)])
    modules = {name: part for name, part in modules.items() if not f"{name}.".startswith(whole)}
    layers, stacks = _targets(lm, modules, settings)
    if stacks and settings.use_dora:
        raise UserError("peft has no DoRA for stacks of experts. Give --lora_experts false, or leave out --use_dora.")
    return peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        target_modules=layers,
        target_parameters=stacks or None,
        modules_to_save=saved or None,
        ensure_weight_tying=is_tied(lm) and any(lm.get_submodule(name) is lm.get_input_embeddings() for name in saved),
        trainable_token_indices=token_rows(lm, tokens, saved) or None,
    )


def token_rows(lm: PreTrainedModel, tokens: Sequence[int], saved: Sequence[str]) -> dict[str, list[int]]:
    """The rows to train, in each table that is not trained whole."""
    return {name: sorted(tokens) for name in tables(lm) if tokens and not _ends_in(name, saved)}


def saves_head(lm: PreTrainedModel, settings: LoraSettings) -> bool:
    saved = _saved_modules(lm, _text_modules(lm), settings.lora_modules_to_save)
    return any(lm.get_output_embeddings() in lm.get_submodule(name).modules() for name in saved)


def add_adapters(lm: PreTrainedModel, config: Any, seed: int) -> None:
    torch.manual_seed(seed)  # loading draws other amounts of random numbers under each stage
    try:
        with injecting(lm, config):
            peft().get_peft_model(lm, config, autocast_adapter_dtype=False)  # ZeRO keeps the fp32 copy
    except ValueError as error:
        raise UserError(f"peft cannot adapt this model so: {first_line(error)}") from error


def is_of_base(name: str, tensor: torch.Tensor) -> bool:
    """For an entry in the state dict of a `LanguageModel` with adapters."""
    return name.startswith("lm.") and not tensor.requires_grad and ".modules_to_save." not in name


@contextmanager
def injecting(lm: PreTrainedModel, config: Any) -> Iterator[None]:
    unset_hf_deepspeed_config()  # or peft would gather tokens' rows itself, in a way that needs CUDA
    targets, names = config.target_modules, dict(lm.named_modules())
    keeps_targets = expert_blocks(lm) and not isinstance(targets, str) and all(name in names for name in targets or ())
    targets = set(targets or ())
    with (
        gathered((weight for table in tables(lm).values() for weight in table.parameters()), changes=True),
        patch("peft.tuners.lora.dora.gather_params_ctx", gathered),  # DoRA starts from each matrix's row lengths
    ):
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
    return list(dict.fromkeys([*tied, *saved])) if is_tied(lm) and set(tied) & set(saved) else saved


def _targets(lm: PreTrainedModel, modules: dict[str, nn.Module], settings: LoraSettings) -> tuple[list[str], list[str]]:
    """The linear layers to adapt, and the stacks of experts. The head is left out, as the loss reads its weight."""
    wanted = [] if settings.lora_target_modules == ["all-linear"] else settings.lora_target_modules
    if wanted == ["peft-default"]:
        wanted = _default_of_peft(lm, modules)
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

    if settings.lora_experts or (settings.lora_experts is None and wanted):
        if stacks and settings.lora_dropout:
            raise UserError("Adapters on experts have no dropout. Give --lora_dropout 0, or --lora_experts false.")
        return layers, stacks
    of_experts = [f"{name}.experts" if hasattr(block, "self_attn") else name for name, block in blocks.items()]
    if not (layers := [name for name in layers if not name.startswith(_within(of_experts))]):
        raise UserError("Without the experts, --lora_target_modules names no layer.")
    return layers, []


def _default_of_peft(lm: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    """What peft adapts if it is told nothing. Its table holds names, or a pattern."""
    kind = lm.config.model_type
    if not (targets := peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind)):
        raise UserError(f"peft has no default layers for {kind}. Name them as --lora_target_modules, or all-linear.")
    if isinstance(targets, str):
        return [name for name in modules if re.fullmatch(targets, name)]
    return [target for target in targets if any(_ends_in(name, [target]) for name in modules)]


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


def is_tied(lm: Any) -> bool:
    return lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
