"""The settings of `eval`."""

from typing import Self

from pydantic import AliasChoices, Field, model_validator

from shardtune.configs.train import TrainSettings


class EvalSettings(TrainSettings):
    """Eval"""

    reference_model: str | None = Field(
        None, description="Under dpo, the model that training began with. Default: that of the model's run."
    )
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        """A run's config.json may be given with other data."""
        return self


class ReferenceSettings(EvalSettings):
    """Those for scoring the model that a run began with, which gets the special tokens that the run added."""
