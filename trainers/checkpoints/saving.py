"""Writes checkpoints and exports in the background.

Nothing here calls a collective, as training goes on beside it in the same process group.
"""

import itertools
import json
import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardtune.configs.devices import GIB
from shardtune.configs.errors import RunError, first_line, in_units
from shardtune.data.storage.atomic import link_weights
from shardtune.trainers.checkpoints.folder import (
    BEST,
    DESCRIPTION,
    Checkpoint,
    Listing,
    files_in,
)
from shardtune.trainers.checkpoints.run_folder import RunFolder
from shardtune.trainers.checkpoints.state import RunState, TrainState
from shardtune.trainers.checkpoints.tensors import Snapshot, refuse_not_finite
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.estimate.memory import bytes_of
from shardtune.trainers.model_card.card import write_card
from shardtune.trainers.model_card.provenance import PROVENANCE, Provenance
from shardtune.trainers.models import write_model
from shardtune.trainers.plan import Plan

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 3.0
_QUEUES = itertools.count()


class Background:
    """Runs jobs one at a time, in the order given.

    Python would wait for an executor's thread before it exits, and a second Ctrl-C must not.
    """

    def __init__(self) -> None:
        self.last: Future[None] = Future()
        self.last.set_result(None)

    def start(self, job: Callable[[], None]) -> Future[None]:
        before, done = self.last, Future[None]()

        def work() -> None:
            before.exception()
            try:
                job()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=work, name="save", daemon=True).start()
        self.last = done
        return done


class StoreQueue:
    """Messages through the job's store. In each round ranks post once, and the main one collects.

    Between two rounds it may tell each of them one thing. All ranks make one together.
    """

    def __init__(self, ranks: Ranks, poll_seconds: float = _POLL_SECONDS) -> None:
        group: Any = dist.group.WORLD
        self.store, self.ranks, self.name = group.get_group_store(), ranks, f"shardtune/post/{next(_QUEUES)}"
        self.round, self.deadline, self.poll_seconds = 0, math.inf, poll_seconds

    def post(self, message: dict[str, Any]) -> None:
        self.round += 1
        self.store.set(f"{self.name}/{self.round}/{self.ranks.rank}", json.dumps(message))

    def collect(self, ranks: Iterable[int]) -> list[dict[str, Any]]:
        return self._take([f"{self.name}/{self.round}/{rank}" for rank in ranks])

    def tell(self, ranks: Iterable[int], message: Any) -> None:
        for rank in ranks:
            self.store.set(f"{self.name}/to/{rank}", json.dumps(message))

    def hear(self) -> Any:
        return self._take([f"{self.name}/to/{self.ranks.rank}"])[0]

    def count(self, name: str, more: int = 0) -> int:
        """A number that all ranks add to."""
        return int(self.store.add(f"{self.name}/{name}", more))

    def give_up_soon(self, seconds: float = _GRACE_SECONDS) -> None:
        """The job is ending, perhaps because a rank has died."""
        self.deadline = time.monotonic() + seconds

    def _take(self, keys: list[str]) -> list[Any]:
        while not self.store.check(keys):  # the store's own `wait` would keep other threads from it
            if time.monotonic() > self.deadline:
                raise RunError("A rank did not finish its part of the checkpoint.")
            time.sleep(self.poll_seconds)
        messages = [json.loads(self.store.get(key)) for key in keys]
        for key in keys:
            self.store.delete_key(key)
        return messages


@dataclass(frozen=True)
class Export:
    progress: TrainState
    weights: dict[str, Tensor]
    trained: set[str]


class Exporter:
    """Writes a run's model/, and the copy of it that each checkpoint keeps.

    For the main rank. Its methods are called in the order of the steps, so a checkpoint gets its own best model.
    """

    def __init__(self, plan: Plan, folder: RunFolder, resumed: Checkpoint | None) -> None:
        self.settings, self.folder, self.checkpoint_bytes = plan.settings, folder, plan.estimate.checkpoint_bytes
        model, is_adapter = plan.estimate.model, self.settings.use_lora and not self.settings.merge_lora
        self.model_bytes = (model.trained if is_adapter else model.parameters) * bytes_of(self.settings.precision)
        self.planned = plan.facts()
        self.exported = resumed.state.progress if resumed and resumed.has_best else TrainState()
        """The progress when model/ was written."""
        self.pending: Export | None = None
        """An export that failed. Its weights are held until it succeeds, or a better one takes its place."""

    def export(self, export: Export) -> bool:
        self.pending = export
        try:
            self.flush()
        except RunError as error:
            log.warning("%s The model of step %d is kept in memory, and is tried again.", error, export.progress.step)
        return self.pending is None

    def flush(self) -> None:
        if self.pending:
            self._write(self.pending, self.folder.model.path)
            self.exported, self.pending = self.pending.progress, None

    def keep_best(self, listing: Listing, progress: TrainState) -> TrainState:
        """Add best/ to a staged checkpoint, and give the progress to store with it."""
        best = listing.folder / BEST
        if progress.best_step is None:
            return progress
        if self.pending:
            try:
                self._write(self.pending, best)
                return progress
            except RunError as error:
                if progress.best_step == progress.step:  # a resumed job exports that step by itself
                    return progress
                log.warning("%s The checkpoint lacks the best model, that of step %d.", error, progress.best_step)
        if self.exported.best_step is None or not self.folder.model.path.is_dir():
            log.warning("%s is missing, so a run that goes on from here chooses its best anew.", self.folder.model.path)
            return replace(progress, best_step=None, best_loss=math.inf, best_scores={})
        self._copy_model(listing, best)
        kept = self.exported
        return replace(progress, best_step=kept.best_step, best_loss=kept.best_loss, best_scores=kept.best_scores)

    def has_space_for_copy(self) -> bool:
        """Whether one more copy of the model leaves space for the next export and checkpoint."""
        return free_in(self.folder.checkpoints.path) >= self.checkpoint_bytes + 2 * self.model_bytes

    def _copy_model(self, listing: Listing, best: Path) -> None:
        """With hard links, one bad block would spoil every checkpoint that has this model."""
        model, copy = self.folder.model, listing.copy if self.has_space_for_copy() else link_weights
        others = model.others()
        shutil.copytree(model.path, best, ignore=lambda *_: others, copy_function=copy, dirs_exist_ok=True)
        listing.add(files_in(best))
        for name, checksum in model.exported().checksums.items():
            if name.endswith(".safetensors") and listing.checksums.get(f"{BEST}/{name}") != checksum:
                raise OSError(f"{model.path / name} is no longer as it was exported")  # people edit the small files

    def _write(self, export: Export, folder: Path) -> None:
        """It does not start what would fill the disk, as the metrics could then not be written."""
        if (free := free_in(folder.parent)) < self.model_bytes:
            needed = in_units(self.model_bytes)
            raise RunError(f"Cannot write {folder}: it needs {needed}, and --output_dir has {in_units(free)} free.")
        refuse_not_finite(export.weights, export.trained, export.progress.step)
        try:
            model = self.folder.model
            with model.replacing(export.progress.step) if folder == model.path else nullcontext(folder) as target:
                write_model(self.settings, self.folder.description.copy_to, export.weights, target)
                self._write_card(export.progress, target)
        except RunError as error:
            if not isinstance(cause := error.__cause__, OSError):
                raise
            raise RunError(f"Cannot write {folder}: {cause.strerror or cause}.") from cause  # it names a hidden folder
        except Exception as error:
            raise RunError(f"Cannot write {folder}: {first_line(error)}.") from error

    def _write_card(self, progress: TrainState, folder: Path) -> None:
        """The step's own row is not in the metrics yet. Their first has the scores before training."""
        rows = [*itertools.islice(self.folder.logs[0].rows(), 1), {"step": progress.step, **progress.best_scores}]
        write_card(folder, Provenance.read(folder / PROVENANCE).at(progress.step, rows))


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint on its way to the disk."""

    folder: RunFolder
    state: RunState
    logs: dict[str, bytes]
    """As they were at the checkpoint's step."""
    snapshot: Snapshot
    queue: StoreQueue

    def write_own_part(self) -> None:
        """Every rank does, and tells the main one how it went."""
        try:
            listing = self.snapshot.write()
            self.queue.post({"sizes": listing.sizes, "checksums": listing.checksums})
        except Exception as error:
            self.queue.post({"failure": first_line(error.__context__ or error)})  # torch hides the system's error

    def publish(self, exporter: Exporter) -> Path:
        """The main rank adds the rest, once all have written theirs."""
        published = None
        try:
            folder = self.folder.checkpoints.publish(state := self._completed(exporter))
            published = state.model_dump()
            return folder
        finally:
            self.queue.tell(self.folder.keepers[1:], published)

    def publish_on_other_node(self) -> Path | None:
        """The parts in a node's own folder, with the same state. None if the main rank has failed."""
        if state := self.queue.hear():
            return self.folder.checkpoints.publish(RunState.model_validate(state))
        shutil.rmtree(self.snapshot.folder, ignore_errors=True)
        return None

    def _completed(self, exporter: Exporter) -> RunState:
        listing = Listing(self.snapshot.folder)
        try:
            for part in self.queue.collect(range(self.queue.ranks.world_size)):
                if "failure" in part:
                    raise OSError(part["failure"])
                listing.sizes |= part["sizes"]
                listing.checksums |= part["checksums"]
            self.folder.description.copy_to(listing.folder / DESCRIPTION)
            for name, lines in self.logs.items():
                with listing.writing(listing.folder / name) as file:
                    file.write(lines)
            progress = exporter.keep_best(listing, self.state.progress)
            listing.add(files_in(listing.folder))
        except OSError as error:
            raise abandon(listing.folder, error) from error
        facts = {"progress": progress, "files": listing.sizes, "checksums": listing.checksums}
        return self.state.model_copy(update=facts)


def abandon(staged: Path, cause: Exception) -> RunError:
    """Remove the staged checkpoint, and say why."""
    free = free_in(staged.parent)
    shutil.rmtree(staged, ignore_errors=True)
    return RunError(
        f"Cannot write the checkpoint {staged} ({first_line(cause)}); the volume of --output_dir has {free / GIB:.1f} "
        "GiB free. Earlier checkpoints are as they were: fix that, and run the same command again."
    )


def free_in(folder: Path) -> int:
    """On the folder's own volume, which a link may have put elsewhere."""
    folder.mkdir(exist_ok=True)
    return shutil.disk_usage(folder).free
