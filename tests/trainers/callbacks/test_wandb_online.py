"""The real wandb and wandb-core, against a server on loopback."""

import logging
import os
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import wandb

from shardtune.configs.errors import UserError
from shardtune.configs.output import OutputSettings
from shardtune.trainers.callbacks import wandb_run
from shardtune.trainers.callbacks.wandb_run import WandbRun
from tests.support.jobs import wait_until
from tests.support.wandb_server import ENTITY, run_printed_sync

pytestmark = pytest.mark.multiprocess


@pytest.fixture
def server(wandb_server, monkeypatch, caplog):
    """wandb only warns, as under a command, and waits only a second, the least that wandb-core takes."""
    monkeypatch.setenv("WANDB_SHOW_INFO", "false")
    waits = {
        f"x_{client}_retry_wait_{bound}_seconds": 1
        for client in ("file_stream", "file_transfer", "graphql")
        for bound in ("min", "max")
    }
    monkeypatch.setattr(wandb, "Settings", partial(wandb.Settings, x_file_stream_transmit_interval=1, **waits))
    monkeypatch.setattr(logging.getLogger("shardtune"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("shardtune"), "propagate", False)
    caplog.set_level(logging.INFO, "shardtune")
    monkeypatch.setattr(caplog.handler, "filters", [logging.Filter("shardtune")])
    wandb.teardown()
    yield wandb_server
    wandb_server.refuse = lambda path: None
    wandb.teardown()


def start(project="tides"):
    return WandbRun(project, None, {"seed": 1}, Path("a run's [folder]").absolute(), "abc")


def log_steps(run, first, end):
    for step in range(first, end):
        run.log({"step": step, "loss": 1.0})


def resume(at):
    run = start()
    log_steps(run, run.first_missing_step(), at)
    return run


def set_mode(monkeypatch, mode):
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", mode)


def until(condition):
    deadline = time.monotonic() + 20
    wait_until(condition, lambda: time.monotonic() < deadline)


def test_a_resume_carries_on_in_the_same_run(server, caplog):
    for first, end in (0, 6), (4, 9):
        run = resume(first)
        log_steps(run, first, end)
        run.finish({"end": end}, failed=end < 9)
    assert server.run.steps("loss") == [*range(6), *range(4, 9)]
    assert [row["_step"] for row in server.run.rows] == list(range(11))
    assert (server.run.config["end"], server.run.exit_code) == (9, 0)
    assert "wandb sync" not in caplog.text and "WARNING" not in caplog.text


@pytest.mark.parametrize("trouble", [429, 503, "hangs up", "does not answer"])
def test_an_outage_loses_no_row_and_stalls_no_step(server, caplog, trouble):
    run, is_over, waiting = start(), threading.Event(), set()

    def refuse(path):
        waiting.add(path)
        if trouble == "does not answer":
            is_over.wait(30)
        return None if is_over.is_set() else trouble if isinstance(trouble, int) else 0

    server.refuse, began = refuse, time.monotonic()
    for first in range(0, 1500, 500):
        run.log_table("samples", first, [{"text": "high water"}])
        log_steps(run, first, first + 500)
    assert time.monotonic() - began < 10
    until(lambda: any(path.endswith("file_stream") for path in tuple(waiting)))
    assert not server.run.rows
    is_over.set()

    run.finish({}, failed=False)
    assert server.run.steps("loss") == list(range(1500))
    assert [table["data"] for table in server.run.tables("samples")] == [[[n, "high water"]] for n in (0, 500, 1000)]
    assert "wandb sync" not in caplog.text


def test_rows_that_the_server_refused_are_warned_of_and_sent_by_the_next_job(server, capsys):
    run = start()
    server.refuse = lambda path: 403 if path.startswith("/files/") else None
    log_steps(run, 0, 3)
    run.finish({}, failed=False)
    assert "wandb sync" in capsys.readouterr().err and not server.run.rows
    server.refuse = lambda path: None
    resume(3).finish({}, failed=False)
    assert server.run.steps("loss") == [0, 1, 2]


def test_the_command_uploads_what_the_server_did_not_take_in_time(server, monkeypatch, caplog):
    monkeypatch.setattr(wandb_run, "_UPLOAD_SECONDS", 1)
    run = start()
    server.refuse = lambda path: 503
    run.log_table("samples", 2, [{"text": "ebb"}])
    log_steps(run, 0, 3)
    run.finish({}, failed=False)
    assert any("Timed out" in record.getMessage() for record in caplog.records if record.levelname == "WARNING")

    server.refuse = lambda path: None
    run_printed_sync(caplog.text)
    assert (set(server.run.steps("loss")), server.run.tables("samples")[0]["data"]) == ({0, 1, 2}, [[2, "ebb"]])


def test_each_row_is_uploaded_once_whichever_jobs_were_killed_or_synced(server, monkeypatch, caplog):
    set_mode(monkeypatch, "offline")
    for first, end, then in (
        (0, 300, "kill"),
        (300, 310, "sync"),
        (310, 315, "kill"),
        (315, 320, ""),
        (320, 330, "sync"),
    ):
        caplog.clear()
        run = resume(first)
        log_steps(run, first, end)
        if then == "kill":
            wandb.teardown()
            os.truncate(run.part / "run-abc.wandb", 100)
        else:
            run.finish({}, failed=end < 330)
        if then == "sync":
            run_printed_sync(caplog.text)
    assert server.run.steps("loss") == list(range(330))
    assert (server.run.summary["step"], server.run.exit_code) == (329, 0)


def test_a_job_that_is_online_uploads_what_earlier_ones_could_not(server, monkeypatch, caplog):
    for mode, first in ("online", 0), ("offline", 3), ("online", 6), ("offline", 9):
        set_mode(monkeypatch, mode)
        caplog.clear()
        run = resume(first)
        log_steps(run, first, first + 3)
        run.finish({}, failed=False)
        assert ("wandb sync" in caplog.text) == (mode == "offline")
    assert server.run.steps("loss") == list(range(9))
    run_printed_sync(caplog.text)
    assert server.run.steps("loss") == list(range(12))


def test_tables_have_any_columns_stay_in_the_folder_and_may_fail_alone(server, caplog):
    run = start()
    blocker = run.part / "files" / "media"
    blocker.touch()
    run.log_table("samples", 1, [{"text": "lost"}])
    assert "did not get the table samples of step 1" in caplog.text
    blocker.unlink()
    run.log_table("samples", 2, [{"prompt": "=1", "text": "\udc80é"}, {"text": "b", "reference": "c"}])
    assert len(list(blocker.rglob("*.table.json"))) == 1 and not list(Path.home().rglob("staging"))
    run.log({"step": 2, "bleu": 0.5})
    run.finish({}, failed=False)
    [table] = server.run.tables("samples")
    assert table["columns"] == ["step", "prompt", "text", "reference"]
    assert table["data"] == [[2, "=1", "\udc80é", None], [2, None, "b", "c"]]
    assert server.run.summary["bleu"] == 0.5


@pytest.mark.parametrize(
    ("flag", "variable", "expected"),
    [
        ("tides", "a:b", (ENTITY, "tides")),
        (None, "crew/high tides", ("crew", "high tides")),
        (None, "tides", (ENTITY, "tides")),
    ],
)
def test_the_project_may_name_a_team(server, monkeypatch, flag, variable, expected):
    monkeypatch.setenv("WANDB_PROJECT", variable)
    start(flag).finish({}, failed=False)
    assert list(server.runs) == [(*expected, "abc")] and os.environ["WANDB_PROJECT"] == variable


def test_a_misnamed_project_sends_the_run_to_no_other(server, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_PROJECT", "a:b")
    start(None).finish({}, failed=False)
    assert not server.runs and "wandb logs offline ($WANDB_PROJECT is no project's name)" in caplog.text


@pytest.mark.parametrize("case", ["online", "offline", "sweep", "no answer"])
def test_the_callers_run_is_left_alone(server, monkeypatch, case):
    if case == "sweep":
        monkeypatch.setenv("WANDB_SWEEP_ID", "trials")
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    monkeypatch.setattr("wandb.sdk.lib.identity._RESOLVE_TIMEOUT_SECONDS", 1)
    theirs = wandb.init(project="own", config={"seed": 7}, mode="offline" if case == "offline" else "online")
    if case == "no answer":
        monkeypatch.setattr(wandb_run, "_CONNECT_SECONDS", 1)
        server.refuse = lambda path: 503 if path == "/graphql" else None
    run = start()
    server.refuse = lambda path: None
    log_steps(run, 0, 2)
    run.finish({"end": 2}, failed=True)
    assert wandb.run is theirs and dict(theirs.config) == {"seed": 7} and run.backlog.next_step == 2
    wandb.log({"own": 1})
    theirs.finish()

    sent = {key[2]: (stored.steps("loss"), len(stored.rows), stored.exit_code) for key, stored in server.runs.items()}
    own, ours = {"theirs": ([], 1, 0)}, {"abc": ([0, 1], 2, 1)}
    assert sent == {"offline": {}, "no answer": own}.get(case, own | ours)


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_an_offline_run_opens_no_connection(server, monkeypatch, mode):
    """Online, it has no key. A plain offline run that starts later shows that the server would have been asked."""
    monkeypatch.delenv("WANDB__DISABLE_MACHINE_INFO")
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setenv("WANDB__STATS_DCGM_EXPORTER", f"{server.url}/api/v1/query?query=ours")
    set_mode(monkeypatch, mode)
    log_steps(ours := start(), 0, 1)
    exporter = {"x_stats_dcgm_exporter": f"{server.url}/api/v1/query?query=plain"}
    with wandb.init(mode="offline", reinit="create_new", settings=wandb.Settings(**exporter)):
        until(lambda: server.received)
    ours.finish({}, failed=False)
    assert not [asked for asked in server.received if "query=plain" not in str(asked)]


def test_wandb_is_told_not_to_report_on_its_own_use_before_it_starts(monkeypatch):
    seen = []
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setattr(wandb, "setup", lambda: seen.append(wandb.env.error_reporting_enabled()))
    assert start().run is None and seen == [False]


@pytest.mark.parametrize("name", ["a/b/c", "/a", "a/", " ", "a\nb", "x" * 129, *(f"a{sign}b" for sign in "\\#?%:")])
def test_a_project_that_wandb_cannot_take_is_refused(name):
    with pytest.raises(UserError, match=r"(?s)--wandb_project .* NAME or TEAM/NAME"):
        OutputSettings.parse({"wandb_project": name})
