"""Train's settings that take either one of a few words or something else, such as a path."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardtune.configs.base import as_listed
from shardtune.configs.dialogue import ABLATIONS, PROMPT_STYLES

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("zero*.json"))}

_WORDS_OR_PATHS = {
    "model": ("mlp", "transformer"),
    "deepspeed": tuple(PRESETS),
    "resume": ("auto", "never"),
    "prompt_style": PROMPT_STYLES,
}


def with_words_as_listed(values: dict[str, Any]) -> dict[str, Any]:
    """A word counts in any letter case, unless a path is spelt so."""
    words = dict[str, Any]()
    for name in _WORDS_OR_PATHS.keys() & values.keys():
        word = as_listed(values[name], _WORDS_OR_PATHS[name])
        if word in _WORDS_OR_PATHS[name] and not Path(values[name]).exists():
            words[name] = word
    if "ablation_config" in values:
        own = values.get("ablation_configs", {})
        with suppress(TypeError, ValueError):  # the setting's own check says what is wrong with it
            names = {*ABLATIONS, *(json.loads(own) if isinstance(own, str) else own)}
            words["ablation_config"] = as_listed(values["ablation_config"], names)
    return values | words
