"""The shards that `prepare` had written when a stream broke off, and where to go on from."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.configs.hub import HubData
from shardtune.configs.tokens import PrepareSettings
from shardtune.data.hub.commits import Commits
from shardtune.data.hub.data_set import StreamPosition
from shardtune.data.io.files import expand
from shardtune.data.storage.atomic import flush_to_disk
from shardtune.data.storage.block_checksums import ChecksumWriter
from shardtune.data.storage.checksums import Checksum
from shardtune.data.storage.versioned import Manifest
from shardtune.data.tokenizer import Tokenizer, tokenizer_digest
from shardtune.data.tokens.bad_records import BadRecords
from shardtune.data.tokens.shards import Ids, open_shard
from shardtune.data.tokens.writer import WrittenShard

_STATE = "state.json"
_FREE_TO_CHANGE = {"output_dir", "tokenizer", "trust_remote_code", "name", "val_shards", "overwrite", "verbose"}


class Unfinished(Manifest):
    """Its folder is hidden, so that `train` takes no part of a corpus for the whole."""

    mend = "Remove its folder."

    command: str
    """A digest of all that decides the ids."""
    commits: Commits = {}
    source: int = 0
    """The index in --data of the stream."""
    position: StreamPosition = StreamPosition()
    shards: list[WrittenShard] = []
    """The last may be short."""
    documents: int = 0
    dropped: dict[str, int] = {}
    bad: BadRecords

    @classmethod
    def in_folder(cls, folder: Path, settings: PrepareSettings, tokenizer: Tokenizer) -> Self:
        """What the same command has left there, or else a new start."""
        start = cls(command=_digest(settings, tokenizer), bad=BadRecords(skips=settings.skip_bad_records))
        if not (folder / _STATE).is_file():
            return start
        if (kept := cls.read(folder / _STATE)).command == start.command:
            return kept
        if not settings.overwrite:
            raise UserError(
                f"{folder} holds the shards of a stream that broke off, made from other data or settings. "
                "Give the same command as then to go on, or add --overwrite to start anew."
            )
        shutil.rmtree(folder)
        return start

    def take_up(self, folder: Path, dtype: np.dtype[Any], checksums: ChecksumWriter) -> list[Ids]:
        """Verify the kept shards. Gives the ids of the last, which is written again with those that follow it."""
        last = []
        for listed in self.shards:
            shard = open_shard(folder / listed.file)
            ids = shard.map()[: listed.tokens]
            if shard.dtype != dtype or Checksum(ids.data).hexdigest() != listed.checksum:
                raise UserError(f"{shard.path} is damaged: it does not match its checksum. {self.mend}")
            if listed is self.shards[-1]:
                last.append(ids)
            else:
                checksums.add(ids)
                checksums.end_shard(shard.read_bytes(0, shard.offset))
        return last

    def keep(self, draft: Path, folder: Path) -> None:
        """Move the draft's shards to `folder`. They only add to those there, so the old state holds until the end."""
        folder.mkdir(exist_ok=True)
        for path in draft.glob("*.npy"):
            flush_to_disk(path)
            path.replace(folder / path.name)
        self.write(folder / _STATE)

    def hand_back(self, folder: Path, draft: Path) -> None:
        """Move the kept shards to the draft, which has the rest."""
        (folder / _STATE).unlink(missing_ok=True)
        for shard in self.shards:
            if not (draft / shard.file).exists():
                (folder / shard.file).rename(draft / shard.file)
        shutil.rmtree(folder, ignore_errors=True)


def _digest(settings: PrepareSettings, tokenizer: Tokenizer) -> str:
    """Local files count by their sizes and times, as they may be too large to read twice."""
    local = (data.name if (data := HubData.named_by(source)) else source for source in settings.data)
    paths = [path for name in local if (path := Path(name).expanduser()).exists() or "*" in name]
    files = [(file.stat().st_size, file.stat().st_mtime_ns) for file in expand(paths)]
    described = [settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE), tokenizer_digest(tokenizer), files]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()
