"""A copy of a dialogue file, with fields added to its items. All else stays as it was written."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, cast

from xopen import xopen

from shardtune.configs.extras import import_extra
from shardtune.configs.text import open_text
from shardtune.data.dialogue.formats.fields import Fields, Renames, as_json, folded_key
from shardtune.data.dialogue.formats.layouts import dialogue_records
from shardtune.data.dialogue.items import Anchor
from shardtune.data.io.json_edits import members_of, with_member
from shardtune.data.io.records import Record, kind_of
from shardtune.data.io.tables import read_rows

Added = Mapping[str, list[str]]
"""The first is always written, and the others where they hold something or replace an older list."""
Edit = tuple[list[str], Added]
"""The keys that lead to an object, and what it gets."""

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def open_output(draft: Path, name: Path, encoding: str = "utf-8", newline: str = "") -> AbstractContextManager[TextIO]:
    """It is `name` that says whether to compress."""
    compression = name.suffix[1:] if name.suffix in _COMPRESSED else None
    return xopen(draft, "wt", format=compression, threads=0, encoding=encoding, newline=newline)


def write_answered(source: Path, renames: Renames, added: Mapping[Anchor, Added], draft: Path, name: Path) -> None:
    edits: dict[str, list[Edit]] = defaultdict(list)
    for anchor, fields in added.items():
        edits[anchor.record].append((re.findall(r"[^.\[\]]+", anchor.path), fields))
    records = list(dialogue_records(source, renames, lambda fault: None))
    edited = (replace(record, value=_edited(record.value, edits[record.place], renames)) for record in records)
    if (kind := kind_of(source)) == "parquet":
        return _write_parquet(source, list(edited), {name for fields in added.values() for name in fields}, draft)
    with open_text(source) as text:
        text.readline(1 << 20)
        encoding, newline = text.encoding, "\r\n" if text.newlines == "\r\n" and kind == "json" else ""
    with open_output(draft, name, encoding, newline) as file:
        if not all(record.span for record in records):  # plain text has no place for a field
            file.writelines(f"{as_json(record.value)}\n" for record in edited)
        elif kind == "json":
            _write_json(source, ((record.span, edits[record.place]) for record in records), renames, file)
        else:
            _write_csv(source, [record for record in edited if edits[record.place]], file)


def _edited(value: Any, edits: Sequence[Edit], renames: Renames) -> Any:
    """A record that is a bare list or transcript becomes an object, and a cell that holds JSON stays one."""
    own, deeper = _sorted_out(value, edits, renames)
    for at, inner in deeper.items():
        member = _edited(Fields({"cell": value[at]}).nested("cell"), inner, renames)
        value[at] = as_json(member) if isinstance(value[at], str) else member
    return (value if isinstance(value, dict) else {"messages": value}) | own if own else value


def _edited_text(text: str, edits: Sequence[Edit], renames: Renames) -> str:
    """As `_edited`, on a value's JSON."""
    own, deeper = _sorted_out(value := json.loads(text), edits, renames)
    pieces, copied = [], 0
    for at, span in members_of(text) if deeper else ():
        if at in deeper:
            if isinstance(value[at], str):
                member = as_json(as_json(_edited(Fields({"cell": value[at]}).nested("cell"), deeper[at], renames)))
            else:
                member = _edited_text(text[span.start : span.stop], deeper[at], renames)
            pieces += [text[copied : span.start], member]
            copied = span.stop
    text = "".join([*pieces, text[copied:]])
    if own and not isinstance(value, dict):
        text = f'{{"messages": {text}}}'
    for name, texts in own.items():
        text = with_member(text, name, texts)
    return text


def _sorted_out(value: Any, edits: Sequence[Edit], renames: Renames) -> tuple[dict[str, Any], dict[Any, list[Edit]]]:
    """The fields that `value` itself gets, and the edits of each of its members."""
    own, deeper = {}, defaultdict[Any, list[Edit]](list)
    names = {folded_key(name): name for name in value} if isinstance(value, dict) else {}
    for keys, fields in edits:
        if not keys:
            first = next(iter(fields))
            own = {name: texts for name, texts in fields.items() if name == first or name in names or any(texts)}
        else:
            at = int(keys[0]) if isinstance(value, list) else names.get(renames.get(keys[0], keys[0])) or names[keys[0]]
            deeper[at].append((keys[1:], fields))
    return own, deeper


def _write_json(source: Path, records: Iterable[tuple[range, list[Edit]]], renames: Renames, file: TextIO) -> None:
    with open_text(source) as text:
        at = 0
        for span, edits in records:
            file.write(text.read(span.start - at))
            file.write(_edited_text(text.read(len(span)), edits, renames))
            at = span.stop
        file.writelines(text)


def _write_csv(source: Path, records: Sequence[Record], file: TextIO) -> None:
    by_line, header = {record.span.start: record.value for record in records}, next(read_rows(source), None)
    names = [cell.strip() for cell in header.cells] if header else []
    new = list(dict.fromkeys(name for record in records for name in record.value if name not in names))
    with open_text(source) as text:
        cast(io.TextIOWrapper, text).reconfigure(newline="")
        at = 1
        for row in read_rows(source):
            if header and row.cells == header.cells:
                cells = [*row.cells, *new]
            elif row.line in by_line:
                cells = list(_cells([*names, *new], row.cells, by_line[row.line]))
            else:
                cells = row.cells + [""] * len(new) * (len(row.cells) == len(names))
            file.writelines(islice(text, row.line - at))
            written, at = "".join(islice(text, row.last_line + 1 - row.line)), row.last_line + 1
            body = written.rstrip("\r\n")
            if cells[: len(row.cells)] != row.cells:
                file.write(_row_text(cells, row.delimiter))
            else:
                added = cells[len(row.cells) :]
                file.write(body + (_row_text(["", *added], row.delimiter) if added else ""))
            file.write(written[len(body) :])
        file.writelines(text)


def _cells(names: Sequence[str], before: Sequence[str], record: Mapping[str, Any]) -> Iterator[str]:
    for column, name in enumerate(names):
        value = record.get(name, "") if name else "".join(before[column : column + 1])
        yield value if isinstance(value, str) else as_json(value)


def _row_text(cells: Sequence[str], delimiter: str) -> str:
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
    return text.getvalue().removesuffix("\r\n")


def _write_parquet(source: Path, records: Sequence[Record], added: set[str], output: Path) -> None:
    """Each column keeps its type, widened by the `added` fields."""
    arrow, parquet = (import_extra(module, f"Writing {source}") for module in ("pyarrow", "pyarrow.parquet"))
    table = parquet.read_table(source)
    for name in dict.fromkeys(name for record in records for name in record.value):
        values = [record.value.get(name) for record in records]
        if name not in table.column_names:
            table = table.append_column(name, arrow.array(values))
        elif repr(values) != repr(table[name].to_pylist()):  # NaN equals nothing
            field = arrow.field(name, arrow.array(values if name in added else _only(added, values) or []).type)
            if name not in added:
                schemas = [arrow.schema([each]) for each in (table.field(name), field)]
                [field] = arrow.unify_schemas(schemas, promote_options="permissive")
            table = table.set_column(table.column_names.index(name), field, arrow.array(values, field.type))
    parquet.write_table(table, output)


def _only(names: set[str], value: Any) -> Any:
    """The fields of these names in `value`, and what leads to them."""
    if isinstance(value, dict):
        kept = {key: inner if key in names else _only(names, inner) for key, inner in value.items()}
        return {key: inner for key, inner in kept.items() if inner} or None
    return [*filter(None, (_only(names, inner) for inner in value))] or None if isinstance(value, list) else None
