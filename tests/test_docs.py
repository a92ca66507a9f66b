"""The manual's commands and code run, on tiny models and data, and what it names exists."""

import argparse
import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from shardtune.launch import api
from tests.support import pictures, tiny
from tests.support.dialogues import person
from tests.support.hub import hub, writable_hub  # noqa: F401
from tests.support.jobs import Job

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md")), *tiny.ROOT.glob("examples/*/README.md")]
ARCHITECTURE = (tiny.ROOT / "docs/architecture.md").read_text()
PACKAGES = ("configs", "data", "launch", "trainers")
MODELS = re.compile(r"Qwen/[\w.-]+|HuggingFaceTB/SmolLM[\w.-]+|(?<= )gpt2\b")
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CODE = re.compile(
    r"^\s*(```(bash|sh|python)|(\$ )?(shardtune|torchrun|python) [^`\n]*--\w|(from \S+ )?import \w+$)", re.M
)
SMALL = {"max_steps": 1, "max_length": 128, "total_batch_size": 128, "max_samples": 8, "eval_generations": 0}
WITH_TOOLS = {"max_length": 640, "max_completion_length": 8, "total_batch_size": 8}
SMALL_BENCHMARKS = {"benchmarks.feature_loader": ["--shards", "1", "--repeats", "1"]}


def name_of(page):
    return str(page.relative_to(tiny.ROOT))


def run_command(words, capsys):
    """Whether it ran. `make`, `pip` and `pytest` have tests of their own."""
    if words[0] in ("make", "pip", "pytest", "export"):
        return False
    if words[:2] == ["python", "-m"]:
        return run_benchmark(words[2], words[3:])
    if words[0] == "python":
        subprocess.run([sys.executable, *words[1:]], check=True)
        return True
    ranks = 1
    if words[0] == "torchrun":
        assert words[1] == "--nproc_per_node"
        ranks, words = min(int(words[2]), 2), ["shardtune", Path(words[3]).stem, *words[4:]]
    assert words[0] == "shardtune" and "--push_to_hub" not in words  # a job would reach for the real hub
    if words[1] in ("train", "eval", "generate", "check"):
        small = SMALL | (WITH_TOOLS if "examples/grpo/train.yaml" in words else {}) if words[1] == "train" else {}
        assert_succeeds(Job(ranks, argv=words[1:] + tiny.as_argv(small)), words)
    else:
        printed = tiny.run_here(capsys, " ".join(words[1:]), {})
        assert printed.status == 0, f"{shlex.join(words)}\n{printed.err}"
    return True


def run_benchmark(module, arguments):
    """Most take minutes, so only their arguments are parsed."""
    if module in SMALL_BENCHMARKS:
        subprocess.run([sys.executable, "-m", module, *arguments, *SMALL_BENCHMARKS[module]], cwd=tiny.ROOT, check=True)
        return True
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_leave(*given):
        assert parse(*given)[1] == []
        raise SystemExit(0)

    path = tiny.ROOT.joinpath(*module.split("."))
    if "argparse" not in (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text():
        assert not arguments
        return False
    with (
        mock.patch.object(sys, "argv", [module, *arguments]),
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_leave),
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        runpy.run_module(module, run_name="__main__")
    return False


def run_python(code):
    """Whether it ran. A block that opens with a file's name is saved, for the commands after it."""
    if named := re.match(r"# (\w+\.py)\n", code):
        Path(named[1]).write_text(code)
        return False
    assert_succeeds(Job(setup=partial(execute, code)), [code])
    return True


def execute(code):
    api.train = partial(api.train, **SMALL)
    exec(code, {})
    raise SystemExit


def assert_succeeds(job, words):
    finished = job.finish()
    assert set(finished.statuses) == {0}, f"{shlex.join(words)}\n{finished.output}"


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def users_files(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    shutil.copytree(tiny.ROOT / "examples", "examples")
    tiny.write_jsonl("chats.jsonl", tiny.chats(12))
    tiny.write_jsonl("more_chats.jsonl", tiny.chats(3, seed=1))
    tiny.write_jsonl("pairs.jsonl", [{"prompt": word, "chosen": "yes", "rejected": "no"} for word in tiny.WORDS])
    tiny.write_jsonl("prompts.jsonl", [{"prompt": word, "answer": "e"} for word in tiny.WORDS])
    tiny.write_jsonl("scored.jsonl", [{"question": "Hello", "a": "yes", "b": "no", "score": n} for n in (-1, 0, 1)])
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


@pytest.fixture
def data_sets(hub):  # noqa: F811
    card = "---\nconfigs:\n- {config_name: %s, data_dir: data}\n---\n"
    chats = {"data/train.jsonl": as_lines(tiny.chats(12)), "data/test.jsonl": as_lines(tiny.chats(3, seed=1))}
    hub.push("HuggingFaceTB/smoltalk", chats | {"README.md": card % "everyday-conversations"})
    texts = {"data/train.jsonl": as_lines({"text": word} for word in tiny.WORDS)}
    hub.push("HuggingFaceFW/fineweb-edu", texts | {"README.md": card % "sample-10BT"})


@pytest.mark.multiprocess
@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(page.read_text())], ids=name_of)
def test_a_pages_commands_and_code_run(page, models, capsys, request):
    text, ran = MODELS.sub(str(models()), page.read_text()).replace("s3://", f"{Path.cwd()}/"), 0
    if VISION_MODEL in text:
        text = text.replace(VISION_MODEL, str(request.getfixturevalue("picture_models")("idefics3")))
        tiny.write_jsonl("pictures.jsonl", pictures.chats(8))
    if "--data hf:" in text:
        request.getfixturevalue("data_sets")
    if "shardtune push" in text:
        request.getfixturevalue("writable_hub")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            ran += run_python(block)
        elif language == "bash":
            lines = block.replace("\\\n", " ").splitlines()
            ran += sum(run_command(shlex.split(line, comments=True), capsys) for line in lines)
        elif language != "console":  # which is for other programs
            assert not CODE.search(block), "mark this block as bash or python, so that it runs"
    assert ran


@pytest.mark.parametrize("page", [*PAGES, tiny.ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_every_flag_in_the_manual_exists():
    reference = "".join((tiny.ROOT / "docs" / name).read_text() for name in ("settings.md", "trainer.md"))
    of_other_programs = {"nproc_per_node", "nnodes", "node_rank", "master_addr", "signals-to-handle", "max-restarts"}
    of_other_programs |= {"outfile", "jinja", "enable-lora", "max-lora-rank", "lora-modules", "chat-template"}
    known = set(re.findall(r"`(?:--)?(\w+)`", reference)) | of_other_programs | {"config", "help", "version"}
    for page in PAGES:
        if page.stem not in ("benchmarks", "trainer", "settings"):
            assert set(re.findall(r"(?<![\w-])--(\w[\w-]*)", page.read_text())) - known == set(), page


def paths_in_the_architecture():
    """Those of its tree, in which each level is indented by two spaces, and those of its text."""
    paths, above = set(re.findall(r"`([\w./-]+(?:/|\.py|\.json|\.toml))`", ARCHITECTURE)), []
    tree = re.search(r"```text\n(launch/.*?)```", ARCHITECTURE, re.DOTALL)[1]
    for indent, name in re.findall(r"^( *)(\S+)", tree, re.M):
        above[len(indent) // 2 :] = [name]
        paths.add("".join(above))
    return paths


def test_every_path_that_the_architecture_names_exists():
    assert {path for path in paths_in_the_architecture() if not (tiny.ROOT / path).exists()} == set()


def test_the_architecture_names_every_source_folder():
    folders = {f"{name_of(file.parent)}/" for package in PACKAGES for file in (tiny.ROOT / package).rglob("*.py")}
    assert folders - paths_in_the_architecture() == set()


def test_the_architectures_names_are_in_the_files_that_it_gives():
    named = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", ARCHITECTURE)
    assert named and [name for name, file in named if name not in (tiny.ROOT / file).read_text()] == []


def test_the_settings_page_is_up_to_date():
    generator = runpy.run_path(str(tiny.ROOT / "docs/generate_settings.py"))
    assert generator["PAGE"].read_text() == "\n".join(generator["lines"]()), "run docs/generate_settings.py"
