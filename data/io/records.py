"""The records of a JSON, JSON Lines, CSV or Parquet file, one at a time, each with its place in the file."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from shardtune.configs.errors import UserError, first_line
from shardtune.configs.extras import import_extra
from shardtune.configs.text import open_text, reading
from shardtune.data.io.json_values import BadValueError, Scanner
from shardtune.data.io.tables import read_rows

IsRecord = Callable[[Any], bool]
OnBad = Callable[[UserError], None]

_PARQUET_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Record:
    value: Any
    place: str
    """Where the record stands, for messages."""


def refuse(fault: UserError) -> NoReturn:
    raise fault


def read_records(path: Path, is_record: IsRecord | None = None, on_bad: OnBad = refuse) -> Iterator[Record]:
    """The format is told by content. A row of a table is a dict by column name, and a CSV cell is always a string.

    With `is_record`, records are also found inside an outer JSON object, as in {"data": [...]}. `on_bad` is given the
    fault of each record that cannot be read; faults after which no next record can be found are always raised.
    """
    with reading(path), path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        return _parquet_records(path)
    with open_text(path) as text:
        start = Scanner(text)
        is_json = start.peek() in "[{" or (
            ".json" in path.name.lower() and not set(",;\t") & set(start.text[start.position :].partition("\n")[0])
        )
    return _json_records(path, is_record, on_bad) if is_json else _csv_records(path, on_bad)


def _json_records(path: Path, is_record: IsRecord | None, on_bad: OnBad) -> Iterator[Record]:
    """The members of arrays, and the values that simply follow each other."""
    numbers = count(1)
    with open_text(path) as file:
        wrapped = is_record is not None and _is_wrapper(Scanner(file), is_record)
        file.seek(0)
        in_lists = is_record is not None and _opens_with_record_list(Scanner(file), is_record)
        file.seek(0)
        scanner = Scanner(file)

        def record() -> Record:
            place = f"{path}, record {next(numbers)} (line {scanner.line})"
            try:
                return Record(scanner.value(), place)
            except BadValueError as error:
                raise UserError(f"{place}: {error}. Mend or remove the record.") from error

        def unwrapped(is_record: IsRecord) -> Iterator[Record]:
            line, found = scanner.line, None
            try:
                for _ in _inside_wrapper(scanner, is_record, []):
                    yield (found := record())
            except BadValueError as error:
                raise UserError(f"{path}, line {scanner.line}: {error}.") from error
            if found is None:
                on_bad(UserError(f"{path}, line {line}: this object does not wrap records, as the first one does."))

        while scanner.peek():
            if not in_lists and scanner.take("["):
                yield from (record() for _ in scanner.members("]"))
            elif is_record and wrapped and scanner.take("{"):
                yield from unwrapped(is_record)
            else:
                try:
                    found = record()
                except UserError as fault:
                    on_bad(fault)
                    scanner.skip_record()
                else:
                    yield found
            scanner.take(",")


def _opens_with_record_list(scanner: Scanner, is_record: IsRecord) -> bool:
    """Whether the file's first array is itself a record, as a list of messages is."""
    with suppress(BadValueError):
        return scanner.take("[") and is_record([scanner.value()])
    return False


def _is_wrapper(scanner: Scanner, is_record: IsRecord) -> bool:
    """Whether the file opens with an object that is no record itself, and holds some."""
    with suppress(BadValueError):
        if scanner.peek() != "{" or is_record(scanner.value(advance=False)):
            return False
    with suppress(BadValueError):
        return scanner.take("{") and any(True for _ in _inside_wrapper(scanner, is_record, []))
    return False


def _inside_wrapper(scanner: Scanner, is_record: IsRecord, lists: list[str], depth: int = 3) -> Iterator[None]:
    """Stops before each record in the object that has been opened: those of its one list of them, or its values."""
    values_are_records = False
    for _ in scanner.members("}"):
        key = scanner.value()
        scanner.take(":")
        if scanner.take("["):
            if scanner.peek() == "{" and is_record(scanner.value(advance=False)):
                lists.append(key)
                if len(lists) > 1:
                    raise BadValueError(
                        f'there are records under both "{lists[0]}" and "{key}". Give each its own file'
                    )
                yield from scanner.members("]")
            else:
                for _ in scanner.members("]"):
                    scanner.value()
        elif scanner.peek() == "{" and (values_are_records or is_record(scanner.value(advance=False))):
            values_are_records = True
            yield
        elif depth and scanner.take("{"):
            yield from _inside_wrapper(scanner, is_record, lists, depth - 1)
        else:
            scanner.value()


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
            mend = f"Put cells that hold {row.delimiter!r} or a line break in quotes."
            on_bad(UserError(f"{place}: {len(row.cells)} cells under {width} column names. {mend}"))
        else:  # some spreadsheets leave out the empty cells at the end of a row
            cells = row.cells + [""] * (width - len(row.cells))
            yield Record({name: cell for name, cell in zip(names, cells, strict=False) if name}, place)


def _parquet_records(path: Path) -> Iterator[Record]:
    arrow, parquet = (import_extra(module, f"Reading {path}") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with reading(path), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE) for row in batch.to_pylist())
            yield from (Record(row, f"{path}, record {number}") for number, row in enumerate(rows, start=1))
    except arrow.ArrowException as error:
        raise UserError(f"{path} is damaged or cut off ({first_line(error)}). Copy or write it again.") from error
