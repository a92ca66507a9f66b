"""What the benchmarks share: a stopwatch, a memory gauge and a table."""

import platform
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CORPORA = Path(__file__).parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Usage:
    seconds: float
    private_bytes: int
    """The peak of anonymous memory over the process and its children. Mapped files do not count."""


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


def run_measured(command: Sequence[object]) -> Usage:
    """Run a command, which must succeed."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            peak = max(peak, sum(_anonymous_bytes(each.pid) for each in (process, *process.children(recursive=True))))
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - started, peak)


def _anonymous_bytes(pid: int) -> int:
    """A page that forks share counts once among them."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def table_text(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """As Markdown, under a line that describes the machine."""
    memory = psutil.virtual_memory().total / 2**30
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"\n{psutil.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB\n", *lines])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(table_text(header, rows))
