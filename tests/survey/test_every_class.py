"""Each class that transformers registers as a causal or a multimodal language model: `make survey`."""

import math
import os
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support import tiny
from tests.support.families import layout_of, load_published
from tests.support.jobs import Job
from tests.support.reference import replies, small_buckets
from tests.support.shrunk import tiny_model

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
ROUTE_AT_RANDOM = {"phimoe"}
"""In training, by design."""
ITEMS = tiny.chats(3, seed=3)


def plain_step(folder, tokenizer):
    """The loss and the gradient's norm, from the model's own forward pass on each sample alone."""
    (model, loaded), total = load_published(folder, output_loading_info=True), 0
    assert not loaded["missing_keys"]
    samples = [sample for conversation in replies(tokenizer, ITEMS) for sample in conversation]
    for prompt, target in samples:
        logits = model(input_ids=torch.tensor([prompt + target]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum")
    (loss := total / sum(len(target) for _, target in samples)).backward()
    return loss.item(), math.hypot(*(p.grad.double().norm().item() for p in model.parameters() if p.grad is not None))


@pytest.mark.parametrize("model_type", CLASSES)
def test_it_trains_as_planned_or_is_refused(shardtune, record_property, model_type):
    tokenizer, folder = tiny.tokenizer(), Path("model").absolute()
    tokens = {"vocab_size": 352, "pad_token_id": 350, "bos_token_id": 349, "eos_token_id": tokenizer.eos_token_id}
    record_property("type", model_type)
    try:
        tiny_model(model_type, getattr(transformers, CLASSES[model_type]), tokens).save_pretrained(folder)
        loss, grad_norm = plain_step(folder, tokenizer)
    except Exception as error:
        pytest.skip(f"transformers cannot run it tiny, on text alone: {type(error).__name__}")
    tokenizer.save_pretrained("tokenizer")

    flags = {"model": folder, "tokenizer": "tokenizer", "data": tiny.write_jsonl("items.jsonl", ITEMS)}
    flags |= {"extractor": "expanded", "val_data": flags["data"], "max_steps": 1, "max_length": 128}
    flags |= {"deepspeed": small_buckets(int(os.environ.get("ZERO_STAGE", 2)))}
    run, plan = Job(1, **flags).finish(), shardtune("plan", **flags, json=True)
    if run.statuses == [2]:
        assert "Traceback" not in run.output and plan.status in (0, 2)
        record_property("refused", run.output.rpartition("error: ")[2].replace(str(folder), "It").strip())
        return

    assert run.statuses == [0], run.output
    assert run.column("val/loss")[0] == pytest.approx(loss, abs=1e-5)
    if model_type not in ROUTE_AT_RANDOM:
        assert run.column("train/loss") == pytest.approx([loss], abs=1e-5)
        assert run.column("train/grad_norm") == pytest.approx([grad_norm], rel=1e-5)
    assert layout_of(run.folder / "model") == layout_of(folder)
    taken = run.paths
    assert [plan.json()["paths"][name] for name in ("trees", "mixers")] == [taken["trees"], taken["mixers"]], taken[
        "why_not"
    ]
    record_property(*(("trees", taken["mixers"] or "") if taken["trees"] else ("padded", taken["why_not"]["trees"])))
