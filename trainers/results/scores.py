"""scores.json: the scores that `generate` gave a run's model, kept in its folder for `compare`."""

import logging
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, JsonValue, field_validator, model_validator

from shardtune.configs.commands import GenerateSettings
from shardtune.configs.errors import UserError
from shardtune.configs.model import FourBitSettings
from shardtune.configs.scores import RewardSettings
from shardtune.data.storage.versioned import NewerFormat, Versioned
from shardtune.trainers.checkpoints.migrations import is_same_model
from shardtune.trainers.results.inputs import SCORES

log = logging.getLogger(__name__)

# Any other setting is taken to change a score, so that a new one is shown before anyone has thought about it.
_WITHOUT_BEARING = {
    *("model", "revision", "data"),  # a score is filed under them
    *("output", "overwrite", "prompts_only", "as_json", "verbose", "cache_dir", "trust_remote_code", "batch_size"),
    *("use_wandb", "wandb_project", "wandb_run_name"),
    *("image_dir", "max_image_pixels"),  # the pictures count as data
    "ablation_configs",  # the one that is chosen counts
}
BEARING = [name for name in GenerateSettings.model_fields if name not in _WITHOUT_BEARING]


class FileScores(BaseModel):
    data: str
    """The test file's name."""
    weights: str
    """The digest of the model that answered."""
    settings: dict[str, JsonValue]
    """Those that bear on a score."""
    scores: dict[str, float]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """It kept four settings, as in "top_p 0.9, top_k 50"."""
        if not (isinstance(stored, dict) and "drawing" in stored):
            return stored
        pairs = (pair.split() for pair in str(stored["drawing"]).split(","))
        return {"settings": {name: int(text) if text.isdigit() else float(text) for name, text in pairs}} | stored

    @field_validator("settings")
    @classmethod
    def _with_later_settings(cls, settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Their defaults do what was done before them."""
        later = ("extractor", "processor_kwargs", *RewardSettings.__annotations__, *FourBitSettings.__annotations__)
        fields = GenerateSettings.model_fields
        return {name: fields[name].get_default(call_default_factory=True) for name in later} | settings


class RunScores(Versioned):
    format_version: int = 2
    by_data: dict[str, FileScores]
    """The latest scores on each test file, by a digest of its content."""

    @classmethod
    def of_run(cls, folder: Path, overwrite: bool = False) -> Self:
        """With `overwrite`, a file that is damaged or someone else's counts as empty."""
        try:
            return cls.read(folder / SCORES) if (folder / SCORES).exists() else cls(by_data={})
        except NewerFormat:
            raise
        except UserError as error:
            if overwrite:
                return cls(by_data={})
            raise UserError(
                f"{folder / SCORES} is damaged, or is not shardtune's, and the scores would replace it. Move it away, "
                "or add --overwrite."
            ) from error


def current_scores(run_folder: Path) -> dict[str, FileScores]:
    """Those of the model that the run has now."""
    kept, model = RunScores.of_run(run_folder, overwrite=True).by_data, run_folder / "model"
    if not kept and (run_folder / SCORES).exists():
        log.warning("%s is damaged, or is not shardtune's, so it is not shown.", run_folder / SCORES)
    stale = [key for key, each in kept.items() if model.is_dir() and not is_same_model(each.weights, model)]
    for key in stale:
        log.warning("The scores of %s on %s are of an earlier model. Run `generate` again.", run_folder, kept[key].data)
    return {key: each for key, each in kept.items() if key not in stale}
