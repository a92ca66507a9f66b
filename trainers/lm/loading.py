"""A causal language model's config and weights, from the hub or a folder. An empty model finds their faults first."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from shardtune.configs.errors import UserError
from shardtune.configs.hub import at_revision, name_and_revision
from shardtune.configs.model import FourBitSettings, LanguageModelSettings
from shardtune.configs.train import TrainSettings
from shardtune.data.hub.models import Commits, pinned
from shardtune.data.tokenizer import loading
from shardtune.trainers.distributed.weights import gathered, indexers, projectors, towers, vision_towers
from shardtune.trainers.lm import adapter_folder, four_bit, lora
from shardtune.trainers.lm.adapter_folder import PREFIX, ROWS, check_base, saved_name
from shardtune.trainers.lm.missing import missing_in_files, refuse_missing
from shardtune.trainers.lm.source import Names, read_tensors
from shardtune.trainers.lm.stored_adapter import load_adapter, merged, needs_whole_base, weights_in
from shardtune.trainers.lm.vocabulary import Vocabulary, tables
from shardtune.trainers.optim import freeze

log = logging.getLogger(__name__)

_DROPOUT = re.compile(r"dropout|pdrop")


def at_commits(settings: LanguageModelSettings, commits: Commits) -> dict[str, str | None]:
    """--model and --tokenizer as they are loaded: NAME@COMMIT, or a folder. An adapter's base joins `commits` too."""
    model, tokenizer = settings.model, settings.tokenizer
    if not Path(model).is_dir():
        model = at_revision(model, settings.revision)
    elif settings.revision:
        log.warning("--revision has no effect, as --model is a folder.")
    if tokenizer:
        tokenizer = pinned(model if tokenizer == settings.model else tokenizer, commits, "tokenizer of")
    model = adapter_folder.fetched(pinned(model, commits))
    if base := adapter_folder.base_of(model):
        pinned(base, commits)
    return {"model": model, "tokenizer": tokenizer}


def weights_of(settings: LanguageModelSettings) -> str:
    """--model, or an adapter's base, at the run's commit."""
    return pinned(adapter_folder.base_of(settings.model) or settings.model, dict(settings.hub_commits))


def load_config(name: str, trust_remote_code: bool, weights: str | None = None) -> PreTrainedConfig:
    """For an adapter, the config of its base, with the class that it was trained on. `weights` pins that base."""
    base = adapter_folder.base_of(name)
    source, revision = name_and_revision(weights or base or name)
    with loading("model", source):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code
        )
    if config.is_encoder_decoder or not _auto_class(config):
        raise UserError(f"{source} is a {config.model_type} model, which is not a causal language model.")
    if base and (causal := _causal_class(config)) and adapter_folder.is_for_text_class(name):
        config.architectures = [causal.__name__]
    return config


def dropout_rates(config: PreTrainedConfig) -> dict[str, float]:
    values = vars(config.get_text_config())
    return {name: rate for name, rate in values.items() if _DROPOUT.search(name) and type(rate) in (int, float)}


def with_dropout(config: PreTrainedConfig, rates: Mapping[str, float]) -> PreTrainedConfig:
    config = deepcopy(config)
    config.get_text_config().update(dict(rates))
    return config


def load_weights(
    settings: TrainSettings,
    config: PreTrainedConfig,
    vocabulary: Vocabulary,
    dtype: torch.dtype,
    seed: int,
    recomputes: bool,
) -> PreTrainedModel:
    config = with_dropout(config, dict.fromkeys(dropout_rates(config), settings.dropout))
    caps_attention = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {
        "dtype": dtype,
        "attn_implementation": "eager" if caps_attention else None,  # SDPA cannot cap
        "trust_remote_code": settings.trust_remote_code,
    }
    if settings.from_scratch:
        lm, missing = _initialised(config, options, seed), set[str]()
    elif settings.load_in_4bit:
        saved = partial(_saved_modules, settings)
        lm, missing = _load_four_bit(weights_of(settings), config, options, settings, saved)
    else:
        lm, missing = _load_base(weights_of(settings), config, options)
    if recomputes:
        lm.activation_checkpointing_enable({"use_reentrant": False})
    _prepare(lm, settings, vocabulary, seed)
    refuse_missing(weights_of(settings), missing, lm, settings)
    return lm


def empty_like_trained(settings: TrainSettings, config: PreTrainedConfig, vocabulary: Vocabulary) -> PreTrainedModel:
    """What `load_weights` would give, with no values. It finds the mistakes that that would."""
    base, lm = weights_of(settings), empty_base(settings, config)
    check_base(settings.model, base, settings.cache_dir)
    missing = set() if settings.from_scratch else missing_in_files(base, lm)
    if settings.load_in_4bit:
        _check_four_bit(settings.model, lm, _saved_modules(settings, lm))
    with torch.device("meta"):
        _prepare(lm, settings, vocabulary, seed=0)
    refuse_missing(base, missing, lm, settings)
    return lm


def empty_base(settings: LanguageModelSettings, config: PreTrainedConfig) -> PreTrainedModel:
    return empty_model(config, settings.trust_remote_code, name_and_revision(weights_of(settings))[1])


def empty_model(config: PreTrainedConfig, trust_remote_code: bool, revision: str | None = None) -> PreTrainedModel:
    """A model with the layers and shapes of the real one, which takes no memory."""
    # Code that comes with the model is fetched here, and transformers keeps that class for the weights.
    code = getattr(config, "auto_map", {}).get("AutoModelForCausalLM", "")
    pin = {"code_revision": revision} if code and "--" not in code and not _causal_class(config) else {}
    with loading("model", str(config.name_or_path)), torch.device("meta"):
        lm = _auto_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code, **pin)
    return cast(PreTrainedModel, lm)


def check_pretrained(name: str, config: PreTrainedConfig, trust_remote_code: bool, cache_dir: Path | None) -> None:
    """Find the mistakes that `load_pretrained` would, and another base than an adapter was trained on."""
    base = adapter_folder.base_of(name) or name
    check_base(name, base, cache_dir)
    lm = empty_model(config, trust_remote_code, name_and_revision(base)[1])
    missing = missing_in_files(base, lm)
    if base != name:
        with torch.device("meta"):
            Vocabulary.of(name, config).fit(lm)
            load_adapter(lm, name)
    refuse_missing(base, missing, lm)


def load_pretrained(
    name: str,
    config: PreTrainedConfig,
    options: Mapping[str, Any],
    merges: bool = False,
    asked: FourBitSettings | None = None,
) -> PreTrainedModel:
    """A model, or an adapter on its base. That is in 4 bits if it was so in training, unless `asked` says otherwise."""
    base, asked = adapter_folder.base_of(name) or name, asked or FourBitSettings.parse({})
    chosen = {flag: value for flag, value in asked.given().items() if flag in FourBitSettings.model_fields}
    settings = FourBitSettings.parse(four_bit.defaults(name, config, asked) | chosen)
    if settings.load_in_4bit:
        saved = adapter_folder.saved_modules(name) if base != name else []
        _check_four_bit(name, _empty_to_load(base, config, options), saved)
        lm, missing = _load_four_bit(base, config, options, settings, lambda empty: saved, unpacks=merges)
    else:
        lm, missing = _load_base(base, config, options)
    if merges:
        log.info("Merging the adapter into %s.", four_bit.weights_text(base, settings))
    if base != name:
        Vocabulary.of(name, config).fit(lm)
        adapted = load_adapter(lm, name)
    refuse_missing(base, missing, lm)
    return merged(adapted) if merges else lm


def unrounded(
    lm: PreTrainedModel, plain: PreTrainedModel, base: str, adapter: str | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The stored values of the trained weights that were rounded to `dtype` as they loaded, by their names in `lm`.

    `plain` is the empty base. The files are mapped, so no copy of the model is made.
    """
    trained = {name: weight for name, weight in lm.named_parameters(remove_duplicate=False) if weight.requires_grad}
    held = weights_in(lm, plain, adapter) if adapter else {}
    of_adapter = {name: held[saved_name(name)] for name in trained if saved_name(name) in held}
    yield from ((name, tensor) for name, tensor in of_adapter.items() if tensor.dtype != dtype)

    taken = {trained[name] for name in of_adapter}
    in_base = {_name_in_base(name): name for name, weight in trained.items() if weight not in taken}
    names = Names(plain)
    stored = read_tensors(base) if in_base.keys() & names.state.keys() else {}  # new adapters are in no file
    for place, tensor in names.loaded(stored, in_base, dtype):
        table, is_rows, _ = (name := in_base[place]).partition(ROWS)
        if is_rows:  # those of new tokens are not stored
            tokens = cast(Any, lm.get_submodule(table)).token_adapter.token_indices["default"]
            tensor = tensor[[token for token in tokens if token < len(tensor)]]
        yield name, tensor


def _name_in_base(name: str) -> str:
    return saved_name(name).removeprefix(PREFIX).replace(ROWS, ".weight").replace(".base_layer.", ".")


def _prepare(lm: PreTrainedModel, settings: TrainSettings, vocabulary: Vocabulary, seed: int) -> None:
    vocabulary.fit(lm)
    for unused in (*towers(lm), *indexers(lm)):  # no gradient reaches them, and weight decay must not either
        unused.requires_grad_(False)
    if not settings.use_lora:
        for tower in vision_towers(lm):
            tower.requires_grad_(settings.train_vision_tower)
        for projector in projectors(lm).values():
            projector.requires_grad_(bool(settings.train_projector))
    if adapter_folder.base_of(settings.model):
        load_adapter(lm, settings.model, settings.lora_dropout, vocabulary.untrained_ids)
    elif settings.use_lora:
        lora.add_adapters(lm, lora.new_config(lm, settings, vocabulary.special_ids + vocabulary.untrained_ids), seed)
    if not settings.trains:
        return
    _check_vision_flags(lm, settings)
    if settings.freeze and settings.use_lora:
        raise UserError("--use_lora freezes the whole model. In place of --freeze, give --lora_target_modules.")
    freeze(lm, settings.freeze)
    if settings.freeze and vocabulary.new_ids and not all(table.weight.requires_grad for table in tables(lm).values()):
        raise UserError("--freeze takes in the embeddings or the head, so new --special_tokens could not be learnt.")


def _check_vision_flags(lm: PreTrainedModel, settings: TrainSettings) -> None:
    def is_trained(parts: Iterable[nn.Module]) -> bool:
        return any(weight.requires_grad for part in parts for weight in part.parameters())

    for flag, parts in (("train_projector", projectors(lm).values()), ("train_vision_tower", vision_towers(lm))):
        if getattr(settings, flag) and not is_trained(parts):
            where = "the adapter has nothing there" if settings.use_lora else f"{type(lm).__name__} has no such part"
            raise UserError(f"--{flag}: {where}. Give --{flag} false.")
    if settings.train_projector is False and is_trained(projectors(lm).values()):
        raise UserError(
            "An adapter is trained with all that it holds, and so its projector. Leave out --train_projector."
        )


def _load_base(name: str, config: PreTrainedConfig, options: Mapping[str, Any]) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that its files lack."""
    name, revision = name_and_revision(name)
    with loading("weights of", name):
        loaded: Any = _auto_class(config).from_pretrained(
            name, revision=revision, config=config, output_loading_info=True, **options
        )
    return loaded[0], set(loaded[1]["missing_keys"])


def _load_four_bit(
    name: str,
    config: PreTrainedConfig,
    options: Mapping[str, Any],
    settings: FourBitSettings,
    saved: Callable[[PreTrainedModel], Sequence[str]],
    unpacks: bool = False,
) -> tuple[PreTrainedModel, set[str]]:
    """With its linear layers in 4 bits, but for the `saved` ones. If it `unpacks` them again, it is on the host."""
    from shardtune.trainers.lm import four_bit_layers  # it needs the extra

    options = {**options, "device_map": "cpu"} if unpacks else {**options}
    with four_bit_layers.streaming():
        if not (is_stored := bool(four_bit.as_stored(config))):
            empty = _empty_to_load(name, config, options)  # only here does ZeRO-3 leave it alone
            whole = four_bit.left_whole(empty, saved(empty))
            options["quantization_config"] = BitsAndBytesConfig(**settings.four_bit, llm_int8_skip_modules=whole)
        lm, missing = _load_base(name, config, options)
    four_bit_layers.take_over(lm, is_stored)
    if unpacks:
        four_bit_layers.unpack(lm)
    return lm, missing


def _empty_to_load(name: str, config: PreTrainedConfig, options: Mapping[str, Any]) -> PreTrainedModel:
    return empty_model(config, options["trust_remote_code"], name_and_revision(name)[1])


def _saved_modules(settings: TrainSettings, empty: PreTrainedModel) -> list[str]:
    if adapter_folder.base_of(settings.model):
        return adapter_folder.saved_modules(settings.model)
    return [*settings.lora_modules_to_save, *(projectors(empty) if settings.train_projector else ())]


def _check_four_bit(model: str, empty: PreTrainedModel, saved: Sequence[str]) -> None:
    lora.bitsandbytes()
    four_bit.check_saved(empty, saved)
    if adapter_folder.base_of(model) and needs_whole_base(model):
        raise UserError(f"{model} is a PiSSA or OLoRA adapter, which changes its base. That cannot be in 4 bits.")


def _initialised(config: PreTrainedConfig, options: Mapping[str, Any], seed: int) -> PreTrainedModel:
    """The weights that plain transformers draws on the CPU from this seed, under any stage and on any ranks."""

    def build() -> PreTrainedModel:
        torch.manual_seed(seed)
        return cast(PreTrainedModel, _auto_class(config).from_config(deepcopy(config), **options))

    lm = build()
    if is_deepspeed_zero3_enabled():
        # A partitioned model draws other numbers, and on the device. So one rank builds a whole one in host memory,
        # as it does for every export, and hands out its weights.
        unset_hf_deepspeed_config()
        whole = build() if torch.distributed.get_rank() == 0 else None
        for name, parameter in lm.named_parameters():
            with gathered([parameter], changes=True):
                if whole is not None:
                    parameter.data.copy_(whole.get_parameter(name).data)
    return lm


def _auto_class(config: PreTrainedConfig) -> Any:
    """What loads the class that the model was published in. For some multimodal ones the causal class is another."""
    causal = _causal_class(config)
    if "AutoModelForCausalLM" in getattr(config, "auto_map", ()) and not causal:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not is_for_text_alone(config):
        return AutoModelForMultimodalLM
    return causal and AutoModelForCausalLM


def is_for_text_alone(config: PreTrainedConfig) -> bool:
    """Whether a multimodal model was saved in a class that has no towers."""
    causal = _causal_class(config)
    return bool(causal) and config.architectures == [causal.__name__] and not hasattr(causal, "get_image_features")


def _causal_class(config: PreTrainedConfig) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
