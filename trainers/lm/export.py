"""A language model as a folder like the one that it came from: its class, tensor names, types and side files.

A folder is first described, with all but the trained weights. A checkpoint holds that, so it needs no source to export.
"""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardtune.configs.errors import UserError
from shardtune.configs.train import LanguageModelSettings
from shardtune.data.storage.atomic import write_json
from shardtune.data.storage.versioned import Versioned
from shardtune.data.tokenizer import load_tokenizer
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.lm.loading import dropout_rates, empty_model, load_config, load_pretrained, with_dropout
from shardtune.trainers.lm.refusals import DEQUANTISED, quantisation_of
from shardtune.trainers.lm.source import Names, SourceFiles, side_files_of

log = logging.getLogger(__name__)

_STORED = "stored_tensors.json"
_CARRIED = "carried.safetensors"
_SHARD_SIZE = "50GB"


class StoredTensors(Versioned):
    dtypes: dict[str, str]
    """The type of each tensor in the source's files, by its name there."""


def write_configs(
    lm: PreTrainedModel, as_loaded: PreTrainedConfig, stop_ids: Sequence[int], folder: Path, keeps_dtypes: bool
) -> None:
    config = with_dropout(lm.config, dropout_rates(as_loaded))
    config.architectures, config.dtype = [type(lm).__name__], lm.dtype
    if keeps_dtypes:
        _copy_dtypes(as_loaded, config)
    if lm.is_remote_code():
        custom_object_save(lm, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)

    generation = deepcopy(lm.generation_config)
    own_stops = [] if generation.eos_token_id is None else torch.tensor(generation.eos_token_id).flatten().tolist()
    generation.eos_token_id = list(dict.fromkeys([*stop_ids, *own_stops])) or None
    generation._from_model_config = False  # else loading may rebuild it from config.json, with the old stop ids
    generation.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some that load well


def write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_bytes(content)


def describe_tensors(lm: PreTrainedModel, source: SourceFiles, folder: Path) -> None:
    """Note the source's names and types. Carry what the model did not load, or holds frozen in another type."""
    names, state = Names(lm), lm.state_dict(keep_vars=True)
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in source.tensors.items()}
    StoredTensors(dtypes=dtypes).write(folder / _STORED)
    carried = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in source.tensors.items()
        if (own := state.get(names.place(name)[0])) is None or not (own.requires_grad or own.dtype == tensor.dtype)
    }
    save_file(carried, folder / _CARRIED)


def write_weights(settings: LanguageModelSettings, weights: dict[str, Tensor], folder: Path) -> None:
    """Complete a described folder."""
    weights = {name.removeprefix("lm."): tensor for name, tensor in weights.items() if name.startswith("lm.")}
    if settings.use_lora:
        adapter_folder.write_weights(weights, folder)
        (folder / "config.json").unlink()  # with it, transformers would look for whole weights here
        if settings.merge_lora:
            merge_adapter(folder, settings.trust_remote_code)
        return
    dtypes, carried = {}, {}
    if (folder / _STORED).is_file():
        dtypes = {name: getattr(torch, dtype) for name, dtype in StoredTensors.read(folder / _STORED).dtypes.items()}
        carried = load_file(folder / _CARRIED)
    _write_as_stored(
        load_config(str(folder), settings.trust_remote_code),
        settings.trust_remote_code,
        weights,
        dtypes,
        carried,
        folder,
    )
    for name in (_STORED, _CARRIED):
        (folder / name).unlink(missing_ok=True)


def merge_adapter(folder: Path, trust_remote_code: bool) -> None:
    """Make an adapter's folder that of a whole model."""
    base, options = str(adapter_folder.base_of(folder)), {"dtype": "auto", "trust_remote_code": trust_remote_code}
    as_published = load_config(base, trust_remote_code)
    lm: Any = load_pretrained(str(folder), load_config(str(folder), trust_remote_code), options, merges=True)
    source, config, text = (
        SourceFiles.open(base, with_tokenizer=False),
        deepcopy(as_published),
        lm.config.get_text_config(),
    )
    config.get_text_config().update({name: size for name, size in vars(text).items() if name.startswith("vocab_size")})
    if lm.get_output_embeddings().weight is not lm.get_input_embeddings().weight:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if lm.is_remote_code():
        custom_object_save(lm, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)
    write_side_files(
        source.side_files | {"generation_config.json": lm.generation_config.to_json_string().encode()}, folder
    )
    for path in folder.glob("adapter_*"):
        path.unlink()
    dtypes = {name: tensor.dtype for name, tensor in source.tensors.items()}
    _write_as_stored(lm.config, trust_remote_code, lm.state_dict(keep_vars=True), dtypes, source.tensors, folder)


def write_dequantised(model: str, trust_remote_code: bool, folder: Path) -> None:
    config = load_config(model, trust_remote_code)
    if quantisation_of(config) not in DEQUANTISED:
        raise UserError(f"{model} is neither an adapter nor in FP8 or MXFP4. Name a --checkpoint to export.")
    log.info("Turning the %s weights of %s to bf16.", str(quantisation_of(config)).upper(), model)
    for each in (config, config.get_text_config()):
        getattr(each, "quantization_config", {}).update(dequantize=True)
    lm = load_pretrained(model, config, {"dtype": torch.bfloat16, "trust_remote_code": trust_remote_code})
    for each in (lm.config, lm.config.get_text_config()):
        vars(each).pop("quantization_config", None)
    write_configs(lm, config, [], folder, keeps_dtypes=False)
    load_tokenizer(model, trust_remote_code).save_pretrained(folder)
    write_side_files(side_files_of(model, with_tokenizer=True), folder)
    _write_as_stored(lm.config, trust_remote_code, lm.state_dict(keep_vars=True), {}, {}, folder)


def _write_as_stored(
    config: PreTrainedConfig,
    trust_remote_code: bool,
    weights: dict[str, Tensor],
    dtypes: dict[str, torch.dtype],
    carried: dict[str, Tensor],
    folder: Path,
) -> None:
    """Write the model's `weights` under the names and in the types of `dtypes`, and any others as transformers would.

    A `carried` tensor stands for a weight that is merely its rounded copy.
    """
    lm = empty_model(config, trust_remote_code)
    names = Names(lm)
    places = {stored: names.place(stored) for stored in dtypes}
    state = {stored: weights[name] for stored, (name, part) in places.items() if not part and name in weights}
    taken, rest = {id(tensor) for tensor in state.values()}, {}
    for name in sorted(weights, key=lambda name: name in lm.all_tied_weights_keys):  # a tied weight is written once
        if id(weights[name]) not in taken:
            taken.add(id(weights[name]))
            rest[name] = weights[name].detach()
    spelled = {place: stored for stored, place in places.items()}
    state |= {
        spelled.get(names.place(name), name): tensor for name, tensor in revert_weight_conversion(lm, rest).items()
    }

    for name, tensor in state.items():
        is_unchanged = name in carried and torch.equal(carried[name].to(tensor.dtype), tensor)
        state[name] = carried[name] if is_unchanged else tensor.detach().to(dtypes.get(name, tensor.dtype))
    state |= {name: tensor for name, tensor in carried.items() if places[name][0] not in weights}
    _write_shards(state, folder)


def _write_shards(state: dict[str, Tensor], folder: Path) -> None:
    shards = split_torch_state_dict_into_shards(state, max_shard_size=_SHARD_SIZE)
    for file, names in shards.filename_to_tensors.items():
        first_at = {state[name].data_ptr(): name for name in names}  # a file holds tied weights as two
        tensors = {name: state[name].contiguous() for name in names}
        copies = {name: tensors[name].clone() for name in names if first_at[state[name].data_ptr()] != name}
        save_file(tensors | copies, folder / file, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def _copy_dtypes(original: PreTrainedConfig, config: PreTrainedConfig) -> None:
    config.dtype = original.dtype
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            _copy_dtypes(getattr(original, key), getattr(config, key))
