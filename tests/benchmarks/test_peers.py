import sys
from dataclasses import replace

import pytest

from benchmarks.peers import table
from benchmarks.peers.inputs import IGNORED, per_conversation
from benchmarks.peers.jobs import restart_of, rows_of
from benchmarks.peers.peer import Peer
from benchmarks.peers.running import Result, RunFailed, Trace, follow
from benchmarks.peers.scales import CPU, GPU

ROWS = rows_of(GPU)


def named(name):
    return next(row for row in ROWS if row.name == name)


def cells(row, results):
    header, [line] = table.comparisons([row], results)
    return dict(zip(header, line, strict=True))


def test_each_side_stands_at_its_fastest_setting_and_a_failed_one_is_told():
    row = named("expanded")
    results = {job.key: Result(speed=50) for job in row.theirs}
    results[row.theirs[1].key] = Result(failure="ImportError: no kernel | here")
    results[row.theirs[2].key] = Result(speed=110, peak_gib=44, warm_up_seconds=20)
    results[row.ours[0].key] = Result(speed=900, peak_gib=30, warm_up_seconds=60)
    results[row.ours[1].key] = Result(speed=1210, peak_gib=50, warm_up_seconds=70)

    line = cells(row, results)
    assert (line["ratio"], line["target"]) == ("11.00 x", "10 x: met")
    assert (line["warm-up, s"], line["peak GiB"]) == ("70 / 20", "50.00 / 44.00")
    assert line["note"] == f"theirs: 1 of {len(row.theirs)} settings failed (ImportError: no kernel \\| here)"
    results[named("expanded_defaults").theirs[0].key] = Result(speed=50)
    assert cells(named("expanded_defaults"), results)["ratio"] == "24.20 x"
    assert len(table.every_run(ROWS, results)[1]) == len(results)


@pytest.mark.parametrize(("speed", "gib", "verdict"), [(150, 40, "met"), (149, 40, "missed"), (300, 41, "missed")])
def test_continuation_needs_both_speed_and_memory(speed, gib, verdict):
    row = named("continuation")
    results = {row.ours[0].key: Result(speed=speed, peak_gib=gib), row.theirs[0].key: Result(speed=100, peak_gib=40)}
    line = cells(row, results)
    assert verdict in line["target"]
    assert f"theirs: {len(row.theirs) - 1} of {len(row.theirs)} settings not run" in line["note"]


def test_continuation_takes_our_fastest_setting_that_fits():
    row = named("continuation")
    results = {row.ours[0].key: Result(speed=160, peak_gib=40), row.ours[1].key: Result(speed=170, peak_gib=60)}
    line = cells(row, results | {row.theirs[0].key: Result(speed=100, peak_gib=45)})
    assert (line["ratio"], line["target"]) == ("1.60 x", "1.5 x, in no more memory: met")


def test_what_has_no_result_gets_no_ratio_and_no_verdict():
    row = named("tokens")
    line = cells(row, {row.ours[0].key: Result(speed=1), row.theirs[0].key: Result(failure="out of memory")})
    assert (line["theirs"], line["ratio"], line["target"]) == ("not measured", "", "1.1 x")
    assert [line[1] for line in table.own_targets(ROWS, {})[1]] == ["not measured"] * 4


def test_our_own_targets_take_the_worst_run():
    first, other = named("expanded").ours[0], named("tokens").ours[0]
    results = {first.key: Result(speed=1, data_wait=0.001, mfu=0.44), other.key: Result(speed=1, data_wait=0.02)}
    results[restart_of(first).key] = Result(first_step_seconds=12)
    assert [line[1:] for line in table.own_targets(ROWS, results)[1]] == [
        ["2.00%", "under 1%: **missed**"],
        ["12 s", "under 30 s: met"],
        ["0", "none: met"],
        ["44%", "45%: **missed**"],
    ]


@pytest.mark.parametrize("scale", [CPU, GPU], ids=["cpu", "gpu"])
def test_both_sides_of_a_row_get_the_same_work_and_each_job_runs_once(scale):
    rows = rows_of(scale)
    keys = [job.key for job in table.jobs_of(rows)]
    assert len(keys) == len(set(keys))
    assert keys.index(rows[0].ours[0].key) < keys.index(restart_of(rows[0].ours[0]).key)
    assert {row.name for row in rows if row.target} == set(scale.targets)
    for row in rows:
        assert len({(job.data, job.size, job.total, job.precision) for job in (*row.ours, *row.theirs)}) == 1
        assert {job.key for job in (*row.ours, *row.theirs)} <= set(keys)


def test_the_fastest_of_each_side_is_repeated_in_rounds_and_shown_by_its_median():
    row = named("expanded")
    runs = {job.key: [Result(speed=10 + place)] for side in (row.ours, row.theirs) for place, job in enumerate(side)}
    speeds, order = iter([400, 30, 200, 20]), []
    while jobs := table.to_repeat([row], results := {key: Result.median(each) for key, each in runs.items()}, 3):
        for job in jobs:
            order.append(job)
            runs[job.key].append(Result(speed=next(speeds)))
    assert order == [row.ours[-1], row.theirs[-1]] * 2
    line = cells(row, results)
    assert (line["ours, a second"], line["ratio"]) == ("200.0 (11.0 to 400.0)", "10.00 x")


@pytest.mark.multiprocess
def test_a_fast_path_that_the_probe_left_is_told_in_its_row(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"memory/device_gib": 1}\n' * 2)
    said = "Going on without torch.compile: no compiler."
    trace = follow([sys.executable, "-c", f"print('Warning: {said}')"], tmp_path, tmp_path / "log")
    row, result = named("expanded"), replace(trace, arrivals=[1, 2]).result(warm_steps=1, work=1)
    assert said in cells(row, {row.ours[0].key: Result.median([result])})["note"]


@pytest.mark.multiprocess
def test_a_run_is_stopped_at_the_deadline(tmp_path):
    with pytest.raises(RunFailed, match="for lack of time"):
        follow([sys.executable, "-c", "import time; time.sleep(600)"], tmp_path, tmp_path / "log", deadline=0)


def test_speed_is_taken_after_the_warm_up():
    metrics = [{"memory/device_gib": gib, "train/data_wait_seconds": 0.1} for gib in (9, 5, 5, 5)]
    trace = Trace([30, 40, 42, 44], metrics, host_gib=70, late_log="Recompiling function forward in x.py")
    assert trace.result(warm_steps=2, work=100) == Result(
        speed=25, per_step=50, first_step_seconds=30, warm_up_seconds=36, peak_gib=9, data_wait=0.05, late_recompiles=1
    )


@pytest.mark.parametrize(("warm", "timed", "epochs"), [(1, 1, [1, 4]), (4, 4, [4, 4]), (6, 5, [4, 2, 4, 4])])
def test_a_peer_is_timed_on_whole_epochs(tmp_path, warm, timed, epochs):
    job = replace(named("expanded").theirs[0], warm_steps=warm, timed_steps=timed)
    assert Peer(job, inputs=None, folder=tmp_path).epochs(steps_per_epoch=4) == epochs


@pytest.mark.parametrize("think", [[], [8, 9]], ids=["plain", "rewriting"])
def test_a_masked_conversation_labels_each_reply_once(think):
    def sample(history, reply):
        prompt = history + think
        return {"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply}

    first, second, alone = sample([1, 2], [3, 4]), sample([1, 2, 3, 4, 5], [3, 4]), sample([1, 6], [7])
    labels = [IGNORED, IGNORED, 3, 4, *second["labels"][4:]]
    merged = {"input_ids": second["input_ids"], "labels": labels}
    assert per_conversation([first, second, alone, alone]) == [merged, alone, alone]


@pytest.mark.multiprocess
def test_a_run_that_fails_gives_its_cause(tmp_path):
    with pytest.raises(RunFailed, match="ModuleNotFoundError: No module named 'no_such_kernel'"):
        follow([sys.executable, "-c", "import no_such_kernel"], tmp_path, tmp_path / "log")


@pytest.mark.multiprocess
@pytest.mark.parametrize(("what", "speed"), [("reference", 200 / 10), ("vision tower", 200 / 8.5)])
def test_each_timed_epoch_pays_for_the_reference_and_all_together_for_the_tower(tmp_path, what, speed):
    (tmp_path / "metrics.jsonl").write_text('{"memory/device_gib": 1}\n' * 3)
    trace = follow([sys.executable, "-c", f"print('The {what} took 1.50 s.')"], tmp_path, tmp_path / "log")
    result = replace(trace, arrivals=[30, 33.5, 37]).result(warm_steps=1, work=200, epochs=2)
    assert (result.speed, result.warm_up_seconds) == (speed, 25)
