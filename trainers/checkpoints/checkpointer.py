"""Saves a run's checkpoints, and says when one is due."""

import logging
import shutil
import time
from pathlib import Path

from safetensors import SafetensorError

from shardtune.configs.devices import GIB
from shardtune.configs.errors import RunError, first_line
from shardtune.data.storage.atomic import flush_to_disk, link_folder, writing
from shardtune.trainers.checkpoints.run_folder import BEST, DESCRIPTION, RunFolder
from shardtune.trainers.checkpoints.state import RunState
from shardtune.trainers.checkpoints.tensors import save_tensors
from shardtune.trainers.distributed.failures import lost_contact
from shardtune.trainers.engine import Engine
from shardtune.trainers.estimate.memory import bytes_of
from shardtune.trainers.plan import Plan

log = logging.getLogger(__name__)


class Checkpointer:
    """All ranks call each method together. `state.progress` is the object that the loop keeps up to date."""

    def __init__(self, plan: Plan, engine: Engine, folder: RunFolder, state: RunState) -> None:
        self.settings, self.task = plan.settings, plan.task
        self.engine, self.ranks, self.folder, self.state = engine, engine.ranks, folder, state
        self.saved_step, self.saved_at = state.progress.step, time.monotonic()

        model, settings = plan.estimate.model, plan.settings
        self.bytes = plan.estimate.checkpoint_bytes
        is_adapter = settings.use_lora and not settings.merge_lora
        self.model_bytes = (model.trained if is_adapter else model.parameters) * bytes_of(settings.precision)

    def check_space(self) -> None:
        """Find out now what would otherwise end the run at a save."""
        if not self.ranks.is_main or not self.settings.save_checkpoints:
            return
        stored = len(self.folder.checkpoints.steps())
        self._require_space(self.bytes + self.model_bytes - max(stored - 1, 0) * self.bytes)  # older ones give way
        if not stored and self._free() < 2 * self.bytes + self.model_bytes:
            log.warning(
                "%s has room for one checkpoint of %.1f GiB. The second needs as much again, or it ends the run.",
                *(self.folder.path, self.bytes / GIB),
            )

    def save_if_due(self) -> None:
        interval, minutes = self.settings.checkpoint_interval, self.settings.checkpoint_minutes
        is_late = bool(minutes) and time.monotonic() - self.saved_at >= 60 * minutes
        if self.ranks.highest(is_late) or (interval and self.state.progress.step % interval == 0):
            self.save()

    def save(self) -> None:
        step, checkpoints = self.state.progress.step, self.folder.checkpoints
        if step == self.saved_step or not self.settings.save_checkpoints:
            return
        draft = checkpoints.draft(step)
        if self.ranks.is_main:
            if self._free() < self.bytes:
                checkpoints.keep_newest(1)
            self._require_space(self.bytes)
        try:
            self._write(draft)
        except (OSError, RuntimeError, SafetensorError) as error:
            if lost_contact(error):
                raise
            free = self._free()
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"Cannot write the checkpoint {draft} ({first_line(error)}); its volume has {free / GIB:.1f} GiB "
                "free. Earlier checkpoints are whole: make room, and run the same command again."
            ) from error
        self.ranks.wait_for_all()
        if self.ranks.is_main:
            log.info("Checkpoint: %s", checkpoints.publish(self.state))
            checkpoints.keep_newest(self.settings.keep_checkpoints)
        self.saved_step, self.saved_at = step, time.monotonic()

    def _write(self, draft: Path) -> None:
        save_tensors(self.engine, draft)
        if self.ranks.is_main:
            with writing(draft):
                (draft / DESCRIPTION).mkdir()
                self.task.describe_model(self.engine.module, draft / DESCRIPTION)
                for lines in self.folder.logs:
                    shutil.copy(lines, draft)
                if self.state.progress.best_step is not None and self.folder.model.is_dir():
                    link_folder(self.folder.model, draft / BEST)
        self.ranks.wait_for_all()
        if self.ranks.local_rank == 0:
            flush_to_disk(*draft.rglob("*"))

    def _free(self) -> int:
        """The free bytes on the checkpoints' own volume, which a link may have put elsewhere."""
        self.folder.checkpoints.path.mkdir(exist_ok=True)
        return shutil.disk_usage(self.folder.checkpoints.path).free

    def _require_space(self, needed: int) -> None:
        if (free := self._free()) < needed:
            raise RunError(
                f"{self.folder.checkpoints.path} has {free / GIB:.2f} GiB free, and saving needs {needed / GIB:.2f} "
                "GiB. Make room and run the same command again, or choose an --output_dir on a larger volume."
            )
