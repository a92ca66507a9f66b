"""The settings of `plan` and `preview`, which show a run without training it."""

from pydantic import AliasChoices, Field

from shardtune.configs.train import TrainSettings


class PlanSettings(TrainSettings):
    """Plan"""

    world_size: int = Field(1, ge=1, description="The number of ranks to plan for.")
    gpu: str | None = Field(None, description="H100, H200, A100, ... or cpu. Default: the GPU here, else H100.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print one JSON object.")


class PreviewSettings(TrainSettings):
    """Preview"""

    limit: int = Field(5, ge=0, description="The number of samples to show; 0 for all.")
    as_json: bool = Field(False, validation_alias=AliasChoices("json"), description="Print a line of JSON per sample.")
