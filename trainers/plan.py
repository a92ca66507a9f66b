"""All that is decided before weights load. Mistakes in settings and data end here."""

import logging
import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from transformers import PreTrainedModel

from shardtune.configs.devices import Device
from shardtune.configs.errors import UserError
from shardtune.configs.train import RunSettings, TrainSettings
from shardtune.configs.zero import engine_config
from shardtune.data.examples import Layout, RankBatches
from shardtune.trainers.advice import Advice
from shardtune.trainers.estimate import table
from shardtune.trainers.estimate.estimate import Estimate, Work
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.loading import load_config
from shardtune.trainers.lm.refusals import trainable_model
from shardtune.trainers.lm.sizes import footprint_of
from shardtune.trainers.lm.trees.mixers import expected_paths
from shardtune.trainers.lm.vision_sizes import picture_tokens
from shardtune.trainers.lm.vocabulary import Vocabulary
from shardtune.trainers.models.base import ModelSpec
from shardtune.trainers.models.language import LanguageModelSpec
from shardtune.trainers.resolve import resolve, resolve_without_data, supposing, teacher_for
from shardtune.trainers.schedule import Batching, Schedule
from shardtune.trainers.sources.base import DataSummary, Line, Source, aligned, counted
from shardtune.trainers.sources.dialogue import DialogueSource
from shardtune.trainers.teacher import Teacher
from shardtune.trainers.validation import Validation

log = logging.getLogger(__name__)

_FEW_STEPS = 10
_SOURCE = "{name}: {share:.1%} of the examples; its {examples:,} are seen {times_seen:.2f} times in the run"


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    source: Source
    model: ModelSpec
    batching: Batching
    schedule: Schedule
    estimate: Estimate
    engine_config: dict[str, Any]
    data: DataSummary
    validation: Validation
    total_follows: bool
    """From --gradient_accumulation_steps."""
    teacher: Teacher | None = None

    def of(self, teacher: Teacher) -> "Plan":
        """The one by which an engine runs the teacher."""
        settings = teacher.model.settings
        config = engine_config(settings, 1, self.batching.world_size)
        return replace(self, settings=settings, model=teacher.model, estimate=teacher.estimate, engine_config=config)

    def layout(self, rank: int, paths: FastPaths) -> Layout:
        return self.batching.layout(rank, trees=bool(paths.trees))

    def advice(self) -> Advice:
        model = self.model
        empty_model = partial(_empty_model, model) if isinstance(model, LanguageModelSpec) else None
        return Advice(self.estimate, empty_model, self.total_follows)

    def _sources(self) -> list[dict[str, Any]]:
        return self.source.mixture.facts(self.schedule.total_examples) if self.source.mixture else []

    def facts(self) -> dict[str, Any]:
        """Of this run alone. Advice takes a search of other layouts."""
        return {
            "task": self.settings.task,
            "train_samples": len(self.source.train),
            "val_samples": len(self.source.val or ()),
            "dropped": {},
            **self.data.facts,
            **({"sources": self._sources()} if self.source.mixture else {}),
            "world_size": self.batching.world_size,
            "total_batch_size": self.batching.total,
            "batch_size": self.batching.batch_size,
            "grad_accum_steps": self.batching.accumulation_steps,
            "steps_per_epoch": self.schedule.steps_per_epoch,
            "total_steps": self.schedule.total_steps,
            "warmup_steps": self.schedule.warmup_steps,
            **table.as_json(self.estimate),
            **({"teacher": self.teacher.as_json(self.schedule)} if self.teacher else {}),
        }

    def as_json(self) -> dict[str, Any]:
        for_data = {f"recommended_{name}": value for name, value in self.data.advice.items()}
        return self.facts() | self.advice().as_json() | for_data

    def lines(self) -> list[str]:
        """What `train` says before it starts."""
        return aligned([*self._summary(), *([] if self.estimate.fits else self.advice().lines())])

    def lines_with_table(self) -> list[str]:
        """What `plan` says."""
        advice = self.advice().lines(f"--{name} {value}" for name, value in self.data.advice.items())
        waste = "" if self.model.expected_paths.trees else self.batching.waste_note() or ""
        return _with_table([*self._summary(), ("note", waste)], self.estimate, advice)

    def _summary(self) -> list[Line]:
        settings, schedule = self.settings, self.schedule
        steps = (
            f"{schedule.total_steps:,} ({schedule.steps_per_epoch:,} per epoch), learning rate "
            f"{settings.learning_rate:g}, {settings.lr_schedule}, {counted(schedule.warmup_steps, 'warm-up steps')}"
        )
        return [
            ("model", table.model_text(self.estimate)),
            ("in 4 bits", table.four_bits_text(self.estimate)),
            *self.data.described,
            *(("source", _SOURCE.format(**source)) for source in self._sources()),
            ("global batch size", self._batch_text()),
            ("steps", steps),
            *self.validation.lines(),
            ("memory", table.memory_text(self.estimate)),
            *(self.teacher.lines(self.schedule) if self.teacher else []),
            *self.data.caveats,
        ]

    def _batch_text(self) -> str:
        batching, example_rows = self.batching, self.model.footprint.example_rows
        total, rows = counted(batching.total, self.source.unit), max(batching.batch_size, example_rows)
        if self.model.expected_paths.trees:  # a step takes as many micro-batches as its trees fill
            return f"{total}, packed into micro-batches of up to {rows * self.settings.max_length:,} tokens"
        examples, groups = batching.rows, batching.groups
        size = min(rows // example_rows, math.ceil(examples / groups))
        steps = math.ceil(examples / (size * groups))
        at_most = "" if size * steps * groups == examples else "up to "
        each = f"{size:,} x {batching.example_size:,} tokens" if batching.example_size > 1 else f"{size:,}"
        sharing = batching.sequence_parallel
        ranks = f"{counted(groups, 'groups')} of {sharing} ranks" if sharing > 1 else counted(groups, "ranks")
        spread = f"{ranks}, {counted(steps, 'accumulation steps')}"
        return f"{total}, in micro-batches of {at_most}{each} ({spread})"


def make_plan(asked: RunSettings, world_size: int, device: Device, earlier: TrainSettings | None = None) -> Plan:
    settings, source, model = resolve(asked, world_size, device, earlier)
    batching = Batching.of(settings, world_size, settings.example_size)
    schedule = Schedule(settings, len(source.train), batching.examples_per_step, settings.steps_per_batch)
    if settings.early_stopping_patience and source.val is None:
        raise UserError("--early_stopping_patience needs validation data. Raise --val_ratio or give --val_data.")
    validation = Validation(settings, source, model)
    if (steps := schedule.total_steps) < _FEW_STEPS and steps != settings.max_steps:
        log.warning("The whole run has very few steps (%d). Lower --total_batch_size or raise --max_epochs.", steps)

    # The first step is a fair draw from the data, so the run's time is judged by it. Memory must hold any step.
    layout = batching.layout(0, trees=bool(model.expected_paths.trees))
    first = schedule.step(1).positions
    batches = source.usual_step(first, layout)
    rows = batches.tokens / settings.max_length if layout.trees else batches.samples * model.footprint.example_rows
    steps_in_full = schedule.total_examples * schedule.repeats / len(first)
    of_pictures = picture_tokens(batches) * batching.groups if model.footprint.vision.load else 0
    work = Work(replace(batches, micro_batches=[]), rows, steps_in_full, of_pictures)
    bounds = cache(partial(source.bounds, batching.examples_per_step, trees=layout.trees))
    estimate = Estimate(settings, model.footprint, device, world_size, bounds, work)
    config = engine_config(settings, batching.accumulation_steps, world_size)
    data, total_follows = source.summary(layout), bool(asked.as_run().gradient_accumulation_steps)
    teacher = teacher_for(source, estimate) if settings.is_taught else None
    estimate = teacher.student if teacher else estimate
    if isinstance(model, LanguageModelSpec) and isinstance(source, DialogueSource) and model.picture_inputs:
        source = source.with_pictures(model.picture_inputs.of)
    return Plan(settings, source, model, batching, schedule, estimate, config, data, validation, total_follows, teacher)


def _empty_model(model: LanguageModelSpec, **changes: Any) -> PreTrainedModel:
    if not changes:
        return model.empty_lm
    source = copy(model.source)
    source.settings = supposing(source.settings, **changes)
    return LanguageModelSpec(source).empty_lm


@dataclass(frozen=True)
class PlanWithoutData:
    """For a language model. Each sample is taken to be of full length."""

    estimate: Estimate
    advice: Advice

    def as_json(self) -> dict[str, Any]:
        return table.as_json(self.estimate) | self.advice.as_json()

    def lines_with_table(self) -> list[str]:
        summary = [
            ("model", table.model_text(self.estimate)),
            ("in 4 bits", table.four_bits_text(self.estimate)),
            ("data", f"none given, so each sample is taken to have {self.estimate.settings.max_length:,} tokens"),
            ("memory", table.memory_text(self.estimate)),
        ]
        return _with_table(summary, self.estimate, self.advice.lines())


def plan_without_data(asked: RunSettings, world_size: int, device: Device) -> PlanWithoutData:
    settings = resolve_without_data(asked, world_size, device)
    total_follows = bool(settings.gradient_accumulation_steps)
    config = load_config(settings.model, settings.trust_remote_code)

    @cache
    def empty_model(**changes: Any) -> PreTrainedModel:
        return trainable_model(supposing(settings, **changes), config, Vocabulary.of(settings.model, config))

    lm = empty_model()
    paths = expected_paths(lm, settings.max_length, settings.packing) if settings.task == "dialogue" else FastPaths()
    footprint = footprint_of(lm, settings, paths)
    examples = max(settings.total_batch_size // settings.example_size, 1)
    rows, length = examples * footprint.example_rows, settings.max_length
    step = RankBatches([], rows * length, rows, rows * length, rows * length * (length + 1) // 2)
    estimate = Estimate(settings, footprint, device, world_size, work=Work(step, rows)).but(model=asked.model)
    if settings.auto_batch_size:
        estimate = estimate.but(batch_size=estimate.largest_batch_size(1024))
    return PlanWithoutData(estimate, Advice(estimate, empty_model, total_follows))


def _with_table(summary: list[Line], estimate: Estimate, advice: list[Line]) -> list[str]:
    above = aligned([*summary, ("packing", table.packing_text(estimate.model.paths))])
    return [*above, "", *table.lines(estimate), "", *aligned(advice)]
