"""The bytes that a step sends, counted at each collective, beside the plan's figure and stock DeepSpeed's."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import tiny
from tests.support.jobs import train
from tests.support.reference import small_buckets

MICRO_BATCHES, LENGTH = 3, 16


class Traffic(TorchDispatchMode):
    """On two ranks, each sends half of what a collective is about, and for an all-reduce twice that."""

    sent = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            whole = max(each.nbytes for each in tree_leaves(arguments) if torch.is_tensor(each))
            self.sent += whole if "allreduce" in operator.__name__ else whole / 2
        return operator(*arguments, **keywords or {})


def stock_traffic(folder, stage):
    """Of a second step, with DeepSpeed's defaults but for the sizes that make a tiny model be partitioned."""
    import deepspeed
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    config = json.loads(Path(f"small_zero{stage}.json").read_text())
    config |= {
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    ids = torch.arange(LENGTH)[None]
    for _ in range(2):
        with Traffic() as traffic:
            for _ in range(MICRO_BATCHES):
                engine.backward(engine(input_ids=ids, labels=ids).loss)
                engine.step()
    return traffic.sent


def count_traffic(flags):
    from shardtune.launch import api
    from shardtune.trainers.engine import Engine

    update, counts = Engine.update, {}

    def counted(engine, *arguments):
        with Traffic() as traffic:
            result = update(engine, *arguments)
        counts[f"ours {engine.deepspeed.zero_optimization_stage()}"] = traffic.sent
        return result

    Engine.update = counted
    for stage in (1, 2, 3):
        api.train(**flags, deepspeed=f"small_zero{stage}.json", output_dir=f"run-{stage}")
    counts |= {f"stock {stage}": stock_traffic(flags["model"], stage) for stage in (1, 2, 3)}
    if torch.distributed.get_rank() == 0:
        Path("counts.json").write_text(json.dumps(counts))
    sys.exit()


@pytest.mark.multiprocess
def test_in_bf16_no_stage_sends_more_than_stock_deepspeed_and_the_plan_knows_how_much(shardtune, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3", hidden_size=32, intermediate_size=256)
    np.save("text.npy", np.random.default_rng(0).integers(20, size=400, dtype=np.uint16))
    flags = {"model": model, "data": "text.npy", "max_length": LENGTH, "batch_size": 1, "precision": "bf16"}
    flags |= {"total_batch_size": 2 * MICRO_BATCHES * LENGTH, "max_steps": 2, "val_ratio": 0, "report": False}
    files = {stage: str(small_buckets(stage)) for stage in (1, 2, 3)}
    train(2, partial(count_traffic, flags | {"cache_dir": tmp_path / "cache", "save_checkpoints": False}))

    counts = json.loads(Path("counts.json").read_text())
    for stage, file in files.items():
        plan = shardtune("plan", **flags, deepspeed=file, world_size=2, json=True).json()
        assert counts[f"ours {stage}"] == pytest.approx(plan["estimates"][file]["sent_bytes"], rel=0.02), stage
        assert counts[f"ours {stage}"] <= counts[f"stock {stage}"] + 64, "the step's loss is sent too"
    assert counts["ours 1"] == pytest.approx(2 * plan["parameters"], rel=0.01), "gradients once, and weights once"
