"""A file that grows with the run. Checkpoints take it from memory, so nothing that befalls it on disk gets in."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardtune.data.storage.atomic import writing

log = logging.getLogger(__name__)


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path, self.content = path, bytearray()
        self.is_behind = False

    def start_with(self, content: bytes) -> None:
        self.content = bytearray(content)
        self.rewrite()

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self.content.splitlines())

    def append(self, row: Mapping[str, object]) -> None:
        """A full disk does not end the run here, as the next save may find or make room."""
        before = len(self.content)
        self.content += json.dumps(row).encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.write(self.content[min(file.tell(), before) :])
            self.is_behind = False
        except OSError as error:
            if not self.is_behind:
                log.warning("Cannot write %s (%s). Its rows are kept in memory. Make room.", self.path, error.strerror)
            self.is_behind = True

    def rewrite(self) -> None:
        with writing(self.path):
            self.path.write_bytes(self.content)
