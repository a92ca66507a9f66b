"""Model folders, from a checkpoint, an adapter or a quantised model."""

import logging
import shutil
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.export import ExportSettings
from shardtune.configs.hub import at_revision, name_and_revision
from shardtune.configs.train import ModelSettings
from shardtune.data.hub.models import pinned
from shardtune.data.storage.atomic import replacing
from shardtune.trainers.checkpoints.finite import refuse_not_finite
from shardtune.trainers.checkpoints.folder import Checkpoint, first_whole, named_by
from shardtune.trainers.checkpoints.model_folder import write_model
from shardtune.trainers.checkpoints.partitions import Partitions
from shardtune.trainers.checkpoints.run_folder import BEST, DESCRIPTION
from shardtune.trainers.checkpoints.state import model_digest
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.lm.export import merge_adapter, write_dequantised

log = logging.getLogger(__name__)


def export(asked: ExportSettings) -> str:
    """Make the folder, and say what it holds."""
    if asked.output_dir.exists() and (asked.output_dir.is_file() or any(asked.output_dir.iterdir())):
        raise UserError(f"{asked.output_dir} is not empty. Name a new folder as --output_dir.")
    if asked.checkpoint and not adapter_folder.base_of(asked.checkpoint):
        return _export_checkpoint(first_whole(named_by(asked.checkpoint)), asked)
    if not asked.checkpoint and not asked.model:
        raise UserError("--checkpoint is required.")
    model = str(asked.checkpoint or adapter_folder.fetched(_located(str(asked.model), asked.revision)))
    with replacing(asked.output_dir, as_folder=True) as draft:
        if not adapter_folder.base_of(model):
            write_dequantised(model, asked.trust_remote_code, draft)
            return "The model in bf16"
        for file in (file for pattern in adapter_folder.FILES for file in Path(model).glob(pattern)):
            shutil.copyfile(file, draft / file.name)
        if asked.checkpoint:
            _move_base(draft, asked)
        if asked.merge_lora is not False:
            merge_adapter(draft, asked.trust_remote_code)
    return "The adapter" if asked.merge_lora is False else "The merged model"


def _export_checkpoint(checkpoint: Checkpoint, asked: ExportSettings) -> str:
    # Whether code may run is for the one who exports to say, and not for the checkpoint.
    chosen = asked.model_dump(include={"merge_lora", "trust_remote_code"}, exclude_none=True)
    settings, progress = checkpoint.state.train_settings().model_copy(update=chosen), checkpoint.state.progress
    merges_own_base = settings.use_lora and settings.merge_lora and not asked.model and Path(settings.model).is_dir()
    if merges_own_base and checkpoint.state.model_digest not in ("", model_digest(settings)):
        raise UserError(f"{settings.model} holds other weights than the run began with. Name the base in --model.")

    def describe(draft: Path) -> None:
        shutil.copytree(checkpoint.folder / DESCRIPTION, draft, dirs_exist_ok=True)
        if adapter_folder.base_of(draft):
            _move_base(draft, asked)

    saved = Partitions(checkpoint.folder)
    refuse_not_finite(weights := saved.state_dict(), saved.pieces, progress.step)
    write_model(settings, describe, weights, asked.output_dir)
    if progress.best_step not in (None, progress.step):
        log.info("The best model so far is that of step %d, in %s.", progress.best_step, checkpoint.folder / BEST)
    return f"The model of step {progress.step}"


def _move_base(adapter: Path, asked: ExportSettings) -> None:
    """To --model and --revision. The hub name that it has already keeps its commit."""
    name, commit = name_and_revision(str(adapter_folder.base_of(adapter)))
    if asked.revision or asked.model not in (None, name):
        adapter_folder.set_base(adapter, _located(asked.model or name, asked.revision))
    else:
        adapter_folder.set_base(adapter, at_revision(name, commit))


def _located(model: str, revision: str | None) -> str:
    """A folder in full, or a hub name at a commit."""
    model = ModelSettings.parse({"model": model}).model
    return model if Path(model).is_dir() else pinned(at_revision(model, revision), {})
