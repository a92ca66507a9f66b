"""Where the scores of generated replies go: to the folder of the model's run, for `compare`, and to wandb."""

import logging
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtune.configs.errors import RunError
from shardtune.configs.generate import GenerateSettings
from shardtune.data.storage.versioned import Versioned
from shardtune.trainers.checkpoints.state import RunState

log = logging.getLogger(__name__)

SCORES = "scores.json"


class RunScores(Versioned):
    mend = "Remove it, and run `generate` again."

    by_data: dict[str, dict[str, float]] = {}
    """The latest scores on each test file, by its name."""

    @classmethod
    def of_run(cls, folder: Path) -> "RunScores":
        return cls.read(folder / SCORES) if (folder / SCORES).is_file() else cls()


def keep_scores(settings: GenerateSettings, run_folder: Path, result: Mapping[str, Any]) -> None:
    """`run_folder` may hold no run. The replies are written already, so nothing here ends the job."""
    from shardtune.trainers.tracking.wandb_run import WandbRun  # slow to import, and `compare` does without

    data, run = " ".join(path.name for path in settings.data), None
    try:
        if run := RunState.in_folder(run_folder):
            RunScores(by_data=RunScores.of_run(run_folder).by_data | {data: result["scores"]}).write(
                run_folder / SCORES
            )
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
