"""A tiny run on dialogues, and the curve that plain PyTorch gives for it."""

from functools import cache

from transformers import AutoTokenizer

from shardtune.data.order import shuffled
from tests.support import tiny
from tests.support.families import load_published
from tests.support.jobs import train
from tests.support.reference import (
    OPTIMIZER,
    replies,
    reply_loss,
    small_buckets,
    train_plainly,
)

ITEMS = tiny.chats(8, seed=3)
SAMPLES = sum((len(item["context"]) + 1) // 2 for item in ITEMS)
TOTAL = (SAMPLES - 1) // 2
EPOCHS = 2


def load(folder):
    model = load_published(folder, attn_implementation="eager")
    return model, AutoTokenizer.from_pretrained(folder)


@cache
def plain_curve(folder, loss_of=reply_loss):
    model, tokenizer = load(folder)
    return train_plainly(model, plain_steps(tokenizer), loss_of)


def plain_steps(tokenizer):
    conversations = replies(tokenizer, ITEMS)
    steps = []
    for epoch in range(1, EPOCHS + 1):
        places = shuffled(range(len(ITEMS)), len(ITEMS), 42, epoch)
        samples = [sample for index in places.argsort() for sample in conversations[index]]
        steps += [samples[start : start + TOTAL] for start in range(0, SAMPLES, TOTAL)]
    assert len(steps[-1]) == 1, "the last step of an epoch is to leave all ranks but one with nothing"
    return steps


def few_logits_at_once():
    from shardtune.trainers.lm import loss

    loss.LOGITS_AT_ONCE = 3000


def run(folder, ranks, stage, setup=few_logits_at_once, **flags):
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    flags = {"extractor": "expanded", "val_ratio": 0, "max_length": 128, "batch_size": 1} | OPTIMIZER | flags
    flags = {"eval_generation_tokens": 8} | flags
    flags = {"deepspeed": small_buckets(stage), "total_batch_size": TOTAL, "max_epochs": EPOCHS} | flags
    return train(ranks, setup, model=folder, data=data, **flags)
