"""The first promise: ranks, micro-batches, ZeRO stage and sharing change the speed, never the update."""

from functools import cache, partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardtune.data.order import shuffled
from tests.support import tiny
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

ITEMS = tiny.chats(8, seed=3)
SAMPLES = sum((len(item["context"]) + 1) // 2 for item in ITEMS)
TOTAL = (SAMPLES - 1) // 2
EPOCHS = 2


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model, AutoTokenizer.from_pretrained(folder)


@cache
def plain_curve(folder):
    model, tokenizer = load(folder)
    conversations = replies(tokenizer, ITEMS)
    steps = []
    for epoch in range(1, EPOCHS + 1):
        places = shuffled(range(len(ITEMS)), len(ITEMS), 42, epoch)
        samples = [sample for index in places.argsort() for sample in conversations[index]]
        steps += [samples[start : start + TOTAL] for start in range(0, SAMPLES, TOTAL)]
    assert len(steps[-1]) == 1, "the last step of an epoch is to leave all ranks but one with nothing"
    return train_plainly(model, steps, reply_loss)


def few_logits_at_once():
    from shardtune.trainers.lm import loss

    loss.LOGITS_AT_ONCE = 3000


def run(folder, ranks, stage, setup=few_logits_at_once, **flags):
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    flags = {"extractor": "expanded", "val_ratio": 0, "max_length": 128, "batch_size": 1} | OPTIMIZER | flags
    flags = {"deepspeed": small_buckets(stage), "total_batch_size": TOTAL, "max_epochs": EPOCHS} | flags
    return train(ranks, setup, model=folder, data=data, **flags)


@pytest.mark.parametrize(
    ("model", "ranks", "stage", "flags"),
    [
        ("llama", 2, 2, {}),
        ("llama", 2, 3, {}),
        ("qwen3", 2, 2, {}),
        ("qwen3", 2, 3, {}),
        ("llama", 1, 3, {"batch_size": 8}),
        ("qwen3", 1, 2, {"share_prefixes": False}),
        ("llama", 3, 2, {"batch_size": 2}),
        ("qwen3", 3, 3, {"share_prefixes": False}),
        ("llama", 2, 3, {"activation_checkpointing": True}),
        ("qwen3", 2, 2, {"deepspeed": "zero2", "activation_checkpointing": True}),
        ("llama", 2, 3, {"deepspeed": "zero3"}),
        ("llama", 2, 2, {"deepspeed": "zero2_offload"}),
        ("qwen3", 2, 3, {"deepspeed": "zero3_offload"}),
    ],
    ids=str,
)
def test_any_layout_follows_plain_pytorch(models, model, ranks, stage, flags):
    """The llama has tied embeddings and a plain template; the qwen3 is untied and its template rewrites history."""
    finished = run(models(model), ranks, stage, **flags)
    assert "padded batches" not in finished.output
    assert_follows(finished, plain_curve(models(model)))


@pytest.mark.parametrize("model", ["gpt2", "qwen3_moe", "olmoe", "mistral", "gemma2", "gemma3"])
def test_other_architectures_train_on_trees(models, model):
    finished = run(models(model), 2, 3)
    assert "warning: Training on padded" not in finished.output
    assert "warning: Computing logits" not in finished.output
    assert_follows(finished, plain_curve(models(model)))


@pytest.mark.parametrize(
    ("model", "reason"), [("bloom", "attention interface"), ("lfm2", "conv layers"), ("qwen3_next", "linear_attention")]
)
def test_a_model_that_trees_cannot_describe_falls_back_and_is_still_right(models, model, reason):
    finished = run(models(model), 2, 3, batch_size=2)
    [line] = [line for line in finished.output.splitlines() if "padded batches" in line]
    assert reason in line
    assert_follows(finished, plain_curve(models(model)))


def compile_without_generating_code():
    """Tracing is what can go wrong between DeepSpeed and the model. Inductor would add minutes."""
    few_logits_at_once()
    torch.compile = partial(torch.compile, backend="aot_eager")


def have_no_compiler():
    def backend(graph, inputs):
        raise RuntimeError("no working compiler")

    torch.compile = partial(torch.compile, backend=backend)


@pytest.mark.parametrize(("stage", "flags"), [(2, {"activation_checkpointing": True}), (3, {})], ids=str)
def test_compiling_changes_no_update(models, stage, flags):
    finished = run(models("qwen3"), 2, stage, compile_without_generating_code, compile=True, **flags)
    assert "warning" not in finished.output.partition("Compiling")[2]
    assert_follows(finished, plain_curve(models("qwen3")))


def test_where_compiling_fails_training_goes_on_and_says_so(models):
    finished = run(models("qwen3"), 2, 2, have_no_compiler, compile=True)
    assert finished.output.count("Going on without torch.compile") == 1
    assert_follows(finished, plain_curve(models("qwen3")))


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_stays_close_and_exports_bf16(models, stage):
    finished = run(models("qwen3"), 2, stage, precision="bf16")
    assert "padded batches" not in finished.output
    assert finished.column("train/loss") == pytest.approx(plain_curve(models("qwen3")).losses, abs=0.05)
    assert {tensor.dtype for tensor in finished.weights().values()} == {torch.bfloat16}


@pytest.mark.parametrize(("ranks", "stage", "batch_size"), [(1, 2, 4), (3, 3, 1)])
def test_validation_counts_each_token_once_on_any_layout(models, ranks, stage, batch_size):
    """Evaluating and generating between steps must also leave the steps as they were."""
    held_out = tiny.chats(5, seed=9)
    val_data = tiny.write_jsonl("val.jsonl", held_out)
    finished = run(models("qwen3"), ranks, stage, batch_size=batch_size, val_data=val_data, eval_generations=1)

    model, tokenizer = load(models("qwen3"))
    samples = [sample for conversation in replies(tokenizer, held_out) for sample in conversation]
    before = mean_loss(model, samples)
    curve = plain_curve(models("qwen3"))
    model.load_state_dict(curve.weights)
    first, *_, last = finished.column("val/loss")
    assert [first, last] == pytest.approx([before, mean_loss(model, samples)], abs=1e-5)
    assert finished.column("train/loss") == pytest.approx(curve.losses, abs=1e-5)
