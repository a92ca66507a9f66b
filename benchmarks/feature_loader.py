"""python -m benchmarks.feature_loader

Rows a second, for shuffled batches of 120 x 10 float32 rows that are in the page cache.
"""

import argparse
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.measure import print_table
from benchmarks.turns import median_seconds
from shardtune.configs.features import SHUFFLE_WINDOW, ShardSettings
from shardtune.data.examples import Layout
from shardtune.data.features.loader import FeatureExamples
from shardtune.data.features.selection import Split
from shardtune.data.features.sharding import make_shards
from shardtune.data.features.shards import ShardSet
from shardtune.data.storage.load_modes import place
from shardtune.data.storage.rows import Rows
from shardtune.data.storage.stored_array import StoredArray
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.feed import feed

BATCH, SHARD_ROWS = 512, 10_000


class PerRow(Dataset):
    """The usual data set over shards: find the shard, copy the row, make tensors."""

    def __init__(self, features, labels):
        self.features, self.labels = features, labels

    def __len__(self):
        return len(self.labels) * SHARD_ROWS

    def __getitem__(self, index):
        shard, row = divmod(index, SHARD_ROWS)
        return torch.from_numpy(self.features[shard][row].copy()), torch.tensor(self.labels[shard][row])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--shards", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=9)
    flags = parser.parse_args()
    rows, rng = flags.shards * SHARD_ROWS, np.random.default_rng(0)
    whole, labels = rng.random((rows, 120, 10), np.float32), rng.integers(3, size=rows, dtype=np.int32)
    ranks = Ranks(0, 1, 0, 1, torch.device("cpu"))

    with tempfile.TemporaryDirectory() as scratch, ranks.connected():
        folder = Path(scratch)
        np.savez(folder / "source.npz", features=whole, labels=labels)
        make_shards(ShardSettings(features=[str(folder / "source.npz")], output_dir=folder / "shards"))
        shards = ShardSet.open(folder / "shards")
        order = np.split(rng.permutation(rows), range(BATCH, rows, BATCH))
        per_row = PerRow(*([part.map() for part in each.parts] for each in shards.arrays.values()))
        epochs = count(1)  # each works out an order of its own

        def opened(mode="disk", checksums=True, is_large=False):
            arrays = {
                name: Rows(
                    [it if checksums else StoredArray(it.path, it.dtype, it.shape, it.offset) for it in each.parts]
                )
                for name, each in shards.arrays.items()
            }
            place(list(arrays.values()), mode, ranks)
            examples = FeatureExamples(arrays, Split.whole(shards.starts), SHUFFLE_WINDOW)
            for each in arrays.values() if is_large else ():
                each.keep_mapped = SHUFFLE_WINDOW + 2
            return examples

        def epoch(examples):
            number = next(epochs)
            spans = ((number, range(rows)[start : start + BATCH]) for start in range(0, rows, BATCH))
            return feed(examples, spans, Layout(BATCH), ranks.device)

        methods = {
            "bare np.take from one array in RAM, no labels": lambda: (whole.take(part, axis=0) for part in order),
            "per-row Dataset in a DataLoader": lambda: DataLoader(per_row, BATCH, shuffle=True),
            "loader, memory": partial(epoch, opened("memory")),
            "loader, disk": partial(epoch, opened()),
            "loader, disk, without checksums": partial(epoch, opened(checksums=False)),
            "loader, disk, mapping as for a large set": partial(epoch, opened(is_large=True)),
            "loader, disk, first epoch": lambda: epoch(opened()),
            "loader, disk, first epoch, without checksums": lambda: epoch(opened(checksums=False)),
        }
        works = [lambda batches=batches: sum(1 for _ in batches()) for batches in methods.values()]
        rates = rows / np.array(median_seconds(works, flags.repeats))
    print_table(
        ["method", "rows/s", "of np.take"],
        [[name, f"{rate:,.0f}", f"{rate / rates[0]:.0%}"] for name, rate in zip(methods, rates, strict=True)],
    )


if __name__ == "__main__":
    main()
