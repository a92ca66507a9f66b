from functools import cache
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from shardtune.configs.errors import UserError
from shardtune.data.tokens import encoding
from shardtune.data.tokens.encoding import DocumentEncoder
from tests.support import tiny
from tests.support.shards import prose


@cache
def tokenizer_of(kind):
    if kind != "sentencepiece":
        return tiny.tokenizer() if kind == "byte_level" else ByT5Tokenizer()
    # As Llama 2's: a text gets a space before it, and nothing keeps a token from spanning words.
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator([prose(300), "灯台。\n\n  ."], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def encode(tokenizer, *documents, **options):
    return [token for run in DocumentEncoder(tokenizer, **options).encode(documents) for token in run.tolist()]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "in_python"])
@given(
    rng=st.randoms(use_true_random=True), block=st.integers(50, 2000), glue=st.sampled_from([" ", "", "。", " \n\n"])
)
def test_a_long_text_read_in_blocks_gives_the_ids_of_the_whole(kind, rng, block, glue):
    text = "".join(rng.choice([*tiny.WORDS, "灯台", "."]) + rng.choice([glue, glue, ""]) for _ in range(300))
    tokenizer = tokenizer_of(kind)
    with mock.patch.multiple(encoding, PIECE_CHARS=200, _BATCH_CHARS=500):
        ids = encode(tokenizer, [text[start : start + block] for start in range(0, len(text), block)])
    assert ids == [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


@pytest.mark.parametrize("kind", ["byte_level", "in_python"])
def test_the_name_of_a_special_token_stays_text(kind):
    tokenizer = tokenizer_of(kind)
    text = f"the {tokenizer.eos_token} tide"
    *ids, _ = encode(tokenizer, [text])
    assert tokenizer.eos_token_id not in ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos_token_id in tokenizer.encode(text, add_special_tokens=False), "the original was changed"


def test_a_tokenizer_that_was_saved_with_truncation_cuts_nothing():
    tokenizer = tiny.tokenizer()
    whole = encode(tokenizer, [prose(50)])
    tokenizer.backend_tokenizer.enable_truncation(8)
    assert encode(tokenizer, [prose(50)]) == whole


def test_a_start_token_is_added_only_when_asked_for():
    tokenizer = tiny.tokenizer()
    plain = encode(tokenizer, ["the tide"])
    assert encode(tokenizer, ["the tide"], ["the tide"], add_bos=True) == [tokenizer.bos_token_id, *plain] * 2
    with pytest.raises(UserError, match="--add_bos"):
        DocumentEncoder(tokenizer_of("sentencepiece"), add_bos=True)


def test_half_an_emoji_becomes_the_replacement_character():
    assert encode(tiny.tokenizer(), ["a \ud83d b"]) == encode(tiny.tokenizer(), ["a \ufffd b"])


def test_reading_stays_a_few_batches_ahead_of_writing(monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_CHARS", 1000)
    documents = iter([[prose(100)]] * 1000)
    next(DocumentEncoder(tiny.tokenizer()).encode(documents))
    assert len(list(documents)) > 980
