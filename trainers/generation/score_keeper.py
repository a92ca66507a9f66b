"""Where the scores of generated replies go: to the folder of the model's run, for `compare`, and to wandb."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardtune.configs.commands import GenerateSettings
from shardtune.configs.errors import RunError
from shardtune.data.pictures.store import Pictures
from shardtune.data.storage.cache import content_digest
from shardtune.data.storage.checksums import Checksum
from shardtune.trainers.checkpoints.serving import UsedModel
from shardtune.trainers.results.inputs import SCORES, file_in
from shardtune.trainers.results.scores import BEARING, FileScores, RunScores

log = logging.getLogger(__name__)


class ScoreKeeper:
    """Made as the job starts, so that it knows the files and the weights that the replies are of."""

    def __init__(
        self,
        settings: GenerateSettings,
        used: UsedModel,
        weights: str,
        files: Sequence[Path],
        history: Sequence[Path],
        pictures: Pictures | None,
    ) -> None:
        self.settings, self.used, self.weights = settings, used, weights
        self.data, self.key = " ".join(path.name for path in settings.data), self._digest(files)
        if pictures:
            self.key = Checksum(f"{self.key} {pictures.fingerprint}".encode()).hexdigest()
        self.folder = used.run if used.is_result else None
        """A run's scores are those of its model/, and of no other model in its folder."""
        if self.folder:
            RunScores.of_run(self.folder, settings.overwrite)

        values = settings.model_dump(mode="json", include=set(BEARING))
        self.bearing = {name: self._by_content(value) for name, value in values.items()}
        self.bearing["history_data"] = self._named(history) if history else None
        self.bearing["ablation_config"] = [part.removeprefix("use_") for part, is_on in settings.ablation if is_on]

    def keep(self, result: Mapping[str, Any]) -> None:
        """The replies are written already, so nothing here ends the job."""
        if self.folder:
            scored = FileScores(data=self.data, weights=self.weights, settings=self.bearing, scores=result["scores"])
            try:
                kept = RunScores.of_run(self.folder, self.settings.overwrite).by_data
                RunScores(by_data=kept | {self.key: scored}).write(self.folder / SCORES)
            except RunError as error:
                log.warning("The scores are not kept with the run. %s", error)
        elif self.used.run:
            log.info("These scores are a checkpoint's, so they are not kept as the run's.")
        if result["references"] or self.settings.reward_funcs:
            self._send(result["scores"] | {"cut": result["cut"] / result["replies"]})

    def _send(self, scores: Mapping[str, float]) -> None:
        from shardtune.trainers.callbacks.wandb_run import WandbRun  # slow to import, and not always needed

        settings, used, state = self.settings, self.used, self.used.state
        trained = state.settings if state else {}
        if not settings.given().get("use_wandb", trained.get("use_wandb", True)):
            return
        name = trained.get("wandb_run_name") or (used.run or Path(settings.model)).name
        if used.step and not used.is_result:
            name += f" at step {used.step}"
        wandb = WandbRun(
            settings.wandb_project or trained.get("wandb_project"),
            settings.wandb_run_name or f"{name} on {self.data}",
            settings.model_dump(mode="json") | {"trained_by": state and state.wandb_id, "step": used.step},
            self.folder or settings.cache_dir,
            secrets.token_hex(6),
        )
        wandb.log({"step": used.step or 0, **{f"test/{name}": score for name, score in scores.items()}})
        wandb.finish({}, failed=False)

    def _digest(self, files: Sequence[Path]) -> str:
        return Checksum("".join(content_digest(file, self.settings.cache_dir) for file in files).encode()).hexdigest()

    def _by_content(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._by_content, value))
        return value.replace(str(file), self._named([file])) if (file := file_in(value)) else value

    def _named(self, files: Sequence[Path]) -> str:
        """A file counts by its content, and not by where it lies."""
        return f"{files[0].name} ({self._digest(files)[:8]})"
