"""python -m tests.soak [KILLS] [SEED]

Kills its own run again and again with SIGKILL, damages what it has stored, resumes it on 1 to 3 ranks under either
stage, and compares the result with the run that was left alone. A job may stop only with a message that names a
damaged file. It takes some minutes, and so is no part of the test suite.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import torch

from tests.support import tiny
from tests.support.jobs import Job, train, wait_until
from tests.support.mishaps import flip_byte
from tests.support.reference import small_buckets
from tests.support.tasks import flags_of

LOSSES = ("train/loss", "val/loss")
EVENTS = {
    "fell back": "is not a whole checkpoint",
    "started again": "starts again from its first step",
    "rebuilt the cache entry": "is built again",
    "mended the finished run": "is not as the run left it",
}


def steps_recorded(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def kill_at_random(job, rng):
    """While it starts, in a save, or at any time in the next few steps. One rank is killed, or all are."""

    def wait_for(condition):
        wait_until(lambda: condition() or not all(each.is_alive() for each in job.processes), lambda: True, 0.001)

    moment = rng.choices(["start", "save", "any"], [1, 3, 4])[0]
    if moment == "start":
        time.sleep(rng.uniform(0, 1.5))
    else:
        goal = steps_recorded(job.folder) + rng.randint(1, 5)
        wait_for(lambda: steps_recorded(job.folder) >= goal)
        wait_for(lambda: moment != "save" or is_saving(job.folder))
        time.sleep(rng.uniform(0, 0.03 if moment == "save" else 0.2))
    if all(process.is_alive() for process in job.processes):
        for process in rng.choice([job.processes, [rng.choice(job.processes)]]):
            process.kill()
    return job.finish(grace=0.2)


def is_saving(folder):
    return any(folder.glob("checkpoints/.step-*"))


def has_content(path):
    return path.is_file() and path.stat().st_size > 0


def damage_at_random(folder, rng):
    """One file, if there is any yet. List its place, the kind of damage and its path."""
    newest = max(folder.glob("checkpoints/step-*"), default=folder / "checkpoints")
    places = {
        "newest checkpoint": newest.rglob("*"),
        "any checkpoint": folder.glob("checkpoints/step-*/**/*"),
        "run's folder": [*folder.glob("*"), *folder.glob("model/*")],
        "cache entry": Path("cache").absolute().glob("dataset_*/*"),
    }
    files = {place: sorted(filter(has_content, paths)) for place, paths in places.items()}
    if not any(files.values()):
        return []
    place, kind = rng.choice([place for place in files if files[place]]), rng.choice(["flipped", "cut", "deleted"])
    path = rng.choice(files[place])
    if kind == "flipped":
        flip_byte(path, rng.random())
    elif kind == "cut":
        os.truncate(path, rng.randrange(path.stat().st_size))
    else:
        path.unlink()
    return [(place, kind, path)]


def has_stopped_by_itself(job):
    return all(status >= 0 for status in job.statuses) or 2 in job.statuses


def assert_on_the_curve(run, unbroken):
    assert run.column("step") == unbroken.column("step"), "a step was lost or doubled"
    torch.testing.assert_close(run.weights(), unbroken.weights(), atol=1e-4, rtol=0)
    pairs = (pair for name in LOSSES for pair in zip(run.column(name), unbroken.column(name), strict=True))
    difference = max(abs(found - expected) for found, expected in pairs)
    assert difference < 1e-5
    return difference


def soak(kills, seed):
    rng, folder = random.Random(seed), Path("killed").absolute()
    flags = flags_of("dialogue", tiny.Models(Path("models").absolute()))
    # At 1e-3 this tiny run amplifies rounding, so that even unbroken runs on two layouts end 3e-3 apart.
    flags |= {"max_epochs": 3 * kills // 2 + 2, "learning_rate": 1e-4, "eval_interval": 0}
    unbroken, damages, events = train(**flags), [], Counter()

    def start():
        layout = {"deepspeed": small_buckets(rng.randint(2, 3)), "batch_size": rng.randint(1, 4)}
        return Job(rng.randint(1, 3), **flags | layout, output_dir=folder, checkpoint_interval=2, keep_checkpoints=3)

    def judge(job):
        """Whether it went on. If it stopped, it must have named a damaged file, and the run is begun anew."""
        assert "Traceback" not in job.output or not has_stopped_by_itself(job), job.output
        events.update(event for event, words in EVENTS.items() if words in job.output)
        if not has_stopped_by_itself(job) or not any(job.statuses):
            return True
        assert any(str(path) in job.output.partition("error: ")[2] for *_, path in damages), job.output
        events["stopped, naming the file"] += 1
        shutil.rmtree(folder)
        return False

    for _ in range(kills):
        judge(kill_at_random(start(), rng))
        events["killed in a save"] += is_saving(folder)
        for _ in range(rng.randint(0, 2)):
            damages += damage_at_random(folder, rng)
    reached, differences = steps_recorded(folder) - 1, []
    while len(differences) < 1 + kills // 10:  # the first finishes the run, and the others find it finished and damaged
        if judge(job := start().finish()):
            differences.append(assert_on_the_curve(job, unbroken))
            damages += damage_at_random(folder, rng)

    print(f"{kills} kills in the first {reached} of {len(unbroken.rows) - 1} steps; each step is there once")
    print(f"{len(damages)} files damaged:", *(dict(Counter(each[part] for each in damages)) for part in (0, 1)))
    print(f"Jobs: {dict(events)}")
    print(f"{' and '.join(LOSSES)} differ from the unbroken run's by at most {max(differences):.1e}")


if __name__ == "__main__":
    os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_PROGRESS_BARS="1")
    given = [int(word) for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        soak(*given, *(50, 0)[len(given) :])
