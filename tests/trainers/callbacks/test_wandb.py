import json
import re
from functools import partial

import psutil
import pytest

from shardtune.trainers.callbacks import wandb_run
from tests.support import tiny
from tests.support.jobs import Job, free_port, train
from tests.support.mishaps import before_step, die, fail
from tests.support.tasks import flags_of
from tests.support.wandb_server import run_printed_sync

pytestmark = pytest.mark.multiprocess


def test_one_offline_run_holds_the_figures_and_carries_on_after_a_crash(models, monkeypatch, wandb_server):
    monkeypatch.setenv("WANDB_MODE", "offline")
    flags = flags_of("dialogue", models) | {"max_epochs": 2, "checkpoint_interval": 3, "wandb_project": "tides"}
    crashed = Job(2, partial(before_step, 6, fail), **flags).finish(grace=60)
    run = train(2, **flags, output_dir=crashed.folder)

    assert not wandb_server.received
    run_printed_sync(run.output)
    [(key, stored)] = wandb_server.runs.items()
    assert [row["step"] for row in stored.rows] == [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8], "redone steps are not dropped"
    logged = {row["step"]: row for row in stored.rows}
    for row in run.rows:
        assert {name: logged[row["step"]][name] for name in row} == pytest.approx(row)
    assert {"train/mfu", "train/tokens_per_second", "memory/host_gib", "memory/device_gib"} < run.rows[1].keys()

    config = stored.config
    assert (key[1], config["total_batch_size"], config["precision"], config["paths"]) == ("tides", 4, "fp32", run.paths)
    every, axis = config["_wandb"]["m"]  # by the numbers of their fields: 1 is the name, 2 a pattern, 5 the axis
    assert (every["2"], every["5"], axis["1"]) == ("*", 2, "step")


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_killed_run_carries_on_and_the_server_gets_every_row_and_table(models, monkeypatch, wandb_server, mode):
    monkeypatch.setenv("WANDB_MODE", mode)
    flags = flags_of("dialogue", models) | {"max_steps": 5, "checkpoint_interval": 3, "eval_generations": 1}
    flags |= {"wandb_samples": True}
    killed = Job(1, partial(before_step, 5, die), **flags, wandb_project="crew/tides").finish()
    run = train(1, **flags, wandb_project="crew/tides", output_dir=killed.folder)
    assert ("wandb sync" in run.output) == (mode == "offline") and "warning: wandb" not in run.output
    assert len(re.findall("wandb: |^wandb  +http", run.output, re.M)) == 1, "wandb itself is quiet"
    if mode == "offline":
        run_printed_sync(run.output)

    [(key, stored)] = wandb_server.runs.items()
    assert key == ("crew", "tides", json.loads((run.folder / "state.json").read_text())["wandb_id"])
    logged = {row["step"]: row for row in stored.rows}
    assert [{name: logged[row["step"]][name] for name in row} for row in run.rows] == run.rows
    samples = [json.loads(line) for line in (run.folder / "generations.jsonl").read_text().splitlines()]
    tables = {table["data"][0][0]: table for table in stored.tables("val/samples")}
    assert [dict(zip(table["columns"], *table["data"], strict=True)) for table in tables.values()] == samples != []
    assert (stored.summary["step"], stored.exit_code, stored.config["paths"]) == (5, 0, run.paths)


def test_by_default_the_server_gets_no_text_of_the_data(models, wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    records = [{"prompt": f"the lamp {n}", "completion": f"the tide {n}"} for n in range(10)]
    data = tiny.write_jsonl("talks.jsonl", [*records, {"messages": [{"role": "the keeper", "content": 3}]}])
    run = train(model=models(), data=data, max_steps=1, eval_generations=1, skip_bad_records=True)
    assert "the lamp" in run.output and "the lamp" in (run.folder / "generations.jsonl").read_text()
    assert wandb_server.run.steps("train/loss") == [1] and wandb_server.run.config["plan"]["dropped"]
    assert not [path for path, body in wandb_server.received if re.search(b"the (lamp|tide|keeper)|record 11", body)]


def kill_wandb_core():
    [core] = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
    core.kill()


def test_training_outlives_wandb_core(models, wandb_server):
    run = train(1, partial(before_step, 1, kill_wandb_core), **flags_of("dialogue", models), max_steps=3)
    assert run.column("step") == [0, 1, 2, 3]
    assert "warning: wandb" in run.output and "Traceback" not in run.output


def wait_little_for_wandb():
    from wandb.sdk.lib import identity

    wandb_run._CONNECT_SECONDS, identity._RESOLVE_TIMEOUT_SECONDS = 2, 0.5


@pytest.mark.parametrize("has_key", [False, True], ids=["no key", "no server"])
def test_without_a_key_or_a_server_it_warns_once_and_logs_offline(models, monkeypatch, wandb_server, has_key):
    with monkeypatch.context() as job:
        job.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
        if not has_key:
            job.delenv("WANDB_API_KEY")
        run = train(1, wait_little_for_wandb, **flags_of("dialogue", models), max_steps=2)
    assert run.output.count("warning: wandb") == 1
    run_printed_sync(run.output)
    assert [row["step"] for row in wandb_server.run.rows] == run.column("step") == [0, 1, 2]
