"""The dialogue task: learn a target's replies, with shared context computed once."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.configs.text import read_text
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.batches import DialogueExamples, Packing, padded_rows
from shardtune.data.dialogue.preparation import prepare_dialogues
from shardtune.data.dialogue.render.prompting import PROMPTING
from shardtune.data.dialogue.render.template import PLAIN_TEMPLATE, ChatTemplate
from shardtune.data.dialogue.samples import Sample
from shardtune.data.dialogue.trees import Forest
from shardtune.data.examples import Batch
from shardtune.data.storage.load_modes import Mode, place
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.compile_probe import descending
from shardtune.trainers.lm.probe import choose_tree_attention
from shardtune.trainers.tasks.language import LanguageTask

log = logging.getLogger(__name__)

_SAMPLES_TO_MEASURE = 20_000


class DialogueTask(LanguageTask):
    unit = "samples"
    varying_shapes = True
    train: DialogueExamples
    val: DialogueExamples | None

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.tokenizer.chat_template = self._choose_template()
        self.template = ChatTemplate(self.tokenizer)
        self.stop_ids = [self.template.end_of_turn_id, *self.stop_ids]

        prepared = prepare_dialogues(settings, self.template)
        self.counts, self.prompting, self.fingerprint = prepared.counts, prepared.prompting, prepared.fingerprint
        self.cache_entry = prepared.entry  # held, so that `cache prune` spares it
        self.data_versions = prepared.entry.versions
        if self.counts.highest_id >= self.vocab_size:
            raise UserError(
                f"The tokenizer of {settings.model} gives the id {self.counts.highest_id}, but the model has only "
                f"{self.vocab_size} embeddings. Use the tokenizer and chat template that belong to the model."
            )
        packing: Packing = "trees" if settings.share_prefixes else "unshared"
        shape = (settings.batch_size, settings.max_length, packing)
        self.train = DialogueExamples(prepared.train, *shape, settings.shuffle_unit, settings.seed)
        self.val = DialogueExamples(prepared.val, *shape, None, settings.seed) if len(prepared.val) else None
        if self.val is None and settings.val_ratio:
            log.warning("There is no validation: too few usable conversations to hold any out.")

    def _choose_template(self) -> str:
        """The template that is trained on, and exported, so that inference needs no setting to match it."""
        if self.settings.chat_template:
            template = read_text(self.settings.chat_template)
        elif self.tokenizer.chat_template:
            template = self.tokenizer.get_chat_template()
        else:
            log.info("%s has no chat template, so a plain one is used and exported with it.", self.settings.model)
            template = PLAIN_TEMPLATE
        if (thinking := self.settings.enable_thinking) is None:
            return template
        return f"{{%- set enable_thinking = enable_thinking | default({str(thinking).lower()}) %}}{template}"

    def report(self, world_size: int) -> tuple[dict[str, Any], list[str]]:
        counts, train, val = self.counts, len(self.train), len(self.val or ())
        expansion = (train + val) / counts.items
        tokens, computed = len(self.train.samples.ids), self._tokens_computed(world_size)
        facts = counts.model_dump(include={"items", "conversations", "items_without_target", "dropped", "truncated"})
        facts |= {"expansion_factor": expansion, "train_tokens": tokens, "train_tokens_computed": computed}
        lines = [
            f"Data: {counts.items:,} items in {counts.conversations:,} conversations -> {train + val:,} samples "
            f"({self.settings.extractor}, expansion x{expansion:.2f}): {train:,} train, {val:,} validation",
            f"Dropped: {_by_reason(counts.dropped)}. Truncated: {_by_reason(counts.truncated)}.",
            f"Tokens an epoch: {tokens:,} one by one, {'about ' * (train > _SAMPLES_TO_MEASURE)}{computed:,} "
            f"after sharing (x{tokens / computed:.2f})",
        ]
        return facts, [*lines, *self._notes()]

    def _notes(self) -> Iterator[str]:
        """Where the data is not used as its owner may expect."""
        counts, settings = self.counts, self.settings
        if counts.first_fault:
            yield f"The first bad record: {counts.first_fault}"
        if counts.conversations_in_both:
            yield f"{counts.conversations_in_both:,} conversations are in --val_data and --data, flattering val/loss."
        if counts.items_without_target:
            yield (
                f"In {counts.items_without_target:,} items no speaker of the context is known to be the target. "
                "--target_speaker names one."
            )
        if settings.target_speaker and not counts.target_turns:
            yield f"--target_speaker {settings.target_speaker} speaks in no context. Is it spelled right?"
        if settings.ablation.use_history and not counts.samples_with_history:
            yield "No sample has any history: no person has an earlier answer in another conversation."
        if settings.ablation.use_profile and not settings.ablation.use_context and not counts.samples_with_profile:
            yield f"No sample has a profile, which --ablation_config {settings.ablation_config} relies on."
        if counts.derivable_from_messages and not counts.derived:
            yield (
                f"Hint: only the last reply of each conversation is trained, and {counts.derivable_from_messages:,} "
                "earlier assistant replies are not. --extractor expanded trains on all of them."
            )
        elif counts.derivable - counts.derived >= counts.items:
            yield f"Hint: --extractor expanded would give up to {counts.items + counts.derivable:,} samples."

    def advice(self) -> dict[str, str]:
        has_more = self.counts.derivable_from_messages or self.counts.derivable >= self.counts.items
        return {"extractor": "expanded" if has_more else "continuation"}

    def _tokens_computed(self, world_size: int) -> int:
        """The tokens in the first epoch's micro-batches. For large data, an estimate from its first steps."""
        size, alone, packed = self.settings.total_batch_size, 0, 0
        for start in range(0, min(len(self.train), _SAMPLES_TO_MEASURE), size):
            samples = self.train.chosen(1, range(start, start + size))
            alone += sum(len(sample.ids) for sample in samples)
            packed += sum(part.tokens for part in self.train.pack(samples, world_size))
        return round(len(self.train.samples.ids) * packed / alone)

    def previews(self) -> Iterator[dict[str, Any]]:
        for split, examples in (("train", self.train), ("val", self.val)):
            for sample in examples.samples if examples else ():
                ids, start = sample.ids.tolist(), sample.prompt_length
                prompt, whole = self.decode(ids[:start]), self.decode(ids)
                yield {
                    "split": split,
                    "input_ids": ids,
                    "loss_mask": [0] * start + [1] * (len(ids) - start),
                    "prompt": prompt,
                    "target": whole[len(prompt) :],
                }

    def check_model(self, ranks: Ranks) -> FastPaths:
        paths = choose_tree_attention(self.model, self.settings, super().check_model(ranks), ranks)
        if not paths.trees:
            for examples in filter(None, (self.train, self.val)):
                examples.packing = "rows"
        return paths

    def probe_batches(self, ranks: Ranks) -> list[Batch]:
        rows, length = self.settings.batch_size, self.settings.max_length
        rng = np.random.default_rng(0)

        def samples(*lengths: int) -> list[Sample]:
            return [
                Sample(rng.integers(self.vocab_size, size=each, dtype=np.int32), (each + 1) // 2) for each in lengths
            ]

        if self.train.packing == "rows":
            counts = dict.fromkeys([rows, 1])
            return [padded_rows(samples(*[size] * count)) for count in counts for size in descending(length)]
        # No step has more tokens than its samples one by one.
        longest = int(self.train.samples.table["length"].max())
        sizes = descending(min(rows * length, self.settings.total_batch_size * longest))
        lengths = ([min(longest, size - start) for start in range(0, size, longest)] for size in sizes)
        return [Forest.of(samples(*each), share_prefixes=False).batch() for each in lengths]

    def describe_model(self, folder: Path) -> None:
        super().describe_model(folder)
        self.prompting.write(folder / PROMPTING)

    def place_data(self, ranks: Ranks) -> Mode:
        ids = [examples.samples.ids for examples in (self.train, self.val) if examples]
        return place(ids, self.settings.load_mode, ranks, host_work="prefix trees are built on the host")

    def generate(self, ranks: Ranks) -> list[tuple[str, str]]:
        samples, wanted = (self.val or self.train).samples, self.settings.eval_generations
        count = min(wanted, len(samples))
        chosen = [samples[index * len(samples) // count] for index in range(count)]
        prompts = [sample.ids[: sample.prompt_length].tolist() for sample in chosen]
        return list(zip(map(self._last_words, prompts), self.continue_texts(prompts, ranks), strict=True))

    def _last_words(self, prompt: list[int]) -> str:
        """The last line of the last message."""
        return self.decode(prompt).removesuffix(self.template.after_last_message).rpartition("\n")[2]


def _by_reason(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common()) or "none"
