"""What a source for a language model gives besides its samples."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.examples import Batch
from shardtune.data.order import source_names
from shardtune.data.pictures.store import Pictures
from shardtune.data.sample import Sample
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.lm.pretrained import Pretrained
from shardtune.trainers.sources.base import Line, Source, aligned

log = logging.getLogger(__name__)


class TextSource(Source):
    has_trees: ClassVar[bool]
    """Whether micro-batches are prefix trees, of any size, or else rows of one length."""
    has_tokenizer = True
    is_weighted = False
    pictures: Pictures | None = None

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.pretrained = Pretrained(settings)
        self.vocab_size = self.pretrained.vocabulary.size
        self.val_names = source_names(settings.val_data or settings.data) if settings.data_weights else []

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        return Pretrained.defaults(settings)

    @abstractmethod
    def probe_batches(self, batch_size: int, trees: bool, ranks: Ranks) -> Iterator[Batch]:
        """Micro-batches that stand for all that training will meet, the usual shape first. The same on all ranks."""

    @abstractmethod
    def prompts(self, count: int) -> list[tuple[list[int], int]]:
        """At most so many texts to show the model the start of: ids, and how many of them are the prompt."""

    @abstractmethod
    def caveats(self) -> list[Line]:
        """Those of the summary, which `preview` shows too."""

    @abstractmethod
    def sample_previews(self) -> Iterator[dict[str, Any]]: ...

    def previews(self) -> Iterator[dict[str, Any]]:
        for line in aligned(self.caveats()):
            log.info(line)
        return self.sample_previews()

    def prompt_end(self, prompt: list[int]) -> str:
        return self.decode(prompt)

    def describe_model(self, folder: Path) -> None:
        """Add to a model's folder how the model is to be prompted."""

    @cached_property
    def stop_ids(self) -> list[int]:
        tokenizer = self.pretrained.tokenizer if self.has_tokenizer else None
        return [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token else []

    def tokens_in_replies(self) -> set[int]:
        """The special tokens that the model is taught to write."""
        return set(self.stop_ids)

    def finds_tokenizer(self) -> bool:
        """For data that is ids already, and so needs none."""
        try:
            return self.pretrained.tokenizer is not None
        except UserError:
            if self.settings.tokenizer or self.settings.eos_token:
                raise
        return False

    def decode(self, ids: list[int]) -> str:
        if not self.has_tokenizer:
            return " ".join(map(str, ids))
        return str(self.pretrained.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def preview(self, split: str, sample: Sample) -> dict[str, Any]:
        ids, mask = sample.ids.tolist(), np.zeros(len(sample.ids), int)
        mask[sample.at_targets(np.arange(len(ids)))] = 1
        texts = [self.decode(ids[:end]) for end in sample.prompt_length + np.cumsum([0, *sample.runs()])]
        stretches = [after[len(before) :] for before, after in pairwise(texts)]
        shown = {"split": split, "input_ids": ids, "loss_mask": mask.tolist(), "prompt": texts[0]}
        shown["target"] = "".join(stretches[::2])
        if sample.mask is not None:
            shown["stretches"] = stretches
        if sample.weight != 1:
            shown["weight"] = sample.weight
        return shown
