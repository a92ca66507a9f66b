"""Dialogues: each reply is a sample, and what samples share is computed once."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import UserError, refuse
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.preparation import needs_template, prepare_dialogues
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.dialogue.samples import DialogueExamples
from shardtune.data.examples import Batch, Layout
from shardtune.data.hub.models import model_file
from shardtune.data.order import Mixture, source_names
from shardtune.data.packing import Forest, Packing, padded_rows
from shardtune.data.pictures.marks import id_of
from shardtune.data.sample import Sample
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.estimate.memory import DataBounds
from shardtune.trainers.lm.compiling import descending
from shardtune.trainers.lm.pretrained import takes_pictures
from shardtune.trainers.objectives import objective_of
from shardtune.trainers.sources.base import DataSummary, Line, counted, spans_of
from shardtune.trainers.sources.text import TextSource

log = logging.getLogger(__name__)

_SHOWN_COUNTS = {
    *("items", "conversations", "dropped", "truncated"),
    *("items_without_target", "preference_pairs", "empty_prompts", "unused_fields"),
}
_SAMPLES_TO_MEASURE, _TOKENS_TO_MEASURE = 20_000, 50_000_000


class DialogueSource(TextSource):
    unit = "samples"
    group_size = 1
    """The samples of an example."""
    has_trees = True
    host_work = "prefix trees are built on the host"
    train: DialogueExamples
    val: DialogueExamples | None

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.template: ChatTemplate | None = None
        if needs_template(settings):
            self.template = ChatTemplate.chosen(self.pretrained.tokenizer, settings, self._tokens_in_data())
            self.stop_ids = [*self.template.stop_ids, *self.stop_ids]
        elif not self.finds_tokenizer():
            log.info("%s has no tokenizer, so ids are shown as numbers. --tokenizer names one.", settings.model)
            self.has_tokenizer = False

        prepared = prepare_dialogues(
            settings, self.template, self._for_pictures if takes_pictures(self.pretrained.config) else None
        )
        self.pictures = prepared.pictures
        self.counts, self.prompting, self.fingerprint = prepared.counts, prepared.prompting, prepared.entry.fingerprint
        if self.template:
            self.template.export(self.counts.template_needs)
        self.lengths = prepared.lengths
        self.cache_entry = prepared.entry  # held, so that `cache prune` spares it
        self.data_versions = prepared.entry.versions
        self._check_ids()
        self.stored = [samples.ids for samples in (prepared.train, prepared.val) if samples]
        if settings.data_weights:
            sizes = np.bincount(prepared.train.table["source"]) // self.group_size
            self.mixture = Mixture(source_names(settings.data), sizes.tolist(), settings.data_weights)
        counts_targets = objective_of(settings).per == "target"
        packing = Packing(settings.max_length, settings.share_prefixes, self.group_size, counts_targets)
        self.train = DialogueExamples(prepared.train, packing, settings.shuffle_unit, settings.seed, self.mixture)
        val = DialogueExamples(prepared.val, packing, None, settings.seed)
        self.val_spans = spans_of(self.val_names, np.bincount(val.rows["source"]).tolist())
        self.is_weighted = self.train.is_weighted or val.is_weighted
        self.val = val if len(val) else None
        if self.val is None and settings.val_ratio:
            log.warning("There is no validation: too few usable conversations to hold any out.")

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        """Dropout would set the model apart from its reference before it has learnt anything."""
        return super().defaults(settings) | ({"disable_dropout": True} if objective_of(settings).reference else {})

    def with_fields(self, by_split: Mapping[str, Mapping[str, NDArray[Any]]]) -> Self:
        source = copy(self)
        source.train = replace(self.train, fields=by_split.get("train", {}))
        source.val = self.val and replace(self.val, fields=by_split.get("val", {}))
        return source

    def with_pictures(self, add: Callable[[Batch], Batch]) -> Self:
        source = copy(self)
        source.train, source.val = (
            replace(self.train, with_pictures=add),
            self.val and replace(self.val, with_pictures=add),
        )
        return source

    def _for_pictures(self) -> ChatTemplate:
        settings, pretrained = self.settings, self.pretrained
        refuse([*obstacles_to_pictures(settings)])
        self.template = ChatTemplate.chosen(
            pretrained.tokenizer, settings, self._tokens_in_data(), pretrained.processor
        )
        self.stop_ids = [*self.template.stop_ids, *self.stop_ids]
        return self.template

    @property
    def splits(self) -> dict[str, DialogueExamples]:
        return {"train": self.train} | ({"val": self.val} if self.val else {})

    @property
    def longest_sample(self) -> int:
        return int(self.train.samples.table["length"].max())

    def _check_ids(self) -> None:
        settings, counts = self.settings, self.counts
        if counts.highest_id >= self.vocab_size:
            giver = counts.highest_id_in or f"The tokenizer of {settings.model}"
            raise UserError(
                f"{giver} gives the id {counts.highest_id}, but the model has only {self.vocab_size} embeddings. "
                "Use the tokenizer and chat template that belong to the model."
            )
        will_grow = settings.auto_max_length and settings.max_length != self.pretrained.positions
        if counts.first_too_long and not (settings.skip_bad_records or will_grow):
            raise UserError(
                f"{counts.first_too_long} has more ids than --max_length {settings.max_length}, and ids are never cut. "
                f"--max_length {self.lengths.to_keep(1)} takes all, if the model has so many positions, and "
                "--skip_bad_records drops those that are too long."
            )

    def _tokens_in_data(self) -> list[str]:
        """A model that was trained with special tokens in its data goes on so."""
        path = model_file(self.settings.model, PROMPTING)
        earlier = Prompting.read(path).special_tokens if path else []
        return list(dict.fromkeys([*earlier, *self.settings.special_tokens]))

    def summary(self, layout: Layout) -> DataSummary:
        counts, train, val = self.counts, len(self.train.rows), len(self.val or ())
        tokens, computed = self.train.samples.tokens, self._tokens_computed(layout)
        facts = counts.model_dump(include=_SHOWN_COUNTS) | {"notes": self._notes(), "train_tokens": tokens}
        facts |= {"expansion_factor": (train + val) / counts.items, "train_tokens_computed": computed}
        facts |= {"pictures": len(self.pictures)} if self.pictures else {}
        if whole := self.lengths.to_keep(1):
            facts["max_length_to_keep"] = {"95%": self.lengths.to_keep(0.95) or self.settings.max_length, "all": whole}

        origin = counted(counts.conversations, "conversations")
        if counts.items != counts.conversations:
            origin = f"{counted(counts.items, 'items')} in {origin}"
        advice: dict[str, str] = {}
        if self.group_size == 1:
            origin += f" (--extractor {self.settings.extractor})"
            advice["extractor"] = "expanded" if counts.leaves_many_replies else self.settings.extractor
        shared = f"{tokens:,}" if layout.trees else f"{tokens:,}, in padded rows without prefix sharing"
        if computed < tokens:
            about = "about " if train > self._samples_to_measure else ""
            shared = f"{about}{computed:,} ({tokens:,} without prefix sharing, {tokens / computed:.1f}x)"
        described = [
            ("data", f"{train:,} train and {val:,} validation {self.unit}, from {origin}"),
            ("pictures", self._pictures_text()),
            ("tokens in sources" if self.mixture else "tokens/epoch", shared),
        ]
        return DataSummary(facts, described, self.caveats(), advice)

    def _pictures_text(self) -> str:
        if not self.pictures:
            return ""
        samples = self.train.samples
        spread = [samples[index].ids for index in range(0, len(samples), -(-len(samples) // 1000))]
        share = sum(int((ids < 0).sum()) for ids in spread) / sum(map(len, spread))
        return f"{len(self.pictures):,} different ones, which are {share:.0%} of the samples' tokens"

    def caveats(self) -> list[Line]:
        lost = [("dropped", _by_reason(self.counts.dropped)), ("truncated", _by_reason(self.counts.truncated))]
        return [*lost, *(("note", note) for note in self._notes())]

    def _notes(self) -> list[str]:
        return [
            *self.counts.notes(self.settings, as_pairs=self.group_size > 1),
            *filter(None, [self.lengths.advice(self.pretrained.positions), self._note_on_weights()]),
        ]

    def _note_on_weights(self) -> str:
        """A field of that name may be about something else."""
        weights = self.train.rows["weight"][self.train.rows["weight"] != 1]
        if not len(weights):
            return ""
        return (
            f"{len(weights):,} {self.unit} count by their weight, from {weights.min():g} to {weights.max():g}. "
            "--columns weight=none ignores that field."
        )

    @cached_property
    def _samples_to_measure(self) -> int:
        return min(_SAMPLES_TO_MEASURE, _TOKENS_TO_MEASURE * len(self.train) // self.train.samples.tokens)

    def _tokens_computed(self, layout: Layout) -> int:
        """The tokens in the first epoch's micro-batches. For large data, an estimate from its first steps."""
        size, alone, packed = self.settings.total_batch_size, 0, 0
        for start in range(0, min(len(self.train), self._samples_to_measure), size):
            samples = self.train.samples_of(self.train.indices(1, range(start, start + size)))
            alone += sum(len(sample.ids) for sample in samples)
            packed += sum(part.tokens for part in self.train.packing.forests(samples, layout))
        return round(self.train.samples.tokens * packed / alone)

    def bounds(self, examples_per_step: int, world_size: int, trees: bool) -> DataBounds:
        """Any order may bring the longest examples together, and they may share nothing."""
        tables, row = [split.samples.table for split in self.splits.values()], self.settings.max_length

        def most(by_sample: NDArray[np.int32], count: int) -> int:
            by_example = by_sample.reshape(-1, self.group_size).sum(1, dtype=np.int64)
            if self.mixture:  # a small source may give an example several times in a step
                return count * int(by_example.max())
            return int(np.sort(by_example)[-count:].sum())

        targets = max(most(table["length"] - table["prompt_length"], examples_per_step) for table in tables)
        if not trees:
            longest = max(int(table["length"].max()) for table in tables)
            return DataBounds(-(-examples_per_step // world_size) * self.group_size, targets / row, longest / row)
        step, longest = (max(most(table["length"], count) for table in tables) for count in (examples_per_step, 1))
        # A forest is cut as evenly as can be, so no part exceeds a rank's share by more than one example.
        return DataBounds(min(step, step / world_size + longest) / row, targets / row)

    def sample_previews(self) -> Iterator[dict[str, Any]]:
        for split, examples in self.splits.items():
            for index in range(len(examples.rows)):
                yield self.preview_of(split, examples.samples_of(np.array([index])))

    def preview_of(self, split: str, samples: list[Sample]) -> dict[str, Any]:
        return self.preview(split, *samples)

    def preview(self, split: str, sample: Sample) -> dict[str, Any]:
        shown = super().preview(split, sample)
        if self.pictures:
            shown["images"] = [
                self.pictures.name(id_of(each)) for each in dict.fromkeys(shown["input_ids"]) if each < 0
            ]
            shown["input_ids"] = self.real_ids(shown["input_ids"])
        return shown

    def real_ids(self, ids: list[int]) -> list[int]:
        return [each if each >= 0 else self.pretrained.processor.token_id for each in ids]

    def decode(self, ids: list[int]) -> str:
        """A picture's hundreds of tokens are shown as one, with their count."""
        if not self.pictures:
            return super().decode(ids)
        token, text = self.pretrained.processor.token, super().decode(self.real_ids(ids))
        return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}(x{len(run[0]) // len(token)})", text)

    def tokens_in_replies(self) -> set[int]:
        """For large data, those in an even spread of its samples."""
        samples = self.train.samples
        special = {*self.pretrained.tokenizer.added_tokens_decoder, *self.stop_ids} if self.has_tokenizer else set()
        spread = map(samples.__getitem__, range(0, len(samples), -(-len(samples) // max(self._samples_to_measure, 1))))
        return {token for each in spread for token in special.intersection(each.at_targets(each.ids).tolist())}

    def probe_batches(self, rows: int, trees: bool, ranks: Ranks) -> Iterator[Batch]:
        length, rng = self.settings.max_length, np.random.default_rng(0)

        def sample(size: int) -> Sample:
            return Sample(rng.integers(self.vocab_size, size=size, dtype=np.int32), (size + 1) // 2)

        if not trees:
            for count, size in product(dict.fromkeys([rows, self.group_size]), descending(length)):
                yield padded_rows([sample(size) for _ in range(count)])
            return
        longest = self.longest_sample  # no step has more tokens than its samples one by one
        for size in descending(
            min(max(rows, self.group_size) * length, self.settings.total_batch_size * self.group_size * longest)
        ):
            samples = [sample(min(longest, size - start)) for start in range(0, size, longest)]
            yield Forest.of(samples, share_prefixes=False).batch()

    def describe_run(self, folder: Path) -> None:
        if self.template:
            self.prompting.write_persons(folder)

    def describe_model(self, folder: Path) -> None:
        if self.template:
            prompting = self.prompting if self.settings.export_profiles else self.prompting.without_profiles()
            prompting.write(folder / PROMPTING)
        if self.pictures:
            self.pretrained.processor.save(folder)

    def prompts(self, count: int) -> list[tuple[list[int], int]]:
        samples = (self.val or self.train).samples
        examples = len(samples) // self.group_size
        count = min(count, examples)
        chosen = [samples[index * examples // count * self.group_size] for index in range(count)]
        return [(each.ids[: each.prompt_length + each.runs()[0]].tolist(), each.prompt_length) for each in chosen]

    def prompt_end(self, prompt: list[int]) -> str:
        """The last line of the last message."""
        text = self.decode(prompt)
        return self.template.without_cue(text).rpartition("\n")[2] if self.template else text


def obstacles_to_pictures(settings: TrainSettings) -> Iterator[str]:
    if settings.is_taught or settings.draws_replies:
        yield f"The data has pictures, and {'a --teacher' if settings.is_taught else 'GRPO'} takes text alone."
    if settings.sequence_parallel > 1:
        yield "The data has pictures, which --sequence_parallel does not take. Give --sequence_parallel 1."


def _by_reason(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
