import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from shardtune.launch.api import prompt_ids
from tests.support import tiny
from tests.support.families import load_published
from tests.support.jobs import train
from tests.support.reference import (
    OPTIMIZER,
    assert_follows,
    mean_loss,
    replies,
    reply_loss,
    small_buckets,
    train_plainly,
)

pytestmark = pytest.mark.multiprocess

NEW = ["<wave>", "<nod>"]
ITEMS = [
    tiny.item("other: <wave> Hello", continuation="<nod> yes"),
    tiny.item("other: the tide", continuation="no <wave>"),
]
FLAGS = OPTIMIZER | {"val_ratio": 0, "special_tokens": NEW}


def samples_of(tokenizer):
    return [sample for each in replies(tokenizer, ITEMS) for sample in each]


def plainly_extended(folder):
    model, tokenizer = load_published(folder, attn_implementation="eager"), AutoTokenizer.from_pretrained(folder)
    known = len(tokenizer)
    tokenizer.add_tokens(NEW, special_tokens=True)
    model.resize_token_embeddings(max(len(tokenizer), len(model.get_input_embeddings().weight)), mean_resizing=False)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "lm_head" in name:
            weight.data[known : len(tokenizer)] = weight.data[:known].mean(0)
    return model, tokenizer


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "overrides"),
    [("llama", 2, 3, {}), ("qwen3", 2, 2, {}), ("qwen3", 2, 3, {"vocab_size": 400}), ("gemma4", 2, 3, {})],
    ids=["tied", "untied", "spare rows", "a table for the layers"],
)
def test_new_tokens_start_alike_on_any_layout_and_are_exported(tmp_path, family, ranks, stage, overrides):
    source, data = tiny.save_model(tmp_path / "source", family, **overrides), tiny.write_jsonl("items.jsonl", ITEMS)
    run = train(ranks, model=source, data=data, deepspeed=small_buckets(stage), **FLAGS)
    model, tokenizer = plainly_extended(source)
    assert_follows(run, train_plainly(model, [samples_of(tokenizer)] * 3, reply_loss))

    exported = AutoTokenizer.from_pretrained(run.folder / "model")
    assert exported.get_vocab() == tokenizer.get_vocab()
    assert exported.decode(exported.encode("<nod>yes"), skip_special_tokens=True) == "yes"
    prompt = prompt_ids(run.folder / "model", exported, [{"role": "user", "content": "<wave> Hello"}])
    assert prompt == samples_of(tokenizer)[0][0]


@pytest.mark.parametrize(("family", "stage"), [("llama", 3), ("qwen3", 3), ("qwen3", 2)])
def test_under_lora_their_rows_alone_are_trained(models, shardtune, family, stage):
    flags = FLAGS | {"model": models(family), "data": tiny.write_jsonl("items.jsonl", ITEMS), "use_lora": True}
    if family == "qwen3":
        flags["chat_template"] = tiny.write_text("chatml.jinja", tiny.CHATML)
    run = train(2, **flags, deepspeed=small_buckets(stage), val_data=flags["data"])
    before, tokenizer = plainly_extended(models(family))
    tokenizer.chat_template = tiny.CHATML
    assert run.paths["chunked_logits"]

    assert shardtune("export", model=run.folder / "model", output_dir="merged").status == 0
    merged = load_published("merged")
    for model in (merged, AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")):
        assert mean_loss(model, samples_of(tokenizer)) == pytest.approx(min(run.column("val/loss")), abs=1e-5)
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (merged.state_dict()[table] - before.state_dict()[table]).abs().amax(1) > 1e-6
        assert changed.nonzero().flatten().tolist() == tokenizer.convert_tokens_to_ids(NEW)

    again = train(1, model=run.folder / "model", data=flags["data"], val_data=flags["data"], max_steps=1)
    assert again.column("val/loss")[0] == pytest.approx(min(run.column("val/loss")), abs=1e-5)


@pytest.mark.parametrize(
    ("is_untrained", "flags", "warns"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"special_tokens": "<|im_end|>"}, False),
        (True, {"lora_modules_to_save": "lm_head"}, False),
    ],
)
def test_an_end_of_turn_token_that_is_untrained_and_frozen_is_warned_of(tmp_path, is_untrained, flags, warns):
    model, tokenizer = load_published(source := tiny.save_model(tmp_path / "source", "qwen3")), tiny.tokenizer()
    if is_untrained:
        unseen = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
        model.lm_head.weight.data[unseen] = 0.2 + torch.randn(2, 16) / 1000
        model.save_pretrained(source)
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    run = train(1, model=source, data=data, use_lora=True, max_steps=1, deepspeed=small_buckets(3), **flags)
    assert ("Add --special_tokens '<|im_end|>'" in run.output) == warns
