"""The settings of the commands besides `train`. Those that make shards, and `predict`, are beside their data's."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from shardtune.configs.base import FullPath, Paths, Settings, Words
from shardtune.configs.data import CacheSettings, RecordSettings
from shardtune.configs.dialogue import Extractor, PromptSettings
from shardtune.configs.features import FeatureSettings
from shardtune.configs.hub import RevisionSettings
from shardtune.configs.model import FourBitSettings, LanguageModelSettings
from shardtune.configs.optim import ScheduleSettings
from shardtune.configs.output import WandbProject
from shardtune.configs.parallel import ParallelSettings
from shardtune.configs.pictures import PictureSettings
from shardtune.configs.scores import RewardSettings
from shardtune.configs.train import (
    AccumulationSettings,
    EngineSettings,
    FeatureDataSettings,
    RunSettings,
    TrainingEngineSettings,
    TrainSettings,
    with_words_as_listed,
)


class _RunViewSettings(RunSettings):
    """Those of a command that may be given a run's config.json, or its command line."""

    @classmethod
    def spellings(cls) -> dict[str, str]:
        return TrainSettings.spellings() | super().spellings()

    @model_validator(mode="before")
    @classmethod
    def _leave_out_the_rest(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A setting of `train` that the command has no use for is still checked."""
        if rest := {name: value for name, value in values.items() if name not in cls.model_fields}:
            TrainSettings.parse(rest)
        return {name: value for name, value in values.items() if name not in rest}


class PlanSettings(
    ParallelSettings,
    TrainingEngineSettings,
    EngineSettings,
    ScheduleSettings,
    AccumulationSettings,
    FeatureDataSettings,
    _RunViewSettings,
    LanguageModelSettings,
):
    """Plan"""

    world_size: int = Field(1, ge=1, description="The number of ranks to plan for.")
    gpu: str | None = Field(None, description="H100, H200, A100, ... or cpu. Default: the GPU here, else H100.")
    output_dir: FullPath | None = Field(None, description="The run's folder, to check that it is apart from the data.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")

    def as_run(self) -> TrainSettings:
        return TrainSettings.of_command(self, "plan")


class PreviewSettings(_RunViewSettings):
    """Preview"""

    limit: int = Field(5, ge=0, description="The number of samples to show; 0 for all.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print a line of JSON per sample.")

    def as_run(self) -> TrainSettings:
        return TrainSettings.of_command(self, "preview")


class EvalSettings(ParallelSettings, EngineSettings, FeatureSettings, _RunViewSettings):
    """Eval"""

    reference_model: str | None = Field(
        None,
        description="For an objective with a reference, the model that training began with. "
        "Default: that of the model's run.",
    )
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")

    def as_run(self, purpose: Literal["eval", "reference"] = "eval") -> TrainSettings:
        """Each entry of --data is scored once, whatever its share in training was."""
        weights = [1] * len(self.data) if self.data_weights else []
        return TrainSettings.of_command(self, purpose, compile=False, max_steps=1, data_weights=weights)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        """A run's config.json may be given with other data."""
        return self


class ReferenceSettings(EvalSettings):
    """Those for scoring the model that a run began with, which gets the special tokens that the run added."""

    def as_run(self, purpose: Literal["eval", "reference"] = "reference") -> TrainSettings:
        return super().as_run(purpose)


class _InputSettings(FourBitSettings, RevisionSettings):
    """Model and files"""

    model: str = Field(description="A model or an adapter: its folder, its run's, a checkpoint, or a hub name.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    data: Paths = Field(min_length=1, description="The dialogues to answer.")
    extractor: Extractor = Field(
        "continuation",
        description="Which replies are made: an item's last (continuation), all (expanded), or train's (auto).",
    )
    history_data: Paths = Field(
        [], description="Dialogues with the persons' earlier answers, such as the training file."
    )
    output: FullPath = Field(description="The file to write; for several files of --data, a folder.")
    overwrite: bool = Field(
        False, description="Replace an --output, or a run's scores.json, that shardtune did not write."
    )
    max_length: int = Field(2048, ge=2, description="Longer prompts are cut. Default: the length that was trained.")
    prompts_only: bool = Field(False, description="Write the prompts as text and ids, and load no weights.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")
    use_wandb: bool = Field(True, description="Log the scores to wandb.")
    wandb_project: WandbProject | None = Field(None, description="Default: that of the model's run.")
    wandb_run_name: str | None = Field(None, description="Default: the names of the run and the data.")


class SamplingSettings(Settings):
    """Sampling"""

    num_samples: int = Field(1, ge=1, le=10_000, description="Replies for each item.")
    temperature: float = Field(1.0, ge=0, description="How freely tokens are sampled; 0 takes the likeliest.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that have this probability.")
    top_k: int = Field(0, ge=0, description="Sample from so many of the likeliest tokens; 0 for all.")
    max_new_tokens: int = Field(256, ge=1, le=2**20, description="The longest reply.")
    seed: int = Field(42, ge=0, lt=2**32, description="Decides the sampling.")
    batch_size: int | None = Field(
        None, ge=1, description="The most replies that a rank makes at once, if they fit. Default: 256, on CPU 64."
    )


class GenerateSettings(
    RewardSettings, CacheSettings, RecordSettings, PictureSettings, PromptSettings, SamplingSettings, _InputSettings
):
    """Everything that `generate` takes. The defaults of the prompts are the model's own."""

    @model_validator(mode="before")
    @classmethod
    def _take_words_in_any_case(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_words_as_listed(values)


class CompareSettings(Settings):
    """Compare"""

    runs: Paths = Field(min_length=1, description="The runs' folders; also the first words after `compare`.")
    output: FullPath = Field("compare.html", validate_default=True, description="The page to write.")
    overwrite: bool = Field(False, description="Replace an --output that shardtune did not write.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")


class ExportSettings(CacheSettings, FourBitSettings, RevisionSettings):
    """Export"""

    checkpoint: FullPath | None = Field(
        None, description="A checkpoint, a run's folder for its newest, or an adapter's folder to merge."
    )
    output_dir: FullPath = Field(description="The model folder to make.")
    merge_lora: bool | None = Field(None, description="Merge a LoRA adapter into its base. Default: as the run said.")
    model: str | None = Field(
        None,
        description="Where an adapter's base is now; or alone, an adapter to merge or a model to dequantise.",
    )
    allow_other_base: bool = Field(False, description="Put an adapter on a base that it was not trained on.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")


class ChatSettings(CacheSettings, FourBitSettings, RevisionSettings):
    """Chat"""

    model: str = Field(description="A model or an adapter: its folder, its run's folder, a checkpoint, or a hub name.")
    person: str | None = Field(None, description="Whom the model is to be, by name, id or number. Default: the first.")
    system: str | None = Field(None, description="System text, in place of the task that was trained with.")
    max_new_tokens: int = Field(256, ge=1, description="The longest reply.")
    temperature: float = Field(0.7, ge=0, description="How freely tokens are sampled; 0 takes the likeliest.")
    seed: int | None = Field(None, ge=0, lt=2**32, description="Makes the sampling repeatable.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")


class CheckSettings(Settings):
    """Check"""

    only: Words = Field([], description="The checks to make, by name. Default: all that the device has.")
    output_dir: FullPath = Field(
        default_factory=Path.cwd, description="Where a checkpoint is tried, and then removed. Default: this folder."
    )
    stall_timeout: float = Field(
        180, gt=0, description="Seconds after which a check counts as hung; a collective gets a third of them."
    )
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")

    @field_validator("only")
    @classmethod
    def _in_lower_case(cls, names: list[str]) -> list[str]:
        return [name.lower() for name in names]
