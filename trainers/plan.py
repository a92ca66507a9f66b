"""All that is decided before weights load. Mistakes in settings and data end here."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardtune.configs.demo import DEMO
from shardtune.configs.devices import Device, find_gpu
from shardtune.configs.errors import UserError
from shardtune.configs.train import Precision, TrainSettings
from shardtune.configs.zero import adopt_zero_config, engine_config
from shardtune.data.examples import RankBatches
from shardtune.data.io.files import expand
from shardtune.trainers.distributed.hardware import device_at_hand, has_bf16
from shardtune.trainers.estimate.estimate import Estimate, Work
from shardtune.trainers.lm.loading import empty_model, load_config
from shardtune.trainers.lm.sizes import Sizes
from shardtune.trainers.schedule import Batching, Schedule
from shardtune.trainers.tasks.base import Task
from shardtune.trainers.tasks.dialogue import DialogueTask
from shardtune.trainers.tasks.features import FeaturesTask
from shardtune.trainers.tasks.language import LanguageTask
from shardtune.trainers.tasks.tokens import TokensTask

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task]] = {"features": FeaturesTask, "tokens": TokensTask, "dialogue": DialogueTask}

_FEW_STEPS = 10


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    """Resolved: given back, they describe the same run on any number of ranks."""
    task: Task
    batching: Batching
    schedule: Schedule
    estimate: Estimate
    engine_config: dict[str, Any]
    data_facts: dict[str, Any]
    data_lines: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "task": self.settings.task,
            "train_samples": len(self.task.train),
            "val_samples": len(self.task.val or ()),
            "dropped": {},
            **self.data_facts,
            "world_size": self.batching.world_size,
            "total_batch_size": self.batching.total,
            "batch_size": self.batching.batch_size,
            "grad_accum_steps": self.batching.accumulation_steps,
            "steps_per_epoch": self.schedule.steps_per_epoch,
            "total_steps": self.schedule.total_steps,
            "warmup_steps": self.schedule.warmup_steps,
            **self.estimate.as_json(),
            **{f"recommended_{name}": value for name, value in self.task.advice().items()},
        }

    def lines(self) -> list[str]:
        settings, batching, schedule = self.settings, self.batching, self.schedule
        stage = self.engine_config["zero_optimization"]["stage"]
        *table, advice = self.estimate.lines()
        return [
            f"Model: {settings.model}, {settings.precision}, ZeRO-{stage}, world size {batching.world_size}",
            *self.data_lines,
            f"Batch: {batching.total:,} {self.task.unit} a step, batch size {batching.batch_size}, "
            f"accumulation steps {batching.accumulation_steps}",
            *filter(None, [batching.waste_note()]),
            f"Steps: {schedule.total_steps:,} in all, {schedule.steps_per_epoch:,} an epoch; learning rate "
            f"{settings.learning_rate:g}, {settings.lr_schedule} after {schedule.warmup_steps} of warm-up",
            *table,
            " ".join([advice, *(f"--{name} {value}" for name, value in self.task.advice().items())]),
        ]


def make_plan(
    settings: TrainSettings, world_size: int, device: Device, continuing: TrainSettings | None = None
) -> Plan:
    """A run that is `continuing` keeps its total batch and its warm-up, whatever its ranks and length are now."""
    kind, settings = _settle(settings, device)
    if continuing:
        settings = settings.with_values(gradient_accumulation_steps=None).with_defaults(
            total_batch_size=continuing.total_batch_size, warmup_steps=continuing.warmup_steps
        )
    batching = Batching.of(settings, world_size, kind.example_size(settings))
    settings = settings.with_values(total_batch_size=batching.total, gradient_accumulation_steps=None)

    task = kind(settings)
    estimate = Estimate(settings, task.footprint(), device, world_size, Work(0, 1, None))  # memory needs no work
    if settings.auto_batch_size:
        size = estimate.largest_batch_size(-(-batching.examples_per_step // world_size))
        settings, batching = (
            settings.with_values(batch_size=size, auto_batch_size=False),
            replace(batching, batch_size=size),
        )
        task.use_batch_size(size)

    schedule = Schedule(settings, len(task.train), batching.examples_per_step)
    if settings.early_stopping_patience and task.val is None:
        raise UserError("--early_stopping_patience needs validation data. Raise --val_ratio or give --val_data.")
    if schedule.total_steps < _FEW_STEPS and schedule.total_steps != settings.max_steps:
        log.warning(
            "The whole run has very few steps (%d). Lower --total_batch_size or raise --max_epochs.",
            schedule.total_steps,
        )
    settings = settings.with_values(max_epochs=schedule.max_epochs, warmup_steps=schedule.warmup_steps)
    estimate = replace(estimate, settings=settings, work=_work(task, schedule, world_size))
    config = engine_config(settings, batching.accumulation_steps, world_size)
    return Plan(settings, task, batching, schedule, estimate, config, *task.report(world_size))


def estimate_without_data(settings: TrainSettings, world_size: int, device: Device) -> Estimate:
    """The memory of a language model, which its config alone decides. Each sample is taken to be of full length."""
    settings = adopt_zero_config(LanguageTask.with_defaults(settings))
    settings = settings.with_values(precision=_precision(settings.precision, device))
    lm = empty_model(load_config(settings.model, settings.trust_remote_code), settings.trust_remote_code)
    sizes, length = Sizes(lm, settings), settings.max_length
    is_tokens = settings.task == "tokens"
    rows = TokensTask.with_defaults(settings).total_batch_size // length if is_tokens else settings.total_batch_size
    step = RankBatches([], rows * length, rows, rows * length, rows * length * (length + 1) // 2)
    work = Work(sizes.flops(step), max(rows / world_size, 1), None)
    estimate = Estimate(settings, sizes.footprint(), device, world_size, work)
    return estimate.but(batch_size=estimate.largest_batch_size(1024)) if settings.auto_batch_size else estimate


def _work(task: Task, schedule: Schedule, world_size: int) -> Work:
    """Judged by the first step, which is a fair draw from the data."""
    batches = task.train.rank_batches(1, schedule.step(1).positions, 0, world_size)
    last = schedule.step(schedule.total_steps)
    examples = (last.epoch - 1) * len(task.train) + last.positions.stop
    rows = batches.tokens / task.settings.max_length if isinstance(task, LanguageTask) else batches.samples
    return Work(task.flops(batches), rows / world_size, examples / len(schedule.step(1).positions))


def open_task(settings: TrainSettings) -> Task:
    kind, settings = _settle(settings, device_at_hand())
    return kind(settings)


def _settle(settings: TrainSettings, device: Device) -> tuple[type[Task], TrainSettings]:
    """The task, and the settings with all that follows from it, from the DeepSpeed file and from the device."""
    if not settings.model and not settings.data:
        log.info("No --model and no --data: running the demo, on model-written dialogues with a lighthouse keeper.")
        settings = settings.with_defaults(**DEMO)
    if not settings.data:
        raise UserError("--data is missing. Name the files to train on, or leave out --model too for the demo.")
    expand(path for path in (*settings.data, *settings.val_data) if not path.is_dir())  # refuses what is not there
    if not settings.model:
        raise UserError("--model is missing. Give a Hugging Face hub name or a folder; for features, mlp.")

    name: str = settings.task or next((name for name, kind in TASKS.items() if kind.recognizes(settings)), "dialogue")
    kind = TASKS[name]
    settings = kind.with_defaults(settings.with_values(task=name))
    settings = adopt_zero_config(settings, kind.example_size(settings))
    settings = settings.with_values(precision=_precision(settings.precision, device))
    if settings.min_lr > settings.learning_rate:
        raise UserError(f"--min_lr {settings.min_lr} is above --learning_rate {settings.learning_rate}.")
    return kind, settings


def _precision(asked: Precision, device: Device) -> Precision:
    if asked != "auto":
        return asked
    is_old = not find_gpu(device.name) and not device.is_cpu and not has_bf16(torch.device("cuda"))
    return "fp32" if device.is_cpu or is_old else "bf16"
