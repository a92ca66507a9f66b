"""Tiny tokenizers, models and data files."""

import json
import logging
import os
import random
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import pytest

from tests.support.families import build

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
needs_corpora = pytest.mark.skipif(not SHARED.is_dir(), reason="the public corpora are not in ../shared/data")

WORDS = ["the", "a", "tide", "lamp", "gull", "rock", "ship", "is", "was", "high", "low", "and", "Hello", "yes", "no"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def stock_template(name):
    """A model family's own chat template, as the trl package ships it."""
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text(encoding="utf-8")


@cache
def _vocabulary():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    text = [" ".join(WORDS * 2), "system\nuser\nassistant\n<think>\n\n</think>"]
    bpe.train_from_iterator(text, trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False))
    return bpe.to_str()


def tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>")):
    """Byte-level, with pad = eos, an end-of-turn token that is not eos, and a BOS that it adds unless told not to."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_vocabulary())
    backend.add_special_tokens(["<bos>", "<eos>", *markers])
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", backend.token_to_id("<bos>"))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=template
    )


class Models:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name="llama"):
        folder = self.folder / name
        if not folder.exists():
            save_model(folder, name, stock_template("qwen3") if name == "qwen3" else CHATML)
        return folder


def save_model(folder, name="llama", template=CHATML, **overrides):
    words = tokenizer(template)
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    build(name, {"vocab_size": len(words), **ids}, overrides).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def item(*turns, continuation="yes", **fields):
    """item("Ann: Hello", "user: no", continuation="the lamp")"""
    context = [{"source": source, "content": text} for source, _, text in (turn.partition(": ") for turn in turns)]
    return {"context": context, "continuation": continuation, **fields}


def chats(count, seed=0, most_replies=4):
    """Items of unequal lengths, in which "other" and the target "user" take turns."""
    rng = random.Random(seed)

    def line():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 7)))

    def turns():
        return [f"{('other', 'user')[index % 2]}: {line()}" for index in range(2 * rng.randint(1, most_replies) - 1)]

    return [item(*turns(), continuation=line()) for _ in range(count)]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return Path(path).absolute()


def write_text(path, text):
    Path(path).write_text(text, encoding="utf-8")
    return Path(path).absolute()


def as_argv(flags):
    words = []
    for name, value in flags.items():
        values = value if isinstance(value, list) else [] if value is None else [value]
        words += [f"--{name}", *(str(v).lower() if isinstance(v, bool) else str(v) for v in values)] if values else []
    return words


@dataclass
class Printed:
    status: int
    out: str
    err: str

    def json_lines(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def json(self):
        [value] = self.json_lines()
        return value


def run_here(capsys, command, flags):
    from shardtune.launch.main import main

    capsys.readouterr()
    log = logging.getLogger("shardtune")
    with mock.patch.dict(os.environ), mock.patch.dict(vars(log)), warnings.catch_warnings():
        try:
            main([*command.split(), *as_argv(flags)])
            status = 0
        except SystemExit as exit:
            status = exit.code
    log.setLevel(logging.NOTSET)
    return Printed(status, *capsys.readouterr())
