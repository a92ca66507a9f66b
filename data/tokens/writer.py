"""Token ids -> numbered .npy files, holding none of them in memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.data.io.progress import progress
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.block_checksums import ChecksumWriter
from shardtune.data.storage.checksums import Checksum
from shardtune.data.storage.stored_array import write_npy_header
from shardtune.data.tokens.manifest import ListedShard
from shardtune.data.tokens.shards import MOST_SHARDS, Ids

BLOCK_BYTES = 1 << 15
"""The bytes under one checksum. They are few, since a shuffled window has all of its block verified."""

_TOKENS_TO_HOLD_BACK = 1 << 24


class WrittenShard(ListedShard):
    checksum: str
    """Of its ids, for as long as the set is unfinished."""


def write_shards(
    runs: Iterable[Ids], dtype: np.dtype[Any], folder: Path, shard_size: int, checksums: ChecksumWriter, first: int = 0
) -> list[WrittenShard]:
    """Fill 000000.npy, 000001.npy and so on, or from the number `first`. All but the last hold `shard_size` tokens."""
    shards, room = [], (MOST_SHARDS - first) * shard_size
    runs = _counted(runs, room, shard_size)
    if room <= _TOKENS_TO_HOLD_BACK:  # so that too many tiny shards are refused before any is written
        runs = list(runs)
    for index, parts in groupby(_cut(runs, shard_size), itemgetter(0)):
        path, tokens, highest_id, whole = folder / f"{first + index:06d}.npy", 0, 0, Checksum()
        with writing(path), path.open("wb") as file:
            write_npy_header(file, dtype, (0,))
            for _, ids in parts:
                file.write(ids.data)
                checksums.add(ids)
                whole.update(ids.data)
                tokens, highest_id = tokens + len(ids), max(highest_id, int(ids.max()))
            file.seek(0)
            checksums.end_shard(write_npy_header(file, dtype, (tokens,)))
        shards.append(WrittenShard(file=path.name, tokens=tokens, highest_id=highest_id, checksum=whole.hexdigest()))
    return shards


def _counted(runs: Iterable[Ids], room: int, shard_size: int) -> Iterator[Ids]:
    with progress("tokenising", unit=" tokens") as bar:
        bar.unit_scale = True
        for ids in runs:
            if (room := room - len(ids)) < 0:
                raise UserError(
                    f"--shard_size {shard_size} would cut the text into more than {MOST_SHARDS:,} shards, which is "
                    "the limit. Raise it."
                )
            bar.update(len(ids))
            yield ids


def _cut(runs: Iterable[Ids], shard_size: int) -> Iterator[tuple[int, Ids]]:
    """Parts of the runs, each with the index of its shard."""
    done = 0
    for ids in runs:
        while len(ids):
            index, used = divmod(done, shard_size)
            part, ids = ids[: shard_size - used], ids[shard_size - used :]
            done += len(part)
            yield index, part
