"""The settings of `check`."""

from pathlib import Path

from pydantic import AliasChoices, Field, field_validator

from shardtune.configs.base import FullPath, Settings, Words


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
