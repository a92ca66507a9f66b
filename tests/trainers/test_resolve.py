import pytest

from tests.support.jobs import Job, train
from tests.support.tasks import flags_of


@pytest.mark.parametrize(
    ("task", "flags", "warning"),
    [
        ("dialogue", {"hidden_size": 7, "shuffle": False}, "--task dialogue: --hidden_size, --shuffle."),
        ("tokens", {"max_history": 3, "lora_rank": 4}, "--task tokens without --use_lora: --lora_rank, --max_history."),
        ("features", {"max_length": 9}, "--task features: --max_length."),
    ],
)
def test_a_flag_of_another_task_is_named_unless_it_is_at_its_default(shardtune, models, task, flags, warning):
    assert f"no effect on {warning}" in shardtune("plan", **flags_of(task, models) | flags).err
    defaults = {"hidden_size": 256, "max_history": 10, "ablation_configs": "{}", "lora_rank": 16}
    assert "no effect" not in shardtune("plan", **flags_of(task, models) | defaults).err


@pytest.mark.multiprocess
def test_a_flag_of_another_task_may_change_when_a_run_goes_on(models):
    flags = flags_of("features", models) | {"max_steps": 1, "output_dir": "run"}
    train(**flags)
    assert "--num_layers was 2" in Job(**flags, num_layers=3).finish().output
    assert len(train(**flags | {"max_steps": 2}, resume="run", max_history=3).column("train/loss")) == 2


def test_with_no_data_to_tell_the_task_by_its_learning_rate_is_not_judged(shardtune, models):
    assert shardtune("plan", model=models("gpt2"), from_scratch=True, min_lr=6e-5).status == 0
