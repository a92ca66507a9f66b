"""A training job from start to end."""

import logging
import secrets
import time
from contextlib import closing
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.files import write_json
from shardtune.trainers.engine import Engine
from shardtune.trainers.loop import Loop
from shardtune.trainers.plan import make_plan
from shardtune.trainers.progress import Progress
from shardtune.trainers.ranks import Ranks
from shardtune.trainers.tracking import METRICS, MainTracker, Tracker

log = logging.getLogger(__name__)


def run_training(settings: TrainSettings) -> Path:
    """Train as `settings` say, and return the run's folder. Call it on every rank."""
    ranks = Ranks.from_environment()
    # Data is prepared before the ranks connect, so that no collective's time limit applies to it.
    plan = make_plan(settings, ranks.world_size)
    for line in plan.lines():
        log.info(line)

    with ranks.connected():
        folder = ranks.gather(_make_folder(settings.output_dir) if ranks.is_main else Path())[0]
        log.info("Run folder: %s", folder)
        if ranks.is_main:
            write_json(folder / "config.json", plan.settings.with_values(output_dir=folder).model_dump(mode="json"))
            write_json(folder / "deepspeed.json", plan.engine_config)

        with closing(Engine(plan, ranks)) as engine:
            with engine.inference():
                plan.task.check_model(ranks)
            plan.task.place_data(ranks)
            progress = Progress()
            tracker = MainTracker(plan, folder) if ranks.is_main else Tracker()
            try:
                Loop(plan, engine, ranks, tracker, progress, folder / "model").run()
            except BaseException:
                tracker.close(failed=True)
                raise
            tracker.close(failed=False)
        ranks.gather(None)  # no rank leaves before the model is written

    if progress.best_step == 0:
        log.warning(
            "No evaluation beat the untrained model, so that is what was exported. Try a lower --learning_rate."
        )
    which = (
        "last step" if progress.best_step is None else f"step {progress.best_step}, val/loss {progress.best_loss:.4f}"
    )
    log.info("Done. The model (%s) is in %s", which, folder / "model")
    return folder


def _make_folder(chosen: Path | None) -> Path:
    if chosen and (chosen / METRICS).exists():
        raise UserError(f"{chosen} already holds a run. Choose another --output_dir.")
    folder = chosen or Path.cwd() / "outputs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the run's folder {folder}: {error.strerror}.") from error
    return folder
