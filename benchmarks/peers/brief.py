"""`check`, and then one run of each side of every target, all within a time limit. It needs no network."""

import argparse
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers import table
from benchmarks.peers.bench import Bench
from benchmarks.peers.jobs import brief_rows

_LEAST_SECONDS_FOR_A_JOB = 15
_SECONDS_TO_WIND_UP = 15
_CHECK_SHARE = 0.4


def passes_check(report, seconds):
    with report.open("w") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-m", "shardtune.launch.check"], stdout=output, timeout=seconds
            ).returncode
        except subprocess.TimeoutExpired:
            status = 1
            print(f"The rest was not checked: stopped after {seconds:.0f} s.", file=output)
    print(report.read_text(), flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.peers.brief", description=__doc__)
    parser.add_argument("kit", type=Path, help="The folder that `make kit` gathers.")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/brief"), help="Gets the tables and the logs.")
    parser.add_argument("--folder", type=Path, default=Path("outputs/brief-inputs"), help="Holds models and data.")
    parser.add_argument("--minutes", type=float, default=8.5, help="Runs are stopped so as to end by then.")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes - _SECONDS_TO_WIND_UP

    bench = Bench.at(arguments.folder, arguments.kit, str(arguments.kit.absolute() / "tokenizer"), arguments.output_dir)
    rows, device, tables = brief_rows(bench.scale), threading.Lock(), arguments.output_dir / "tables.md"
    jobs = [job for job in table.jobs_of(rows) if job.timed_steps and not table.fastest([job], bench.results())]
    for job in jobs:
        bench.forget(job)  # its failure, if any

    def run(job):
        if time.monotonic() < deadline - _LEAST_SECONDS_FOR_A_JOB:
            ready[job.key].result(deadline - time.monotonic())
            bench.run(job, device, deadline)
            tables.write_text(bench.tables(rows))

    # Inputs are made during the check, and each job imports its libraries while the one before it has the device.
    with ThreadPoolExecutor(1) as preparing, ThreadPoolExecutor(2) as running:
        with device:
            ready = {job.key: preparing.submit(bench.prepare, job) for job in jobs}
            runs = [running.submit(run, job) for job in jobs]
            has_passed = passes_check(arguments.output_dir / "check.txt", 60 * arguments.minutes * _CHECK_SHARE)
        for job, each in zip(jobs, runs, strict=True):
            if failure := each.exception():
                print(f"{job.key} could not start: {failure!r}", file=sys.stderr)
        preparing.shutdown(cancel_futures=True)
    print(bench.tables(rows))
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
