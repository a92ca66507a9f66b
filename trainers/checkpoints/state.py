"""What a run must remember besides tensors, and what may change when it is resumed."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from shardtune.configs.errors import UserError
from shardtune.configs.hub import at_revision
from shardtune.configs.plugins import names_code, plugin_digest
from shardtune.configs.push import PushToHubSettings
from shardtune.configs.scores import TOTAL
from shardtune.configs.train import TrainSettings
from shardtune.data.storage.cache import model_digest
from shardtune.data.storage.versioned import OWN_CHECKSUM, Manifest, NewerFormat
from shardtune.trainers.checkpoints.migrations import is_sampled_digest_of, migrate_state
from shardtune.trainers.lm.adapter_folder import base_of
from shardtune.trainers.model_card.provenance import Provenance

STATE = "state.json"

_IN_FINGERPRINT = {
    *("data", "val_data", "tokenizer", "chat_template", "reader", "tools"),  # only places: what lies there counts
    *("subset", "split", "val_subset", "val_split", "data_revision", "split_by_folder"),
    *("missing_values", "token_dtype", "exact_labels", "image_dir"),
}
_OF_SCORED_REPLIES = {"max_new_tokens", "eval_prompts", "eval_num_samples", "eval_temperature"}
# Any other setting is taken to change the update, so that a new one is safe before anyone has thought about it.
_FREE_TO_CHANGE = {
    *("batch_size", "auto_batch_size", "gradient_accumulation_steps", "deepspeed", "activation_checkpointing"),
    *("packing", "share_prefixes", "compile", "tf32", "load_mode", "cache_dir", "trust_remote_code", "stall_timeout"),
    *("verbose", "report", "format_version", "init_missing_weights", "deepspeed_scheduler"),
    *("resume", "save_checkpoints", "checkpoint_interval", "checkpoint_minutes", "keep_checkpoints"),
    *("checkpoint_url", "upload_timeout", "store_timeout"),
    *("checkpoint_each_epoch", "use_wandb", "eval_generation_tokens", "export_profiles", "allow_code_changes"),
    *("eval_interval", "eval_generations", "early_stopping_patience", "early_stopping_threshold"),
    *("output_dir", "merge_lora", "wandb_project", "wandb_run_name", "wandb_samples"),
    *("use_tensorboard", "callbacks", "eval_generation_batch_size"),
    *("best_metric", "greater_is_better", "reward_funcs", "reward_weights", *_OF_SCORED_REPLIES),  # but see `_judging`
    *("sequence_parallel", "expert_parallel", "vision_cache", "max_image_pixels"),
    *PushToHubSettings.model_fields,
    *("revision", "hub_commits"),  # the model's digest covers them
}
_TRAINING_CODE = ("objective", "optimizer", "augment", "model")
"""The settings that may name code which decides the update. That of --reader is in the fingerprint."""


@dataclass
class TrainState:
    """How far a run has come. It follows from metrics that are the same on all ranks, so all ranks decide alike."""

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_loss: float = math.inf
    """--best_metric at that step, with the sign under which less is better."""
    best_scores: dict[str, float] = field(default_factory=dict)
    """All the val/ metrics of that step."""
    loss_to_beat: float = math.inf
    """As `best_loss`, at the last improvement that was over the threshold."""
    stale_evaluations: int = 0
    unrecorded: dict[str, float] = field(default_factory=dict)
    """The last step's metrics, until its evaluation is done."""
    stopped_by: str | None = None
    """The name of the callback that has asked for a stop."""
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What is saved of each of the user's callbacks, by its name. Only the main rank keeps it up to date."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What the source has left for the next step."""

    def count_step(self, applied: bool) -> None:
        self.step += 1
        self.skipped_steps += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1

    def count_evaluation(self, loss: float, threshold: float, scores: dict[str, float] | None = None) -> None:
        if self.step and loss < self.best_loss:  # the untrained model is never a run's result
            self.best_step, self.best_loss, self.best_scores = self.step, loss, dict(scores or {})
        if loss < self.loss_to_beat - threshold:
            self.loss_to_beat, self.stale_evaluations = loss, 0
        else:
            self.stale_evaluations += 1

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale_evaluations >= patience


class RunState(Manifest):
    """state.json. The step count stands for the position in the data and in the schedule, which are functions of it."""

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Any]
    fingerprint: str
    data_versions: dict[str, int] = {}
    """The versions of the code that made examples of the files. One that is not listed is 1."""
    model_digest: str = ""
    """A digest of a model's folder, or its commit on the hub."""
    model_checkpoint: str = ""
    """The checkpoint that --model named, if it did. The settings have its model in the cache, which may be pruned."""
    teacher_digest: str = ""
    code_digests: dict[str, str] = {}
    """For each setting that names the user's code, a digest of its file."""
    origin: str = ""
    """What the latest --resume PATH asked for, so that the same command, given again, is known as such."""
    wandb_id: str
    first_wandb_id: str = ""
    """That of the folder where the run began, if a --resume PATH has taken it to another."""
    total_steps: int
    progress: TrainState
    files: dict[str, int] = {}
    """The size of each of a checkpoint's other files, or of a finished run's weights and logs."""
    checksums: dict[str, str] = {}
    """Of the same files. Version 0.1 kept none."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return migrate_state(stored)

    @classmethod
    def parse(cls, stored: dict[str, Any], path: Path) -> Self:
        state = super().parse(stored, path)
        if "checksums" in stored and OWN_CHECKSUM not in stored:
            raise UserError(f"{path} has lost its checksum.")
        return state

    @property
    def run_id(self) -> str:
        return self.first_wandb_id or self.wandb_id

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """None if the folder's state is missing or broken."""
        try:
            return cls.read(folder / STATE)
        except NewerFormat:
            raise
        except UserError:
            return None

    def train_settings(self) -> TrainSettings:
        return TrainSettings.parse(self.settings)

    def provenance(self, model: Path, planned: dict[str, Any] | None = None) -> Provenance:
        """For the card of the run's `model`. It states the settings that decide the update."""
        idle = _FREE_TO_CHANGE.difference(_rewarding(settings := self.train_settings()))
        return Provenance.of_run(settings, idle, self.total_steps, model, planned or {})

    def began_with(self, settings: TrainSettings) -> bool:
        """Whether --model holds what it did when the run began, as far as the run knows."""
        digest = self.model_digest
        return not digest or is_sampled_digest_of(digest, Path(settings.model)) or digest == starting_digest(settings)

    def changed_code(self, now: "RunState") -> list[str]:
        """The settings whose files were edited between this run and `now`."""
        return [name for name, digest in self.code_digests.items() if now.code_digests.get(name, digest) != digest]

    def differences(self, now: "RunState", is_same_data: bool) -> dict[str, str]:
        """What would make `now` another run than this: a setting's name, or "data" -> a line for people."""
        old, new = self.train_settings(), now.train_settings()
        before, after = old.model_dump(mode="json"), new.model_dump(mode="json")
        if knows_models := bool(self.model_digest and now.model_digest):  # another machine may keep it elsewhere
            del after["model"]
        if self.teacher_digest and now.teacher_digest:
            del after["teacher"]
        for name in self.code_digests.keys() & now.code_digests.keys():
            if before[name].rpartition(":")[2] == after[name].rpartition(":")[2]:  # its file may have moved
                del after[name]
        changed = {
            name: f"--{name} was {_shown(before[name])}, and is now {_shown(value)}"
            for name, value in after.items()
            if value != before[name] and name not in _FREE_TO_CHANGE | new.unused(new.task)
        }
        lines = {name: line for name, line in changed.items() if name not in _IN_FINGERPRINT}
        then, judging = _judging(old), _judging(new)
        for name in (name for name in judging if then.get(name, judging[name]) != judging[name]):
            lines[name] = f"--{name}, which chooses the best model, was {then[name]}, and is now {judging[name]}"
        then, rewarding = _rewarding(old), _rewarding(new)
        for name in (name for name in then.keys() & rewarding.keys() if then[name] != rewarding[name]):
            lines[name] = f"--{name} was {then[name]}, and is now {rewarding[name]}"
        if knows_models and self.model_digest != now.model_digest and not self.began_with(new):
            lines["model"] = f"--model holds other weights, or another config or base, than {before['model']} did"
            if not Path(old.model).is_absolute():
                lines["model"] += f" at --revision {self.model_digest}"
        if "teacher" not in after and self.teacher_digest != now.teacher_digest:
            lines["teacher"] = f"--teacher holds other weights, or another config, than {before['teacher']} did"
        if not is_same_data:
            lines |= {name: line for name, line in changed.items() if name in _IN_FINGERPRINT - {"data"}}
            lines["data"] = (
                f"the data, as prepared, had the fingerprint {self.fingerprint}, and now has {now.fingerprint} "
                f"(it came from {' '.join(before['data'])})"
            )
        return lines


def starting_digest(settings: TrainSettings) -> str:
    """Of a model's folder, with its base's if it is an adapter. Of a hub name, the commit."""
    if not Path(settings.model).is_dir() or not Path(settings.model).is_absolute():
        return settings.hub_commits.get(at_revision(settings.model, settings.revision), "")
    folders = filter(Path.is_dir, map(Path, filter(None, (settings.model, base_of(settings.model)))))
    return "+".join(model_digest(folder, settings.cache_dir) for folder in folders)


def code_digests(settings: TrainSettings) -> dict[str, str]:
    named = settings.model_dump(include={*_TRAINING_CODE} - settings.unused(settings.task))
    return {name: plugin_digest(code, f"--{name}") for name, code in named.items() if code and names_code(code)}


def _judging(settings: TrainSettings) -> dict[str, Any]:
    """What makes one step better than another. With other values, the best so far could not be compared."""
    judging: dict[str, Any] = {"best_metric": settings.judged_by, "greater_is_better": settings.best_is_highest}
    if settings.is_judged_by_replies:
        judging |= settings.model_dump(include=_OF_SCORED_REPLIES)
    if settings.judged_by == f"val/{TOTAL}" and settings.sums_rewards:
        judging |= _total_reward(settings)
    return judging


def _rewarding(settings: TrainSettings) -> dict[str, Any]:
    """What drawn replies train on, and other runs only score by. A function's file may change, to be fixed."""
    drawn = {"max_new_tokens": settings.max_new_tokens} if settings.draws_replies else {}
    return drawn | (_total_reward(settings) if settings.objective == "grpo" else {})


def _total_reward(settings: TrainSettings) -> dict[str, Any]:
    weights = settings.reward_weights or [1.0] * len(settings.reward_funcs)
    return {"reward_funcs": settings.reward_names, "reward_weights": weights}


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)
