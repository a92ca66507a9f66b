"""Users' text files and config files."""

import gzip
import io
import json
import tomllib
import zlib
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
