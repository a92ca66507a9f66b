import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.jobs import train
from tests.support.reference import small_buckets

pytestmark = pytest.mark.multiprocess


def check_that_weights_are_partitioned_when_loading_returns():
    from shardtune.trainers.tasks import language as task

    load = task.load_weights

    def checked(*arguments):
        lm = load(*arguments)
        assert all(parameter.numel() == 0 for parameter in lm.parameters())
        return lm

    task.load_weights = checked


@pytest.mark.parametrize(("name", "template"), [("llama", tiny.CHATML), ("qwen3", None)], ids=["tied", "base model"])
def test_the_export_gives_the_trained_reply_and_stops(tmp_path, shardtune, name, template):
    """The tiny tokenizer pads with its EOS, and ChatML ends a turn with another token."""
    source = tiny.save_model(tmp_path / "source", name, template)
    data = tiny.write_jsonl("items.jsonl", [tiny.item("Ann: Hello", continuation="the tide is high")])
    flags = {"val_ratio": 0, "max_steps": 25, "learning_rate": 3e-2, "deepspeed": small_buckets(3), "eval_interval": 0}
    run = train(1, check_that_weights_are_partitioned_when_loading_returns, model=source, data=data, **flags)

    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply[:-1]).strip() == "the tide is high"
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "llama")
    assert model.config.vocab_size == len(model.lm_head.weight) == len(tokenizer)

    data.unlink()
    (source / "model.safetensors").unlink()
    assert shardtune("export", checkpoint=run.folder / "checkpoints/step-000025", output_dir="again").status == 0
    assert {path.name for path in (tmp_path / "again").iterdir()} == {path.name for path in run.folder.glob("model/*")}
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("again").state_dict(), model.state_dict(), atol=0, rtol=0
    )
    assert "is not empty" in shardtune("export", checkpoint=run.folder, output_dir="again").err


REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path("ran").touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def keep_modules_here():
    from transformers import dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = str(Path("modules").absolute())


def test_code_that_comes_with_a_model_runs_only_when_trusted(tmp_path, shardtune):
    source = tiny.save_model(tmp_path / "source")
    (source / "own.py").write_text(REMOTE_CODE)
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (source / "config.json").write_text(json.dumps(config))
    flags = {"model": source, "data": tiny.write_jsonl("items.jsonl", tiny.chats(3)), "max_steps": 1}

    refused = shardtune("plan", **flags)
    assert (refused.status, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust_remote_code" in refused.err

    run = train(1, keep_modules_here, **flags, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    assert (run.folder / "model/own.py").exists()
    assert "--trust_remote_code" in shardtune("export", checkpoint=run.folder, output_dir="again").err
