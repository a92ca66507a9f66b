"""What a kind of data must supply to be trained by the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.examples import Examples, RankBatches
from shardtune.data.storage.load_modes import Mode
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.estimate.memory import Footprint
from shardtune.trainers.fast_paths import FastPaths


class Task(ABC):
    """Making one prepares its data and loads no weights."""

    unit: ClassVar[str]
    """What --total_batch_size counts."""

    train: Examples
    val: Examples | None
    fingerprint: str
    """Equal for tasks that have the same examples, wherever their files lie."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.data_versions: dict[str, int] = {}
        """Of the code that made examples of the files."""

    @classmethod
    def recognizes(cls, settings: TrainSettings) -> bool:
        """Whether the data is of this task's kind, by a quick look. It decides when --task is left out."""
        return False

    @classmethod
    def with_defaults(cls, settings: TrainSettings) -> TrainSettings:
        """`settings` with this task's defaults, checked as far as can be without reading the data."""
        return settings

    @classmethod
    def example_size(cls, settings: TrainSettings) -> int:
        """How many of `unit` one example is."""
        return 1

    @abstractmethod
    def report(self, world_size: int) -> tuple[dict[str, Any], list[str]]:
        """What was made of the data, as JSON values and as lines for people."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """The model's sizes, for the plan."""

    def advice(self) -> dict[str, str]:
        """The settings that suit this data best."""
        return {}

    def use_batch_size(self, size: int) -> None:
        self.settings = self.settings.with_values(batch_size=size)
        for examples in filter(None, (self.train, self.val)):
            examples.batch_size = size

    def previews(self) -> Iterator[dict[str, Any]]:
        raise UserError(f"There is no preview of --task {self.settings.task}. `plan` describes its data.")

    @abstractmethod
    def load_model(self, dtype: torch.dtype) -> nn.Module:
        """A module that takes a micro-batch's arrays by name and returns sums over it: "loss", and any others."""

    def check_model(self, ranks: Ranks) -> FastPaths:
        """Choose the paths that the model can take. Called on all ranks once it can run, before any batch is made."""
        return FastPaths()

    def speed_up(self, paths: FastPaths, ranks: Ranks) -> FastPaths:
        """Compile what can be. Called on all ranks, after `check_model`."""
        return paths

    def paths_taken(self, paths: FastPaths) -> FastPaths:
        """`paths`, with what has happened since the probe."""
        return paths

    @abstractmethod
    def place_data(self, ranks: Ranks) -> Mode:
        """Put the data where --load_mode says, if it fits. Called on all ranks, after `check_model`."""

    def scores(self, sums: Mapping[str, Tensor], supervised: int) -> dict[str, float]:
        """The validation metrics, from the module's sums over all examples."""
        return {"loss": sums["loss"].item() / supervised}

    def generate(self, ranks: Ranks) -> list[tuple[str, str]]:
        """A few prompts, each with what the model makes of it now. Called on all ranks."""
        return []

    @abstractmethod
    def flops(self, batches: RankBatches) -> float:
        """The arithmetic that a step's forward and backward passes need, on all ranks together."""

    @abstractmethod
    def describe_model(self, folder: Path) -> None:
        """Write all of a model folder but its weights. Called on one rank."""

    @classmethod
    def write_weights(cls, settings: TrainSettings, weights: dict[str, Tensor], folder: Path) -> None:
        """Complete a described folder with the module's state dict. It needs no data, so a checkpoint suffices."""
        save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, folder / "model.safetensors")
