"""Weights that a model's files lack, or hold in another shape than its config asks for."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel
from transformers.utils import logging as hf_logging

from shardtune.configs.errors import UserError, listed
from shardtune.configs.train import TrainSettings
from shardtune.data.tokenizer import loading
from shardtune.trainers.distributed.weights import towers, vision_parts
from shardtune.trainers.lm import four_bit
from shardtune.trainers.lm.source import is_at_hand, read_tensors
from shardtune.trainers.objectives import objective_of

_UNSEEING = WeakKeyDictionary[PreTrainedModel, list[str]]()
"""The weights of a loaded model's vision tower and projector that are random, and stay so. Text does without them."""


def missing_in_files(model: str, empty: PreTrainedModel) -> set[str]:
    """What loading will find, from the files' headers. Nothing is downloaded, and their faults are left to loading."""
    config, stored = deepcopy(empty.config), {}
    if four_bit.as_stored(config) or not four_bit.quantisation_config(config):
        with suppress(UserError):
            stored = read_tensors(model, device="meta") if is_at_hand(model) else {}
    if not stored:
        return set()
    if four_bit.as_stored(config):
        stored = four_bit.with_full_shapes(stored, empty)
        four_bit.without_quantisation(config)
    options: dict[str, Any] = {"device_map": "meta", "use_kernels": False}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with loading("weights of", model), ExitStack() as quiet:
        quiet.callback(hf_logging.set_verbosity, hf_logging.get_verbosity())
        hf_logging.set_verbosity_error()  # its report comes when the weights load
        loaded: Any = type(empty).from_pretrained(None, config=config, state_dict=stored, **options)
    for name, found, wanted in sorted(loaded[1]["mismatched_keys"]):
        raise UserError(
            f"{model} holds {name} in the shape {list(found)}, and its config.json asks for {list(wanted)}. "
            "Use the config that was saved with the weights."
        )
    return set(loaded[1]["missing_keys"])


def refuse_missing(
    model: str, missing: Collection[str], lm: PreTrainedModel, settings: TrainSettings | None = None
) -> None:
    """transformers would start such weights at random. Only training, with its `settings`, can make up for that.

    `lm` has its adapters, if any.
    """
    if not missing:
        return
    unused = set(towers(lm))
    in_towers = tuple(f"{name}." for name, part in lm.named_modules() if part in unused)
    in_adapter = tuple(f"{name}." for name, part in lm.named_modules() if hasattr(part, "modules_to_save"))
    excused = in_towers + in_adapter
    state, of_vision = lm.state_dict(keep_vars=True), tuple(f"{name}." for name in vision_parts(lm))
    is_trained = bool(settings and settings.trains)
    _UNSEEING[lm] = sorted(
        name
        for name in missing
        if name.startswith(of_vision) and not name.startswith(in_adapter)
        if not (is_trained and name in state and state[name].requires_grad)
    )
    advice = "Check that its config.json belongs to its weights, and that no file is missing."
    if settings and settings.trains:
        if not settings.init_missing_weights:
            excused, advice = (), f"{advice} To train them from there, add --init_missing_weights."
        elif objective_of(settings).reference:
            excused = in_towers
            advice = "The objective takes the starting model as its reference. First train them with sft."
        elif settings.use_lora:
            advice = "An adapter would neither train nor keep them. Name their modules in --lora_modules_to_save."
        elif settings.freeze:
            excused += tuple(name for name, each in lm.state_dict(keep_vars=True).items() if each.requires_grad)
            advice = "Leave them out of --freeze, so that they are trained."
        else:
            return
    if needed := sorted(name for name in missing if not name.startswith(excused)):
        names = listed(needed, 3)
        raise UserError(f"{model} lacks {len(needed)} of its weights ({names}), which would start at random. {advice}")


def refuse_missing_vision(lm: PreTrainedModel) -> None:
    """For a model that is to be given pictures."""
    if names := _UNSEEING.get(lm):
        raise UserError(
            f"The model's files lack {len(names)} weights that pictures need ({listed(names, 3)}). To train them from "
            "a random start, add --init_missing_weights and --train_vision_tower."
        )
