"""An adapter's folder, as peft, transformers and vLLM take it."""

import json
import re
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from shardtune.configs.files import read_config
from shardtune.data.tokenizer import loading

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
_TABLE = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def base_of(model: str | Path) -> str | None:
    """The model that `model` adapts, if it is an adapter's folder."""
    path = Path(model) / CONFIG
    return str(read_config(path).get("base_model_name_or_path")) if path.is_file() else None


def set_base(folder: Path, base: str) -> None:
    config = json.loads((folder / CONFIG).read_bytes()) | {"base_model_name_or_path": base, "inference_mode": True}
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def write_weights(weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are named as in the model. Tied ones are written twice."""
    state = {f"base_model.model.{_ADAPTER_NAME.sub('', name)}": tensor.clone() for name, tensor in weights.items()}
    save_file(state, folder / WEIGHTS, {"format": "pt"})


def trained_tokens(folder: str | Path) -> set[int]:
    """The tokens whose rows alone the adapter holds."""
    trained = read_config(Path(folder) / CONFIG).get("trainable_token_indices") or []
    return {token for each in trained.values() for token in each} if isinstance(trained, dict) else set(trained)


def rows_needed(folder: str | Path) -> int:
    """The least vocabulary that the adapter fits, which new tokens make larger than its base's."""
    whole = [len(tensor) for name, tensor in _weights(folder).items() if _TABLE.search(name)]
    return max([0, *whole, *(token + 1 for token in trained_tokens(folder))])


def whole_tables(folder: str | Path) -> set[str]:
    return {found[1] for name in _weights(folder) if (found := _TABLE.search(name))}


def has_frozen_tables(folder: str | Path) -> bool:
    """peft adds the base's embeddings to an adapter if they were resized or adapted."""
    config = read_config(Path(folder) / CONFIG)
    saved = {name.rpartition(".")[2] for name in config.get("modules_to_save") or ()}
    return not whole_tables(folder) <= saved and not (saved and config.get("ensure_weight_tying"))


def is_for_text_class(folder: str | Path) -> bool:
    """Whether its layers are named as in a class for text alone, which some multimodal models also load in."""
    names = _weights(folder)
    return bool(names) and not any(".language_model." in name for name in names)


def _weights(folder: str | Path) -> dict[str, Tensor]:
    """The file is mapped, and not read."""
    with loading("adapter", str(folder)):
        return load_file(path) if (path := Path(folder) / WEIGHTS).is_file() else {}
