"""A language model as a folder that plain transformers loads."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from shutil import move
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from shardtune.configs.train import LanguageModelSettings
from shardtune.data.tokenizer import loading
from shardtune.trainers.lm import lora
from shardtune.trainers.lm.loading import dropout_rates, empty_model, with_dropout


def write_configs(lm: PreTrainedModel, as_loaded: PreTrainedConfig, stop_ids: Sequence[int], folder: Path) -> None:
    config = with_dropout(lm.config, dropout_rates(as_loaded))
    config.architectures, config.dtype = [type(lm).__name__], lm.dtype
    if lm.is_remote_code():
        custom_object_save(lm, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)

    generation = deepcopy(lm.generation_config)
    own_stops = [] if generation.eos_token_id is None else torch.tensor(generation.eos_token_id).flatten().tolist()
    generation.eos_token_id = list(dict.fromkeys([*stop_ids, *own_stops])) or None
    generation._from_model_config = False  # else loading may rebuild it from config.json, with the old stop ids
    generation.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some that load well


def write_weights(settings: LanguageModelSettings, weights: dict[str, Tensor], folder: Path) -> None:
    """Add the weights to a folder that holds the configs. An empty model knows how their files are laid out."""
    weights = {name.removeprefix("lm."): tensor for name, tensor in weights.items()}
    with loading("model", str(folder)):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if settings.use_lora:
        lora.write_adapter(settings, weights, folder)
        if not settings.merge_lora:
            (folder / "config.json").unlink()  # with it, transformers would look for whole weights here
            return
        weights = lora.take_merged_weights(settings, config, folder)

    lm = empty_model(config, settings.trust_remote_code)
    lm.generation_config = GenerationConfig()
    state = {
        name: tensor.to(config.dtype) if tensor.is_floating_point() else tensor for name, tensor in weights.items()
    }
    for copy in lm.all_tied_weights_keys:
        state.pop(copy, None)
    with TemporaryDirectory(dir=folder) as draft:
        lm.save_pretrained(draft, state_dict=state)
        for path in Path(draft).glob("*.safetensors*"):
            move(path, folder)
