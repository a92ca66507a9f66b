"""An adapter's folder, as peft, transformers and vLLM take it, with a note of the base that it was trained on."""

import json
import operator
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from pydantic import field_validator
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from shardtune.configs.errors import UserError
from shardtune.configs.files import read_config
from shardtune.configs.hub import at_revision, name_and_revision
from shardtune.configs.model import FourBitSettings
from shardtune.data.hub.models import model_file, pinned
from shardtune.data.storage.cache import model_digest
from shardtune.data.storage.versioned import Versioned
from shardtune.data.tokenizer import loading
from shardtune.trainers.lm.source import weight_files

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE = "adapter_base.json"
PREFIX = "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"
_PICKLED = "adapter_model.bin"
FILES = (
    *(CONFIG, WEIGHTS, _PICKLED, BASE, "generation_config.json", "*processor_config.json", "prompting.json"),
    *("tokenizer*.json", "tokeniz*.model", "tokenization_*.py", "*.tiktoken", "*_tokens*.json", "spiece.model"),
    *("vocab.json", "merges.txt", "tekken.json", "chat_template.j*"),
)

_ADAPTER_NAME = re.compile(r"(?<=magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default(?=\.|$)")
_WRAPPER = re.compile(r"^module\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_HEAD = re.compile(r"\.(lm_head|embed_out)\.(?!token_adapter)")
_TABLE = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def fetched(model: str) -> str:
    """An adapter on the hub as its folder in the hub's cache, and any other model as it is."""
    if Path(model).is_dir() or not model_file(model, CONFIG):
        return model
    name, revision = name_and_revision(model)
    with loading("adapter", model):
        return snapshot_download(name, revision=revision, allow_patterns=list(FILES), ignore_patterns="*/*")


def base_of(model: str | Path) -> str | None:
    """The model that `model` adapts, if it is an adapter's folder. A hub name may come with its @REVISION."""
    if not (path := Path(model) / CONFIG).is_file():
        return None
    config = read_config(path)
    base, revision = str(config.get("base_model_name_or_path")), config.get("revision")
    is_revision = revision != "unsloth" and not Path(base).is_dir()  # Unsloth used to sign its adapters there
    return at_revision(base, revision) if is_revision else base


def tokenizer_of(model: str, base: str | None = None) -> str:
    """Where a model's tokenizer is. Many adapters come without one, and use their base's."""
    return model if any(Path(model).glob("tokenizer*")) else base or base_of(model) or model


def set_base(folder: Path, base: str) -> None:
    name, revision = name_and_revision(base)
    changes = {"base_model_name_or_path": name, "revision": revision, "inference_mode": True}
    config = read_config(folder / CONFIG) | changes
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def read_weights(folder: str | Path) -> dict[str, Tensor]:
    """The file is mapped, and not read. Of a pickle, only tensors are taken."""
    path = next((path for name in (WEIGHTS, _PICKLED) if (path := Path(folder, name)).is_file()), None)
    with loading("adapter", str(folder)):
        return load_state_dict(str(path), weights_only=True) if path else {}


def write_weights(weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are named as in the model. As in peft, tied tables are written twice, and their trained rows once."""
    weights = without_tied_rows(weights, operator.is_)
    save_file({saved_name(name): each.clone() for name, each in weights.items()}, folder / WEIGHTS, {"format": "pt"})


def without_tied_rows(weights: dict[str, Tensor], are_tied: Callable[[Tensor, Tensor], bool]) -> dict[str, Tensor]:
    """Less the head's trained rows, if they are those of the embeddings."""
    rows = sorted((name for name in weights if ROWS in name), key=lambda name: "lm_head" in name)
    if len(rows) == 2 and are_tied(weights[rows[0]], weights[rows[1]]):
        return {name: tensor for name, tensor in weights.items() if name != rows[1]}
    return weights


def saved_name(name: str) -> str:
    """What the file calls a tensor of the model."""
    return PREFIX + _ADAPTER_NAME.sub("", name)


def unwrapped(name: str) -> str:
    """Without the traces of torch.compile, DDP and FSDP, which some trainers save."""
    return _WRAPPER.sub("", name)


def trained_tokens(folder: str | Path) -> set[int]:
    """The tokens whose rows alone the adapter holds."""
    trained = read_config(Path(folder) / CONFIG).get("trainable_token_indices") or []
    return {token for each in trained.values() for token in each} if isinstance(trained, dict) else set(trained)


def rows_needed(folder: str | Path) -> int:
    """The least vocabulary that the adapter fits, which new tokens make larger than its base's."""
    whole = [len(tensor) for name, tensor in read_weights(folder).items() if _TABLE.search(name)]
    return max([0, *whole, *(token + 1 for token in trained_tokens(folder))])


def trains_head(folder: str | Path) -> bool:
    """Whether the adapter changes all of the head's rows."""
    is_with_embeddings = read_config(Path(folder) / CONFIG).get("ensure_weight_tying") and whole_tables(folder)
    return bool(is_with_embeddings) or any(_HEAD.search(name) for name in read_weights(folder))


def whole_tables(folder: str | Path) -> set[str]:
    return {found[1] for name in read_weights(folder) if (found := _TABLE.search(name))}


def has_frozen_tables(folder: str | Path) -> bool:
    """peft adds the base's embeddings to an adapter if they were resized or adapted."""
    config, saved = read_config(Path(folder) / CONFIG), {name.rpartition(".")[2] for name in saved_modules(folder)}
    return not whole_tables(folder) <= saved and not (saved and config.get("ensure_weight_tying"))


def is_for_text_class(folder: str | Path) -> bool:
    """Whether its layers are named as in a class for text alone, which some multimodal models also load in."""
    names = read_weights(folder)
    return bool(names) and not any(".language_model." in name or ".text_model." in name for name in names)


class AdapterBase(Versioned):
    """It has a file of its own, as peft warns of a key in its config that it does not know."""

    format_version: int = 2
    digest: str
    """Of its weights and config, so that a copy is known anywhere."""
    commit: str = ""
    """For a hub name. With it no weights need be at hand."""
    four_bit: dict[str, Any] = {}
    """The settings with which it was quantised, if it was."""

    @field_validator("four_bit")
    @classmethod
    def _check_four_bit(cls, stated: dict[str, Any]) -> dict[str, Any]:
        return FourBitSettings.model_validate(stated).four_bit

    def is_in(self, base: str, cache_dir: Path | None) -> bool:
        return bool(self.commit and self.commit == _commit(base)) or self.digest == _digest(base, cache_dir)


def note_base(adapter: Path, base: str, cache_dir: Path | None, four_bit: dict[str, Any] | None = None) -> None:
    """Without `four_bit`, the base is quantised as the one before it was."""
    four_bit = four_bit_of(adapter) if four_bit is None else four_bit
    AdapterBase(digest=_digest(base, cache_dir), commit=_commit(base), four_bit=four_bit).write(adapter / BASE)


def four_bit_of(adapter: str | Path) -> dict[str, Any]:
    return AdapterBase.read(path).four_bit if (path := Path(adapter, BASE)).is_file() else {}


def saved_modules(folder: str | Path) -> list[str]:
    """Those that the adapter holds whole."""
    return list(read_config(Path(folder) / CONFIG).get("modules_to_save") or ())


def check_base(adapter: str | Path, base: str, cache_dir: Path | None, shown: str | Path | None = None) -> None:
    """An adapter from another trainer has no such file. `shown` is what the user calls the adapter."""
    path = Path(adapter, BASE)
    if path.is_file() and not AdapterBase.read(path).is_in(base, cache_dir):
        raise other_base(shown or adapter, base)


def other_base(adapter: str | Path, base: str) -> UserError:
    return UserError(
        f"{base} holds other weights than {adapter} was trained on, or another config. Name the original as BASE, "
        "and use the folder that this makes:\n"
        f"  shardtune export --checkpoint {shlex.quote(str(adapter))} --model BASE --merge_lora false "
        "--output_dir NEW\nIf the adapter is meant to run on another base, add --allow_other_base."
    )


def _commit(model: str) -> str:
    return "" if Path(model).is_dir() else str(name_and_revision(pinned(model, {}))[1])


def _digest(model: str, cache_dir: Path | None) -> str:
    """A hub model is downloaded."""
    files = [] if Path(model).is_dir() else [*weight_files(model), *filter(None, [model_file(model, "config.json")])]
    return model_digest(files[0].parent if files else Path(model), cache_dir)
