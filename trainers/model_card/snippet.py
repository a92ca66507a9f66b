"""The Python in a model card, which loads the model in a folder and uses it once."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from transformers.models.auto import modeling_auto

from shardtune.configs.files import read_config
from shardtune.configs.model import FourBitSettings
from shardtune.configs.plugins import names_code
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.trainers.features.model import is_feature_model, read_model_config
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.model_card.provenance import Provenance, runs_code

_FEATURES = """\
model = FeatureModel.load(path{network})
rows = {{name: torch.zeros(1, *each.shape) for name, each in model.config.inputs.items()}}  # put yours here
print(model(**rows))"""
_MESSAGES = 'messages = [{"role": "user", "content": "Hello"}]'
_CHAT = 'ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids'
_STYLED = "ids = torch.tensor([prompt_ids(path, tokenizer, messages)])  # the prompt as it was trained"
_TEXT = 'ids = tokenizer("Once upon a time", return_tensors="pt").input_ids'
_IDS = "ids = torch.tensor([[0]])  # the model has no tokenizer"
_GENERATE = "reply = model.generate(ids.to(model.device), max_new_tokens=32)[0, ids.shape[1] :]"
_ON_A_PICTURE = """\
processor = AutoProcessor.from_pretrained(path{trust})
picture = Image.new("RGB", (512, 512), "white")  # put yours here
parts = [{{"type": "image", "image": picture}}, {{"type": "text", "text": "What is this?"}}]
messages = [{{"role": "user", "content": parts}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device, model.dtype)
reply = model.generate(**inputs, max_new_tokens=32)[0, inputs.input_ids.shape[1] :]
print(processor.decode(reply, skip_special_tokens=True))"""
_HEADS = ("lm_head", "embed_out")
_IMPORTS = {
    "huggingface_hub": ["snapshot_download"],
    "peft": ["PeftConfig", "PeftModel"],
    "PIL": ["Image"],
    "shardtune.launch.api": ["FeatureModel", "prompt_ids"],
    "transformers": [
        "AutoModelForCausalLM",
        "AutoModelForMultimodalLM",
        "AutoProcessor",
        "AutoTokenizer",
        "BitsAndBytesConfig",
        "GenerationConfig",
    ],
}


class Place(NamedTuple):
    """On the hub."""

    name: str
    branch: str | None = None


def snippet(folder: Path, provenance: Provenance, place: Place | None) -> str:
    code = _for_features(folder) if is_feature_model(folder) else _for_language(folder, provenance)
    if not place:
        path = '"."  # this folder'
    elif place.branch or "FeatureModel" in code or _STYLED in code:
        branch = f", revision={json.dumps(place.branch)}" if place.branch else ""
        path = f"snapshot_download({json.dumps(place.name)}{branch})"
    else:
        path = json.dumps(place.name)
    code = f"path = {path}\n{code}"
    imports = ["import torch"] if "torch." in code else []
    for module, names in _IMPORTS.items():
        if used := [name for name in names if re.search(rf"\b{name}[.(]", code)]:
            imports.append(f"from {module} import {', '.join(used)}")
    return "\n".join([*imports, "", code])


def without_folder(reference: str) -> str:
    """file.py:name, for a file in the reader's working directory."""
    return Path(reference).name if names_code(reference) else reference


def _for_features(folder: Path) -> str:
    network = read_model_config(folder).model
    return _FEATURES.format(network=f", network={json.dumps(without_folder(network))}" if names_code(network) else "")


def _for_language(folder: Path, provenance: Provenance) -> str:
    is_adapter = bool(adapter_folder.base_of(folder))
    has_code = bool(provenance.base and provenance.base.runs_code) if is_adapter else runs_code(folder / "config.json")
    trust = ", trust_remote_code=True" if has_code or any(folder.glob("tokenization_*.py")) else ""
    lines = _adapter(folder, trust) if is_adapter else [_whole(folder, trust)]
    style = Prompting.read(folder / PROMPTING).prompt_style if (folder / PROMPTING).is_file() else None
    if provenance.is_of_pictures and style == "chat":  # the processor knows no other style
        return "\n".join([*lines, _ON_A_PICTURE.format(trust=trust)])

    has_tokenizer = any(folder.glob("tokenizer*"))
    if not has_tokenizer and provenance.training:
        return "\n".join([*lines, _IDS, _GENERATE, "print(reply.tolist())"])
    source = "path" if has_tokenizer or not is_adapter else "config.base_model_name_or_path, revision=config.revision"
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained({source}{trust})")
    if style:
        lines += [_MESSAGES, _CHAT if style == "chat" else _STYLED]
    elif any(folder.glob("chat_template.*")) and not (provenance.training and provenance.training.task == "tokens"):
        lines += [_MESSAGES, _CHAT]
    else:
        lines.append(_TEXT)
    return "\n".join([*lines, _GENERATE, "print(tokenizer.decode(reply, skip_special_tokens=True))"])


def _whole(folder: Path, trust: str) -> str:
    kind = next(iter(read_config(folder / "config.json").get("architectures") or ()), None)
    is_multimodal = kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values()
    return f'model = {_auto_class(is_multimodal)}.from_pretrained(path, device_map="auto"{trust})'


def _adapter(folder: Path, trust: str) -> list[str]:
    load = f"{_auto_class(not adapter_folder.is_for_text_class(folder))}.from_pretrained"
    lines, options = ["config = PeftConfig.from_pretrained(path)"], f'device_map="auto"{trust}'
    if four_bit := FourBitSettings.parse(adapter_folder.four_bit_of(folder)).four_bit:
        if saved := adapter_folder.saved_modules(folder):  # the list takes the place of transformers' own
            four_bit["llm_int8_skip_modules"] = sorted({*saved, *_HEADS})
        stated = ", ".join(f"{name}={value!r}" for name, value in four_bit.items())
        lines.append(f"four_bits = BitsAndBytesConfig({stated})")
        options += ", quantization_config=four_bits"
    lines.append(f"base = {load}(config.base_model_name_or_path, revision=config.revision, {options})")
    if rows := adapter_folder.rows_needed(folder):
        lines.append(f"base.resize_token_embeddings(max({rows}, base.get_input_embeddings().num_embeddings))")
    if (folder / "generation_config.json").is_file():
        lines.append("base.generation_config = GenerationConfig.from_pretrained(path)  # with the trained stop token")
    return [*lines, "model = PeftModel.from_pretrained(base, path)"]


def _auto_class(is_multimodal: bool) -> str:
    return "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
