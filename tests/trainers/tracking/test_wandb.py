import json
import struct
from functools import partial

import pytest
from wandb.proto import wandb_internal_pb2

from tests.support.jobs import Job, free_port, train
from tests.support.mishaps import before_step, fail
from tests.support.tasks import flags_of

pytestmark = pytest.mark.multiprocess

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _no_login(monkeypatch, tmp_path):
    """Whatever wandb tries to reach is a closed port on this machine."""
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")


def records(path):
    """A .wandb file is a LevelDB log: blocks of framed chunks, of which kinds 1 and 4 end a record."""
    data, position, chunks = path.read_bytes(), HEADER, []
    while position + HEADER <= len(data):
        if -position % BLOCK < HEADER:
            position += -position % BLOCK
        length, kind = struct.unpack_from("<HB", data, position + 4)
        position += HEADER + length
        chunks.append(data[position - length : position])
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(b"".join(chunks))
            chunks = []


def history(path):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records(path)
        if record.HasField("history")
    ]


def test_one_offline_run_holds_the_figures_and_carries_on_after_a_crash(models, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    flags = flags_of("dialogue", models) | {"max_epochs": 2, "checkpoint_interval": 3, "wandb_project": "tides"}
    crashed = Job(2, partial(before_step, 6, fail), **flags).finish(grace=60)
    run = train(2, **flags, output_dir=crashed.folder)
    assert "wandb sync" in run.output

    first, second = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name, "both parts have one id"
    assert [[row["step"] for row in history(part)] for part in (first, second)] == [[0, 1, 2, 3, 4, 5], [4, 5, 6, 7, 8]]
    logged = {row["step"]: row for row in history(first) + history(second)}
    for row in run.rows:
        assert {name: logged[row["step"]][name] for name in row} == pytest.approx(row)
    assert {"train/mfu", "train/tokens_per_second", "memory/host_gib", "memory/device_gib"} < run.rows[1].keys()

    opened = next(record.run for record in records(second) if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in opened.config.update}
    assert (opened.project, config["total_batch_size"], config["precision"]) == ("tides", 4, "fp32")
    assert config["paths"] == run.paths
    assert any(record.metric.step_metric == "step" for record in records(second)), "redone steps are not dropped"


def wait_little_for_wandb():
    from shardtune.trainers.tracking import wandb_run

    wandb_run._CONNECT_SECONDS = 2


@pytest.mark.parametrize("key", [None, "0" * 40], ids=["no key", "no server"])
def test_without_a_key_or_a_server_it_warns_once_and_logs_offline(models, monkeypatch, key):
    monkeypatch.delenv("WANDB_MODE")
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    run = train(1, wait_little_for_wandb, **flags_of("dialogue", models), max_steps=2)
    assert run.output.count("warning: wandb") == 1
    assert "wandb sync" in run.output
    [file] = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert [row["step"] for row in history(file)] == run.column("step") == [0, 1, 2]
