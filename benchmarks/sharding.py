"""python -m benchmarks.sharding FOLDER [--gigabytes 27]

Shards a source of 120 x 10 float64 rows, beside `cp` of the same file and beside gathering each shard's rows at random.
Every method starts with the source out of the page cache and ends when its output is on the disk. FOLDER needs twice
the source's size. The source is kept there for the next run.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import print_table, run_measured

ROW = (120, 10)
SHARD_ROWS = 10_000


def make_source(folder, rows):
    features, labels = folder / "train_features.npy", folder / "train_labels.npy"
    if labels.exists() and len(np.load(labels, mmap_mode="r")) == rows:
        return features, labels
    block = np.random.default_rng(0).standard_normal((SHARD_ROWS, *ROW))
    with features.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (rows, *ROW)})
        for start in range(0, rows, SHARD_ROWS):
            block[:, 0, 0] = np.arange(start, start + SHARD_ROWS)
            file.write(block[: rows - start].data)
    np.save(labels, np.arange(rows))
    return features, labels


def evict(path):
    os.sync()
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(command, source):
    evict(source)
    started = time.perf_counter()
    usage = run_measured(command)
    os.sync()
    return time.perf_counter() - started, usage.private_bytes


def gather_at_random(source, output, seconds):
    """The usual way: permute the row numbers, and index the mapped source with each shard's. Timed on a part."""
    evict(source)
    rows = np.load(source, mmap_mode="r")
    order, done, started = np.random.default_rng(0).permutation(len(rows)), 0, time.perf_counter()
    while done < len(rows) and time.perf_counter() - started < seconds:
        chosen = order[done : done + 1000]
        np.save(output, rows[chosen].astype(np.float32))
        done += len(chosen)
    return (time.perf_counter() - started) * len(rows) / done, done


def check(shards, rows):
    """Every label came out once, and a sample of the shards has each with its own row."""
    labels = [np.load(shards / f"labels_shard_{number:03d}.npy") for number in range(-(-rows // SHARD_ROWS))]
    assert np.array_equal(np.sort(np.concatenate(labels)), np.arange(rows))
    for number in range(0, len(labels), 50):
        assert np.array_equal(np.load(shards / f"features_shard_{number:03d}.npy")[:, 0, 0], labels[number])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1.08 * psutil.virtual_memory().total / 1e9)
    parser.add_argument("--gather_seconds", type=float, default=20)
    parser.add_argument("--source_only", action="store_true", help="Write the source and stop.")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    rows = int(flags.gigabytes * 1e9 / (8 * np.prod(ROW)))
    features, labels = make_source(flags.folder, rows)
    if flags.source_only:
        return

    copy, shards = flags.folder / "copy.npy", flags.folder / "shards"
    copying, _ = timed(["cp", "--reflink=never", features, copy], features)
    copy.unlink()
    command = [sys.executable, "-m", "shardtune.launch.shard", "--features", features, "--labels", labels]
    sharding, memory = timed([*command, "--output_dir", shards], features)
    check(shards, rows)
    shutil.rmtree(shards)
    gathering, gathered = gather_at_random(features, copy, flags.gather_seconds)
    copy.unlink()

    print(f"{rows:,} rows, {features.stat().st_size / 1e9:.1f} GB")
    print_table(
        ["method", "seconds", "times cp", "private memory"],
        [
            ["cp", f"{copying:.0f}", "1.00", ""],
            ["shard", f"{sharding:.0f}", f"{sharding / copying:.2f}", f"{memory / 1e9:.2f} GB"],
            [f"random gather, scaled up from {gathered:,} rows", f"{gathering:.0f}", f"{gathering / copying:.1f}", ""],
        ],
    )


if __name__ == "__main__":
    main()
