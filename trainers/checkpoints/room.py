"""Whether the disk has room for a checkpoint, and the host for a copy of one."""

import logging
import shutil
from pathlib import Path

from shardtune.configs.devices import GIB
from shardtune.configs.errors import RunError, in_units
from shardtune.data.storage.free_memory import free_on_host
from shardtune.trainers.checkpoints.folder import Checkpoint, CheckpointFolder, agreeing_on_damage
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.estimate.memory import bytes_of
from shardtune.trainers.plan import Plan

log = logging.getLogger(__name__)

_SHARE_OF_HOST = 0.8


class Room:
    def __init__(self, plan: Plan, checkpoints: CheckpointFolder, ranks: Ranks) -> None:
        self.checkpoints, self.ranks = checkpoints, ranks
        model, settings, memory = plan.estimate.model, plan.settings, plan.estimate.memory
        is_adapter = settings.use_lora and not settings.merge_lora
        self.checkpoint_bytes = plan.estimate.checkpoint_bytes
        self.model_bytes = (model.trained if is_adapter else model.parameters) * bytes_of(settings.precision)
        self.step_bytes = (memory.peak - memory.weights - memory.optimizer) * (ranks.device.type == "cpu")
        """The host memory that a rank's next step takes."""

    def check_at_start(self) -> None:
        """Find out now what would otherwise end the run at a save. For the main rank."""
        stored, size = len(self.checkpoints.steps()), self.checkpoint_bytes
        self._require(size + self.model_bytes - max(stored - 1, 0) * size)  # older ones give way
        if not stored and self.free() < 2 * size + self.model_bytes:
            log.warning(
                "%s has room for one checkpoint of %.1f GiB. The second needs as much again, or it ends the run.",
                *(self.checkpoints.path.parent, size / GIB),
            )

    def make(self) -> None:
        """Older checkpoints give way, once the newest is seen to be whole still. All ranks call it together."""
        stored = self.ranks.from_main(lambda: self.free() < self.checkpoint_bytes and self.checkpoints.steps())
        if stored and len(stored) > 1:
            with agreeing_on_damage(newest := stored[max(stored)], self.ranks):
                Checkpoint.open(newest, self.ranks.rank, self.ranks.world_size)
            self.ranks.from_main(lambda: self.checkpoints.keep_newest(1))
        self.ranks.from_main(lambda: self._require(self.checkpoint_bytes))

    def is_ample(self) -> bool:
        """Whether one more copy of the model leaves room for the next export and checkpoint."""
        return self.free() >= self.checkpoint_bytes + 2 * self.model_bytes

    def lack_on_host(self, own_bytes: int) -> str | None:
        """Why some node cannot hold its ranks' copies while they train, if one cannot. All ranks call it together."""
        (free, limit), first = free_on_host(), self.ranks.rank - self.ranks.local_rank
        needed = sum(self.ranks.gather(own_bytes)[first : first + self.ranks.local_size])
        fits = not needed or needed + self.ranks.local_size * self.step_bytes <= _SHARE_OF_HOST * free
        lack = None if fits else f"a node needs {in_units(needed)} more, and has {in_units(max(free, 0))} {limit} free"
        return self.ranks.first(lack)

    def free(self) -> int:
        """On the checkpoints' own volume, which a link may have put elsewhere."""
        return free_in(self.checkpoints.path)

    def _require(self, needed: int) -> None:
        if (free := self.free()) < needed:
            raise RunError(
                f"{self.checkpoints.path} has {free / GIB:.2f} GiB free, and saving needs {needed / GIB:.2f} "
                "GiB. Make room and run the same command again, or choose an --output_dir on a larger volume."
            )


def free_in(folder: Path) -> int:
    folder.mkdir(exist_ok=True)
    return shutil.disk_usage(folder).free
