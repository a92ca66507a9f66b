"""The tokens task: learn every next token of a corpus, as in pre-training."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.formats.advice import dialogue_likeness
from shardtune.data.examples import Batch, Layout
from shardtune.data.io.files import expand
from shardtune.data.tokenizer import load_tokenizer, vocabulary_digest
from shardtune.data.tokens.corpus import open_corpus
from shardtune.data.tokens.documents import holds_plain_text
from shardtune.data.tokens.manifest import is_manifest
from shardtune.data.tokens.shards import is_shard
from shardtune.data.tokens.windows import Windows
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.head_probe import choose_head
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.tasks.base import DataSummary
from shardtune.trainers.tasks.language import LanguageTask

log = logging.getLogger(__name__)

_TOTAL_BATCH_SIZE = 524_288
_VAL_TOKENS = 20 * _TOTAL_BATCH_SIZE
_PROMPT_TOKENS = 12
_DROPPED = {"empty": "empty documents", "bad_record": "bad records"}


class TokensTask(LanguageTask):
    unit = "tokens"
    varying_shapes = False
    host_work = "a step's tokens are too few to be worth GPU memory"
    train: Windows
    val: Windows | None

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.corpus = open_corpus(settings, self.vocab_size, lambda: self.tokenizer)
        self.has_tokenizer = self._find_tokenizer()
        if self.has_tokenizer:
            self._check_tokenizer()

        shape = (settings.max_length, self.vocab_size)
        self.train = Windows(self.corpus.train, *shape, seed=settings.seed if settings.shuffle else None)
        cap = _VAL_TOKENS if settings.eval_steps is None else settings.eval_steps * settings.total_batch_size
        self.val = Windows(self.corpus.val, *shape, limit=cap // settings.max_length) if self.corpus.val else None
        self.stored = list(dict.fromkeys(windows.stream.tokens for windows in (self.train, self.val) if windows))
        self.fingerprint = self.corpus.fingerprint
        self.data_versions = self.corpus.versions

    @classmethod
    def recognizes(cls, settings: TrainSettings) -> bool:
        if any(is_shard(file) or is_manifest(file) for file in expand(settings.data)):
            return True
        is_for_dialogue = settings.columns or settings.extractor == "expanded" or settings.target_speaker
        if is_for_dialogue or not all(holds_plain_text(path, settings.text_field) for path in settings.data):
            return False
        likenesses = {path: dialogue_likeness(path) for path in settings.data}
        if set(likenesses.values()) == {"dialogue"} and not settings.text_field:
            log.info("%s is read as dialogues. --task tokens trains on it as raw text.", settings.data[0])
            return False
        for path in filter(likenesses.get, likenesses):
            log.warning(
                "%s seems to hold dialogues, but is taken for raw text, so every speaker's words are trained. "
                "--task dialogue%s trains only the replies, and --task tokens confirms raw text.",
                path,
                ", on the messages before a template wrote them," * (likenesses[path] == "rendered"),
            )
        return True

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        defaults = {"learning_rate": 6e-4 if settings.from_scratch else 3e-5} | super().defaults(settings)
        length = defaults["max_length"]
        return defaults | {"total_batch_size": max(1, _TOTAL_BATCH_SIZE // length) * length, "max_epochs": 1}

    def _find_tokenizer(self) -> bool:
        """Shards need no tokenizer. A model that is only a config gets the one that made them, if it is at hand."""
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

    def summary(self, layout: Layout) -> DataSummary:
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
        if dropped := self.corpus.dropped:
            lines.append(f"Dropped: {', '.join(f'{count:,} {_DROPPED[why]}' for why, count in dropped.items())}.")
        if self.corpus.first_fault:
            lines.append(f"The first bad record: {self.corpus.first_fault}")
        return DataSummary(facts, lines)

    def previews(self) -> Iterator[dict[str, Any]]:
        for split, windows in (("train", self.train), ("val", self.val)):
            for ids in map(windows.window, range(len(windows))) if windows else ():
                yield self.preview(split, ids, prompt_length=1)

    def probe(self, model: LanguageModel, batch_size: int, ranks: Ranks) -> FastPaths:
        paths = choose_head(model, self.expected_paths, ranks)
        return self.compiled(model, self._probe_batches(batch_size, ranks), paths, ranks)

    def _probe_batches(self, batch_size: int, ranks: Ranks) -> Iterator[Batch]:
        """The shapes of a full step. An epoch's short last one runs as plain code, which is quicker than compiling."""
        windows = min(len(self.train), self.settings.total_batch_size // self.settings.max_length)
        own = self.train.rank_batches(1, range(windows), Layout(batch_size, ranks.rank, ranks.world_size)).micro_batches
        counts = set[int]().union(*ranks.gather({len(batch["ids"]) for batch in own if len(batch["labels"])}))
        for rows in sorted(counts, reverse=True):
            yield {"ids": np.random.default_rng(0).integers(self.vocab_size, size=(rows, self.train.length))}

    def metrics(self, sums: Mapping[str, Tensor], supervised: float) -> dict[str, float]:
        return super().metrics(sums, supervised) | {"perplexity": (sums["loss"] / supervised).exp().item()}

    def generate(self, model: LanguageModel, ranks: Ranks) -> list[tuple[str, str]]:
        windows, wanted = self.val or self.train, self.settings.eval_generations * self.has_tokenizer
        count, length = min(wanted, len(windows)), min(_PROMPT_TOKENS, windows.length // 2)
        prompts = [windows.window(index * len(windows) // count)[:length] for index in range(count)]
        return list(zip(map(self.decode, prompts), self.continue_texts(model, prompts, ranks), strict=True))
