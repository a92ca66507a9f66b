"""Where a job starts: anew, from a checkpoint, or not at all because the run has ended."""

import json
import logging
import secrets
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from shardtune.configs.errors import UserError
from shardtune.configs.train import LENGTH, TrainSettings
from shardtune.trainers.checkpoints.folder import Checkpoint
from shardtune.trainers.checkpoints.run_folder import RunFolder
from shardtune.trainers.checkpoints.state import RunState, model_digest
from shardtune.trainers.plan import Plan
from shardtune.trainers.train_state import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    folder: RunFolder
    checkpoint: Checkpoint | None
    is_named: bool
    """--resume names a checkpoint, so the run may be extended."""
    in_folder: RunState | None
    """The run that the folder holds, if it has anything to lose."""
    origin: str

    @classmethod
    def find(cls, settings: TrainSettings, folder: RunFolder, is_restart: bool) -> Self:
        """Call it on the rank that has claimed the folder. A restarted job goes on from what it saved itself."""
        begun, has_checkpoints = RunState.in_folder(folder.path), bool(folder.checkpoints.steps())
        if not begun and not has_checkpoints:
            folder.check_holds_nothing_else()
        has_trained = has_checkpoints or folder.has_steps()
        if settings.resume == "never" and not is_restart and has_trained:
            raise UserError(f"{folder.path} holds a run, and --resume is never. Choose another --output_dir.")
        in_folder = begun if has_trained else None
        if settings.resume in ("auto", "never"):
            return cls(folder, folder.checkpoints.newest(), False, in_folder, begun.origin if begun else "")
        path = Path(settings.resume).expanduser().absolute()
        origin = json.dumps([str(path), *map(settings.given().get, sorted(LENGTH))])
        is_repeated = begun is not None and begun.origin == origin  # then it goes on from what it has saved since
        checkpoint = (folder.checkpoints.newest() if is_repeated else None) or Checkpoint.named_by(path)
        return cls(folder, checkpoint, True, in_folder, origin)

    @property
    def earlier(self) -> RunState | None:
        return self.checkpoint.state if self.checkpoint else self.in_folder

    def state(self, plan: Plan) -> RunState:
        """The state to go on from. It is refused if `plan` is not that of the earlier run."""
        state = RunState(
            settings=plan.settings.model_dump(mode="json") | {"output_dir": str(self.folder.path), "resume": "auto"},
            fingerprint=plan.task.fingerprint,
            data_versions=plan.task.data_versions,
            model_digest=model_digest(plan.settings),
            origin=self.origin,
            wandb_id=self.earlier.wandb_id if self.earlier else secrets.token_hex(6),
            total_steps=plan.schedule.total_steps,
            progress=replace(self.checkpoint.state.progress) if self.checkpoint else TrainState(),
        )
        if self.earlier is None:
            return state
        if self.in_folder and self.in_folder.wandb_id != state.wandb_id:
            raise UserError(f"{self.folder.path} holds another run than that of --resume. Choose another --output_dir.")
        differences = self.earlier.differences(state)
        is_longer = differences.keys() <= LENGTH and state.total_steps >= self.earlier.total_steps
        if differences and not (is_longer and (self.is_named or state.total_steps == self.earlier.total_steps)):
            raise self._refusal(list(differences.values()), is_longer)
        if any(self.earlier.data_versions.get(name, 1) != now for name, now in state.data_versions.items()):
            log.warning(
                "This release tokenises data otherwise than the one that began the run. The run goes on, but its "
                "next steps may differ from those that it would have taken."
            )
        if not self.earlier.model_digest and state.model_digest in plan.settings.hub_commits.values():
            log.warning("The run stored no commit of %s, so it goes on with today's.", plan.settings.model)
        return state

    def ended_at(self, state: RunState) -> TrainState | None:
        """The progress of the folder's run, if it ended there and these settings leave nothing to do."""
        if self.in_folder is None or (self.is_named and state.progress.step != self.in_folder.progress.step):
            return None
        progress, patience = self.in_folder.progress, state.settings["early_stopping_patience"]
        is_over = progress.step >= state.total_steps or progress.is_out_of_patience(patience)
        if self.checkpoint is None:  # it could only be trained again, over its own model
            return progress if progress.step else None
        return progress if is_over and self.folder.model.is_dir() else None

    def announce(self) -> None:
        if self.checkpoint:
            log.info("Resuming after step %d from %s", self.checkpoint.state.progress.step, self.checkpoint.folder)
        elif self.in_folder:
            log.warning("%s has no whole checkpoint, so the run starts again from its first step.", self.folder.path)
        log.info("Run folder: %s", self.folder.path)

    def _refusal(self, differences: list[str], is_longer: bool) -> UserError:
        where = self.checkpoint.folder if self.checkpoint else self.folder.path
        lines = [f"{where} belongs to a run that differs from this command:", *(f"  {line}" for line in differences)]
        if self.checkpoint and is_longer:
            lines.append(f"To extend that run, add --resume {shlex.quote(str(where))}")
        elif self.checkpoint:
            merge = " --merge_lora" * self.checkpoint.state.train_settings().use_lora
            lines.append(
                "To start anew from its weights, make a model of them, and train that with a new --output_dir:\n"
                f"  shardtune export --checkpoint {shlex.quote(str(where))} --output_dir WEIGHTS{merge}\n"
                "  shardtune train --model WEIGHTS --output_dir NEW ..."
            )
        else:
            lines.append("Choose another --output_dir.")
        return UserError("\n".join(lines))
