"""The records of a JSON, JSON Lines, CSV or Parquet file, one at a time, each with its place in the file."""

import base64
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, NoReturn
from uuid import UUID

from shardtune.configs.errors import UserError, first_line
from shardtune.configs.extras import import_extra
from shardtune.configs.text import PastLimit, open_text, reading
from shardtune.data.io.json_values import MAX_RECORD_CHARS, IsRecord, Scanner, read_values
from shardtune.data.io.tables import read_rows

OnBad = Callable[[UserError], None]

DIALOGUE_FIELDS = {"messages", "conversations", "conversation", "continuation", "instruction", "prompt", "task"}
"""A record with one of these is no raw text, even if it has a `text`."""
PICTURE_FIELDS = ("images", "image", "image_path", "image_paths", "image_url", "image_urls")
BASE64 = "data:;base64,"
"""How bytes begin in JSON."""

_PARQUET_ROWS_AT_ONCE, _ROWS_WITH_BYTES_AT_ONCE = 256, 8
_RECORDS_AT_ONCE, _CHARS_AT_ONCE = 256, 1 << 19
_MODES_OF_PNG = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_HEAD_CHARS = 1 << 16
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"\s*')


@dataclass(frozen=True)
class Record:
    value: Any
    place: str
    """Where the record stands, for messages."""
    span: range = range(0)
    """Its characters in a JSON file, or its lines in a CSV."""
    size: int = 0
    """About how many bytes a row of a table has."""


class _Struct(dict[str, Any]):
    """An object inside a Parquet row. It has the keys of all others in its column, with null for those it lacked."""


def without_padding(value: Any) -> Any:
    if isinstance(value, dict):
        is_padded = isinstance(value, _Struct)
        return {key: without_padding(inner) for key, inner in value.items() if inner is not None or not is_padded}
    return [*map(without_padding, value)] if isinstance(value, list) else value


def as_plain(value: Any) -> Any:
    """The `default` of json.dumps, for records that a program has made."""
    if isinstance(value, date | time | timedelta | Decimal | UUID | Path):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return BASE64 + base64.b64encode(value).decode()
    if hasattr(value, "getexif"):  # a picture of Pillow's
        from PIL import ExifTags

        kind = {"format": "PNG", "compress_level": 1} if value.mode in _MODES_OF_PNG else {"format": "TIFF"}
        try:
            value.load()
            upright = {"exif": exif} if (exif := value.getexif()).get(ExifTags.Base.Orientation, 1) != 1 else {}
            value.save(file := io.BytesIO(), **kind, **upright)
        except Exception as error:  # each decoder raises its own kinds
            name = getattr(value, "filename", "") or f"of mode {value.mode}"
            raise ValueError(f"the picture {name} cannot be read ({str(error) or 'its file is closed'})") from error
        return {"bytes": file.getvalue(), "path": None}
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    if isinstance(value, Mapping):  # such as a tokenizer's BatchEncoding
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def refuse(fault: UserError) -> NoReturn:
    raise fault


def read_records(path: Path, is_record: IsRecord | None = None, on_bad: OnBad = refuse) -> Iterator[Record]:
    """The content decides the format. A row of a table is a dict by column name, and a CSV cell is always a string.

    With `is_record`, records are also found inside an outer JSON object, as in {"data": [...]}. `on_bad` is given the
    fault of each record that cannot be read; faults after which no next record can be found are always raised.
    """
    kind = kind_of(path)
    if kind == "json":
        return starmap(Record, read_values(path, is_record, on_bad))
    return _csv_records(path, on_bad) if kind == "csv" else _parquet_records(path)


def batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    """As much as a worker is given at once."""
    batch, chars = list[Record](), 0
    try:
        for record in records:
            batch.append(record)
            chars += record.size or len(record.span)
            if len(batch) == _RECORDS_AT_ONCE or chars >= _CHARS_AT_ONCE:
                yield batch
                batch, chars = [], 0
    except UserError:  # a fault in an earlier record is reported first
        yield batch
        raise
    yield batch


def text_head(path: Path) -> str:
    """The start of a .txt file, which may hold text in place of records."""
    if ".txt" not in map(str.lower, path.suffixes):
        return ""
    with open_text(path) as file:
        return file.read(_HEAD_CHARS).lstrip()


def line_records(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
            if len(line) > MAX_RECORD_CHARS:
                raise PastLimit(f"line {number} has over {MAX_RECORD_CHARS:,} characters")
            if line.strip():
                yield Record(line, f"{path}, line {number}")


def text_record(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        text = file.read(MAX_RECORD_CHARS)
        if file.read(1):
            raise UserError(
                f"{path} is one transcript of over {MAX_RECORD_CHARS:,} characters. Give each conversation a file."
            )
    yield Record(text, str(path))


def kind_of(path: Path) -> Literal["json", "csv", "parquet"]:
    with reading(path), path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return "parquet"
    with open_text(path) as text:
        start = Scanner(text)
        opening, line = start.peek(), start.text[start.position :].partition("\n")[0]
    may_be_json = ".json" in path.name.lower() and (not set(",;\t") & set(line) or _STRING.fullmatch(line))
    return "json" if opening in "[{" or may_be_json else "csv"


def _csv_records(path: Path, on_bad: OnBad) -> Iterator[Record]:
    rows = read_rows(path)
    header = next(rows, None)
    names = [cell.strip() for cell in header.cells] if header else []
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise UserError(f'{path}: two columns are named "{twice[0][:40]}". The first row must name each column once.')
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, row in enumerate((row for row in rows if header and row.cells != header.cells), start=1):
        place = f"{path}, record {number} (line {row.line})"
        if any(map(str.strip, row.cells[len(names) :])) or len(row.cells) == 1 < width:
            fix = f"Put cells that hold {row.delimiter!r} or a line break in quotes."
            on_bad(UserError(f"{place}: {len(row.cells)} cells under {width} column names. {fix}"))
        else:  # some spreadsheets leave out the empty cells at the end of a row
            cells = row.cells + [""] * (width - len(row.cells))
            values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Record(values, place, range(row.line, row.last_line + 1), sum(map(len, cells)))


def _parquet_records(path: Path) -> Iterator[Record]:
    arrow, parquet = (import_extra(module, f"Reading {path}") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with reading(path), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            has_bytes = any("binary" in str(kind) for kind in file.schema_arrow.types)
            parts = file.iter_batches(_ROWS_WITH_BYTES_AT_ONCE if has_bytes else _PARQUET_ROWS_AT_ONCE)
            sized = ((part, part.nbytes // max(len(part), 1)) for part in parts)
            rows = ((row, size) for part, size in sized for row in part.to_pylist())
            for number, (row, size) in enumerate(rows, start=1):
                yield Record(_with_structs(row), f"{path}, record {number}", size=size)
    except arrow.ArrowException as error:
        raise UserError(f"{path} is damaged or cut off ({first_line(error)}). Copy or write it again.") from error


def _with_structs(value: Any) -> Any:
    if isinstance(value, dict):
        return _Struct({key: _with_structs(inner) for key, inner in value.items()})
    return [*map(_with_structs, value)] if isinstance(value, list) else value
