"""A run's folder: where things lie in it, and who may write there."""

import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from shardtune.configs.errors import UserError
from shardtune.configs.files import read_config
from shardtune.data.storage.atomic import link_weights, lock_folder, replacing, write_json, writing
from shardtune.data.storage.checksums import file_checksum
from shardtune.data.storage.versioned import Manifest
from shardtune.trainers.checkpoints.folder import (
    BEST,
    DESCRIPTION,
    Checkpoint,
    CheckpointFolder,
    Listing,
    fault_of,
    files_in,
)
from shardtune.trainers.checkpoints.state import STATE, RunState, TrainState
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.lm.adapter_folder import base_of, set_base
from shardtune.trainers.model_card.card import has_users_readme
from shardtune.trainers.model_card.provenance import README

log = logging.getLogger(__name__)

PERSONS = "persons.json"
REFERENCE = "reference.safetensors"
SIDE_FILES = ("config.json", "deepspeed.json", "paths.json", PERSONS, REFERENCE, ".callbacks.json")
"""What a run keeps besides its state, its checkpoints, its model and the `LOGS`. All go to --checkpoint_url."""
LOGS = ("metrics.jsonl", "generations.jsonl", "report.html")

_WEIGHTS = re.compile(r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?")
CONFIGS = ("config.json", "adapter_config.json")
"""Which of these a folder has says whether it is a model or an adapter, so an export leaves no other's."""
_SHARING_SECONDS = 10
_APART_SECONDS = 2
"""Where sharing is not needed. The folder's lock still keeps a second node out."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = Description(path / f".{DESCRIPTION}")
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.model = RunModel(path / "model", self.checkpoints.set_aside)
        self.report = path / "report.html"
        self.paths = path / "paths.json"
        self.metrics = path / "metrics.jsonl"
        self.generations = path / "generations.jsonl"
        self.rollouts = path / "rollouts.jsonl"
        self.logs = LogFile(self.metrics), LogFile(self.generations)
        self.keepers: Sequence[int] = (0,)
        """The ranks that look after a folder: the main one, and the first of each node that does not see that one's."""
        self.peers: Sequence[int] = ()
        """Under --checkpoint_url, the ranks that see this folder."""

    @property
    def is_apart(self) -> bool:
        """Whether a checkpoint's parts lie on several nodes, so that it is whole only at --checkpoint_url."""
        return len(self.keepers) > 1

    def keeps(self, rank: int) -> bool:
        return rank in self.keepers

    @classmethod
    def new(cls) -> Self:
        return cls(Path.cwd() / "outputs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out. A new folder that got nothing is taken away."""
        is_new = not self.path.exists()
        try:
            lock = lock_folder(self.path, f"Another job is training in {self.path}. Choose another --output_dir.")
        except OSError as error:
            raise UserError(f"Cannot make the run's folder {self.path}: {error.strerror}.") from error
        with lock:
            try:
                yield
            finally:
                if is_new and all(path.name.startswith(".") for path in self.path.glob("*")):
                    shutil.rmtree(self.path, ignore_errors=True)

    def check_shared(self, ranks: Ranks) -> None:
        """Each rank writes its own part of a checkpoint, and may later need any other's."""
        sees_main = ranks.gather(0 in ranks.sharing(self.path, _SHARING_SECONDS))
        if blind := [rank for rank, sees in enumerate(sees_main) if not sees]:
            raise UserError(
                f"Rank {blind[0]} does not see the same {self.path} as rank 0, so no checkpoint there could be "
                "resumed. Choose an --output_dir on storage that all nodes share, or add --checkpoint_url."
            )

    def of_node(self, output_dir: Path | None, ranks: Ranks, held: ExitStack) -> "RunFolder":
        """This, the main rank's folder, on a node that sees it. Any other claims one of its own."""
        path, first = output_dir or self.path, ranks.rank - ranks.local_rank
        is_one_node = ranks.world_size == ranks.local_size
        is_shared = is_one_node or ranks.gather(0 in ranks.sharing(path, _APART_SECONDS))[first]
        folder, keeper = (self, 0) if is_shared else (RunFolder(path), first)
        keepers = ranks.gather(keeper)
        folder.keepers, folder.peers = sorted({*keepers}), [rank for rank, own in enumerate(keepers) if own == keeper]
        if folder.keeps(ranks.rank) and not ranks.is_main:
            held.enter_context(folder.claimed())
            folder.check_holds_nothing_else()
        return folder

    def begun(self) -> RunState | None:
        """The state of the folder's run. If that is lost, a checkpoint still knows which run this is."""
        if state := RunState.in_folder(self.path):
            return state
        state = next(filter(None, map(RunState.in_folder, reversed(self.checkpoints.steps().values()))), None)
        if state:
            log.warning("%s is missing or damaged, and is written again.", self.path / STATE)
        return state and state.model_copy(update={"progress": TrainState(), "files": {}})

    def has_steps(self) -> bool:
        return self.metrics.is_file() and b'"train/loss"' in self.metrics.read_bytes()

    def check_holds_nothing_else(self) -> None:
        """Refuse a folder that is no run's, and has something under a name that a run writes to."""
        if RunState.in_folder(self.path) or (self.checkpoints.steps() and self._has_run_config()):
            return
        stored = (self.path / name for name in ("config.json", "deepspeed.json", STATE, PERSONS, REFERENCE))
        ours = (*stored, self.paths, self.metrics, self.generations, self.rollouts, self.report, self.model.path)
        if clash := next(filter(os.path.lexists, (*ours, *self.checkpoints.others())), None):
            raise UserError(
                f"{clash} is not a shardtune run's, or {self.path / STATE} is missing or damaged. It would be "
                "overwritten. Choose another --output_dir."
            )

    def _has_run_config(self) -> bool:
        try:
            return {"format_version", "total_batch_size"} <= read_config(self.path / "config.json").keys()
        except UserError:
            return False

    def begin(self, state: RunState, engine_config: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Make the folder what it was at the checkpoint, or at the start."""
        state.model_copy(update={"progress": TrainState()}).write(self.path / STATE)
        write_json(self.path / "config.json", state.settings)
        write_json(self.path / "deepspeed.json", engine_config)
        if not checkpoint and self.checkpoints.steps():  # all are damaged, so these are all that is left of the run
            for path in filter(Path.exists, (self.model.path, self.metrics)):
                self.checkpoints.set_aside(path)
        self.checkpoints.rewind(state.progress.step)
        for lines in self.logs:
            with writing(lines.path):
                lines.start_with((checkpoint.folder / lines.path.name).read_bytes() if checkpoint else b"")
        if checkpoint and checkpoint.has_best:
            has_space = shutil.disk_usage(self.path).free > 2 * sum(checkpoint.state.files.values())
            copy = shutil.copyfile if has_space else link_weights  # links share a bad block
            with self.model.replacing(checkpoint.state.progress.best_step or 0) as staged:
                shutil.copytree(checkpoint.folder / BEST, staged, copy_function=copy, dirs_exist_ok=True)
                if base_of(staged) == checkpoint.state.settings["model"] != state.settings["model"]:
                    set_base(staged, state.settings["model"])  # this machine keeps it elsewhere

    def begin_on_other_node(self, state: RunState) -> None:
        """Its folder holds only parts of checkpoints."""
        state.model_copy(update={"progress": TrainState()}).write(self.path / STATE)
        self.checkpoints.rewind(state.progress.step)

    def end(self, state: RunState) -> None:
        listing = Listing(self.path)
        for lines in self.logs:
            lines.rewrite()
        with writing(self.path):
            listing.add([*self.model.weights(), self.metrics, self.generations])
        state.model_copy(update={"files": listing.sizes, "checksums": listing.checksums}).write(self.path / STATE)

    def changed_since(self, end: RunState) -> list[Path]:
        """The weights and logs that are not as the finished run left them. Each is named in a warning."""
        faults = {name: fault_of(self.path / name, size, end.checksums[name]) for name, size in end.files.items()}
        for name in filter(faults.get, faults):
            log.warning("%s is not as the run left it: it %s.", self.path / name, faults[name])
        return [self.path / name for name, fault in faults.items() if fault]


class LogFile:
    """A file that grows with the run. Checkpoints take it from memory, so no damage on disk gets into them."""

    def __init__(self, path: Path) -> None:
        self.path, self.content = path, bytearray()
        self.is_behind = False

    def start_with(self, content: bytes) -> None:
        self.content = bytearray(content)
        self.rewrite()

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self.content.splitlines())

    def append(self, row: Mapping[str, object]) -> None:
        """A full disk does not end the run here, as the next save may find or free some space."""
        before = len(self.content)
        self.content += json.dumps(row).encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.write(self.content[min(file.tell(), before) :])
            self.is_behind = False
        except OSError as error:
            if not self.is_behind:
                log.warning("Cannot write %s (%s). Its rows are kept in memory.", self.path, error.strerror)
            self.is_behind = True

    def rewrite(self) -> None:
        with writing(self.path):
            self.path.write_bytes(self.content)


class Description:
    """A model's folder without the weights. A job makes it once, as the background cannot ask a model in training."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.listing = folder, Listing(folder)

    def write(self, describe: Callable[[Path], None]) -> None:
        with replacing(self.folder, as_folder=True) as staged:
            describe(staged)
            self.listing = Listing(staged)
            self.listing.add(files_in(staged))

    def copy_to(self, target: Path) -> None:
        """The copy is checked, since it is about to get checksums of its own."""
        shutil.copytree(self.folder, target, dirs_exist_ok=True)
        for name, size in self.listing.sizes.items():
            if fault := fault_of(target / name, size, self.listing.checksums[name]):
                raise OSError(f"{self.folder / name} {fault}")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class ExportRecord(Manifest):
    step: int | None = None
    checksums: dict[str, str] = {}
    """Of the files that the export wrote, by their names in model/."""


class RunModel:
    """A run's model/. Each export replaces the one before it, and keeps what people have put there."""

    def __init__(self, path: Path, set_aside: Callable[[Path], None]) -> None:
        self.path, self.set_aside = path, set_aside
        self.record = path.with_name(f".{path.name}.json")

    def exported(self) -> ExportRecord:
        try:
            return ExportRecord.read(self.record)
        except UserError:
            return ExportRecord()

    def weights(self) -> list[Path]:
        return [path for path in self.path.glob("*.safetensors") if _WEIGHTS.fullmatch(path.name)]

    def others(self) -> set[str]:
        """The names of what people have put there."""
        ours = {Path(name).parts[0] for name in self.exported().checksums}
        return {path.name for path in self.path.iterdir()} - ours if ours else set()

    @contextmanager
    def replacing(self, step: int) -> Iterator[Path]:
        """A folder to fill with the model of `step`."""
        with replacing(self.path, as_folder=True) as staged:
            yield staged
            if has_users_readme(self.path):
                log.debug("%s is not shardtune's card, and is left as it is.", self.path / README)
                (staged / README).unlink(missing_ok=True)
            (listing := Listing(staged)).add(files_in(staged))
            self._keep_others(staged, listing.checksums)
        ExportRecord(step=step, checksums=listing.checksums).write(self.record)

    def _keep_others(self, staged: Path, new: dict[str, str]) -> None:
        """They are linked and not moved, so that a kill loses none. A file of ours that was edited is set aside."""
        as_written = new | self.exported().checksums
        for path in sorted(self.path.rglob("*")):
            name = str(path.relative_to(self.path))
            if _WEIGHTS.fullmatch(name):
                continue
            if path.is_dir() and not path.is_symlink():
                (staged / name).mkdir(exist_ok=True)
            elif name not in new and name not in CONFIGS:
                _link(path, staged / name)
            elif not path.is_file() or file_checksum(path) != as_written.get(name):
                self.set_aside(path)


def _link(file: Path, copy: Path) -> None:
    try:
        os.link(file, copy, follow_symlinks=False)
    except OSError:
        shutil.copy2(file, copy, follow_symlinks=False)
