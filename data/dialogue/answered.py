"""A copy of a dialogue file, with fields added to its items."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from shardtune.configs.extras import import_extra
from shardtune.configs.text import open_text
from shardtune.data.dialogue.formats.fields import Fields, Renames, as_json, folded_key
from shardtune.data.dialogue.formats.layouts import dialogue_records
from shardtune.data.dialogue.items import Anchor
from shardtune.data.io.records import Record, kind_of
from shardtune.data.io.tables import read_rows

Added = Mapping[str, Any]
Edit = tuple[list[str], Added]
"""The keys that lead to an object, and what it gets."""

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def write_answered(source: Path, renames: Renames, added: Mapping[Anchor, Added], output: Path, name: Path) -> None:
    """`output` is a draft, so it is `name` that says whether to compress."""
    edits: dict[str, list[Edit]] = defaultdict(list)
    for anchor, fields in added.items():
        edits[anchor.record].append((re.findall(r"[^.\[\]]+", anchor.path), fields))
    records = [
        Record(_edited(record.value, edits[record.place], renames), record.place, record.span)
        for record in dialogue_records(source, renames, lambda fault: None)
        if record.place in edits or not record.span
    ]
    if (kind := kind_of(source)) == "parquet":
        return _write_parquet(source, records, output)
    compression = name.suffix[1:] if name.suffix in _COMPRESSED else None
    with xopen(output, "wt", format=compression, threads=0, encoding="utf-8", newline="") as file:
        if not all(record.span for record in records):  # plain text has no place for a field
            file.writelines(f"{as_json(record.value)}\n" for record in records)
        else:
            (_write_json if kind == "json" else _write_csv)(source, records, file)


def _edited(value: Any, edits: Sequence[Edit], renames: Renames) -> Any:
    """A record that is a bare list or transcript becomes an object, and a cell that holds JSON stays one."""
    deeper: dict[str, list[Edit]] = defaultdict(list)
    for keys, fields in edits:
        if keys:
            deeper[keys[0]].append((keys[1:], fields))
        else:
            value = (value if isinstance(value, dict) else {"messages": value}) | dict(fields)
    for key, inner in deeper.items():
        if isinstance(value, list):
            at: Any = int(key)
        else:
            keys_of = {folded_key(name): name for name in value}
            at = keys_of.get(renames.get(key, key)) or keys_of[key]
        is_cell = isinstance(value[at], str)
        member = _edited(Fields({"cell": value[at]}).nested("cell"), inner, renames)
        value[at] = as_json(member) if is_cell else member
    return value


def _write_json(source: Path, records: Iterable[Record], file: TextIO) -> None:
    """All between the records is copied, and a record keeps its indentation."""
    with open_text(source) as text:
        at = 0
        for record in records:
            file.write(text.read(record.span.start - at))
            lines, at = text.read(len(record.span)).split("\n"), record.span.stop
            margin, inner = (line[: len(line) - len(line.lstrip())] for line in (lines[-1], lines[:2][-1]))
            indent = inner.removeprefix(margin) if len(lines) > 1 else None
            written = json.dumps(record.value, ensure_ascii=all(map(str.isascii, lines)), indent=indent)
            file.write(written.replace("\n", f"\n{margin}").encode(errors="backslashreplace").decode())
        file.writelines(text)


def _write_csv(source: Path, records: Sequence[Record], file: TextIO) -> None:
    by_line, header = {record.span.start: record.value for record in records}, next(read_rows(source))
    names = [cell.strip() for cell in header.cells]
    new = list(dict.fromkeys(name for record in records for name in record.value if name not in names))
    writer = csv.writer(file, delimiter=header.delimiter, lineterminator="\n")
    with open_text(source) as text:
        at = 1
        for row in read_rows(source):
            if row.line == header.line:
                cells = [*row.cells, *new]
            elif row.line in by_line:
                cells = list(_cells([*names, *new], row.cells, by_line[row.line]))
            else:
                continue
            file.writelines(islice(text, row.line - at))
            list(islice(text, row.last_line + 1 - row.line))
            writer.writerow(cells)
            at = row.last_line + 1
        file.writelines(text)


def _cells(names: Sequence[str], before: Sequence[str], record: Mapping[str, Any]) -> Iterator[str]:
    for column, name in enumerate(names):
        value = record.get(name, "") if name else "".join(before[column : column + 1])
        yield value if isinstance(value, str) else as_json(value)


def _write_parquet(source: Path, records: Sequence[Record], output: Path) -> None:
    """A column that has not changed keeps its type."""
    arrow, parquet = (import_extra(module, f"Writing {source}") for module in ("pyarrow", "pyarrow.parquet"))
    table = parquet.read_table(source)
    for name in dict.fromkeys(name for record in records for name in record.value):
        values = [record.value.get(name) for record in records]
        if name not in table.column_names:
            table = table.append_column(name, arrow.array(values))
        elif repr(values) != repr(table[name].to_pylist()):  # NaN equals nothing
            table = table.set_column(table.column_names.index(name), name, arrow.array(values))
    parquet.write_table(table, output)
