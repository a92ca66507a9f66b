"""Model folders, from a running engine's weights, a checkpoint, an adapter or a quantised model."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from shardtune.configs.errors import RunError, UserError
from shardtune.configs.train import ExportSettings, ModelSettings, TrainSettings
from shardtune.data.storage.atomic import replacing
from shardtune.trainers.checkpoints.folder import Checkpoint
from shardtune.trainers.checkpoints.partitions import Partitions
from shardtune.trainers.checkpoints.run_folder import BEST, DESCRIPTION
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.lm.export import merge_adapter, write_dequantised
from shardtune.trainers.tasks import TASKS

log = logging.getLogger(__name__)

_OF_AN_ADAPTER = (
    "adapter_*",
    "*token*",
    "*config.json",
    "*.jinja",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "prompting.json",
)


def write_model(
    settings: TrainSettings, describe: Callable[[Path], object], weights: dict[str, Tensor], step: int, folder: Path
) -> None:
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise RunError(f"The weights at step {step} are not finite, and were not exported.")
    with replacing(folder, as_folder=True) as draft:
        describe(draft)
        try:
            TASKS[str(settings.task)].write_weights(settings, weights, draft)
        except SafetensorError as error:
            raise OSError(error) from error


def export(asked: ExportSettings) -> str:
    """Make the folder, and say what it holds."""
    if asked.output_dir.exists() and (asked.output_dir.is_file() or any(asked.output_dir.iterdir())):
        raise UserError(f"{asked.output_dir} is not empty. Name a new folder as --output_dir.")
    if asked.checkpoint and not adapter_folder.base_of(asked.checkpoint):
        return _export_checkpoint(Checkpoint.named_by(asked.checkpoint), asked)
    if not (model := str(asked.checkpoint or asked.model or "")):
        raise UserError("--checkpoint is required.")
    with replacing(asked.output_dir, as_folder=True) as draft:
        if not adapter_folder.base_of(model):
            write_dequantised(model, asked.trust_remote_code, draft)
            return "The model in bf16"
        for file in (file for pattern in _OF_AN_ADAPTER for file in Path(model).glob(pattern)):
            shutil.copyfile(file, draft / file.name)
        if asked.checkpoint and asked.model:
            adapter_folder.set_base(draft, _located(asked.model))
        if asked.merge_lora is not False:
            merge_adapter(draft, asked.trust_remote_code)
    return "The adapter" if asked.merge_lora is False else "The merged model"


def _export_checkpoint(checkpoint: Checkpoint, asked: ExportSettings) -> str:
    # Whether code may run is for the one who exports to say, and not for the checkpoint.
    chosen = asked.model_dump(include={"merge_lora", "trust_remote_code"}, exclude_none=True)
    settings, progress = TrainSettings.parse(checkpoint.state.settings | chosen), checkpoint.state.progress

    def describe(draft: Path) -> None:
        shutil.copytree(checkpoint.folder / DESCRIPTION, draft, dirs_exist_ok=True)
        if base := adapter_folder.base_of(draft):
            adapter_folder.set_base(draft, _located(asked.model or base))

    write_model(settings, describe, Partitions(checkpoint.folder).state_dict(), progress.step, asked.output_dir)
    if progress.best_step not in (None, progress.step):
        log.info("The best model so far is that of step %d, in %s.", progress.best_step, checkpoint.folder / BEST)
    return f"The model of step {progress.step}"


def _located(model: str) -> str:
    return ModelSettings.parse({"model": model}).model
