"""A mistake gives one message that names it, and status 2, before weights load."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardtune.launch.main import COMMANDS
from tests.support import tiny
from tests.support.jobs import Job

MISTAKES = {
    "missing file": ({"data": "absent.json"}, "absent.json does not exist"),
    "broken JSON": ({"data": "broken.jsonl"}, "broken.jsonl, record 2"),
    "no usable sample": ({"data": "empty_replies.jsonl"}, "No usable sample"),
    "unknown model": ({"model": "./no/such/folder"}, "Cannot load the model ./no/such/folder"),
    "unknown flag": ({"learning_rat": 1}, "Did you mean --learning_rate?"),
    "bad value": ({"batch_size": 0}, "--batch_size 0"),
    "unknown preset": ({"deepspeed": "zero4"}, "Did you mean zero"),
    "batch conflict": ({"total_batch_size": 7, "gradient_accumulation_steps": 2}, "conflicts with --batch_size"),
    "patience with no validation": ({"early_stopping_patience": 1, "val_ratio": 0}, "needs validation data"),
    "too long for the model": ({"max_length": 10**7}, "positions"),
    "endless run": ({"max_epochs": 1e18}, "--max_epochs"),
    "huge adapter": ({"use_lora": True, "lora_rank": 10**19}, "--lora_rank"),
}
ONLY_IN_TRAINING = {
    "key unknown to DeepSpeed": ({"deepspeed": "misspelt.json"}, "DeepSpeed refuses misspelt.json. overlap_com"),
    "missing checkpoint": ({"resume": "nowhere"}, "nowhere does not exist"),
}


@pytest.fixture
def flags(models):
    """The model has no weights, so that any message about something else was given before they were looked for."""
    model = shutil.copytree(models(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("broken.jsonl").write_text(json.dumps(tiny.item()) + '\n{"context": [}\n')
    Path("misspelt.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    tiny.write_jsonl("empty_replies.jsonl", [tiny.item("Ann: Hello", continuation="")])
    return {"model": model, "data": tiny.write_jsonl("items.jsonl", tiny.chats(12))}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_plan_refuses(shardtune, flags, mistake):
    changes, words = MISTAKES[mistake]
    printed = shardtune("plan", **flags | changes, json=True)
    assert (printed.status, printed.out) == (2, "")
    assert words in printed.err


def test_a_run_may_be_too_long_to_time(shardtune, flags):
    assert shardtune("plan", **flags, max_steps=9 * 10**15, gpu="cpu").status == 0


@pytest.mark.multiprocess
@pytest.mark.parametrize("mistake", [*list(MISTAKES)[:5], "batch conflict", *ONLY_IN_TRAINING])
def test_several_ranks_refuse_once_and_leave_nothing_behind(flags, mistake):
    changes, words = (MISTAKES | ONLY_IN_TRAINING)[mistake]
    job = Job(2, **flags | changes).finish(grace=60)
    assert job.statuses == [2, 2], job.output
    assert job.output.count("error: ") == 1
    assert words in job.output
    assert "Traceback" not in job.output
    assert not job.folder.exists()


@pytest.mark.multiprocess
def test_help_is_grouped_and_imports_no_heavy_library():
    script = f"""
import contextlib, sys
from shardtune.launch.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {{"torch", "transformers", "deepspeed", "wandb"}} & set(sys.modules)
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert shown.stdout.count("usage: shardtune") == len(COMMANDS)
    assert "\nCheckpoints:\n" in shown.stdout
