"""From the settings that were asked for to those of the run. No other module changes a run's settings.

In rising order of weight: the task's defaults, the demo's or a trained model's, those that a resumed run has stored,
then a DeepSpeed file and the flags, which must agree. What is still open follows from the device and from the data.
"""

import hashlib
import logging
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardtune.configs.commands import GenerateSettings
from shardtune.configs.demo import DEMO
from shardtune.configs.devices import Device, find_gpu
from shardtune.configs.errors import UserError, shortened
from shardtune.configs.hub import HELD_OUT, HubData
from shardtune.configs.model import FourBitSettings, LanguageModelSettings
from shardtune.configs.parallel import PARALLEL
from shardtune.configs.plugins import check_trusted, is_object, names_code
from shardtune.configs.push import PushToHubSettings
from shardtune.configs.train import LENGTH, PRESETS, RunSettings, TrainSettings
from shardtune.configs.zero import engine_config, review_keys, stated_settings, turns_off
from shardtune.data.dialogue.render.prompting import AS_TRAINED, PERSONS, PROMPTING, Prompting
from shardtune.data.hub.download import data_at_hand
from shardtune.data.hub.models import model_file
from shardtune.data.io.files import check_run_is_apart, expand
from shardtune.data.storage.atomic import writing
from shardtune.trainers.distributed.hardware import device_at_hand, has_bf16
from shardtune.trainers.distributed.zero_check import check_engine_config
from shardtune.trainers.estimate.estimate import Estimate
from shardtune.trainers.lm import four_bit
from shardtune.trainers.lm.loading import at_commits
from shardtune.trainers.lm.pretrained import Pretrained
from shardtune.trainers.lm.trained import TrainedModel
from shardtune.trainers.models import spec_class
from shardtune.trainers.models.base import ModelSpec
from shardtune.trainers.scaling import check_scaling
from shardtune.trainers.schedule import Batching, Schedule
from shardtune.trainers.sources import SOURCES, source_class
from shardtune.trainers.sources.base import Source
from shardtune.trainers.sources.dialogue import DialogueSource
from shardtune.trainers.teacher import Teacher

log = logging.getLogger(__name__)

T = TypeVar("T", bound=RunSettings)
P = TypeVar("P", TrainSettings, GenerateSettings)

_CODE = {"model", "augment", "reader", "objective", "optimizer", "callbacks", "reward_funcs", "tools"}
"""The settings that may name code to import."""
_OF_PICTURES = ("train_projector", "train_vision_tower")
_NAMES = {"model", "tokenizer", "teacher", "data", "val_data", "split", "val_split"}
"""A source is handed these as local files and at commits. The run stores them as they were asked for."""


def resolve(
    command: RunSettings, world_size: int, device: Device, earlier: TrainSettings | None = None
) -> tuple[TrainSettings, Source, ModelSpec]:
    """The run's settings, which describe the same run on any number of ranks, its prepared data and its model.

    A run that goes on from `earlier` keeps its precision, total batch and warm-up, whatever its ranks and length now.
    Its groups of ranks shrink if the ranks do not fill them.
    """
    if earlier:
        earlier = earlier.with_values(**{name: math.gcd(getattr(earlier, name), world_size) for name in PARALLEL})
    asked = _or_demo(_resumed(command.as_run(), earlier) if earlier else command.as_run())
    settings = _before_data(asked, device, earlier, world_size)
    check_scaling(settings, world_size)
    if earlier:
        settings = settings.with_values(gradient_accumulation_steps=None, auto_max_length=False)
    counts_rows = settings.count_packed_rows and settings.gradient_accumulation_steps
    batching = Batching.of(settings, world_size, settings.example_size)
    settings = settings.with_values(
        total_batch_size=batching.total, batch_size=batching.batch_size, gradient_accumulation_steps=None
    )

    source = _source_of(settings)
    if source.settings.max_length != settings.max_length:  # some models take trees only up to a length
        check_scaling(source.settings, world_size)
    settings = source.settings
    if counts_rows and isinstance(source, DialogueSource):
        per_row = settings.max_length * len(source.train.rows) / source.train.samples.tokens
        batching = replace(batching, examples_per_step=max(round(batching.total * per_row), 1))
        source.settings = settings = settings.with_values(total_batch_size=batching.total)
    model = spec_class(settings)(source)

    schedule = Schedule(settings, len(source.train), batching.examples_per_step, settings.steps_per_batch)
    found = _in_steps(settings, schedule, earlier)
    if settings.auto_batch_size:
        most = -(-batching.rows // batching.groups) * model.footprint.example_rows
        bounds = cache(partial(source.bounds, batching.examples_per_step, trees=bool(model.expected_paths.trees)))
        least = Estimate(settings, model.footprint, device, world_size, bounds).but(batch_size=1)
        least = teacher_for(source, least).student if settings.has_live_teacher else least
        found["batch_size"] = least.largest_batch_size(most)
    settled = dict.fromkeys(("auto_batch_size", "auto_max_length", "count_packed_rows"), False)
    return settings.with_values(**found, **asked.model_dump(include=_NAMES), **settled), source, model


def open_source(command: RunSettings) -> Source:
    """The source alone, for looking at its data, which needs no batches."""
    return _source_of(_before_data(_or_demo(command.as_run()), device_at_hand()))


def resolve_without_data(command: RunSettings, world_size: int, device: Device) -> TrainSettings:
    """Enough settings for a language model's memory, which its config alone decides."""
    if command.as_run().has_live_teacher:
        raise UserError("A plan for --distill_on_policy needs --data, or it would leave out the teacher's memory.")
    settings = _for_task("tokens" if command.task == "tokens" else "dialogue", _at_hand(command.as_run()), device)
    check_scaling(settings, world_size)
    if not settings.gradient_accumulation_steps:
        return settings
    batching = Batching.of(settings, world_size, settings.example_size)
    return settings.with_values(total_batch_size=batching.total, batch_size=batching.batch_size)


def supposing(settings: TrainSettings, **changes: Any) -> TrainSettings:
    """What the plan tries for its advice. No run gets them."""
    return settings.with_values(**changes)


def with_models(asked: T, **folders: str) -> T:
    """With the folders of the models that runs or checkpoints stand for."""
    return asked.with_values(**folders) if folders else asked


def teacher_for(source: Source, student: Estimate) -> Teacher:
    """What the run says of --model, such as --load_in_4bit, is not about --teacher."""
    plain = LanguageModelSettings.parse({}).model_dump(exclude={"verbose", "trust_remote_code", "hub_commits"})
    plain |= {"model": source.settings.teacher, "teacher": None, "objective": None, "expert_parallel": 1}
    plain |= {"batch_size": student.settings.batch_size, "compile": False, "activation_checkpointing": False}
    settings = source.settings.with_values(**plain)
    stored = four_bit.defaults(settings.model, Pretrained(settings).config, FourBitSettings.parse({}))
    return Teacher(TrainSettings.of_command(settings.with_values(**stored), "eval"), source, student)


def _resumed(asked: TrainSettings, earlier: TrainSettings) -> TrainSettings:
    """`asked`, with the run's own value for each setting that it leaves out."""
    given = asked.given()
    for name in _CODE - given.keys():
        stored = getattr(earlier, name, None) or []
        for reference in stored if isinstance(stored, list) else [stored]:
            if names_code(reference) and not is_object(reference):
                check_trusted(reference, f"The run's stored --{name}", asked.trust_remote_code)
    length = earlier.model_dump(include=LENGTH)
    if any(given.get(name, value) != value for name, value in length.items()):  # one new limit replaces both
        length = dict.fromkeys(LENGTH)
    chosen = length | given | {"hub_commits": earlier.hub_commits | asked.hub_commits}
    folder = HubData.named_by(asked.data[0]) if len(asked.data) == 1 else None
    if folder and all(path.is_relative_to(folder.name) for path in earlier.data):  # it read that data set as files
        chosen["data"] = earlier.data
    if asked.precision == "auto":
        chosen["precision"] = earlier.precision
    return asked.with_defaults(**_stored(earlier)).with_values(**chosen)


def _stored(earlier: TrainSettings | None) -> dict[str, Any]:
    if earlier is None:
        return {}
    of_this_job = {"resume", "output_dir", "checkpoint_url", "verbose", "trust_remote_code"}
    of_this_job |= PushToHubSettings.model_fields.keys()
    gone = set() if earlier.cache_dir.is_dir() else {"cache_dir"}
    return earlier.model_dump(exclude=of_this_job | gone | earlier.unused(earlier.task))


def _or_demo(asked: TrainSettings) -> TrainSettings:
    if asked.model or asked.data:
        return asked
    log.info("No --model and no --data: running the demo, on model-written dialogues with a lighthouse keeper.")
    return asked.with_defaults(**DEMO)


def _before_data(
    asked: TrainSettings, device: Device, earlier: TrainSettings | None = None, world_size: int | None = None
) -> TrainSettings:
    """All that can be settled without preparing the data. A look at the data alone has no `world_size`."""
    _check_inputs(asked)
    settings = _at_hand(asked, earlier, world_size) if asked.trains else _to_score(asked, world_size)
    follows_model = settings.purpose not in ("train", "plan") and not SOURCES["features"].recognizes(settings)
    if follows_model and (path := model_file(settings.model, PROMPTING)):
        settings = as_trained(settings, Prompting.of_model(path))

    likely = (name for name, kind in SOURCES.items() if not settings.on_pairs and kind.recognizes(settings))
    task: str = settings.task or next(likely, "dialogue")
    if task == "features" and settings.purpose == "preview":
        raise UserError("There is no preview of --task features. `plan` describes its data.")
    if idle := sorted((asked.unused(task) - {"eval_steps"}) & asked.model_dump(exclude_defaults=True).keys()):
        without_lora = " without --use_lora" if any("lora" in name for name in idle) else ""
        log.warning("These have no effect on --task %s%s: --%s.", task, without_lora, ", --".join(idle))
    settings = _for_task(task, settings, device, earlier)
    if settings.min_lr > settings.learning_rate:
        raise UserError(f"--min_lr {settings.min_lr} is above --learning_rate {settings.learning_rate}.")
    return settings


def _check_inputs(asked: TrainSettings) -> None:
    if not asked.data:
        raise UserError("--data is missing. Name the files to train on, or leave out --model too for the demo.")
    local = [path for path in (*asked.data, *asked.val_data) if not HubData.named_by(path)]
    expand(path for path in local if not path.is_dir())  # refuses what is not there
    if asked.output_dir:
        data_sets = filter(None, map(HubData.named_by, (*asked.data, *asked.val_data)))
        check_run_is_apart(asked.output_dir, [*local, *(Path(data.name) for data in data_sets if data.is_folder)])
    if not asked.model:
        raise UserError("--model is missing. Give a Hugging Face hub name or a folder; for features, mlp.")
    asked.check_teacher(asked.trains, is_preview=asked.purpose == "preview")


def _at_hand(
    settings: TrainSettings, earlier: TrainSettings | None = None, world_size: int | None = None
) -> TrainSettings:
    """With the model at a commit, and hub data as local files. The model comes first, as data may take long."""
    commits = dict(settings.hub_commits)
    is_language_model = settings.task != "features" and (settings.task or not SOURCES["features"].recognizes(settings))
    model = at_commits(settings, commits) if is_language_model else {}
    if model and world_size and any(map(HubData.named_by, settings.data)):  # what is known so far, before a download
        pinned = settings.with_values(**model, hub_commits=commits)
        check_scaling(pinned.with_defaults(**Pretrained.defaults(pinned)), world_size)
    if settings.is_taught and settings.teacher:
        model["teacher"] = at_commits(LanguageModelSettings.parse({"model": settings.teacher}), commits)["model"]
    may_overlap = settings.allow_val_overlap or bool(earlier and earlier.val_split == "any")  # or it had not begun
    data = data_at_hand(settings, settings.cache_dir, commits, may_overlap)
    return settings.with_values(**model, **data, hub_commits=commits)


def _to_score(asked: TrainSettings, world_size: int | None) -> TrainSettings:
    """Unless a validation split is named, --data is scored: of data that comes in splits, the one that is held out."""
    asked = asked.with_defaults(val_ratio=0)
    if not (asked.val_data or asked.val_split or asked.val_ratio):
        asked = asked.with_defaults(split=HELD_OUT)
    settings = _at_hand(asked, world_size=world_size)
    return settings if settings.val_data or settings.val_ratio else settings.with_values(data_weights=[])


def _for_task(
    task: str, settings: TrainSettings, device: Device, earlier: TrainSettings | None = None
) -> TrainSettings:
    settings = settings.with_values(task=task)
    defaults = source_class(settings).defaults(settings) | _stored(earlier)
    settings = adopt_zero_config(settings.with_defaults(**defaults))
    if settings.disable_dropout:
        settings = settings.with_values(dropout=0, lora_dropout=0)
    if task != "tokens" and (steps := settings.eval_steps) is not None:  # the Trainer's name for the interval
        usual = defaults.get("eval_interval", TrainSettings.model_fields["eval_interval"].default)
        if settings.eval_interval not in (usual, steps):  # a run's config.json states the usual one
            raise UserError(f"--eval_steps {steps} contradicts --eval_interval {settings.eval_interval}. Keep one.")
        settings = settings.with_values(eval_interval=steps, eval_steps=None)
    if settings.precision == "auto":
        is_old = not find_gpu(device.name) and not device.is_cpu and not has_bf16(torch.device("cuda"))
        lacks_bf16 = device.is_cpu or is_old or turns_off(settings.deepspeed, "bf16")
        settings = settings.with_values(precision=defaults.get("precision", "fp32" if lacks_bf16 else "bf16"))
    return settings


def adopt_zero_config(settings: TrainSettings) -> TrainSettings:
    """`settings` with the values that their DeepSpeed file states. A value that contradicts a flag is refused."""
    file, fix = settings.deepspeed, 'Make them agree, or write "auto" in the file.'
    stated = stated_settings(settings, settings.trains)
    review_keys(file, settings.trains)
    for key, name, value in stated:
        chosen = settings.given().get(name, "auto")
        try:
            adopted = settings.with_values(**{name: value})
        except UserError as error:
            raise UserError(f"{file}: {key} counts as {error}") from error
        if chosen not in ("auto", getattr(adopted, name)):
            raise UserError(f"{file} sets {key} to {shortened(value)}, but --{name} is {chosen}. {fix}")
        settings = adopted
    if turns_off(file, precision := settings.precision):
        raise UserError(f"{file} sets {precision}.enabled to false, but --precision is {precision}. {fix}")
    if file not in PRESETS:
        check_engine_config(engine_config(settings, 1), file)
    return settings


def _source_of(settings: TrainSettings) -> Source:
    """Under --max_length auto, dialogues that did not fit are prepared again, as far as the model's positions allow."""
    source = source_class(settings)(settings)
    if settings.auto_max_length and isinstance(source, DialogueSource):
        longest = source.lengths.to_keep(1)
        length = min(longest, source.pretrained.positions or longest)
        if length > settings.max_length:
            return _source_of(settings.with_values(max_length=length))
    if isinstance(source, DialogueSource) and source.pictures:
        if not source.pretrained.adapter:  # which goes on with the modules that it has
            source.settings = settings.with_defaults(train_projector=True, train_vision_tower=settings.from_scratch)
    elif settings.trains and (flags := [name for name in _OF_PICTURES if getattr(settings, name)]):
        raise UserError(f"--{flags[0]} is for data with pictures, and this has none. Leave it out.")
    return source


def _in_steps(settings: TrainSettings, schedule: Schedule, earlier: TrainSettings | None) -> dict[str, Any]:
    """The settings that were shares of the run, or left open, now that its length is known."""
    warmup, as_begun = settings.warmup_steps, replace(schedule, settings=earlier or settings)
    return {
        "max_epochs": schedule.max_epochs,
        "warmup_steps": as_begun.in_steps(warmup) if warmup else schedule.warmup_steps,
        "checkpoint_interval": schedule.in_steps(settings.checkpoint_interval),
    }


def quantised_as_trained(asked: GenerateSettings, model: TrainedModel) -> GenerateSettings:
    """Replies are filed under their settings, so those must say whether the base is in 4 bits."""
    return asked.with_defaults(**four_bit.defaults(model.name, model.config, asked))


def as_trained(settings: P, trained: Prompting) -> P:
    """`settings`, with the defaults that give the prompts that a model was trained on."""
    style: str = trained.prompt_style
    if style == "file":
        source = str(trained.style_template).encode()
        file = settings.cache_dir / f"style_{hashlib.sha256(source).hexdigest()[:16]}.jinja"
        with writing(file):
            if not file.is_file() or file.read_bytes() != source:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(source)
        style = str(file)
    if trained.withholds_target and not (trained.target_speaker or settings.target_speaker):
        raise UserError(
            "The model was trained with a --target_speaker, whose name its folder lacks. Give that flag again, "
            f"or copy {PERSONS} from the run's folder to the model's."
        )
    rule = trained.history
    return settings.with_values(
        ablation_configs=settings.ablation_configs | {"trained": trained.ablation}
    ).with_defaults(
        **trained.model_dump(include=AS_TRAINED),
        prompt_style=style,
        ablation_config="trained",
        max_history=rule.most,
        history_strategy=rule.strategy,
        fixed_history_count=rule.count,
        history_ratio=rule.ratio,
        sample_seed=rule.seed if rule.strategy == "random" else None,
    )
