"""What a peer's process needs: its job, and the two files in which it reports."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.peers.inputs import Inputs
from benchmarks.peers.jobs import Job


@dataclass
class Peer:
    job: Job
    inputs: Inputs
    folder: Path
    steps: int = 0

    @classmethod
    def from_command_line(cls):
        job, inputs, folder = sys.argv[1:]
        return cls(Job(**json.loads(job)), Inputs(Path(inputs)), Path(folder))

    @property
    def device(self):
        return "cuda" if torch.cuda.is_available() else "cpu"

    def epochs(self, steps_per_epoch):
        """The steps to take of each epoch: the warm-up, which may end within an epoch, and then whole ones."""
        whole, rest = divmod(self.job.warm_steps, steps_per_epoch)
        timed = self.job.timed_epochs(steps_per_epoch)
        (self.folder / "timed.json").write_text(json.dumps({"warm_steps": self.job.warm_steps, "epochs": timed}))
        return [steps_per_epoch] * whole + [rest] * bool(rest) + [steps_per_epoch] * timed

    def record_step(self):
        """A line of metrics.jsonl, as shardtune writes one, once the device has finished the step."""
        self.steps += 1
        peak = 0
        if self.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": self.steps, "memory/device_gib": peak / 2**30}), file=file)
