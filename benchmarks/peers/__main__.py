"""shardtune beside TRL and plain PyTorch, on one device, with the same model, samples and samples a step.

The sizes follow from the device. Results are kept, so a call goes on where the last one ended.
"""

import argparse
import json
import math
import multiprocessing
import platform
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.peers import table
from benchmarks.peers.inputs import PERSONA_CHAT, TOKENIZER, Inputs, gpu_name
from benchmarks.peers.jobs import CPU, GPU, rows_of
from benchmarks.peers.running import Result, measure


def parse_arguments():
    names = list(dict.fromkeys(row.name for scale in (CPU, GPU) for row in rows_of(scale)))
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Run only these: {', '.join(names)}.")
    parser.add_argument("--total", type=int, help="Run only the rows with this many samples a step.")
    parser.add_argument("--minutes", type=float, default=math.inf, help="Start no run after this; 0 only prints.")
    parser.add_argument("--again", choices=["ours", "failed", "all"], help="Forget these results of the rows first.")
    parser.add_argument("--folder", type=Path, default=Path("outputs/peers"), help="Holds inputs, results and logs.")
    parser.add_argument("--corpus", type=Path, default=PERSONA_CHAT, help="Holds users.json and users_short.json.")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="SmolLM2's tokenizer, as a hub name or a folder.")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"there is no row {min(unknown)}. The rows are {', '.join(names)}.")
    if not find_spec("trl"):
        parser.error("the peers are not installed. Run: pip install --editable '.[bench]'")
    if not arguments.corpus.is_dir():
        parser.error(f"--corpus {arguments.corpus} is no folder. docs/benchmarks.md says what belongs there.")
    return arguments


def apart(work, *arguments):
    """In a process of its own. This one must hold no GPU memory, and its host memory would count as each run's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main():
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    gpu = apart(gpu_name)
    scale, device = (GPU, gpu) if gpu else (CPU, f"{platform.machine()} CPU")
    folder = arguments.folder.absolute() / device.replace(" ", "-")
    inputs, kept = Inputs(folder, arguments.corpus.absolute(), arguments.tokenizer), folder / "results"
    kept.mkdir(parents=True, exist_ok=True)

    def results():
        return {path.stem: Result(**json.loads(path.read_text())) for path in kept.glob("*.json")}

    rows = rows_of(scale)
    named = [row for row in rows if row.name in arguments.rows or not arguments.rows]
    jobs, done = table.jobs_of([row for row in named if arguments.total in (None, row.ours[0].total)]), results()
    for job in filter(lambda job: job.key in done, jobs):
        if {"all": True, "ours": job.trainer == "shardtune", "failed": done[job.key].failure}.get(arguments.again):
            (kept / f"{job.key}.json").unlink()

    jobs = [job for job in jobs if job.key not in results()]
    for number, job in enumerate(jobs, start=1):
        if time.monotonic() >= deadline:
            break
        if not inputs.is_ready(job):
            apart(inputs.make, job, scale)
        print(f"{number} of {len(jobs)}: {job.key}, {job.label}", end=": ", file=sys.stderr, flush=True)
        result = measure(job, inputs, log=kept / f"{job.key}.log")
        (kept / f"{job.key}.json").write_text(json.dumps(asdict(result)))
        outcome = f"{result.speed:,.1f} {job.unit} a second" if job.timed_steps else "done"
        print(result.failure or outcome, file=sys.stderr)

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed", "trl"))
    print(f"{device}, {scale.precision}, {versions}")
    for make in (table.comparisons, table.own_targets, table.every_run):
        print_table(*make(rows, results()))


if __name__ == "__main__":
    main()
