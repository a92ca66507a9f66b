"""Run a job in processes of its own, and time it from outside.

Every trainer adds a line to metrics.jsonl after each step. One stopwatch notes when the lines arrive, so whatever a
trainer does between its steps counts too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.peers.inputs import as_argv

ROOT = Path(__file__).parents[2]
SETTLED_AFTER_STEP = 5

_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "1"]
_PEERS = {
    "trl": [*_TORCHRUN, "-m", "benchmarks.peers.trl_sft"],
    "one_by_one": [sys.executable, "-m", "benchmarks.peers.one_by_one"],
    "nanogpt": [sys.executable, "-m", "benchmarks.peers.nanogpt"],
}
# shardtune asks for huge pages by itself, so its peers get them too.
_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "TORCH_LOGS": "recompiles", "WANDB_MODE": "offline"}
_LIMIT_SECONDS = 1800


@dataclass(frozen=True)
class Result:
    failure: str = ""
    speed: float = 0.0
    """Samples or tokens a second, after warm-up."""
    per_step: float = 0.0
    first_step_seconds: float = 0.0
    """From the command to the end of the first step."""
    warm_up_seconds: float = 0.0
    """From the command to the first timed step, less what as many timed steps take."""
    peak_gib: float = 0.0
    data_wait: float = 0.0
    """As a share of the timed steps. Only shardtune reports it."""
    late_recompiles: int = 0


@dataclass
class Trace:
    """What was seen of a finished run."""

    arrivals: list[float]
    metrics: list[dict[str, float]]
    host_gib: float
    late_log: str = ""

    def result(self, warm_steps, work):
        """`work` is the samples or tokens of all steps after the warm-up."""
        if not work:
            return Result(first_step_seconds=self.arrivals[0])
        timed = self.metrics[warm_steps:]
        seconds = self.arrivals[-1] - self.arrivals[warm_steps - 1]
        return Result(
            speed=work / seconds,
            per_step=work / len(timed),
            first_step_seconds=self.arrivals[0],
            warm_up_seconds=self.arrivals[warm_steps - 1] - warm_steps * seconds / len(timed),
            peak_gib=max(line["memory/device_gib"] for line in self.metrics) or self.host_gib,
            data_wait=sum(line.get("train/data_wait_seconds", 0) for line in timed) / seconds,
            late_recompiles=self.late_log.count("Recompiling function"),
        )


class RunFailed(Exception):
    pass


def measure(job, inputs, log):
    """The job's result, or why it has none. All that it prints goes to the file `log`."""
    count = inputs.count(job)
    with tempfile.TemporaryDirectory(dir=inputs.folder) as scratch:
        folder = Path(scratch)
        try:
            if job.trainer == "shardtune":
                steps_per_epoch = -(-count // job.total)
                warm_steps = -(-job.warm_steps // steps_per_epoch) * steps_per_epoch
                epochs = job.timed_epochs(steps_per_epoch)
                flags = inputs.flags(job) | job.settings | {"total_batch_size": job.total, "precision": job.precision}
                flags["max_steps"] = max(1, warm_steps + epochs * steps_per_epoch)
                trace = follow(shardtune_command(flags, folder), folder, log)
            else:
                trace = follow([*_PEERS[job.trainer], json.dumps(asdict(job)), inputs.folder, folder], folder, log)
                warm_steps, epochs = job.warm_steps, json.loads((folder / "timed.json").read_text())["epochs"]
        except RunFailed as failure:
            return Result(failure=str(failure))
    return trace.result(warm_steps, epochs * count)


def shardtune_command(flags, folder):
    flags = flags | {"output_dir": folder, "save_checkpoints": "false", "eval_interval": 0}
    return [*_TORCHRUN, ROOT / "launch" / "train.py", "--verbose", *as_argv(flags)]


def follow(command, folder, log):
    metrics, arrivals, size, settled_at = folder / "metrics.jsonl", [], 0, None
    with log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, cwd=ROOT, env=_ENVIRONMENT | os.environ
        )
        try:
            ended = 0
            while not ended:
                time.sleep(0.01)
                ended, status, usage = os.wait4(process.pid, os.WNOHANG)  # unlike `poll`, it tells the peak memory
                seconds = time.perf_counter() - started
                if metrics.exists() and size != (size := metrics.stat().st_size):
                    arrivals += [seconds] * (metrics.read_bytes().count(b"\n") - len(arrivals))
                if settled_at is None and len(arrivals) >= SETTLED_AFTER_STEP:
                    settled_at = log.stat().st_size
                if seconds > _LIMIT_SECONDS:
                    raise RunFailed(f"not finished in {_LIMIT_SECONDS} s")
        finally:
            process.terminate()  # torchrun passes it on
            process.wait()
    printed = log.read_bytes()
    if status:
        raise RunFailed(cause_of_failure(printed.decode(errors="replace"), os.waitstatus_to_exitcode(status)))
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    late_log = "" if settled_at is None else printed[settled_at:].decode(errors="replace")
    return Trace(arrivals, lines, usage.ru_maxrss / 2**20, late_log)


def cause_of_failure(printed, status):
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Failed|Unsupported)\b.*)", printed, re.MULTILINE)
    causes = [error for error in errors if "ChildFailedError" not in error]  # torchrun's echo of any failure
    return causes[-1][:160] if causes else f"exit status {status}"
