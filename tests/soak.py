"""python -m tests.soak [KILLS] [SEED]

Kills its own run again and again with SIGKILL, resuming it on 1 to 3 ranks under either stage, and compares the
result with the run that was never killed. It takes some minutes, and so is no part of the test suite.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from tests.support import tiny
from tests.support.jobs import Job, train
from tests.support.reference import small_buckets
from tests.support.tasks import flags_of


def steps_recorded(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def kill_at_random(job, rng):
    """While it starts, in a save, or at any time in the next few steps. One rank is killed, or all are."""
    moment = rng.choices(["start", "save", "any"], [1, 3, 4])[0]
    if moment == "start":
        time.sleep(rng.uniform(0, 1.5))
    else:
        goal = steps_recorded(job.folder) + rng.randint(1, 5)
        job.wait_until(lambda: steps_recorded(job.folder) >= goal)
        while moment == "save" and not any(job.folder.glob("checkpoints/.step-*")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.03 if moment == "save" else 0.2))
    for process in rng.choice([job.processes, [rng.choice(job.processes)]]):
        process.kill()
    job.finish(grace=0.2)
    return "in a save" if any(job.folder.glob("checkpoints/.step-*")) else "elsewhere"


def soak(kills, seed):
    rng, folder = random.Random(seed), Path("killed").absolute()
    flags = flags_of("dialogue", tiny.Models(Path("models").absolute()))
    # At 1e-3 this tiny run amplifies rounding, so that even unbroken runs on two layouts end 3e-3 apart.
    flags |= {"max_epochs": 3 * kills // 2 + 2, "learning_rate": 1e-4, "eval_interval": 0}

    def layout():
        ranks, stage = rng.randint(1, 3), rng.randint(2, 3)
        return flags | {"ranks": ranks, "deepspeed": small_buckets(stage), "batch_size": rng.randint(1, 4)}

    moments = Counter(
        kill_at_random(Job(**layout(), output_dir=folder, checkpoint_interval=2), rng) for _ in range(kills)
    )
    reached = steps_recorded(folder) - 1
    resumed, unbroken = train(**layout(), output_dir=folder), train(**flags)

    assert resumed.column("step") == unbroken.column("step"), "a step was lost or doubled"
    print(
        f"{kills} kills ({dict(moments)}) in the first {reached} of {len(unbroken.rows) - 1} steps; each is there once"
    )
    for name in ("train/loss", "val/loss"):
        difference = max(abs(a - b) for a, b in zip(resumed.column(name), unbroken.column(name), strict=True))
        print(f"{name} differs from the unbroken run's by at most {difference:.1e}")
        assert difference < 1e-5


if __name__ == "__main__":
    os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_PROGRESS_BARS="1")
    given = [int(word) for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        soak(*given, *(50, 0)[len(given) :])
