import json
from pathlib import Path

import pytest

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.configs.zero import PRESETS, engine_config
from shardtune.trainers.resolve import adopt_zero_config


def adopted(config, **flags):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}} | config))
    return adopt_zero_config(TrainSettings.parse({"deepspeed": "ds.json", **flags}))


def test_the_presets():
    zero = {name: engine_config(TrainSettings(deepspeed=name), 1)["zero_optimization"] for name in PRESETS}
    assert {name: (each["stage"], "offload_optimizer" in each) for name, each in zero.items()} == {
        "zero1": (1, False),
        "zero2": (2, False),
        "zero3": (3, False),
        "zero2_offload": (2, True),
        "zero3_offload": (3, True),
    }


def test_auto_is_resolved_and_sizes_may_be_floats():
    zero = {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e9, "stage3_max_reuse_distance": "auto"}
    zero["offload_optimizer"] = None
    file = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "loss_scale": 0}}
    file |= {
        "train_batch_size": "auto",
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    }
    config = engine_config(adopted(file, precision="bf16", max_grad_norm=0.3), 5)
    assert "auto" not in json.dumps(config)
    assert type(config["zero_optimization"]["sub_group_size"]) is int
    assert (config["bf16"]["enabled"], config["fp16"]["enabled"]) == (True, False)
    assert (config["gradient_clipping"], config["gradient_accumulation_steps"]) == (0.3, 5)
    assert config["data_types"]["grad_accum_dtype"] == "fp32"


@pytest.mark.parametrize("zero", [None, {}, {"stage": 0}, {"stage": 1, "overlap_comm": True}], ids=str)
def test_a_file_for_stage_0_or_1_runs_as_stage_1(zero):
    engine = engine_config(adopted({"zero_optimization": zero}), 1)["zero_optimization"]
    assert (engine["stage"], engine["overlap_comm"]) == (1, False)


def test_a_file_may_choose_what_goes_on_the_wire():
    file = {
        "zero_optimization": {"stage": 2, "use_multi_rank_bucket_allreduce": True},
        "communication_data_type": "fp32",
    }
    config = engine_config(adopted(file, precision="bf16"), 1, world_size=8)
    assert (config["communication_data_type"], config["zero_optimization"]["use_multi_rank_bucket_allreduce"]) == (
        "fp32",
        True,
    )


def test_what_a_file_states_counts_as_the_flag():
    file = {"train_batch_size": 32, "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.8, 0.95]}}}
    file["scheduler"] = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7, "total_num_steps": "auto"}}
    settings = adopted(file, learning_rate=2e-5)
    assert (settings.total_batch_size, settings.adam_beta1, settings.adam_beta2) == (32, 0.8, 0.95)
    assert (settings.lr_schedule, settings.warmup_steps, settings.max_steps) == ("linear", 7, None)


@pytest.mark.parametrize(
    ("file", "flags", "words"),
    [
        ({"train_micro_batch_size_per_gpu": 2}, {"batch_size": 8}, "per_gpu to 2, but --batch_size is 8"),
        ({"gradient_clipping": 1.0}, {"max_grad_norm": 0.5}, "gradient_clipping to 1, but --max_grad_norm is 0.5"),
        ({"bf16": {"enabled": True}}, {"precision": "fp32"}, "bf16, but --precision is fp32"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}, "bf16.enabled to false, but --precision is bf16"),
        ({"optimizer": {"type": "Lamb"}}, {}, "trains with AdamW"),
        ({"zero_optimization": {"stage": 4}}, {}, "must be 0, 1, 2 or 3"),
        ({"zero_optimization": True}, {}, "must be an object"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, "NVMe"),
    ],
)
def test_a_conflict_is_refused_naming_both_sides(file, flags, words):
    with pytest.raises(UserError, match=words):
        adopted(file, **flags)
