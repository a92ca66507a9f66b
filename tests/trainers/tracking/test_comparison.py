import json
import shutil
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.jobs import train


@pytest.mark.multiprocess
def test_runs_are_shown_with_what_differs_their_results_and_their_scores(models, shardtune):
    data, names = tiny.write_jsonl("chats.jsonl", tiny.chats(12)), ["_a $x^$", "<script>\x1b[2J"]
    flags = {"model": models(), "data": data, "max_steps": 2, "total_batch_size": 4, "eval_generations": 1}
    runs = [
        train(**flags, output_dir=name, ablation_config=ablation, eval_generation_tokens=2, export_profiles=False)
        for name, ablation in zip(names, ("context_only", "profile_only"), strict=True)
    ]
    shown = json.loads((runs[0].folder / "generations.jsonl").read_text().splitlines()[0])
    [item] = [item for item in tiny.chats(12) if item["context"][-1]["content"] == shown["prompt"]]
    assert item["continuation"].startswith(shown["reference"]) and len(shown["reference"].split()) in (1, 2)
    scores = shardtune("generate", model=names[0], data=data, output="out.jsonl", max_new_tokens=3, json=True).json()

    first, second = shardtune("compare", runs=names, json=True).json()["runs"]
    assert [first["settings"], second["settings"]] == [
        {"ablation_config": f"{part}_only"} for part in ("context", "profile")
    ]
    assert [each["results"]["best val/loss"] for each in (first, second)] == [
        min(run.column("val/loss")) for run in runs
    ]
    assert [each["results"]["chats.jsonl: chrf"] for each in (first, second)] == [scores["scores"]["chrf"], None]

    table, page = shardtune("compare", runs=names).out, Path("compare.html").read_text()
    assert "profile_only" in table and "\x1b" not in table
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("<img") >= 4
    assert shardtune("compare", runs=names, output=data).status == 2

    shutil.copytree(runs[1].folder / "model", runs[0].folder / "model", dirs_exist_ok=True)
    printed = shardtune("compare", runs=names)
    assert "are of an earlier model" in printed.err and "chrf" not in printed.out


def test_a_folder_that_holds_no_run_is_named(shardtune):
    printed = shardtune("compare nowhere")
    assert (printed.status, "nowhere holds no run" in printed.err) == (2, True)
