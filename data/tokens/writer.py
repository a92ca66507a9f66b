"""Token ids -> numbered .npy files, holding none of them in memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from shardtune.data.io.progress import progress
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.stored_array import write_npy_header
from shardtune.data.tokens.manifest import ListedShard
from shardtune.data.tokens.shards import Ids


def write_shards(
    runs: Iterable[Ids], dtype: np.dtype[Any], folder: Path, shard_size: int, first: int = 0
) -> list[ListedShard]:
    """Fill 000000.npy, 000001.npy and so on, or from the number `first`. All but the last hold `shard_size` tokens."""
    shards = []
    with progress("tokenising", unit=" tokens") as bar:
        bar.unit_scale = True
        for index, parts in groupby(_cut(runs, shard_size), itemgetter(0)):
            path, tokens, highest_id = folder / f"{first + index:06d}.npy", 0, 0
            with writing(path), path.open("wb") as file:
                write_npy_header(file, dtype, (0,))
                for _, ids in parts:
                    file.write(ids.data)
                    tokens, highest_id = tokens + len(ids), max(highest_id, int(ids.max()))
                    bar.update(len(ids))
                file.seek(0)
                write_npy_header(file, dtype, (tokens,))
            shards.append(ListedShard(file=path.name, tokens=tokens, highest_id=highest_id))
    return shards


def _cut(runs: Iterable[Ids], shard_size: int) -> Iterator[tuple[int, Ids]]:
    """Parts of the runs, each with the index of its shard."""
    done = 0
    for ids in runs:
        while len(ids):
            index, used = divmod(done, shard_size)
            part, ids = ids[: shard_size - used], ids[shard_size - used :]
            done += len(part)
            yield index, part
