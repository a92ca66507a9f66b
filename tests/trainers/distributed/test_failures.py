"""Whatever goes wrong, the whole job ends soon, says why, and leaves what it had saved usable."""

import math
import os
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from shardtune.trainers.checkpoints.folder import CheckpointFolder, first_whole, named_by
from tests.support.jobs import Job, train
from tests.support.mishaps import before_step, die, fail, signal_self, stall
from tests.support.reference import small_buckets
from tests.support.tasks import flags_of

pytestmark = pytest.mark.multiprocess


def failed(setup, ranks=2, **flags):
    """No rank is helped to end: each must do so by itself."""
    job = Job(ranks, setup, **flags).finish(grace=60)
    assert all(job.statuses), job.output
    return job


def newest_step(job):
    return first_whole(named_by(job.folder)).state.progress.step


def test_a_rank_that_raises_ends_the_others_with_its_cause(models):
    job = failed(partial(before_step, 2, fail, 1), **flags_of("dialogue", models))
    assert job.statuses == [1, 1]
    assert "error: Rank 1 failed: ZeroDivisionError('a bug in one rank')" in job.output
    assert job.output.count("Traceback") == 1


def signal_then_lose_a_peer():
    before_step(3, signal_self, rank=0)
    before_step(3, die, rank=1)


def test_a_signal_with_a_dead_peer_does_not_hang(models):
    job = failed(signal_then_lose_a_peer, **flags_of("dialogue", models), checkpoint_interval=1)
    assert job.statuses == [1, -signal.SIGKILL]
    assert "Rank 0 lost contact with another" in job.output
    assert "Traceback" not in job.output
    assert newest_step(job) == 2


def stall_with_little_grace():
    from shardtune.trainers.distributed import ranks

    ranks._GRACE_SECONDS = 0.5
    stall()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_time_limit_reaches_zeros_own_collectives(models, stage):
    flags = flags_of("dialogue", models) | {"deepspeed": small_buckets(stage), "stall_timeout": 4}
    job = failed(partial(before_step, 2, stall_with_little_grace, 1), **flags)
    assert job.statuses == [1, 1], "the stalled rank ends too"
    assert "--stall_timeout" in job.output


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_failed_write_names_the_path_and_leaves_the_last_checkpoint(models):
    flags = flags_of("dialogue", models) | {"checkpoint_interval": 1, "keep_checkpoints": 1}
    job = failed(partial(before_step, 2, limit_file_size, 1), **flags)
    assert job.statuses == [1, 1]
    assert f"Cannot write the checkpoint {job.folder}/checkpoints/.step-000002.tmp" in job.output
    assert "Traceback" not in job.output
    assert newest_step(job) == 1


def have_little_room():
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=50_000) if "run" in Path(path).parts else usage(path)


def test_a_volume_that_is_too_small_is_found_before_the_first_step(models):
    job = failed(have_little_room, **flags_of("dialogue", models))
    assert f"{job.folder}/checkpoints has 0.00 GiB free" in job.output
    assert job.rows == []


def spoil_gradients(steps):
    from shardtune.trainers.engine import Engine

    update, count = Engine.update, []

    def spoiled(engine, *arguments):
        count.append(None)
        factor = math.inf if len(count) in steps and engine.ranks.is_main else 1.0
        hook = engine.module.register_forward_hook(lambda module, inputs, sums: {"loss": sums["loss"] * factor})
        try:
            return update(engine, *arguments)
        finally:
            hook.remove()

    Engine.update = spoiled


@pytest.mark.parametrize(("stage", "precision"), [(2, "bf16"), (3, "bf16"), (2, "fp32")])
def test_steps_that_are_not_finite_are_skipped_until_they_come_in_a_run(models, shardtune, stage, precision):
    flags = flags_of("dialogue", models) | {"deepspeed": small_buckets(stage), "precision": precision}
    job = failed(partial(spoil_gradients, {1, 4, 5, 6, 7, 8}), **flags, checkpoint_interval=1)
    assert "Step 1 was skipped" in job.output
    assert "not finite in 5 steps in a row, up to step 8" in job.output
    assert job.column("train/skipped_steps") == [1, 1, 1, 2, 3, 4, 5, 6]
    assert None not in job.column("val/loss")
    assert shardtune("export", checkpoint=job.folder, output_dir="exported").status == 0


def test_weights_that_are_not_finite_are_not_exported(models):
    flags = flags_of("dialogue", models) | {"learning_rate": 1e39, "max_steps": 1, "val_ratio": 0}
    job = failed(None, ranks=1, **flags)
    assert "not finite, and were not exported" in job.output
    assert not (job.folder / "model").exists()


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def test_running_out_of_memory_names_the_settings_that_help(models):
    job = failed(partial(before_step, 1, run_out_of_memory, 1), **flags_of("dialogue", models))
    assert "a --batch_size below 2; --activation_checkpointing; --deepspeed zero3;" in job.output
    assert "Traceback" not in job.output


def wait_for_the_second_job():
    Path("inside").touch()
    while not Path("refused").exists():
        time.sleep(0.1)


def test_two_jobs_cannot_share_a_folder(models, tmp_path):
    flags = flags_of("dialogue", models) | {"output_dir": tmp_path / "run", "max_steps": 2}
    first = Job(1, partial(before_step, 2, wait_for_the_second_job), **flags)
    first.wait_until(Path("inside").exists)
    second = failed(None, ranks=1, **flags)
    Path("refused").touch()
    assert second.statuses == [2]
    assert "Another job is training in" in second.output
    assert first.finish().column("step") == [0, 1, 2]


def test_a_folder_of_the_users_own_is_not_overwritten(models, tmp_path):
    model = shutil.copytree(models(), tmp_path / "model")
    job = failed(None, ranks=1, **flags_of("dialogue", models), output_dir=model)
    assert "config.json is not a shardtune run's" in job.output
    assert (model / "config.json").read_bytes() == (models() / "config.json").read_bytes()


def be_a_node_with_its_own_disk():
    from shardtune.trainers.checkpoints import run_folder

    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    run_folder._SHARING_SECONDS = 0.5
    Path(f"node-{os.environ['RANK']}").mkdir()
    os.chdir(f"node-{os.environ['RANK']}")


def test_a_folder_that_the_nodes_do_not_share_is_found_at_start_up(models):
    job = failed(be_a_node_with_its_own_disk, **flags_of("dialogue", models), output_dir="/proc/self/cwd/run")
    assert job.statuses == [2, 2]
    assert "storage that all nodes share" in job.output


def test_checkpoints_are_also_saved_by_the_clock(models):
    run = train(2, **flags_of("dialogue", models), max_steps=3, checkpoint_minutes=1e-6, keep_checkpoints=9)
    assert list(CheckpointFolder(run.folder / "checkpoints").steps()) == [1, 2, 3]
