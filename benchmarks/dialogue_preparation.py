"""Preparing dialogues: memory against the file's size, time and disk against a conversation's length, and speed.

python -m benchmarks.dialogue_preparation memory --megabytes 10 100 1000 [FLAGS OF PLAN]
python -m benchmarks.dialogue_preparation length --turns 200 2000
python -m benchmarks.dialogue_preparation speed --megabytes 40 [--against OTHER_CHECKOUT]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.measure import CORPORA, print_table, run_measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3


def talker() -> Callable[[int, int], dict[str, object]]:
    """Makes conversations of random words from real dialogues, so that no turn repeats."""
    lines = (CORPORA / "topical_chat" / "items.jsonl").read_text(encoding="utf-8").splitlines()
    text = " ".join(turn["content"] for line in lines for turn in json.loads(line)["context"])
    words, rng = re.findall(r"[\w']+[.,?!]?", text), random.Random(0)

    def conversation(turns: int, words_a_turn: int) -> dict[str, object]:
        roles = ("user", "assistant") * (turns // 2)
        return {"messages": [{"role": role, "content": " ".join(rng.choices(words, k=words_a_turn))} for role in roles]}

    return conversation


def write_talks(path: Path, megabytes: int) -> int:
    """One JSON array. Gives its number of conversations."""
    count, conversation = 0, talker()
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write((b",\n" if count else b"[") + json.dumps(conversation(8, 60)).encode())
            count += 1
        file.write(b"]")
    return count


def with_tools(record: dict[str, object]) -> dict[str, object]:
    """Of each five replies, four become a call with reasoning, and the turn after each its result."""
    turns = [dict(turn) for turn in record["messages"]]
    for at in range(1, len(turns) - 1, 2):
        if at % 10 != 9:
            call = {"type": "function", "function": {"name": "look", "arguments": {"at": at}}}
            turns[at] |= {"content": "", "reasoning_content": turns[at]["content"], "tool_calls": [call]}
            turns[at + 1]["role"] = "tool"
    return {"messages": turns, "tools": [{"name": "look", "parameters": {"type": "object"}}]}


def prepare(data: Path, template: str | None = None, **flags: object) -> tuple[float, int]:
    """The seconds and the bytes of a cache entry."""
    from shardtune.configs.train import TrainSettings
    from shardtune.data.dialogue.preparation import prepare_dialogues
    from shardtune.data.dialogue.render.template import ChatTemplate
    from shardtune.data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(MODEL)
    tokenizer.chat_template = template or tokenizer.chat_template
    chat_template = ChatTemplate(tokenizer)
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        entry = prepare_dialogues(TrainSettings.parse({"data": data, "cache_dir": folder} | flags), chat_template).entry
        return time.perf_counter() - start, sum(path.stat().st_size for path in entry.folder.iterdir())


def memory(folder: Path, sizes: list[int], plan_flags: list[str]) -> None:
    """`plan` with an empty cache."""
    rows = []
    for megabytes in sizes:
        count = write_talks(data := folder / "data.json", megabytes)
        flags = ["--model", MODEL, "--data", data, "--cache_dir", folder / str(megabytes), *plan_flags]
        usage = run_measured([sys.executable, "-m", "shardtune.launch.plan", *flags])
        rows.append([f"{megabytes:,} MB", f"{count:,}", f"{usage.seconds:.0f}", f"{usage.private_bytes / 2**20:,.0f}"])
    print_table(["file", "conversations", "seconds", "peak private memory, MiB"], rows)


def length(folder: Path, sizes: list[int]) -> None:
    """Every reply of one uncut conversation."""
    from tests.support.tiny import stock_template

    runs = defaultdict(list)
    for _, kind, turns in product(range(REPEATS + 2), ("plain", "tools"), sizes):
        record = talker()(turns, 12)
        (data := folder / "data.json").write_text(json.dumps(with_tools(record) if kind == "tools" else record))
        runs[kind, turns].append(
            prepare(data, stock_template("qwen3"), extractor="expanded", max_length=10**6, val_ratio=0)
        )
    rows = [
        [*key, f"{median(time for time, _ in each):.2f}", f"{each[0][1] / 1000:,.0f}"] for key, each in runs.items()
    ]
    print_table(["conversation", "turns", "seconds", "kB on disk"], rows)


def speed(folder: Path, megabytes: int, against: Path | None) -> None:
    """Each run is a process of its own, so that it can be of another checkout."""
    write_talks(data := folder / "data.json", megabytes)
    checkouts, runs = [Path(__file__).parents[1], *filter(None, [against])], defaultdict(list)
    for _, extractor, checkout in product(range(REPEATS), ("continuation", "expanded"), checkouts):
        code = f"from {__spec__.name} import prepare; print(prepare({str(data)!r}, extractor={extractor!r})[0])"
        environment = os.environ | {"PYTHONPATH": str(checkout / ".package")}
        runs[extractor, checkout].append(float(subprocess.check_output([sys.executable, "-c", code], env=environment)))
    rows = [[*key, f"{median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}"] for key, each in runs.items()]
    print_table(["extractor", "checkout", "seconds", "range"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "length", "speed"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[40])
    parser.add_argument("--turns", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--against", type=Path)
    arguments, plan_flags = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        if arguments.what == "memory":
            memory(Path(scratch), arguments.megabytes, plan_flags)
        elif arguments.what == "length":
            length(Path(scratch), arguments.turns)
        else:
            speed(Path(scratch), arguments.megabytes[0], arguments.against)
