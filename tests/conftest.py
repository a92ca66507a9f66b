import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
gc.set_threshold(50_000)  # imports and traces make many objects that stay

from tests.support import pictures, tiny  # noqa: E402

os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB__DISABLE_MACHINE_INFO="true", WANDB__STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9")
os.environ.update(OMP_NUM_THREADS="1")  # tiny models gain nothing from threads, and ranks would fight over the cores
os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1", TORCH_CPP_LOG_LEVEL="ERROR")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))  # downloads outlast a test
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # gloo's thread would preempt a lock's holder, and spin

from shardtune.trainers.lm import lora  # noqa: E402

lora.bitsandbytes()  # before a test imports peft, whose import of it would look for a kernel on the hub

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """No test writes to the checkout or to the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))  # for ranks in other processes


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("qwen3") is the folder of a tiny random model with its tokenizer."""
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def picture_models(tmp_path_factory):
    """picture_models("gemma4") is the folder of a tiny random model with its processor."""
    return pictures.Models(tmp_path_factory.mktemp("picture-models"))


@pytest.fixture
def shardtune(capsys):
    """Runs a command in this process: shardtune("plan", model=..., json=True)."""
    return lambda command, **flags: tiny.run_here(capsys, command, flags)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that was imported
