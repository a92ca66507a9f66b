"""Users' text files and config files."""

import gzip
import io
import json
import re
import tomllib
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from shardtune.configs.errors import UserError

FENCE = re.compile(r"^```\w*$", re.MULTILINE)
"""Markdown's, around text that was copied from a chat window or a page."""

_TOML_LINE = re.compile(r"""\[+[\w. -]+\]+\s*(#|$)|[\w.'" -]+=""")
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zX": "compressed with xz. Unpack it, or use gzip",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names it."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Copy or compress it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32 text, gzipped or not, with or without a byte-order mark, with any line ends.

    Other encodings cannot be told from each other by their bytes, so they are refused and not guessed.
    """
    with reading(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        start = file.peek(4)[:4]
        if start in _NOT_TEXT:
            raise UserError(f"{path} is not text: it is {_NOT_TEXT[start]}.")
        with io.TextIOWrapper(file, json.detect_encoding(start)) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                raise UserError(
                    f"{path}, line {_first_undecodable_line(text)}: not {error.encoding.upper()} text. Save the file "
                    "as UTF-8: in Excel as CSV UTF-8, or with `iconv -f ITS_ENCODING -t UTF-8`."
                ) from error


def _first_undecodable_line(text: io.TextIOWrapper) -> int:
    text.seek(0)
    text.reconfigure(errors="replace")
    return next((number for number, line in enumerate(text, start=1) if "\ufffd" in line), 1)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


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


def refuse_newer_format(path: Path, stored: dict[str, Any], known: int) -> None:
    if isinstance(version := stored.get("format_version"), int) and version > known:
        raise UserError(
            f"{path} has format {version}, from a newer shardtune; this one reads up to {known}. Upgrade shardtune."
        )
