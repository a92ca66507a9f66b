"""Users' text files and config files."""

import codecs
import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from shardtune.configs.errors import UserError

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, or UTF-16 with a byte-order mark, with any line ends."""
    with reading(path):
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as text:
            yield text


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_config(path: Path) -> dict[str, Any]:
    """The keys and values of a JSON, YAML or TOML file."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise UserError(f"{path}: a config file's name must end in one of {', '.join(_PARSERS)}.")
    text = read_text(path)
    try:
        values = parse(text)
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values at its top level.")
    return values
