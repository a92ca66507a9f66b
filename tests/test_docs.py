"""The manual's commands and code run, on tiny models and data under the names that it uses."""

import importlib.util
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny
from tests.support.dialogues import person
from tests.support.jobs import Job

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md")), *tiny.ROOT.glob("examples/*/README.md")]
HUB_NAMES = re.compile(r"Qwen/[\w.-]+|HuggingFaceTB/[\w.-]+|(?<= )gpt2\b")
SMALL = {"max_steps": 1, "max_length": 128, "total_batch_size": 128, "max_samples": 8}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def run(words):
    """On at most two ranks. Benchmarks and `make` have tests of their own."""
    if words[:2] == ["python", "-m"]:
        assert importlib.util.find_spec(words[2])
        return
    if words[0] == "python":
        subprocess.run([sys.executable, *words[1:]], check=True)
    if words[0] not in ("shardtune", "torchrun"):
        assert words[0] in ("python", "make", "pip")
        return
    ranks = 1
    if words[0] == "torchrun":
        assert words[1] == "--nproc_per_node"
        ranks, words = min(int(words[2]), 2), ["shardtune", Path(words[3]).stem, *words[4:]]
    job = Job(ranks, argv=words[1:] + tiny.as_argv(SMALL if words[1] == "train" else {})).finish()
    assert job.statuses == [0] * ranks, f"{shlex.join(words)}\n{job.output}"


@pytest.fixture
def users_files(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for folder in ("configs/demo", "examples"):
        shutil.copytree(tiny.ROOT / folder, folder)
    tiny.write_jsonl("chats.jsonl", tiny.chats(12))
    tiny.write_jsonl("test.jsonl", tiny.chats(3, seed=1))
    tiny.write_jsonl("pairs.jsonl", [{"prompt": word, "chosen": "yes", "rejected": "no"} for word in tiny.WORDS])
    people = [person(name, *tiny.chats(3, seed=len(name))) for name in ("Bo", "Ann")]
    for name in ("users.json", "users_short.json"):
        Path(name).write_text(json.dumps(people))
    tiny.write_jsonl("corpus.jsonl", [{"text": " ".join(tiny.WORDS)}] * 40)
    rows = np.random.default_rng(0).normal(size=(40, 3))
    np.save("train_features.npy", rows)
    np.save("train_labels.npy", (rows[:, 0] > 0).astype(int))
    np.save("new_features.npy", rows[:5])
    for name in ("optdigits.tra", "optdigits.tes"):
        np.savetxt(name, np.column_stack([rows, np.arange(40) % 3]), delimiter=",")


@pytest.mark.multiprocess
@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(tiny.ROOT)))
def test_a_pages_commands_and_code_run(page, models):
    for line in commands(page):
        run(shlex.split(HUB_NAMES.sub(str(models()), line), comments=True))
    for code in blocks(page, "python"):
        exec(HUB_NAMES.sub(str(models()), code), {})


@pytest.mark.parametrize("page", [*PAGES, tiny.ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_page_is_up_to_date():
    generator = runpy.run_path(str(tiny.ROOT / "docs/generate_settings.py"))
    assert generator["PAGE"].read_text() == "\n".join(generator["lines"]()), "run docs/generate_settings.py"
