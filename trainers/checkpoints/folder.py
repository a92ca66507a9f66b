"""The checkpoints of a run, as folders: finding a whole one, publishing, and clearing out. For one process."""

import logging
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from zipfile import is_zipfile

from shardtune.configs.errors import UserError
from shardtune.data.storage.atomic import flush_to_disk, writing
from shardtune.trainers.checkpoints.state import STATE, RunState

log = logging.getLogger(__name__)

_NAME = re.compile(r"step-(\d+)")


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: RunState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """The checkpoint in `folder`, if all its files are there at their full size."""
        if (state := RunState.in_folder(folder)) is None:
            raise Damaged(f"{folder} is not a whole checkpoint: its {STATE} is missing or broken.")
        for name, size in state.files.items():
            path = folder / name
            if not path.is_file() or path.stat().st_size != size or (path.suffix == ".pt" and not is_zipfile(path)):
                raise Damaged(f"{folder} is not a whole checkpoint: its {name} is missing, cut off or broken.")
        return cls(folder, state)

    @classmethod
    def named_by(cls, path: Path) -> "Checkpoint":
        """`path` is a checkpoint, or a run's folder or its checkpoints/, which stand for the newest."""
        if not path.is_dir():
            raise UserError(f"The checkpoint {path} does not exist.")
        if _NAME.fullmatch(path.name) or any(path.glob("rank-*")):
            return cls.open(path)
        if newest := CheckpointFolder(path / "checkpoints").newest() or CheckpointFolder(path).newest():
            return newest
        raise UserError(f"{path} holds no whole checkpoint. Name a folder such as RUN/checkpoints/step-000100.")


@dataclass(frozen=True)
class CheckpointFolder:
    """A run's checkpoints/."""

    path: Path

    def steps(self) -> dict[int, Path]:
        """Oldest first."""
        names = filter(None, (_NAME.fullmatch(path.name) for path in self.path.glob("step-*")))
        return dict(sorted((int(name[1]), self.path / name[0]) for name in names))

    def newest(self) -> Checkpoint | None:
        for draft in sorted(self.path.glob(".step-*.draft")):
            log.warning("Skipped %s: its saving did not finish.", draft)
        for folder in reversed(self.steps().values()):
            try:
                return Checkpoint.open(folder)
            except Damaged as damage:
                log.warning("Skipped: %s", damage)
        return None

    def draft(self, step: int) -> Path:
        return self.path / f".step-{step:06}.draft"

    def publish(self, state: RunState) -> Path:
        """Give the draft its name. One rename does it, so a kill leaves all of a checkpoint or nothing."""
        draft, folder = self.draft(state.progress.step), self.path / f"step-{state.progress.step:06}"
        files = {str(path.relative_to(draft)): path.stat().st_size for path in draft.rglob("*") if path.is_file()}
        state.model_copy(update={"files": files}).write(draft / STATE)
        with writing(folder):
            flush_to_disk(draft / STATE, draft)
            draft.rename(folder)
            flush_to_disk(self.path)
        return folder

    def keep_newest(self, count: int) -> None:
        for folder in list(self.steps().values())[:-count]:
            self._remove(folder)

    def rewind(self, step: int) -> None:
        """Clear out drafts, and set aside what is later than `step`, so that it is never taken for this run's."""
        for leftover in self.path.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for folder in (folder for later, folder in self.steps().items() if later > step):
            self.set_aside(folder)

    def set_aside(self, path: Path) -> None:
        aside = self.path / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{path.name}"
        with writing(aside):
            shutil.move(path, aside)
        log.warning("%s is later than where the run goes on. It is now %s.", path, aside)

    def _remove(self, folder: Path) -> None:
        """The folder loses its name first, so that a kill leaves no half of it that looks like a checkpoint."""
        hidden = folder.with_name(f".{folder.name}.old")
        with writing(folder):
            folder.rename(hidden)
        shutil.rmtree(hidden, ignore_errors=True)
