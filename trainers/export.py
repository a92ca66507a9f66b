"""Model folders, from a running engine's weights or from a checkpoint."""

import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from shardtune.configs.errors import RunError, UserError
from shardtune.configs.train import ExportSettings, TrainSettings
from shardtune.data.storage.atomic import replacing
from shardtune.trainers.checkpoints.folder import Checkpoint
from shardtune.trainers.checkpoints.partitions import Partitions
from shardtune.trainers.checkpoints.run_folder import DESCRIPTION
from shardtune.trainers.tasks import TASKS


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


def export_checkpoint(asked: ExportSettings) -> Checkpoint:
    checkpoint = Checkpoint.named_by(asked.checkpoint)
    if asked.output_dir.exists() and (asked.output_dir.is_file() or any(asked.output_dir.iterdir())):
        raise UserError(f"{asked.output_dir} is not empty. Name a new folder as --output_dir.")
    # Whether code may run is for the one who exports to say, and not for the checkpoint.
    chosen = asked.model_dump(include={"model", "merge_lora", "trust_remote_code"}, exclude_none=True)
    write_model(
        TrainSettings.parse(checkpoint.state.settings | chosen),
        lambda draft: shutil.copytree(checkpoint.folder / DESCRIPTION, draft, dirs_exist_ok=True),
        Partitions(checkpoint.folder).state_dict(),
        checkpoint.state.progress.step,
        asked.output_dir,
    )
    return checkpoint
