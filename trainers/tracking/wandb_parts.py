"""What jobs have left of a wandb run on disk. Each job logs a part, in a folder of its own."""

import json
import os
import re
import shlex
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

_BLOCK, _FILE_HEADER = 32768, 7
_CHUNK_HEADER = struct.Struct("<IHB")
_LAST_CHUNKS = 1, 4
_UPLOAD_ERROR = re.compile(rb'"level":"ERROR".*(failed to upload|CreateRunFiles returned error)')


@dataclass
class PartContents:
    first_row: Record | None = None
    last_row: Record | None = None
    has_ended: bool = False
    size: int = _FILE_HEADER
    """The bytes up to the end of the last whole record."""


@dataclass
class WandbPart:
    file: Path

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_offline(self) -> bool:
        return self.folder.name.startswith("offline-")

    @property
    def sync_mark(self) -> Path:
        """`wandb sync` leaves this file beside a part that it has uploaded, and then skips the part."""
        return self.file.with_suffix(".wandb.synced")

    @cached_property
    def contents(self) -> PartContents:
        contents = PartContents()
        with self.file.open("rb") as file:
            for record in records(file):
                contents.size = file.tell()
                contents.has_ended |= record.HasField("exit")
                if record.HasField("history"):
                    contents.first_row, contents.last_row = contents.first_row or record, record
        return contents

    def upload_error(self) -> str | None:
        """Of a file or a config that the server refused, wandb-core tells only its own log."""
        with (self.folder / "logs" / "debug-internal.log").open("rb") as lines:
            return next((json.loads(line)["msg"] for line in lines if _UPLOAD_ERROR.search(line)), None)

    def copy_tables_to(self, files: Path) -> Iterator[Path]:
        for table in (self.folder / "files").rglob("*.table.json"):
            copy = files / table.relative_to(self.folder / "files")
            copy.parent.mkdir(parents=True, exist_ok=True)
            yield shutil.copyfile(table, copy)

    def trim(self) -> None:
        """A kill leaves half a record, at which `wandb sync` would give up on all later parts too."""
        if not self.contents.has_ended:
            os.truncate(self.file, self.contents.size)


def parts_of(run_id: str, wandb_folder: Path) -> list[WandbPart]:
    """The oldest is first."""
    parts = map(WandbPart, wandb_folder.glob(f"*run-*/run-{run_id}.wandb"))
    return sorted(parts, key=lambda part: part.folder.name.removeprefix("offline-"))


def first_step_not_written(parts: Sequence[WandbPart]) -> int:
    """A step whose table may be there without its row counts as missing."""
    for part in reversed(parts):
        if row := part.contents.last_row:
            return _step_of(row) + part.contents.has_ended
    return 0


def first_step_not_sent(unsent: Sequence[WandbPart], last_on_server: int) -> int:
    """A step whose table may be there without its row counts as missing."""
    was_cut_off = any(not part.is_offline for part in unsent)
    offline = [_step_of(row) for part in unsent if part.is_offline and (row := part.contents.first_row)]
    return min([last_on_server + (not was_cut_off), *offline])


def sync_command(parts: Sequence[WandbPart]) -> str | None:
    """Makes those that are not yet uploaded fit for `wandb sync`, which does nothing at all if one is empty."""
    unsent = [part for part in parts if not part.sync_mark.exists() and part.contents.last_row]
    for part in unsent:
        part.trim()
    options = [] if all(part.is_offline for part in unsent) else ["--include-online"]
    return shlex.join(["wandb", "sync", *options, *(str(part.folder) for part in unsent)]) if unsent else None


def records(file: BinaryIO) -> Iterator[Record]:
    """The whole records of a .wandb file. It is a LevelDB log, which wandb has no reader for in Python."""
    file.seek(_FILE_HEADER)
    chunks = []
    while True:
        if (left_in_block := -file.tell() % _BLOCK) < _CHUNK_HEADER.size:
            file.read(left_in_block)
        if len(header := file.read(_CHUNK_HEADER.size)) < _CHUNK_HEADER.size:
            return
        checksum, length, kind = _CHUNK_HEADER.unpack(header)
        chunks.append(file.read(length))
        if zlib.crc32(bytes([kind]) + chunks[-1]) != checksum:
            return
        if kind in _LAST_CHUNKS:
            yield Record.FromString(b"".join(chunks))
            chunks.clear()


def _step_of(row: Record) -> int:
    return next(int(item.value_json) for item in row.history.item if "step" in (item.key, *item.nested_key[:1]))
