"""A peer is given the very tokens that shardtune trains, whatever its defaults are."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.peers import smolvlm
from benchmarks.peers.inputs import IGNORED, Inputs, stock_template
from benchmarks.peers.jobs import PAIRS, brief_rows
from benchmarks.peers.scales import CPU
from benchmarks.peers.traces import SAMPLES_A_TRACE
from tests.support import tiny
from tests.support.jobs import train
from tests.support.reference import reply_loss
from tests.support.same_update import load

pytestmark = pytest.mark.multiprocess

ITEMS = tiny.chats(3, seed=1, most_replies=3)
REPLIES = sum((len(item["context"]) + 1) // 2 for item in ITEMS)
COUNTS = {"expanded": REPLIES, "history": REPLIES, "continuation": len(ITEMS), "agent": SAMPLES_A_TRACE}
COUNTS |= {"dpo_last": len(ITEMS), "dpo_turns": REPLIES}


def person(number, item):
    task = {"description": "a lamp", "task_behavior_collections": [{"type": "dialogue", "data": [item]}]}
    return {"user_hash": str(number), "user": {"personality": {"unstructured": "the tide is high"}}, "task": task}


@pytest.mark.parametrize(("name", "count"), COUNTS.items())
def test_the_first_step_has_the_loss_of_the_peers_samples(shardtune, name, count):
    [row] = [row for row in brief_rows(CPU) if row.name == name]
    inputs, size = Inputs(Path.cwd(), corpus=Path.cwd()), SAMPLES_A_TRACE if name == "agent" else 64
    ours, theirs = (replace(side[0], size=size) for side in (row.ours, row.theirs))
    Path("users.json").write_text(json.dumps([person(*each) for each in enumerate(ITEMS)]))
    tiny.save_model(inputs.model(ours), "qwen3", tiny.stock_template("qwen3"), max_position_embeddings=2048)
    inputs.write_records(ours)
    inputs.data(ours).write_text(shardtune("preview", **inputs.flags(ours), json=True, limit=0).out)
    assert inputs.count(theirs) == count

    [step] = train(1, **inputs.flags(ours), total_batch_size=count, max_steps=1).rows
    model, _ = load(inputs.model(theirs))
    if name in PAIRS:
        for side in ("chosen", "rejected"):
            losses = [reply_loss(model, (pair["prompt_ids"], pair[f"{side}_ids"]))[0] for pair in inputs.pairs(theirs)]
            assert step[f"train/logps/{side}"] == pytest.approx(-sum(losses).item() / count, rel=1e-5)
    else:
        rows = [{key: torch.tensor([ids]) for key, ids in each.items()} for each in inputs.sequences(theirs)]
        targets = sum((each["labels"] != IGNORED).sum() for each in rows)
        loss = sum(model(**each, num_items_in_batch=targets).loss for each in rows)
        assert step["train/loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_trl_trains_the_same_tokens_of_a_chat_with_a_picture(shardtune):
    from transformers import AutoProcessor
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    from benchmarks.peers.trl_sft import dataset_of

    [row] = [row for row in brief_rows(CPU) if row.name == "pictures"]
    inputs, job = Inputs(Path.cwd()), replace(row.ours[0], size=4)
    model = inputs.model(job)
    smolvlm.describe(model, tiny.tokenizer(), stock_template("smolvlm_training"), **CPU.smolvlm).save_pretrained(model)
    inputs.write_records(job)
    inputs.data(job).write_text(shardtune("preview", **inputs.flags(job), json=True, limit=0).out)
    [ours] = inputs.sequences(replace(job, per_conversation=True))

    collate = DataCollatorForVisionLanguageModeling(AutoProcessor.from_pretrained(model), assistant_only_loss=True)
    theirs = collate(list(dataset_of(inputs, job)))
    assert {name: theirs[name][0, :-1].tolist() for name in ours} == ours
    assert theirs["labels"][0, -1] == IGNORED  # a line break
