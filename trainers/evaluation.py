"""Scoring a model on data, with the metrics of a run's validation."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.train import EvalSettings
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.examples import Examples, RankBatches
from shardtune.data.io.progress import progress
from shardtune.data.storage.atomic import writing
from shardtune.trainers.distributed.backends import backends_for
from shardtune.trainers.distributed.failures import explaining_memory
from shardtune.trainers.distributed.hardware import smallest_device
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.engine import Engine
from shardtune.trainers.feed import feed
from shardtune.trainers.plan import Plan, make_plan

log = logging.getLogger(__name__)


def score(plan: Plan, engine: Engine, examples: Examples, on_step: Callable[[RankBatches], object]) -> dict[str, float]:
    """Each example counts once, by its supervised items. Call it on all ranks, under `engine.inference()`."""
    size, everything = plan.batching.examples_per_step, range(len(examples))

    def steps() -> Iterator[RankBatches]:
        for batches in feed(examples, ((1, everything[at : at + size]) for at in everything[::size]), engine.ranks):
            on_step(batches)
            yield batches

    return plan.task.scores(*engine.sums(steps()))


def run_evaluation(settings: EvalSettings) -> dict[str, float]:
    """The metrics on all of --data, or on the validation split if the settings name one. Call it on every rank."""
    if not settings.model or not settings.data:
        raise UserError("eval needs --model and --data.")
    ranks = Ranks.from_environment()
    with ranks.connected():
        plan = make_plan(_for_scoring(settings), ranks.world_size, smallest_device(ranks))
        examples = plan.task.val or plan.task.train
        for line in plan.data_lines:
            log.info(line)
        with explaining_memory(plan.settings), backends_for(plan.settings):
            engine = Engine(plan, ranks, trains=False)
            with engine.inference(), progress("scoring", " samples", total=len(examples)) as bar:
                plan.task.check_model(ranks)
                scores = score(plan, engine, examples, lambda batches: bar.update(batches.samples))
        engine.close()
    return {"samples": len(examples), **scores}


def _for_scoring(settings: EvalSettings) -> EvalSettings:
    """A run's config.json may be given, so all in it that is about training is put aside."""
    settings = settings.with_values(from_scratch=False, use_lora=False, early_stopping_patience=None, dropout=0)
    settings = settings.with_values(max_steps=1, augment=None, class_sampling=[], activation_checkpointing=False)
    settings = settings.with_values(gradient_accumulation_steps=None).with_defaults(val_ratio=0)
    if not (Path(settings.model) / PROMPTING).is_file():
        return settings
    trained = Prompting.read(Path(settings.model) / PROMPTING)
    style: str = trained.prompt_style
    if style == "file":
        source = str(trained.style_template).encode()
        file = settings.cache_dir / f"style_{hashlib.sha256(source).hexdigest()[:16]}.jinja"
        with writing(file):
            if not file.is_file() or file.read_bytes() != source:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(source)
        style = str(file)
    return settings.with_values(
        ablation_configs=settings.ablation_configs | {"trained": trained.ablation}
    ).with_defaults(
        **trained.model_dump(include={"max_length", "max_context_turns"}), prompt_style=style, ablation_config="trained"
    )
