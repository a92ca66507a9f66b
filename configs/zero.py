"""From a preset or a user's DeepSpeed file to the config that the engine is given.

A file may state what flags state too: batch sizes, precision, the optimiser, the schedule. Such a value counts as
that flag, so the settings stay the one source of truth, and the engine's config is written from them.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.files import read_config
from shardtune.configs.train import TrainSettings

log = logging.getLogger(__name__)

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("zero*.json"))}

_FLAG_OF_KEY = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "data_types.grad_accum_dtype": "grad_accum_dtype",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_REPLACED_BY_SETTINGS = ("optimizer", "scheduler", "train_batch_size", "checkpoint")


def read_zero_config(name: str) -> dict[str, Any]:
    """The preset or file `name`, with each "auto" replaced by the preset's value or left to the settings."""
    path = _locate(name)
    config = read_config(path)
    zero, stage = config.get("zero_optimization") or {}, _lookup(config, "zero_optimization.stage") or 1
    if not isinstance(zero, dict):
        raise UserError(f'{path}: zero_optimization must be an object, such as {{"stage": 2}}.')
    if stage not in (1, 2, 3):
        raise UserError(f"{path}: zero_optimization.stage is {stage}; it must be 0, 1, 2 or 3.")
    config["zero_optimization"] = zero | {"stage": stage}
    if "nvme" in (_lookup(config, f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param")):
        raise UserError(f'{path}: offloading to NVMe is not supported, as it could not be resumed. Write "cpu".')
    return _resolve_auto(config, read_config(PRESETS[f"zero{int(stage)}"]))


def stated_settings(name: str, example_size: int, trains: bool) -> dict[str, tuple[str, Any]]:
    """A key of the preset or file `name` -> the setting that it stands for, and its value.

    The file counts batches in examples, each of which is `example_size` of what --total_batch_size counts.
    """
    config = read_zero_config(name)
    stated = {kind: ("precision", kind) for kind in ("bf16", "fp16") if _lookup(config, f"{kind}.enabled")}
    if not trains:
        return stated
    if not _lookup(read_config(_locate(name)), "zero_optimization.stage"):
        log.info("%s asks for no ZeRO stage, and runs as ZeRO-1: the same update and traffic, in less memory.", name)
    stated |= {key: (flag, _lookup(config, key)) for key, flag in _FLAG_OF_KEY.items()}
    for index, beta in enumerate(_lookup(config, "optimizer.params.betas") or ()):
        stated[f"optimizer.params.betas[{index}]"] = (f"adam_beta{index + 1}", beta)
    if (optimizer := _lookup(config, "optimizer.type")) and str(optimizer).lower() not in ("adam", "adamw"):
        raise UserError(f"{name}: optimizer.type is {optimizer}, but shardtune trains with AdamW. Remove it.")
    if scheduler := _lookup(config, "scheduler.type"):
        if scheduler not in _SCHEDULES:
            raise UserError(f"{name}: scheduler.type is {scheduler}; it must be one of {', '.join(_SCHEDULES)}.")
        stated["scheduler.type"] = ("lr_schedule", _SCHEDULES[scheduler])
    if examples := config.get("train_batch_size"):
        stated["train_batch_size"] = ("total_batch_size", examples * example_size)
    return {key: (flag, value) for key, (flag, value) in stated.items() if value is not None}


def turns_off(name: str, precision: str) -> bool:
    return _lookup(read_zero_config(name), f"{precision}.enabled") is False


def engine_config(settings: TrainSettings, accumulation_steps: int, world_size: int = 1) -> dict[str, Any]:
    """The config for `deepspeed.initialize`. The settings' precision must have been resolved."""
    config = read_zero_config(settings.deepspeed)
    zero = config["zero_optimization"]
    if zero["stage"] < 3 and world_size > 1:  # each gradient goes to its owner, and not to every rank: half the bytes
        zero.setdefault("use_multi_rank_bucket_allreduce", False)
    if zero["stage"] == 1:  # it reduces when the loop ends the step, with no backward pass left to overlap
        zero["overlap_comm"] = False
    return {key: value for key, value in config.items() if key not in _REPLACED_BY_SETTINGS} | {
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": accumulation_steps,
        # Packing and short last steps vary the count of micro-batches, so the loop says when a step ends.
        "managed_gradient_accumulation": False,
        "gradient_clipping": settings.max_grad_norm,
        "bf16": config.get("bf16", {}) | {"enabled": settings.precision == "bf16"},
        "fp16": config.get("fp16", {}) | {"enabled": settings.precision == "fp16"},
        "data_types": config.get("data_types", {}) | {"grad_accum_dtype": settings.grad_accum_dtype},
        # Offloading would otherwise insist on an optimiser that has to be compiled.
        "zero_force_ds_cpu_optimizer": False,
    }


def _locate(name: str) -> Path:
    path = PRESETS.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(
            f"--deepspeed {name} is neither a file nor a preset ({', '.join(PRESETS)}).{suggestion(name, PRESETS)}"
        )
    return path


def _lookup(config: Mapping[str, Any], dotted_key: str) -> Any:
    value: Any = config
    for key in dotted_key.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _resolve_auto(config: Mapping[str, Any], preset: Mapping[str, Any]) -> dict[str, Any]:
    resolved = dict[str, Any]()
    for key, value in config.items():
        if isinstance(value, dict):
            resolved[key] = _resolve_auto(value, preset.get(key, {}))
        elif value not in ("auto", None):
            resolved[key] = int(value) if isinstance(value, float) and value.is_integer() else value
        elif key in preset:
            resolved[key] = preset[key]
    return resolved
