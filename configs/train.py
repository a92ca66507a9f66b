"""The settings of a training run. Each is declared once, as flag, config key and help text."""

import json
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from shardtune.configs.base import BoolOrAuto, Settings, as_listed
from shardtune.configs.data import CacheSettings, DataSettings, RecordSettings, auto_as_switch
from shardtune.configs.dialogue import ABLATIONS, PROMPT_STYLES, PackingSettings, SampleSettings
from shardtune.configs.features import FeatureSettings, FeatureTrainingSettings
from shardtune.configs.model import LanguageModelSettings, LoraSettings, ModelSettings
from shardtune.configs.objective import DistillSettings, ObjectiveOptions, ObjectiveSettings
from shardtune.configs.optim import ScheduleSettings, Steps
from shardtune.configs.output import OutputSettings
from shardtune.configs.parallel import ParallelSettings
from shardtune.configs.pictures import PictureSettings
from shardtune.configs.push import PushToHubSettings
from shardtune.configs.remote import RemoteSettings
from shardtune.configs.scores import ReplyScoreSettings
from shardtune.configs.tokens import TokenSettings

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("zero*.json"))}

LENGTH = {"max_epochs", "max_steps"}
"""The settings that a named checkpoint may be extended by."""

Precision = Literal["auto", "bf16", "fp16", "fp32"]
Purpose = Literal["train", "plan", "preview", "eval", "reference"]
"""Why a run is resolved: for one of those commands, or for `eval` to score the model that training began with."""


_WORDS_OR_PATHS = {
    "model": ("mlp", "transformer"),
    "deepspeed": tuple(PRESETS),
    "resume": ("auto", "never"),
    "prompt_style": PROMPT_STYLES,
}
"""The settings that take either one of a few words or something else, such as a path."""


def with_words_as_listed(values: dict[str, Any]) -> dict[str, Any]:
    """A word counts in any letter case, unless a path is spelt so."""
    words = dict[str, Any]()
    for name in _WORDS_OR_PATHS.keys() & values.keys():
        word = as_listed(values[name], _WORDS_OR_PATHS[name])
        if word in _WORDS_OR_PATHS[name] and not Path(values[name]).exists():
            words[name] = word
    if "ablation_config" in values:
        own = values.get("ablation_configs", {})
        with suppress(TypeError, ValueError):  # the setting's own check says what is wrong with it
            names = {*ABLATIONS, *(json.loads(own) if isinstance(own, str) else own)}
            words["ablation_config"] = as_listed(values["ablation_config"], names)
    return values | words


class BatchSettings(Settings):
    """Batches"""

    total_batch_size: int = Field(
        64, ge=1, description="Samples (default 64), tokens (524,288) or rows (512) in a step, over all ranks."
    )
    batch_size: int = Field(
        4,
        ge=1,
        description="Rows in a micro-batch, or this x max_length tokens; auto for the most that fit.",
    )
    auto_batch_size: bool = Field(False, description="The same as --batch_size auto.")

    @model_validator(mode="before")
    @classmethod
    def _take_auto(cls, values: dict[str, Any]) -> dict[str, Any]:
        return auto_as_switch(values, "batch_size")


class AccumulationSettings(BatchSettings):
    """Gradient accumulation"""

    gradient_accumulation_steps: int | None = Field(
        None, ge=1, description="Sets the total to batch_size x this x ranks. Default: derived from the total."
    )
    count_packed_rows: bool = Field(
        False, description="With that, a step takes as many dialogue samples as fill its rows of max_length, as in TRL."
    )


class EngineSettings(Settings):
    """Engine"""

    deepspeed: str = Field("zero2", description="zero1, zero2, zero3, zero2_offload, zero3_offload, or a JSON file.")
    precision: Precision = Field("auto", description="auto is bf16 on a GPU that has it, else fp32.")
    tf32: BoolOrAuto = Field(
        None, description="Let a GPU's tensor cores compute fp32 with 10 bits. Default: auto, for convolutions only."
    )
    stall_timeout: float = Field(1800, gt=0, description="Seconds that a rank waits for another before the job ends.")


class TrainingEngineSettings(Settings):
    """Engine, in training"""

    deepspeed_scheduler: bool = Field(True, description="With false, that file's scheduler block is left out.")
    grad_accum_dtype: Literal["fp32", "bf16", "fp16"] = Field(
        "fp32", description="The type in which gradients are summed over micro-batches."
    )
    activation_checkpointing: bool = Field(False, description="Recompute activations, to save device memory.")
    compile: BoolOrAuto = Field(
        None, description="Use torch.compile for a language model. Default: auto, on GPUs only."
    )


class CheckpointSettings(Settings):
    """Checkpoints"""

    resume: str = Field(
        "auto", description="auto goes on from the newest checkpoint in --output_dir; never; or a checkpoint's path."
    )
    allow_code_changes: bool = Field(
        False, description="Resume even if the file of your own --objective, --optimizer, --augment or --model changed."
    )
    checkpoint_interval: Steps = Field(
        0, ge=0, description="Steps between checkpoints, or below 1 a share of the run; 0 to go by time alone."
    )
    checkpoint_each_epoch: bool = Field(False, description="Also save one at each epoch's end.")
    checkpoint_minutes: float = Field(30, ge=0, description="The longest time between checkpoints; 0 for no limit.")
    keep_checkpoints: int = Field(2, ge=1, description="How many of the newest checkpoints are kept.")
    save_checkpoints: bool = Field(True, description="With false, none is saved, not even at a signal or the end.")


class DialogueDataSettings(
    ReplyScoreSettings,
    PackingSettings,
    ObjectiveOptions,
    PictureSettings,
    SampleSettings,
    RecordSettings,
    CacheSettings,
    DataSettings,
):
    """What preparing dialogues takes."""


class TokenDataSettings(TokenSettings, DistillSettings, RecordSettings, CacheSettings, DataSettings):
    """What opening token shards or raw text takes."""


class FeatureDataSettings(FeatureTrainingSettings, FeatureSettings, ObjectiveSettings, CacheSettings, DataSettings):
    """What opening feature shards takes."""


_OF_TASK: dict[str, type[Settings]] = {
    "dialogue": DialogueDataSettings,
    "tokens": TokenDataSettings,
    "features": FeatureDataSettings,
}


class RunSettings(BatchSettings, TokenDataSettings, DialogueDataSettings, ModelSettings):
    """What `train` shares with the commands that look at a run. All of them take its names and the Trainer's."""

    @model_validator(mode="before")
    @classmethod
    def _take_words_in_any_case(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_words_as_listed(values)

    @abstractmethod
    def as_run(self) -> "TrainSettings":
        """The run that the command is about. What the command has no setting for is at its default."""


class TrainSettings(
    PushToHubSettings,
    OutputSettings,
    RemoteSettings,
    CheckpointSettings,
    ParallelSettings,
    TrainingEngineSettings,
    EngineSettings,
    ScheduleSettings,
    AccumulationSettings,
    FeatureDataSettings,
    RunSettings,
    LanguageModelSettings,
):
    """Everything that `train` takes. `trainers/resolve.py` makes a run's from those asked for."""

    _purpose: Purpose = "train"

    @classmethod
    def of_command(cls, settings: RunSettings, purpose: Purpose, **fixed: Any) -> Self:
        """With the values that they share with a command's `settings`. Those that were chosen stay so."""
        shared = {name: value for name, value in settings if name in cls.model_fields}
        chosen = {name: value for name, value in shared.items() if name in settings.model_fields_set}
        run = cls.parse(chosen | fixed, defaults=shared)
        run._purpose = purpose
        return run

    def as_run(self) -> Self:
        return self

    @property
    def purpose(self) -> Purpose:
        return self._purpose

    @property
    def trains(self) -> bool:
        """False for a run that only scores a model."""
        return self.purpose not in ("eval", "reference")

    def unused(self, task: str | None) -> set[str]:
        """The names of the settings that have no effect on a run of `task`."""
        names = {name for group in _OF_TASK.values() for name in group.model_fields}
        names -= _OF_TASK[str(task)].model_fields.keys()
        if task == "features":
            names |= {"from_scratch", "tokenizer", "special_tokens", "router_aux_loss_coef", "max_length", "compile"}
            names |= {"data_weights", "init_missing_weights", "router_aux_loss_norm", "eos_token", "load_in_4bit"}
        if not self.load_in_4bit:
            names |= {"bnb_4bit_quant_type", "bnb_4bit_use_double_quant"}
        names |= self.of_other_objectives | ({"extractor"} if self.tasks == ("dialogue",) else set())
        return names if self.use_lora else names | LoraSettings.__annotations__.keys() - {"use_lora"}

    @model_validator(mode="after")
    def _check_dtypes(self) -> Self:
        if self.precision != "auto" and self.grad_accum_dtype not in ("fp32", self.precision):
            raise ValueError(
                f"--grad_accum_dtype {self.grad_accum_dtype} does not go with --precision {self.precision}: "
                "sum gradients in fp32 or in the model's own type."
            )
        return self

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if self.task not in (None, *self.tasks):
            flag = "--distill_on_policy" if self.has_live_teacher else f"--objective {self.objective}"
            raise ValueError(f"{flag} is for --task {' or '.join(self.tasks)}, not {self.task}.")
        return self

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.use_lora and (self.from_scratch or self.task == "features"):
            raise ValueError("--use_lora adapts a pretrained language model, so not --from_scratch, nor features.")
        return self
