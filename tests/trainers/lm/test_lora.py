import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.jobs import train
from tests.support.reference import OPTIMIZER, replies, reply_loss, small_buckets, train_plainly

ITEMS = tiny.chats(4, seed=1)
IDS = torch.arange(12)[None]


def plain_lora(folder, targets):
    base = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(42)
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=8, target_modules=targets))
    samples = [sample for each in replies(AutoTokenizer.from_pretrained(folder), ITEMS) for sample in each]
    return model, train_plainly(model, [samples] * 3, reply_loss)


@pytest.mark.multiprocess
@pytest.mark.parametrize(
    ("name", "stage", "targets", "flags"),
    [
        ("llama", 2, ["q_proj", "up_proj"], {"lora_target_modules": ["q_proj", "up_proj"]}),
        ("gpt2", 3, "all-linear", {"activation_checkpointing": True}),
        ("qwen3_moe", 3, ["q_proj", "k_proj", "v_proj", "o_proj"], {"merge_lora": True}),
    ],
)
def test_adapters_follow_plain_peft_and_export_either_way(models, shardtune, tmp_path, name, stage, targets, flags):
    flags = flags | {"use_lora": True, "lora_rank": 2, "lora_alpha": 8, "extractor": "expanded", "val_ratio": 0}
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    run = train(2, model=models(name), data=data, deepspeed=small_buckets(stage), **flags | OPTIMIZER)

    model, curve = plain_lora(models(name), targets)
    assert run.paths["trees"]
    assert run.column("train/loss") == pytest.approx(curve.losses, abs=1e-5)
    assert run.column("train/grad_norm") == pytest.approx(curve.grad_norms, rel=1e-5)

    merges = flags.get("merge_lora", False)
    assert shardtune("export", checkpoint=run.folder, output_dir="other", merge_lora=not merges).status == 0
    adapter, merged = [run.folder / "model", tmp_path / "other"][:: -1 if merges else 1]
    assert not (merged / "adapter_config.json").exists()
    for exported in (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models(name)), adapter),
        AutoModelForCausalLM.from_pretrained(adapter),
        AutoModelForCausalLM.from_pretrained(merged),
    ):
        torch.testing.assert_close(exported(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_a_misspelt_layer_is_refused_before_weights_load(models, shardtune):
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    printed = shardtune("plan", model=models(), data=data, use_lora=True, lora_target_modules="qproj")
    assert printed.status == 2
    assert "Did you mean q_proj?" in printed.err


def test_lora_has_a_learning_rate_of_its_own(models, shardtune):
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    assert "learning rate 0.0001," in shardtune("plan", model=models(), data=data, use_lora=True).out
