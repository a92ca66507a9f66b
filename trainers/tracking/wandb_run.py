"""A wandb run that never prompts and never stops training."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import wandb

from shardtune.configs.errors import first_line
from shardtune.configs.train import OutputSettings

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 15
_UPLOAD_SECONDS = 60


class WandbRun:
    def __init__(self, settings: OutputSettings, facts: Mapping[str, Any], folder: Path, run_id: str) -> None:
        self.options: dict[str, Any] = {
            "id": run_id,
            "project": settings.wandb_project or os.environ.get("WANDB_PROJECT") or "shardtune",
            "name": settings.wandb_run_name or os.environ.get("WANDB_NAME") or folder.name,
            "dir": os.environ.get("WANDB_DIR") or folder,
            "config": {**settings.model_dump(mode="json"), **facts},
        }
        self.run: wandb.Run | None = None
        try:
            self.run = self._open() if settings.use_wandb else None
        except Exception as error:
            log.warning("wandb cannot start (%s). The metrics are in metrics.jsonl.", first_line(error))

    def log(self, row: Mapping[str, Any]) -> None:
        try:
            if self.run:
                self.run.log(dict(row))
        except Exception as error:
            log.warning("wandb has failed (%s). The metrics are in metrics.jsonl.", first_line(error))
            self.run = None

    def log_table(self, step: int, generations: Sequence[tuple[str, str]]) -> None:
        rows = [[step, *generation] for generation in generations]
        self.log({"step": step, "val/samples": wandb.Table(["step", "prompt", "text"], rows)})

    def finish(self, facts: Mapping[str, Any], failed: bool) -> None:
        """`facts` replace those of the same names in the run's config."""
        if self.run is None:
            return
        offline, files = self.run.offline, self.run.settings.sync_dir
        try:
            self.run.config.update(dict(facts), allow_val_change=True)  # type: ignore[no-untyped-call]
            self.run.finish(exit_code=int(failed))
        except Exception as error:
            log.warning("wandb did not get all of the run (%s).", first_line(error))
            offline = True
        if offline:
            log.info("To upload the run to wandb: wandb sync %s", shlex.quote(files))

    def _open(self) -> wandb.Run:
        if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
            return self._start("disabled" if mode == "disabled" else "offline")
        try:
            if wandb.login(prompt=False, verify=False):
                run = self._start("online")
                log.info("wandb: %s", run.url)
                return run
            reason = "no API key; `wandb login` sets one"
        except Exception as error:
            reason = first_line(error)
            wandb.teardown()
        log.warning("wandb logs offline (%s).", reason)
        return self._start("offline")

    def _start(self, mode: Literal["online", "offline", "disabled"]) -> wandb.Run:
        limits = wandb.Settings(
            init_timeout=_CONNECT_SECONDS, finish_timeout=_UPLOAD_SECONDS, finish_timeout_raises=True, console="off"
        )
        run = wandb.init(mode=mode, resume="allow" if mode == "online" else None, settings=limits, **self.options)
        run.define_metric("*", step_metric="step")  # wandb's own step can only go forward, and a run's can be redone
        return run
