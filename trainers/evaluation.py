"""Scoring a model on data, with the metrics of a run's validation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import cast

from torch import Tensor

from shardtune.configs.commands import EvalSettings, ReferenceSettings
from shardtune.configs.errors import UserError
from shardtune.configs.model import FourBitSettings
from shardtune.configs.objective import OBJECTIVE_OPTIONS
from shardtune.configs.plugins import check_trusted
from shardtune.configs.train import TrainSettings
from shardtune.data.examples import Examples, Layout, RankBatches
from shardtune.data.io.progress import progress
from shardtune.data.tokenizer import vocabulary_digest
from shardtune.trainers.checkpoints.serving import model_to_use, starting_model, with_model_to_use
from shardtune.trainers.checkpoints.state import RunState
from shardtune.trainers.distributed.hardware import smallest_device
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.engine import Engine, loaded
from shardtune.trainers.objectives import objective_of
from shardtune.trainers.plan import Plan, make_plan
from shardtune.trainers.reference import with_reference
from shardtune.trainers.sources.base import Live
from shardtune.trainers.sources.dialogue import DialogueSource
from shardtune.trainers.teaching import with_teacher

log = logging.getLogger(__name__)

Report = Callable[[str, float], object]
"""It is told on all ranks what is being done, and the share of that which is."""


def measure(
    plan: Plan, layout: Layout, engine: Engine, examples: Examples, step: int, report: Report
) -> dict[str, float]:
    """The loss with its metrics, and the scores of replies. Call it on all ranks, under `engine.inference()`."""
    live = Live(engine, layout, plan.schedule.total_steps, report)
    with engine.drawing() if plan.settings.draws_replies else nullcontext():
        losses = _losses(plan, engine, examples, live) if plan.source.has_val_loss else {}
        answering = partial(report, "answering")
        scores = plan.validation.scores(engine.module, engine.ranks, step, live.total_steps, answering)
    return losses | {name: score for name, score in scores.items() if name not in losses}


def _losses(plan: Plan, engine: Engine, examples: Examples, live: Live) -> dict[str, float]:
    """Each example counts once, by its supervised items."""
    size = plan.batching.examples_per_step

    def steps(span: range) -> Iterator[RankBatches]:
        for number, batches in enumerate(plan.source.val_steps(examples, span, size, live)):
            live.report("evaluating", (span.start + number * size) / len(examples))
            yield batches

    if not plan.source.val_spans:
        return plan.model.metrics(*engine.sums(steps(range(len(examples)))))
    by_source = {name: engine.sums(steps(span)) for name, span in plan.source.val_spans.items()}
    totals: dict[str, Tensor] = {}
    for sums, _ in by_source.values():
        totals |= {name: totals.get(name, 0) + total for name, total in sums.items()}
    losses = {f"loss/{name}": sums["loss"].item() / count for name, (sums, count) in by_source.items()}
    return plan.model.metrics(totals, sum(count for _, count in by_source.values())) | losses


def run_evaluation(settings: EvalSettings) -> dict[str, float]:
    """The metrics on all of --data, or on the validation split if the settings name one. Call it on every rank."""
    if not settings.model or not settings.data:
        raise UserError("eval needs --model and --data.")
    settings, used = with_model_to_use(settings)
    if (run := used.state) and settings.objective and settings.objective == run.settings.get("objective"):
        settings = _with_objective_of(run.train_settings(), settings)
    ranks = Ranks.from_environment()
    with ranks.connected(), ExitStack() as held:
        plan = make_plan(settings, ranks.world_size, smallest_device(ranks))
        for line in plan.data.lines:
            log.info(line)
        if objective_of(plan.settings).reference:
            start = _reference_plan(settings, used.state, cast(DialogueSource, plan.source), ranks)
            with loaded(start, ranks) as reference:
                plan, _ = with_reference(plan, *reference)
            del reference
        plan = held.enter_context(with_teacher(plan, ranks))
        examples = plan.source.val or plan.source.train
        with loaded(plan, ranks) as (engine, layout), progress("evaluating", " samples", total=len(examples)) as bar:

            def report(activity: str, share: float) -> None:
                bar.set_description(activity, refresh=False)
                bar.update(round(share * len(examples)) - bar.n)

            scores = measure(plan, layout, engine, examples, used.step or 0, report)
    return {"samples": len(examples), **scores}


def _with_objective_of(run: TrainSettings, asked: EvalSettings) -> EvalSettings:
    """`asked`, with the run's own value for each option of the objective that it leaves out."""
    as_trained = run.model_dump(include=OBJECTIVE_OPTIONS | ({"max_new_tokens"} if run.draws_replies else set()))
    for tool in () if "tools" in asked.given() else run.tools:
        check_trusted(tool, "The run's stored --tools", asked.trust_remote_code)
    as_trained["hub_commits"] = {name: commit for name, commit in run.hub_commits.items() if name == run.teacher}
    return EvalSettings.parse(as_trained | asked.given())


def _reference_plan(settings: EvalSettings, run: RunState | None, scored: DialogueSource, ranks: Ranks) -> Plan:
    """The same, for the model that the scored one was trained from."""
    if settings.reference_model:
        named = model_to_use(settings.reference_model, settings.cache_dir, settings.trust_remote_code)
        start, run = {"model": named.name, "revision": None} | scored.settings.four_bit, None
    elif run and run.settings.get("objective") == settings.objective and not run.settings["from_scratch"]:
        named = starting_model(run, settings.trust_remote_code)
        as_begun = {"revision", "hub_commits", "tokenizer", *FourBitSettings.__annotations__}
        start = run.train_settings().model_dump(include=as_begun)
        start["model"] = named.name
    else:
        raise UserError("Rewards are relative to the model that training began with. Name it as --reference_model.")
    if scored.pictures:
        start["processor_kwargs"] = scored.pretrained.processor.options
    asked = ReferenceSettings.parse(settings.given() | start | {"special_tokens": scored.prompting.special_tokens})
    plan = make_plan(asked, ranks.world_size, smallest_device(ranks))
    if run and not run.began_with(plan.settings):
        raise UserError(f"{asked.model} has changed since the run began. Name what it was as --reference_model.")
    tokenizers = (source.pretrained.tokenizer for source in (scored, cast(DialogueSource, plan.source)))
    if len({vocabulary_digest(each, scored.counts.highest_id + 1) for each in tokenizers}) > 1:
        raise UserError(f"{asked.model} has another vocabulary than {settings.model}, so it cannot be its reference.")
    return plan
