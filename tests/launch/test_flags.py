import json
from pathlib import Path

import pytest

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.launch.flags import parse_flags
from tests.support.tiny import ROOT


def parsed(line):
    return parse_flags(TrainSettings, "train", "", line.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.json", '{"learning_rate": 3e-4, "block_size": 64, "seed": 1}'),
        ("run.yaml", "learning-rate: 3e-4\nsequence_length: 64\nseed: 1"),
        ("run.toml", "learning_rate = 3e-4\nmax_length = 64\nseed = 1"),
    ],
)
def test_flags_win_over_a_file_of_any_kind(name, text):
    Path(name).write_text(text)
    settings = parsed(f"--config {name} --seed=2 --share-prefixes false --use_lora")
    assert settings.given() == {
        "learning_rate": 3e-4,
        "max_length": 64,
        "seed": 2,
        "share_prefixes": False,
        "use_lora": True,
    }


def test_an_unknown_key_suggests_the_nearest():
    Path("run.yaml").write_text("max_epoch: 2")
    with pytest.raises(UserError, match=r"run\.yaml: unknown setting max_epoch\. Did you mean max_epochs"):
        parsed("--config run.yaml")


def test_a_file_in_sections_prefers_a_model_folder_that_is_there_and_finds_data_beside_itself(tmp_path):
    (tmp_path / "job/weights").mkdir(parents=True)
    (tmp_path / "job/weights/config.json").touch()
    (tmp_path / "job/train.json").touch()
    lora = {"r": 4, "lora_alpha": 8, "dropout": 0.05, "seed": 1, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
    model = {"path": "weights", "hf_model_name": "some/name", "use_lora": True, "lora_config": lora}
    config = {"model": model, "data": {"train_path": "train.json"}, "training": {"save_total_limit": 3}}
    Path("job/config.json").write_text(json.dumps(config))
    assert parsed("--config job/config.json").given() == {
        "model": str(tmp_path / "job/weights"),
        "data": [tmp_path / "job/train.json"],
        "keep_checkpoints": 3,
        **{"use_lora": True, "lora_rank": 4, "lora_alpha": 8, "lora_dropout": 0.05, "lora_target_modules": ["q_proj"]},
    }


@pytest.mark.parametrize("path", sorted((ROOT / "configs/examples").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_a_valid_config(path):
    assert parse_flags(TrainSettings, "train", "", ["--config", str(path)]).model


def test_a_table_of_dialogues_is_not_taken_for_plain_text(shardtune, models):
    Path("pairs.txt").write_text("prompt,completion\nHello,yes\n")
    Path("renamed.jsonl").write_text('{"text": "Hello", "reply": "yes"}\n')
    Path("story.txt").write_text("Hello, the tide is high.\n" * 50)
    flags = {"pairs.txt": {}, "renamed.jsonl": {"columns": ["prompt=text", "completion=reply"]}, "story.txt": {}}
    plans = [shardtune("plan", model=models(), data=name, json=True, **more).json() for name, more in flags.items()]
    assert [plan["task"] for plan in plans] == ["dialogue", "dialogue", "tokens"]


def test_choices_are_taken_in_any_letter_case():
    line = (
        "--deepspeed ZeRO3_Offload --precision BF16 --task Dialogue --extractor EXPANDED --prompt_style Simple --model "
        "MLP --ablation_config Context_Only --resume Never --batch_size AUTO --compile Auto --packing FALSE"
    )
    assert parsed(line) == parsed(line.lower())
    assert parsed('--ablation_configs {"Bare":{}} --ablation_config BARE').ablation_config == "Bare"
    Path("Never").mkdir()
    assert parsed("--resume Never").resume == "Never"


@pytest.mark.parametrize(
    "key", ["seed", "model", "data", "deepspeed", "ablation_config", "optim", "dataset_name", None]
)
@pytest.mark.parametrize("value", ["x " * 200_000, [[1]] * 5_000], ids=["text", "list"])
def test_an_error_does_not_echo_a_huge_value(key, value):
    Path("run.json").write_text(json.dumps({key or str(value): value, "dropout": 2}))
    with pytest.raises(UserError) as refusal:
        parsed("--config run.json")
    assert len(str(refusal.value)) < 3_000


def test_a_file_of_settings_has_a_limit_on_its_size():
    Path("run.json").write_text(" " * 3_000_000)
    with pytest.raises(UserError, match=r"over 2\.0 MiB"):
        parsed("--config run.json")
