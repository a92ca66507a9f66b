"""Run a job in processes of its own, and time it from outside.

Every trainer adds a line to metrics.jsonl after each step. One stopwatch notes when the lines arrive, so whatever a
trainer does between its steps counts too.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean, median

from benchmarks.peers.inputs import as_argv
from benchmarks.peers.jobs import PAIRS

ROOT = Path(__file__).parents[2]
SETTLED_AFTER_STEP = 5
LEFT_OUT = "left out: "

_TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv_backend=c10d",
    "--rdzv_endpoint=127.0.0.1:0",
    "--local_addr=127.0.0.1",
]
_MODULES = {
    "shardtune": "shardtune.launch.train",
    "trl": "benchmarks.peers.trl_sft",
    "trl_dpo": "benchmarks.peers.trl_dpo",
    "trl_gkd": "benchmarks.peers.trl_gkd",
    "trl_grpo": "benchmarks.peers.trl_grpo",
    "one_by_one": "benchmarks.peers.one_by_one",
    "nanogpt": "benchmarks.peers.nanogpt",
}
# shardtune asks for huge pages by itself, so its peers get them too.
_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "TORCH_LOGS": "recompiles", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}
_ENVIRONMENT |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB__DISABLE_MACHINE_INFO": "true"}
_ENVIRONMENT |= {"WANDB__STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LIMIT_SECONDS = 1800
_OUT_OF_TIME = "for lack of time"
_LEFT_PATH = re.compile(r"(Going on without|Training on padded batches)(?!.*--packing).*")


@dataclass(frozen=True)
class Result:
    failure: str = ""
    speed: float = 0.0
    """Samples or tokens a second, after warm-up. They are of a run of one epoch, with any pass before step 1."""
    per_step: float = 0.0
    first_step_seconds: float = 0.0
    """From the command to the end of the first step."""
    warm_up_seconds: float = 0.0
    """From the command to the first timed step, less what as many timed steps take."""
    reference_seconds: float = 0.0
    """The pass of a reference or a teacher before step 1, if there is one. It is no part of the warm-up."""
    tower_seconds: float = 0.0
    """The same for a vision tower, whose pass counts once for all timed epochs."""
    peak_gib: float = 0.0
    data_wait: float = 0.0
    """As a share of the timed steps. Only shardtune reports it."""
    mfu: float = 0.0
    """The same."""
    late_recompiles: int = 0
    speeds: tuple[float, ...] = ()
    """Of each run, where this is the median of several."""
    left_path: str = ""
    """shardtune's line on the first fast path that its probe left, if any."""

    @property
    def is_cut_short(self):
        return self.failure.endswith(_OUT_OF_TIME)

    @classmethod
    def median(cls, runs):
        if failed := [run for run in runs if run.failure]:
            return failed[0]
        figures = {
            each.name: median(getattr(run, each.name) for run in runs) for each in fields(cls) if each.type is float
        }
        worst = {name: max(getattr(run, name) for run in runs) for name in ("late_recompiles", "left_path")}
        return cls(**figures, **worst, speeds=tuple(run.speed for run in runs))


@dataclass
class Trace:
    """What was seen of a finished run."""

    arrivals: list[float]
    metrics: list[dict[str, float]]
    host_gib: float
    late_log: str = ""
    reference_seconds: float = 0.0
    left_path: str = ""
    tower_seconds: float = 0.0

    def result(self, warm_steps, work, epochs=1):
        """`work` is the samples or tokens of all steps after the warm-up. Each epoch pays for a reference."""
        if not work:
            return Result(first_step_seconds=self.arrivals[0])
        timed = self.metrics[warm_steps:]
        seconds = self.arrivals[-1] - self.arrivals[warm_steps - 1]
        passes = self.reference_seconds + self.tower_seconds
        return Result(
            speed=work / (seconds + epochs * self.reference_seconds + self.tower_seconds),
            per_step=work / len(timed),
            first_step_seconds=self.arrivals[0],
            warm_up_seconds=self.arrivals[warm_steps - 1] - warm_steps * seconds / len(timed) - passes,
            reference_seconds=self.reference_seconds,
            tower_seconds=self.tower_seconds,
            peak_gib=max(line["memory/device_gib"] for line in self.metrics) or self.host_gib,
            data_wait=sum(map(_data_wait, timed)) / seconds,
            mfu=fmean(line.get("train/mfu", 0) for line in timed),
            late_recompiles=self.late_log.count("Recompiling function"),
            left_path=self.left_path,
        )


def _data_wait(line):
    """Drawing replies is the model's own work."""
    return line.get("train/data_wait_seconds", 0) - line.get("train/draw_seconds", 0)


class RunFailed(Exception):
    pass


def measure(job, inputs, log, turn=None, deadline=math.inf):
    """The job's result, or why it has none. All that it prints goes to the file `log`.

    With a `turn`, the job imports its libraries at once, and goes on when that function has returned.
    """
    count = inputs.count(job)
    torchrun = [*_TORCHRUN, f"--nproc_per_node={job.ranks}"]
    launcher = torchrun if job.trainer.startswith(("shardtune", "trl")) else [sys.executable]
    command = [*launcher, "-m", *(["benchmarks.peers.waiting"] if turn else []), _MODULES[job.trainer]]
    with tempfile.TemporaryDirectory(dir=inputs.folder) as scratch:
        folder = Path(scratch)
        if job.trainer == "shardtune":
            steps_per_epoch = -(-count // job.total)
            warm_steps = -(-job.warm_steps // steps_per_epoch) * steps_per_epoch
            epochs = job.timed_epochs(steps_per_epoch)
            flags = inputs.flags(job) | job.settings | {"total_batch_size": job.total, "precision": job.precision}
            flags |= {"max_steps": max(1, warm_steps + epochs * steps_per_epoch), "output_dir": folder}
            if job.data in (*PAIRS, "pictures") or job.has_teacher:  # so that the pass before step 1 is made
                flags["cache_dir"] = folder / "cache"
            flags |= {"save_checkpoints": "false", "eval_interval": 0, "report": "false"}
            command += ["--verbose", *as_argv(flags)]
        else:
            command += [json.dumps(asdict(job)), inputs.folder, folder]
        try:
            trace = follow(command, folder, log, turn, deadline)
        except RunFailed as failure:
            return Result(failure=str(failure))
        if job.trainer != "shardtune":
            warm_steps, epochs = job.warm_steps, json.loads((folder / "timed.json").read_text())["epochs"]
        elif job.data == "pictures" and not trace.tower_seconds:
            return Result(failure="the log does not say how long the tower took")
    return trace.result(warm_steps, epochs * count, epochs)


def follow(command, folder, log, turn=None, deadline=math.inf):
    metrics, arrivals, size, settled_at = folder / "metrics.jsonl", [], 0, None
    with log.open("wb") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        process = subprocess.Popen(list(map(str, command)), **streams, cwd=ROOT, env=_ENVIRONMENT | os.environ)
        try:
            if turn:
                turn()
            started, ended = time.perf_counter(), 0
            process.stdin.close()
            while not ended:
                time.sleep(0.01)
                ended, status, usage = os.wait4(process.pid, os.WNOHANG)  # unlike `poll`, it tells the peak memory
                seconds = time.perf_counter() - started
                if metrics.exists() and size != (size := metrics.stat().st_size):
                    arrivals += [seconds] * (metrics.read_bytes().count(b"\n") - len(arrivals))
                if settled_at is None and len(arrivals) >= SETTLED_AFTER_STEP:
                    settled_at = log.stat().st_size
                if not ended and (seconds > _LIMIT_SECONDS or time.monotonic() > deadline):
                    raise RunFailed(f"stopped after {seconds:.0f} s, {_OUT_OF_TIME}")
        finally:
            process.terminate()  # torchrun passes it on
            process.wait()
    printed = log.read_bytes()
    if status:
        raise RunFailed(cause_of_failure(printed.decode(errors="replace"), os.waitstatus_to_exitcode(status)))
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    late_log = "" if settled_at is None else printed[settled_at:].decode(errors="replace")
    reference, tower = (
        sum(map(float, re.findall(rb"The (?:%s) took ([\d.]+) s" % what, printed)))
        for what in (b"reference|teacher", b"vision tower")
    )
    left = _LEFT_PATH.search(printed.decode(errors="replace"))
    return Trace(arrivals, lines, usage.ru_maxrss / 2**20, late_log, reference, left[0][:160] if left else "", tower)


def cause_of_failure(printed, status):
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Failed|Unsupported)\b.*)", printed, re.MULTILINE)
    causes = [error for error in errors if "ChildFailedError" not in error]  # torchrun's echo of any failure
    return causes[-1][:160] if causes else f"exit status {status}"
