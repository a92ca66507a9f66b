"""Config files, as people write them."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from shardtune.configs.errors import UserError
from shardtune.configs.text import FENCE, read_text

_TOML_LINE = re.compile(r"""\[+[\w. -]+\]+\s*(#|$)|[\w.'" -]+=""")


def read_config(path: Path) -> dict[str, Any]:
    """The keys and values of a JSON, YAML or TOML file, told apart by content."""
    text = re.sub(r"(?<=[:=])\xa0", " ", FENCE.sub("", read_text(path)))
    first = next((line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")), "")
    parse: Callable[[str], Any]
    if first.startswith(("//", "/*")) or (first.startswith("{") and path.suffix.lower() not in (".yaml", ".yml")):
        kind, parse = "JSON", _parse_json
    else:
        kind, parse = ("TOML", tomllib.loads) if _TOML_LINE.match(first) else ("YAML", _parse_yaml)
    try:
        values = parse(text) if first else {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid {kind}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values at its top level.")
    return values


def _parse_json(text: str) -> Any:
    """Comments and commas before a closing bracket become spaces, so that an error keeps its line and column."""
    for extra in (r"//[^\n]*|#[^\n]*|/\*.*?\*/", r",(?=\s*[]}])"):
        pattern = re.compile(rf'("(?:[^"\\\n]|\\.)*")|{extra}', re.DOTALL)
        text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
    return json.loads(text, object_pairs_hook=_without_conflicts)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_conflicts((key.value, value.value) for key, value in node.value if isinstance(value, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        """YAML 1.1 reads 1e-5 as text, and the names 0213, 2024_01, 12:30 and 2024-01-31 as other things."""
        if kind is yaml.ScalarNode and implicit[0] and re.match(r"[-+]?\.?\d", value):
            is_float = re.fullmatch(r"[-+]?(\d*\.\d*(e[-+]?\d+)?|\d+e[-+]?\d+)", value, re.IGNORECASE)
            is_int = re.fullmatch(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", value)
            return f"tag:yaml.org,2002:{'float' if is_float else 'int' if is_int else 'str'}"
        return str(super().resolve(kind, value, implicit))  # type: ignore[no-untyped-call]


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"{key} is set twice, to {values[key]} and to {value}. Keep one.")
        values[key] = value
    return values
