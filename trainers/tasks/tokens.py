"""The tokens task: learn every next token of a corpus, as in pre-training."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.examples import Batch
from shardtune.data.io.files import expand
from shardtune.data.storage.load_modes import Mode, place
from shardtune.data.tokenizer import load_tokenizer, vocabulary_digest
from shardtune.data.tokens.corpus import open_corpus
from shardtune.data.tokens.documents import holds_plain_text
from shardtune.data.tokens.manifest import is_manifest
from shardtune.data.tokens.shards import is_shard
from shardtune.data.tokens.windows import Windows
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.tasks.language import LanguageTask

log = logging.getLogger(__name__)

_TOTAL_BATCH_SIZE = 524_288
_VAL_TOKENS = 20 * _TOTAL_BATCH_SIZE
_PROMPT_TOKENS = 12


class TokensTask(LanguageTask):
    unit = "tokens"
    varying_shapes = False
    train: Windows
    val: Windows | None

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.corpus = open_corpus(settings, self.vocab_size, lambda: self.tokenizer)
        self.has_tokenizer = self._find_tokenizer()
        if self.has_tokenizer:
            self._check_tokenizer()

        shape = (settings.max_length, settings.batch_size, self.vocab_size)
        self.train = Windows(self.corpus.train, *shape, seed=settings.seed if settings.shuffle else None)
        cap = _VAL_TOKENS if settings.eval_steps is None else settings.eval_steps * settings.total_batch_size
        self.val = Windows(self.corpus.val, *shape, limit=cap // settings.max_length) if self.corpus.val else None
        self.fingerprint = self.corpus.fingerprint
        self.data_versions = next((source.entry.versions for source in self.corpus.sources if source.entry), {})

    @classmethod
    def recognizes(cls, settings: TrainSettings) -> bool:
        if any(is_shard(file) or is_manifest(file) for file in expand(settings.data)):
            return True
        is_for_dialogue = settings.columns or settings.extractor == "expanded" or settings.target_speaker
        return not is_for_dialogue and all(holds_plain_text(path, settings.text_field) for path in settings.data)

    @classmethod
    def with_defaults(cls, settings: TrainSettings) -> TrainSettings:
        settings = super().with_defaults(settings)
        rate = 6e-4 if settings.from_scratch else settings.learning_rate if settings.use_lora else 3e-5
        return settings.with_defaults(
            total_batch_size=max(1, _TOTAL_BATCH_SIZE // settings.max_length) * settings.max_length,
            learning_rate=rate,
            max_epochs=1,
        )

    @classmethod
    def example_size(cls, settings: TrainSettings) -> int:
        return settings.max_length

    def _find_tokenizer(self) -> bool:
        """Shards need none. A model that is only a config gets the one that they were made with, if it is at hand."""
        try:
            return self.tokenizer is not None
        except UserError:
            if self.settings.tokenizer:
                raise
        for manifest in self.corpus.manifests.values():
            with suppress(UserError):
                self.tokenizer = load_tokenizer(manifest.tokenizer)
                return True
        log.info("%s has no tokenizer, so no samples are generated. --tokenizer names one.", self.settings.model)
        return False

    def _check_tokenizer(self) -> None:
        for path, manifest in self.corpus.manifests.items():
            if vocabulary_digest(self.tokenizer, manifest.vocab_size) != manifest.vocab_sha256:
                ours = self.tokenizer.name_or_path
                mend = f", or add --tokenizer {manifest.tokenizer}" * self.settings.from_scratch
                raise UserError(
                    f"{path} says that the shards were made with the tokenizer {manifest.tokenizer}, whose ids mean "
                    f"other things than those of {ours}. Run `prepare` with --tokenizer {ours}{mend}."
                )

    def report(self, world_size: int) -> tuple[dict[str, Any], list[str]]:
        train, val, rule = self.corpus.train, self.corpus.val, self.corpus.rule
        facts = {
            "train_tokens": len(train),
            "val_tokens": len(val or ()),
            "val_rule": rule,
            "shards": len(train.shards),
            "dropped": dict(self.corpus.dropped),
        }
        order = "shuffled" if self.settings.shuffle else "in sequence"
        lines = [
            f"Data: {len(train):,} tokens in {len(train.shards):,} shard{'s' * (len(train.shards) > 1)} -> "
            f"{len(self.train):,} windows of {self.train.length:,}, {order}",
            f"Validation: {rule}",
        ]
        if val and self.val:
            lines[-1] += f", {len(val):,} tokens"
            if len(self.val) < self.val.available:
                lines[-1] += f", of which the same {self.val.targets:,} are scored each time (--eval_steps)"
            if len(val) > len(train):
                lines.append("Hint: more is held out than is trained on. Prepare the data with a smaller --shard_size.")
        if empty := self.corpus.dropped.get("empty"):
            lines.append(f"Dropped: {empty:,} empty documents.")
        return facts, lines

    def previews(self) -> Iterator[dict[str, Any]]:
        for split, windows in (("train", self.train), ("val", self.val)):
            for ids in map(windows.window, range(len(windows))) if windows else ():
                prompt, whole = (self._as_text(part) for part in (ids[:1], ids))
                yield {
                    "split": split,
                    "input_ids": ids,
                    "loss_mask": [0] + [1] * (len(ids) - 1),
                    "prompt": prompt,
                    "target": whole[len(prompt) :],
                }

    def _as_text(self, ids: list[int]) -> str:
        return self.decode(ids) if self.has_tokenizer else " ".join(map(str, ids))

    def probe_batches(self, ranks: Ranks) -> list[Batch]:
        """Those of a full step. An epoch's short last one runs as plain code, which is quicker than compiling."""
        windows = min(len(self.train), self.settings.total_batch_size // self.settings.max_length)
        own = self.train.rank_batches(1, range(windows), ranks.rank, ranks.world_size).micro_batches
        counts = set[int]().union(*ranks.gather({len(batch["ids"]) for batch in own if len(batch["labels"])}))
        rng = np.random.default_rng(0)
        return [{"ids": rng.integers(self.vocab_size, size=(rows, self.train.length))} for rows in sorted(counts)[::-1]]

    def place_data(self, ranks: Ranks) -> Mode:
        data = list(dict.fromkeys(windows.stream.tokens for windows in (self.train, self.val) if windows))
        return place(
            data, self.settings.load_mode, ranks, host_work="a step's tokens are too few to be worth GPU memory"
        )

    def scores(self, sums: Mapping[str, Tensor], supervised: int) -> dict[str, float]:
        loss = sums["loss"] / supervised
        return {"loss": loss.item(), "perplexity": loss.exp().item()}

    def generate(self, ranks: Ranks) -> list[tuple[str, str]]:
        windows, wanted = self.val or self.train, self.settings.eval_generations * self.has_tokenizer
        count, length = min(wanted, len(windows)), min(_PROMPT_TOKENS, windows.length // 2)
        prompts = [windows.window(index * len(windows) // count)[:length] for index in range(count)]
        return list(zip(map(self.decode, prompts), self.continue_texts(prompts, ranks), strict=True))
