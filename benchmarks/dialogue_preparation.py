"""Preparing dialogues: memory against the file's size, and time against a conversation's length.

python -m benchmarks.dialogue_preparation memory --megabytes 10 100 1000 [FLAGS OF PLAN]
python -m benchmarks.dialogue_preparation length --turns 250 500 1000
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import CORPORA, best_seconds, print_table, run_measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def talker() -> Callable[[int, int], dict[str, object]]:
    """Makes conversations of random words from real dialogues, so that no turn repeats."""
    lines = (CORPORA / "topical_chat" / "items.jsonl").read_text(encoding="utf-8").splitlines()
    text = " ".join(turn["content"] for line in lines for turn in json.loads(line)["context"])
    words, rng = re.findall(r"[\w']+[.,?!]?", text), random.Random(0)

    def conversation(turns: int, words_a_turn: int) -> dict[str, object]:
        roles = ("user", "assistant") * (turns // 2)
        return {"messages": [{"role": role, "content": " ".join(rng.choices(words, k=words_a_turn))} for role in roles]}

    return conversation


def memory(sizes: list[int], plan_flags: list[str]) -> None:
    """`plan` on one JSON array, with an empty cache."""
    rows, conversation = [], talker()
    for megabytes in sizes:
        with TemporaryDirectory() as folder:
            data, count = Path(folder, "data.json"), 0
            with data.open("wb") as file:
                while file.tell() < megabytes * 1e6:
                    file.write((b",\n" if count else b"[") + json.dumps(conversation(8, 60)).encode())
                    count += 1
                file.write(b"]")
            flags = ["--model", MODEL, "--data", data, "--cache_dir", Path(folder, "cache"), *plan_flags]
            usage = run_measured([sys.executable, "-m", "shardtune.launch.plan", *flags])
        rows.append([f"{megabytes:,} MB", f"{count:,}", f"{usage.seconds:.0f}", f"{usage.private_bytes / 2**20:,.0f}"])
    print_table(["file", "conversations", "seconds", "peak private memory, MiB"], rows)


def length(sizes: list[int]) -> None:
    """Every reply of one conversation, against tokenising each sample alone through the template."""
    from shardtune.configs.train import TrainSettings
    from shardtune.data.dialogue.preparation import prepare_dialogues
    from shardtune.data.dialogue.render.template import ChatTemplate
    from shardtune.data.tokenizer import load_tokenizer
    from tests.support.tiny import stock_template

    tokenizer = load_tokenizer(MODEL)
    tokenizer.chat_template = stock_template("qwen3")

    def prepare(record: dict[str, object], max_length: int) -> None:
        with TemporaryDirectory() as folder:
            Path(folder, "data.json").write_text(json.dumps(record))
            values = {"data": Path(folder, "data.json"), "cache_dir": folder, "extractor": "expanded", "val_ratio": 0}
            prepare_dialogues(TrainSettings.parse(values | {"max_length": max_length}), ChatTemplate(tokenizer))

    def row(turns: int) -> list[object]:
        record = talker()(turns, 12)

        def one_by_one() -> None:
            for end in range(1, turns, 2):
                tokenizer.apply_chat_template(record["messages"][:end], add_generation_prompt=True)

        works = (lambda: prepare(record, 2048), lambda: prepare(record, 10**6), one_by_one)
        return [f"{turns:,}", *(f"{best_seconds(work, repeats=1):.2f}" for work in works)]

    row(10)  # compiles the template
    print_table(["turns", "cut to 2,048 tokens, s", "uncut, s", "uncut and one by one, s"], list(map(row, sizes)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "length"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--turns", type=int, nargs="+", default=[250, 500, 1000])
    arguments, plan_flags = parser.parse_known_args()
    memory(arguments.megabytes, plan_flags) if arguments.what == "memory" else length(arguments.turns)
