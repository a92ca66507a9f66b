"""tokens-N/ is what `prepare` wrote in format N. It is never made anew: every later version must open it."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

STORED = Path(__file__).with_name("tokens-1")


@pytest.mark.parametrize("version", [1, 2])
def test_shards_of_each_format_open_and_know_their_tokenizer(shardtune, models, version):
    backend = Tokenizer(WordLevel({word: id for id, word in enumerate(["<eos>", "the", "tide", "is", "high", "low"])}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained("words")
    folder = STORED.with_name(f"tokens-{version}")
    printed = shardtune("preview", model=models(), tokenizer="words", data=folder, json=True)
    assert printed.err.count("no checksums") == (version == 1)
    samples = printed.json_lines()
    assert {sample["split"]: sample["input_ids"] for sample in samples} == {
        "val": [1, 2, 3, 4],
        "train": [0, 1, 2, 3, 5, 0],
    }


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "has format 3"), ({"shards": None}, 'is damaged at "shards"')]
)
def test_a_newer_or_damaged_manifest_is_refused(shardtune, models, change, message):
    manifest = shutil.copytree(STORED, Path("shards")) / "tide_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert f"tide_manifest.json {message}" in shardtune("plan", model=models(), data="shards").err
