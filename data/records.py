"""The records of a JSON or JSON Lines file, one at a time, each with its place in the file."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from shardtune.configs.errors import UserError
from shardtune.configs.files import open_text

_READ_CHARS = 1 << 20
_NEXT_MARK = re.compile(r"[^\s\ufeff]")  # files that were joined with `cat` have byte-order marks inside


@dataclass(frozen=True)
class Record:
    value: Any
    place: str
    """Where it stands, for messages."""


def read_records(path: Path) -> Iterator[Record]:
    """The members of a JSON array, or the values that follow each other in a file, whatever its extension."""
    with open_text(path) as file:
        scanner = _Scanner(file)
        in_array = scanner.take("[")
        for number in count(1):
            if in_array and scanner.take("]"):
                in_array = scanner.take("[")
            if not scanner.peek() and not in_array:
                return
            place = f"{path}, record {number} (line {scanner.line})"
            try:
                yield Record(scanner.value(), place)
            except json.JSONDecodeError as error:
                line = scanner.line + error.doc.count("\n", scanner.position, error.pos)
                fault = error.msg.removesuffix(" at")
                raise UserError(f"{place}: broken JSON. {fault} at line {line}. Mend or remove the record.") from error
            except RecursionError as error:
                raise UserError(f"{place}: nested too deeply to be data.") from error
            scanner.take(",")


class _Scanner:
    """Reads JSON values from a file, holding little more than one of them in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while not (mark := _NEXT_MARK.search(self.text, self.position)):
            if not self._read_more():
                return ""
        self._advance(mark.start())
        return mark.group()

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if not (may_be_cut_off and self._read_more()):
                    raise
            else:
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        more = self.file.read(max(_READ_CHARS, len(self.text) - self.position))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
