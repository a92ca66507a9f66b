"""A CSV file as features and labels. It is read once to be surveyed and once for each of the two, never held whole."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.features import TableSettings
from shardtune.data.features.arrays import Chunks, Source
from shardtune.data.features.numerals import DecimalMark, is_text, to_number
from shardtune.data.io.tables import Row, read_rows

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 200
_CELLS_AT_ONCE = 1 << 17
_MOST_CLASSES = 100_000
_POSITION = re.compile(r"-?\d+")


class Table:
    def __init__(self, path: Path, settings: TableSettings) -> None:
        self.path, self.settings = path, settings
        sample = list(islice(read_rows(path), _SAMPLE_ROWS))
        if not sample:
            raise UserError(f"{path} is empty.")
        self.delimiter = sample[0].delimiter
        has_header = self._starts_with_names(sample) if settings.header is None else settings.header
        self.width = max(map(_filled_width, sample[:1] if has_header else sample))
        self.names = [cell.strip() for cell in sample[0].cells[: self.width]] if has_header else None
        self.key = self.position(settings.key_column, "--key_column") if settings.key_column else None
        self.keys: list[str] = []
        self.rows, self.decimal_mark = 0, "."

    def find(self, column: str) -> int | None:
        """The column's position: by name, else by name in any case, else by number."""
        for spell in (str, str.casefold):
            matches = [at for at, name in enumerate(self.names or ()) if spell(name) == spell(column.strip())]
            if len(matches) > 1:
                raise UserError(f"{self.path} has {len(matches)} columns named {column}. Rename all but one.")
            if matches:
                return matches[0]
        is_position = _POSITION.fullmatch(column) and -self.width <= int(column) < self.width
        return int(column) % self.width if is_position else None

    def position(self, column: str, flag: str) -> int:
        if (found := self.find(column)) is None:
            raise UserError(
                f"{flag} {column}: {self.path} has no such column.{suggestion(column, self.names or ())} "
                f"Give {'a name from its header or ' if self.names else ''}a number from 0 to {self.width - 1}."
            )
        return found

    def other_columns(self, taken: Sequence[int]) -> list[int]:
        """All but `taken`, the key, the ignored ones, and the index that pandas and R write under no name."""
        left_out = {*taken, self.key, *map(self.find, self.settings.ignore_columns)}
        if self.names and self.names[0] in ("", "Unnamed: 0") and 0 not in left_out:
            log.info("%s: the first column has no name, so it is taken for an index and left out.", self.path)
            left_out.add(0)
        return [at for at in range(self.width) if at not in left_out]

    def open(self, features: Sequence[int], labels: Sequence[int]) -> tuple[Source | None, Source | None]:
        """The features and the labels, or None for one that has no columns."""
        texts = self._survey([*features, *labels], labels[0] if len(labels) == 1 else None)
        inputs = self._source(features, (len(features),)) if features else None
        if len(labels) != 1:
            return inputs, self._source(labels, (len(labels),)) if labels else None
        return inputs, self._single_label(labels[0], texts)

    def _starts_with_names(self, sample: Sequence[Row]) -> bool:
        first, *others = ([cell.strip() for cell in row.cells] for row in sample)
        asked = [*self.settings.label_column, *self.settings.ignore_columns, self.settings.key_column or "0"]
        if {name.casefold() for name in asked if not _POSITION.fullmatch(name)} & {cell.casefold() for cell in first}:
            return True
        below = [[row[at] for row in others if at < len(row)] for at in range(len(first))]
        for cell, column in zip(first, below, strict=True):
            if is_text(cell) and 2 * sum(map(is_text, column)) < sum(map(bool, column)):
                return True
        if len(first) > 2 and [cell for cell in first if cell] == list(map(str, range(sum(map(bool, first))))):
            log.warning("%s starts with 0, 1, 2, ... and that is read as data. If not, add --header.", self.path)
        return all(is_text(cell) and cell not in column for cell, column in zip(first, below, strict=True))

    def _body(self) -> Iterator[Row]:
        for row in islice(read_rows(self.path), 1 if self.names else 0, None):
            cells = row.cells
            if len(cells) != self.width and (len(cells) < self.width or _filled_width(row) > self.width):
                raise UserError(
                    f"{self.path}, line {row.line}: {len(cells)} cells in a table of {self.width} columns. "
                    "Mend or remove the row."
                )
            # Files that were joined with `cat` repeat their header.
            if not self.names or [cell.strip(" \ufeff") for cell in cells[: self.width]] != self.names:
                yield row

    def _survey(self, numeric: Sequence[int], label: int | None) -> dict[str, int]:
        """Counts the rows and finds the keys and the decimal mark. Gives each label with its first line."""
        texts, mark = dict[str, int](), DecimalMark()
        for row in self._body():
            self.rows += 1
            if self.key is not None:
                self.keys.append(row.cells[self.key].strip())
            if label is not None and len(texts) <= _MOST_CLASSES:
                texts.setdefault(row.cells[label].strip(), row.line)
            for at in numeric if not mark.proven else ():
                if "," in row.cells[at] or "." in row.cells[at]:
                    mark.consider(row.cells[at], row.line)
        if not self.rows:
            raise UserError(f"{self.path} has a header and no rows.")
        if mark.doubtful and not mark.proven and self.delimiter != ",":
            raise UserError(
                f"{self.path}, line {mark.doubtful[0]}: the comma in {mark.doubtful[1]} may be a decimal mark or part "
                "thousands. Save the file with decimal points and no thousands separators."
            )
        self.decimal_mark = mark.proven or "."
        return texts

    def _source(self, columns: Sequence[int], row_shape: tuple[int, ...], classes: list[str] | None = None) -> Source:
        dtype = np.dtype(np.int32 if classes else np.float64)
        chunks = partial(self._chunks, columns, row_shape, classes)
        names = [self.names[at] for at in columns] if self.names else None
        keys = self.keys if self.key is not None else None
        return Source(str(self.path), dtype, (self.rows, *row_shape), chunks, keys, None, names, classes)

    def _single_label(self, column: int, texts: dict[str, int]) -> Source:
        numbers = {text: to_number(text, self.decimal_mark) for text in texts}
        values = [number for number in numbers.values() if number is not None and not math.isnan(number)]
        words = [text for text, number in numbers.items() if number is None]
        is_whole = all(value.is_integer() and abs(value) < 2**53 for value in values)
        are_classes = bool(words) and (len(words) >= len(values) or (is_whole and len(values) < 20))
        are_classes |= {text.lower() for text in texts} <= {"true", "false"}
        for text, number in numbers.items():
            if not text or (not are_classes and (number is None or not math.isfinite(number))):
                fault = f"the label {text!r} is not a number, as the others are" if text else "the label is missing"
                raise UserError(f"{self.path}, line {texts[text]}: {fault}. Mend or remove the row.")
        if are_classes and len(texts) > _MOST_CLASSES:
            raise UserError(f"{self.path} has over {_MOST_CLASSES:,} different labels. Is --label_column right?")
        source = self._source([column], (), sorted(texts) if are_classes else None)
        return source.as_type(np.int64) if is_whole and not are_classes and len(texts) <= _MOST_CLASSES else source

    def _chunks(self, columns: Sequence[int], shape: tuple[int, ...], classes: list[str] | None, rows: int) -> Chunks:
        body, at_once = self._body(), max(1, _CELLS_AT_ONCE // self.width)
        codes = {text: code for code, text in enumerate(classes or ())}

        def parse(part: list[Row]) -> NDArray[Any]:
            if classes:
                return np.array([codes[row.cells[columns[0]].strip()] for row in part], np.int32)
            return self._numbers(part, columns).reshape(len(part), *shape)

        for start in range(0, self.rows, rows):
            chunk = islice(body, min(rows, self.rows - start))
            yield np.concatenate([parse(part) for part in iter(lambda: list(islice(chunk, at_once)), [])])  # noqa: B023

    def _numbers(self, rows: Sequence[Row], columns: Sequence[int]) -> NDArray[np.float64]:
        cells = [row.cells[at] for row in rows for at in columns]
        if self.decimal_mark == "." and "_" not in "".join(cells):  # Python would read 12_3 as 123
            try:
                return np.array(cells, np.float64)
            except ValueError:
                pass
        numbers = [to_number(cell, self.decimal_mark) for cell in cells]
        if None in numbers:
            row, at = divmod(index := numbers.index(None), len(columns))
            column = self.names[columns[at]] if self.names else columns[at]
            raise UserError(
                f"{self.path}, line {rows[row].line}, column {column}: {cells[index][:40]!r} is not a number. "
                f"Mend it, or leave the column out with --ignore_columns {column}."
            )
        return np.array(numbers, np.float64)


def _filled_width(row: Row) -> int:
    return max(at + 1 for at, cell in enumerate(row.cells) if cell.strip())
