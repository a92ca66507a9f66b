"""Whether memory grows with the pictures: the peak of one epoch on a cold cache, for each count of them."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import print_table, run_measured
from benchmarks.peers.inputs import PERSONA_CHAT, Inputs, as_argv
from benchmarks.peers.jobs import QUESTIONS, rows_of
from benchmarks.peers.scales import CPU

ONE_TILE = replace(CPU, smolvlm=CPU.smolvlm | {"tiles": 1}, totals=(16,))


def measured(inputs, job):
    inputs.make(job, ONE_TILE)
    with tempfile.TemporaryDirectory() as scratch:
        flags = inputs.flags(job) | job.settings | {"cache_dir": (cache := Path(scratch, "cache")), "max_epochs": 1}
        flags |= {"total_batch_size": job.total, "output_dir": Path(scratch, "run"), "save_checkpoints": "false"}
        usage = run_measured([sys.executable, "-m", "shardtune.launch.train", *as_argv(flags)])
        stored = sum(path.stat().st_size for path in cache.rglob("*"))
    return [job.size // QUESTIONS, f"{usage.private_bytes / 2**20:,.0f}", f"{stored / 2**20:,.0f}"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pictures", description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[16, 160, 640])
    parser.add_argument("--corpus", type=Path, default=PERSONA_CHAT, help="Holds users.json, for the tokenizer.")
    arguments = parser.parse_args()
    [job] = next(row.ours for row in rows_of(ONE_TILE) if row.name == "pictures")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), arguments.corpus)
        rows = [measured(inputs, replace(job, size=QUESTIONS * count)) for count in arguments.counts]
    print_table(["pictures", "peak private memory, MiB", "cache, MiB"], rows)


if __name__ == "__main__":
    main()
