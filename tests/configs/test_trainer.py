import json
import logging
import runpy
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.configs.trainer.names import MEANINGS
from shardtune.launch import api
from shardtune.launch.flags import parse_flags
from shardtune.trainers.models import spec_class
from shardtune.trainers.resolve import open_source
from tests.support import tiny
from tests.support.jobs import train
from tests.support.tasks import flags_of


def parsed(line):
    return parse_flags(TrainSettings, "train", "", shlex.split(line))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


SAME = {
    "--model_name_or_path a/b --lr 2e-5 --run_name x": "--model a/b --learning_rate 2e-5 --wandb_run_name x",
    "--dataset_name owner/set-v1.0": "--data hf:owner/set-v1.0",
    "--dataset_name sets/a.jsonl --dataset_train_split train": "--data sets/a.jsonl --split train",
    "--train_file a --validation_file b --dataset_text_field c": "--data a --val_data b --text_field c",
    "--validation_split_percentage 7 --max_seq_length 9": "--val_ratio 0.07 --max_length 9",
    "--per-device-train-batch-size=2": "--batch_size 2 --gradient_accumulation_steps 1",
    "--per_device_train_batch_size 2 --total_batch_size 8": "--batch_size 2 --total_batch_size 8",
    "--num_train_epochs 1.5 --max_steps -1": "--max_epochs 1.5",
    "--num_train_epochs 1 --max_steps 50": "--max_steps 50",
    "--warmup_ratio 0.1 --warmup_steps 0": "--warmup_steps 0.1",
    "--warmup_ratio 0 --warmup_steps 5": "--warmup_steps 5",
    "--lr_scheduler_type Constant --warmup_ratio 0.1": "--lr_schedule constant --warmup_steps 0",
    "--lr_scheduler_type constant_with_warmup": "--lr_schedule constant",
    """--lr 1e-4 --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'""": (
        "--learning_rate 1e-4 --lr_schedule cosine --min_lr 1e-5"
    ),
    "--bf16 --fp16 False --torch_dtype float32": "--precision bf16",
    "--bf16 False --fp16 True": "--precision fp16",
    "--no_bf16 --no-gradient-checkpointing": "--precision fp32 --activation_checkpointing false",
    "--fp16 False --dtype bfloat16 --no_packing": "--precision bf16 --packing false",
    "--eval_strategy no --eval_steps 5": "--eval_interval 0 --val_ratio 0",
    "--evaluation_strategy epoch --eval_steps 5": "--eval_interval 0",
    "--eval_strategy steps --logging_steps 7": "--eval_interval 7",
    "--eval_steps 0.25 --save_steps 0.5": "--eval_interval 0.25 --checkpoint_interval 0.5",
    "--save_strategy epoch --save_steps 5 --save_total_limit 1": "--checkpoint_each_epoch --keep_checkpoints 1",
    "--media_dir a --freeze_vision_tower false --freeze_multi_modal_projector --freeze_language_model false": (
        "--image_dir a --train_vision_tower --train_projector false"
    ),
    "--save_strategy no": "--save_checkpoints false",
    "--save_strategy steps": "--checkpoint_interval 500",
    "--report_to none": "--use_wandb false --use_tensorboard false",
    "--report_to tensorboard wandb": "--use_wandb --use_tensorboard",
    "--report_to tensorboard": "--use_wandb false --use_tensorboard",
    "--resume_from_checkpoint True": "--resume auto",
    "--resume_from_checkpoint run/Last": "--resume run/Last",
    "--resume_from_checkpoint None --optim adamw_torch --label_smoothing_factor 0.0 --local-rank=-1": "",
    "--use_peft --lora_r 4 --target_modules q,v": "--use_lora --lora_rank 4 --lora_target_modules q v",
    "--max_length None --assistant_only_loss --truncation_mode keep_end": "--max_length auto",
    "--eval_strategy no --load_best_model_at_end false": "--eval_interval 0 --val_ratio 0",
    "--max_length None --truncation_mode keep_start": "--max_length auto",
    "--do_eval false --val_ratio 0.2": "--val_ratio 0.2",
    "--do_eval false --eval_strategy epoch": "--eval_interval 0",
    "--lr 1e-4 --learning_rate 0.0001": "--learning_rate 1e-4",
}


@pytest.mark.parametrize("line", SAME)
def test_a_trainers_flags_have_their_meanings(line):
    assert parsed(line).given() == parsed(SAME[line]).given()


def test_without_evaluation_nothing_is_held_out():
    assert (parsed("--do_eval false").val_ratio, parsed("--do_eval").val_ratio) == (0, 0.1)


def test_a_hub_data_set_has_its_subset_and_splits():
    theirs = "--dataset_name a/b --dataset_config c --dataset_train_split d --dataset_test_split e --model_revision f"
    assert parsed(theirs) == parsed("--data hf:a/b --subset c --split d --val_split e --revision f")


def test_a_folder_is_a_data_set_unless_it_holds_shards():
    Path("set").mkdir()
    assert parsed("--dataset_name set").given() == parsed("--data hf:set").given()
    Path("set/web_0.npy").touch()
    assert parsed("--dataset_name set").given() == parsed("--data set").given()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--lr 1e-4 --learning_rate 2e-4", "--learning_rate 2e-4 contradicts --lr 1e-4"),
        ("--bf16 --fp16", "--fp16 contradicts --bf16"),
        ("--bf16 false --precision bf16", "both decide precision"),
        ("--warmup_ratio 0.1 --warmup_steps 5", "contradicts"),
        ("--warmup_ratio 10", "from 0 to 1"),
        ("--lr_scheduler_type inverse_sqrt", "inverse_sqrt is refused.* linear, cosine"),
        ("--optim adafactor", "AdamW"),
        ("--optim adamw_torch --optimizer torch.optim:SGD", "contradicts"),
        ("--use_peft --load_in_8bit", "--load_in_8bit is refused"),
        ("--push_to_hub --hub_strategy checkpoint", "--checkpoint_url"),
        ("--image_max_pixels 262144", "--processor_kwargs"),
        ("--neftune_noise_alpha 5", "refused"),
        ("--objective dpo --label_smoothing 0.1", "--dpo_label_smoothing"),
        ("--truncation_mode keep_start", "oldest turns"),
        ("--packing --packing_strategy wrapped", "--task tokens"),
        ("--load_best_model_at_end false", "exports its best model"),
        ("--max_eval_samples 5", "--max_train_samples"),
        ("""--accelerator_config '{"split_batches": true}'""", "--total_batch_size"),
        ("""--dataset_kwargs '{"skip_prepare_dataset": true}'""", "input_ids"),
        ("""--env '{"WANDB_MODE": "offline"}'""", "in the shell"),
        ("--save_steps 2.5", "whole steps"),
        ("--bf16 maybe", "--bf16 maybe: .*boolean"),
        ("--lr", "valid number"),
        ("--save_step 5", "Did you mean --save_steps"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, words):
    with pytest.raises(UserError, match=words):
        parsed(line)


def test_flags_win_over_a_recipe_and_idle_names_get_one_warning(caplog):
    Path("recipe.yaml").write_text(
        "model_name_or_path: a/b\nmodel_revision: main\nattn_implementation: sdpa\nbf16: true\neval_strategy: no\n"
        "gradient_checkpointing_kwargs:\n  use_reentrant: false\nlearning_rate: 2.0e-05\nnum_train_epochs: 3\n"
        "report_to:\n- mlflow\nsave_strategy: epoch\nneftune_noise_alpha: null\ntoken: secret\n"
    )
    settings = parsed("--config recipe.yaml --lr 1e-4 --max_epochs 1 --bf16 false --save_strategy no --local_rank 0")
    ours = "--model a/b --learning_rate 1e-4 --max_epochs 1 --precision fp32 --save_checkpoints false --use_wandb false"
    assert warnings_in(caplog) == [
        "These have no effect in shardtune: --attn_implementation, --gradient_checkpointing_kwargs, --token, "
        "--local_rank, --report_to mlflow."
    ]
    assert settings == parsed(f"{ours} --use_tensorboard false --eval_interval 0 --val_ratio 0")


def test_every_name_of_trl_and_transformers_is_known():
    from trl import DPOConfig, GRPOConfig, ModelConfig, ScriptArguments, SFTConfig

    kinds = (SFTConfig, DPOConfig, GRPOConfig, ModelConfig, ScriptArguments)
    names = {field.name for kind in kinds for field in fields(kind) if field.init}
    assert names - MEANINGS.keys() - TrainSettings.spellings().keys() == set()


def test_the_names_are_in_the_docs_and_not_in_the_help(shardtune):
    generator = runpy.run_path(str(tiny.ROOT / "docs/generate_settings.py"))
    assert generator["TRAINER_PAGE"].read_text() == generator["trainer_page"](), "run docs/generate_settings.py"
    assert "num_train_epochs" not in shardtune("train --help").out


def test_the_plan_has_the_trainers_arithmetic(shardtune, models):
    data = tiny.write_jsonl("chats.jsonl", tiny.chats(25))
    flags = {"model_name_or_path": models(), "dataset_name": data, "eval_strategy": "no", "num_train_epochs": 2.1}
    plan = shardtune("plan", **flags, per_device_train_batch_size=2, warmup_ratio=0.2, world_size=3, json=True).json()
    assert [plan[name] for name in ("total_batch_size", "total_steps", "warmup_steps")] == [6, 11, 3]
    assert len(list(api.steps(**flags, per_device_train_batch_size=2, gradient_accumulation_steps=5))) == 3


def test_a_batch_under_packing_counts_rows_of_tokens(models):
    flags = {"model": models(), "data": tiny.chats(60), "val_ratio": 0, "max_length": 128}
    lengths = [len(sample["input_ids"]) for sample in api.samples(**flags)]
    steps = list(api.steps(**flags, packing=True, per_device_train_batch_size=2, gradient_accumulation_steps=2))
    assert len(steps) == pytest.approx(sum(lengths) / (4 * 128), abs=1)
    assert len(steps) < len(lengths) / 8


def test_a_max_length_of_null_cuts_nothing_and_max_prompt_length_cuts_the_prompt(shardtune, models):
    model = Path(shutil.copytree(models(), "model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 100_000}))
    data = tiny.write_jsonl("long.jsonl", [{"prompt": "the tide " * 1500, "completion": "a gull"}])
    Path("recipe.yaml").write_text("max_length: null\neval_strategy: no\n")
    flags = {"config": "recipe.yaml", "model": model, "data": data, "json": True}
    [whole], [cut] = (shardtune("preview", **flags, **more).json_lines() for more in ({}, {"max_prompt_length": 40}))
    assert (whole["prompt"].count("tide"), len(whole["input_ids"]) > 2048) == (1500, True)
    assert (cut["target"], 30 < cut["loss_mask"].count(0) <= 40) == (whole["target"], True)


@pytest.mark.parametrize("flags", [{}, {"assistant_only_loss": True}, {"completion_only_loss": True, "packing": True}])
def test_every_reply_is_trained_under_the_trainers_flags(models, flags):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate("abcd")]
    data = tiny.write_jsonl("chat.jsonl", [{"messages": messages}])
    samples = api.samples(model_name_or_path=models(), dataset_name=data, eval_strategy="no", **flags)
    assert [sample["target"][0] for sample in samples] == ["b", "d"]


def test_use_peft_without_targets_adapts_what_peft_would(models):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def trained(model):
        return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(models()), LoraConfig(r=16))
    data = tiny.write_jsonl("chats.jsonl", tiny.chats(2))
    ours = open_source(parsed(f"--model {models()} --data {data} --use_peft --lora_untrained_tokens false"))
    assert trained(spec_class(ours.settings)(ours).empty_lm) == trained(theirs)


def test_eos_token_ends_each_document(models):
    flags = {"model": models(), "data": [{"text": "the tide " * 9}] * 2, "val_ratio": 0}
    assert "<|im_start|>" in next(api.samples(**flags, eos_token="<|im_start|>"))["target"]
    with pytest.raises(UserError, match="no --eos_token <stop>"):
        next(api.samples(**flags, eos_token="<stop>"))


def test_a_config_in_sections_takes_the_trainers_names_too():
    training = {"warmup_ratio": 0.2, "lr": 0.1, "lr_scheduler_kwargs": {"min_lr_rate": 0.5}}
    Path("job.json").write_text(json.dumps({"training": training}))
    assert parsed("--config job.json") == parsed("--warmup_steps 0.2 --learning_rate 0.1 --min_lr 0.05")
    Path("job.json").write_text(json.dumps({"model": {"lora_config": {"use_dora": True, "use_rslora": True}}}))
    assert parsed("--config job.json") == parsed("--use_dora --use_rslora")
    Path("job.json").write_text(json.dumps({"model": {"lora_config": {"lora_bias": True}}}))
    with pytest.raises(UserError, match="plain LoRA"):
        parsed("--config job.json")
    Path("job.json").write_text(json.dumps({"training": {"eval_batch_size": 2, "learning_rat": 0.1}}))
    with pytest.raises(UserError, match="Did you mean learning_rate"):
        parsed("--config job.json")


@pytest.mark.multiprocess
def test_a_run_saves_and_evaluates_when_the_trainer_would(models):
    data = flags_of("features", models)["data"]
    flags = {"model_name_or_path": "MLP", "train_file": data, "per_device_train_batch_size": 8, "val_ratio": 0.2}
    run = train(
        **flags, num_train_epochs=2.5, eval_steps=3, save_strategy="epoch", save_total_limit=0, report_to="none"
    )
    rows = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "val/loss" in row] == [0, 3, 4, 6, 8, 9, 10]
    assert sorted(int(path.name[5:]) for path in run.folder.glob("checkpoints/step-*")) == [4, 8, 10]
    assert json.loads((run.folder / "config.json").read_text()).keys() == TrainSettings.model_fields.keys()
