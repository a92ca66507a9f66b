"""python -m benchmarks.feature_loader

Rows a second, for shuffled batches of 120 x 10 float32 rows that are in the page cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.measure import best_seconds, print_table
from shardtune.configs.features import SHUFFLE_WINDOW
from shardtune.data.examples import Layout
from shardtune.data.features.loader import FeatureExamples
from shardtune.data.features.selection import Split
from shardtune.data.features.shards import ShardSet, shard_name
from shardtune.data.storage.load_modes import place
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
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    rows, rng = flags.shards * SHARD_ROWS, np.random.default_rng(0)
    whole, labels = rng.random((rows, 120, 10), np.float32), rng.integers(3, size=rows, dtype=np.int32)
    ranks = Ranks(0, 1, 0, 1, torch.device("cpu"))

    with tempfile.TemporaryDirectory() as scratch, ranks.connected():
        folder = Path(scratch)
        for name, array in (("features", whole), ("labels", labels)):
            for number, part in enumerate(np.split(array, flags.shards)):
                np.save(folder / shard_name(name, number), part)
        order = np.split(rng.permutation(rows), range(BATCH, rows, BATCH))
        per_row = PerRow(*([part.map() for part in each.parts] for each in ShardSet.open(folder).arrays.values()))

        def through_loader(mode, threads=True):
            shards = ShardSet.open(folder)
            place(list(shards.arrays.values()), mode, ranks)
            examples = FeatureExamples(shards.arrays, Split.whole(shards.starts), SHUFFLE_WINDOW)
            epochs = iter(range(1, flags.repeats + 1))  # each works out an order of its own

            def epoch():
                number = next(epochs)
                spans = ((number, range(rows)[start : start + BATCH]) for start in range(0, rows, BATCH))
                if threads:
                    return feed(examples, spans, Layout(BATCH), ranks.device)
                return (examples.rank_batches(*span, Layout(BATCH)) for span in spans)

            return epoch

        methods = {
            "per-row Dataset in a DataLoader": lambda: DataLoader(per_row, BATCH, shuffle=True),
            "bare np.take from one array in RAM, no labels": lambda: (whole.take(part, axis=0) for part in order),
            "loader, disk": through_loader("disk"),
            "loader, memory": through_loader("memory"),
            "loader, disk, without its two threads": through_loader("disk", threads=False),
        }
        # In turns, so that a slow spell of the machine falls on all of them.
        turns = [
            [best_seconds(lambda epoch=epoch: sum(1 for _ in epoch()), 1) for epoch in methods.values()]
            for _ in range(flags.repeats)
        ]
    rates = rows / np.min(turns, axis=0)
    print_table(
        ["method", "rows/s", "times per-row", "of np.take"],
        [
            [name, f"{rate:,.0f}", f"{rate / rates[0]:.1f}", f"{rate / rates[1]:.0%}"]
            for name, rate in zip(methods, rates, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
