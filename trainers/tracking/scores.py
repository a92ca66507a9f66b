"""Where the scores of generated replies go: to the folder of the model's run, for `compare`, and to wandb."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardtune.configs.errors import RunError
from shardtune.configs.generate import GenerateSettings
from shardtune.configs.train import ModelSettings
from shardtune.data.storage.cache import content_digest
from shardtune.data.storage.checksums import Checksum
from shardtune.data.storage.versioned import Versioned
from shardtune.trainers.checkpoints.state import RunState, model_digest

log = logging.getLogger(__name__)

SCORES = "scores.json"

_DRAWING = ("temperature", "top_p", "top_k", "max_new_tokens")


class FileScores(BaseModel):
    data: str
    """The test file's name."""
    weights: str
    """The digest of the model that answered."""
    drawing: str
    scores: dict[str, float]


class RunScores(Versioned):
    mend = "Remove it, and run `generate` again."

    by_data: dict[str, FileScores] = {}
    """The latest scores on each test file, by a digest of its content."""

    @classmethod
    def of_run(cls, folder: Path) -> "RunScores":
        return cls.read(folder / SCORES) if (folder / SCORES).is_file() else cls()


def current_scores(run_folder: Path) -> dict[str, FileScores]:
    """Those of the model that the run has now."""
    kept = RunScores.of_run(run_folder).by_data
    weights = _weights_of(run_folder) if kept and (run_folder / "model").is_dir() else None
    for stale in (each for each in kept.values() if weights not in (None, each.weights)):
        log.warning("The scores of %s on %s are of an earlier model. Run `generate` again.", run_folder, stale.data)
    return {key: each for key, each in kept.items() if weights in (None, each.weights)}


def _weights_of(run_folder: Path) -> str:
    return model_digest(ModelSettings.parse({"model": str(run_folder / "model")}))


def keep_scores(settings: GenerateSettings, files: Sequence[Path], run_folder: Path, result: Mapping[str, Any]) -> None:
    """`run_folder` may hold no run. The replies are written already, so nothing here ends the job."""
    from shardtune.trainers.tracking.wandb_run import WandbRun  # slow to import, and `compare` does without

    data, run = " ".join(path.name for path in settings.data), None
    try:
        if run := RunState.in_folder(run_folder):
            key = Checksum("".join(content_digest(file, settings.cache_dir) for file in files).encode()).hexdigest()
            drawing = ", ".join(f"{name} {getattr(settings, name)}" for name in _DRAWING)
            scored = FileScores(data=data, weights=_weights_of(run_folder), drawing=drawing, scores=result["scores"])
            RunScores(by_data=RunScores.of_run(run_folder).by_data | {key: scored}).write(run_folder / SCORES)
    except RunError as error:
        log.warning("The scores are not kept with the run. %s", error)

    trained = run.settings if run else {}
    name = trained.get("wandb_run_name") or (run_folder if run else Path(settings.model)).name
    is_logged = settings.given().get("use_wandb", trained.get("use_wandb", True)) and result["references"]
    wandb = WandbRun(
        settings.wandb_project or trained.get("wandb_project"),
        settings.wandb_run_name or f"{name} on {data}",
        settings.model_dump(mode="json") | {"trained_by": run.wandb_id if run else None},
        run_folder if run else settings.cache_dir,
        secrets.token_hex(6),
        enabled=bool(is_logged),
    )
    scores = result["scores"] | {"cut": result["cut"] / result["replies"]}
    wandb.log({"step": 0, **{f"test/{name}": score for name, score in scores.items()}})
    wandb.finish({}, failed=False)
