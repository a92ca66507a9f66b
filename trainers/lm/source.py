"""The files of the model that a run starts from, which its exports take after."""

import json
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from shardtune.data.hub.models import model_file
from shardtune.data.tokenizer import loading

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SIDE_FILES = (
    *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre", "audio_pre")),
    *("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USAGE_POLICY"),
)
_TOKENIZER_FILES = ("tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "special_tokens_map.json")
"""transformers no longer writes these, and other programs read them."""


@dataclass(frozen=True)
class SourceFiles:
    tensors: dict[str, Tensor]
    """Under their stored names. Their files are mapped, so they take no memory, and outlast being moved or deleted."""
    side_files: dict[str, bytes]

    @classmethod
    def open(cls, model: str, with_tokenizer: bool) -> Self:
        with loading("weights of", model):
            found = next(filter(None, (model_file(model, name) for name in _WEIGHTS)), None)
            files = [found] if found else []
            if found and found.suffix == ".json":
                shards = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
                files = [found.with_name(shard) for shard in shards]
            tensors = {name: tensor for file in files for name, tensor in load_state_dict(str(file)).items()}
        names = _SIDE_FILES + _TOKENIZER_FILES * with_tokenizer
        return cls(tensors, {name: file.read_bytes() for name in names if (file := model_file(model, name))})


class Names:
    """Where transformers puts a stored tensor. It renames some, and stacks or splits others, such as experts."""

    def __init__(self, lm: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(lm)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.prefix, self.state = lm.base_model_prefix, lm.state_dict()

    def place(self, stored: str) -> tuple[str, str | None]:
        """The model's name for it, and if it is not that tensor as it stands, which part of it."""
        name, pattern = rename_source_key(stored, self.renamings, self.converters, self.prefix, self.state)
        if name not in self.state and stored in self.state:
            return stored, None
        return name, pattern and rename_source_key(stored, self.renamings, [])[0].removeprefix(f"{self.prefix}.")
