"""A `generate` job from start to end."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shardtune.configs.commands import GenerateSettings, SamplingSettings
from shardtune.data.io.progress import progress
from shardtune.data.storage.cache import model_digest
from shardtune.data.storage.checksums import Checksum
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.generation.journal import Journal, claimed
from shardtune.trainers.generation.plan import GenerationPlan
from shardtune.trainers.generation.score_keeper import ScoreKeeper
from shardtune.trainers.lm.picture_inputs import PictureInputs
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.replies.completions import read_completions
from shardtune.trainers.replies.decoding import Request, requests_for
from shardtune.trainers.replies.pictures import by_content
from shardtune.trainers.replies.rewards import RewardFailed
from shardtune.trainers.replies.sampler import Replies, Sampler
from shardtune.trainers.replies.scores import usual_scores

log = logging.getLogger(__name__)


def run_generation(settings: GenerateSettings) -> dict[str, Any]:
    """Write the output, and return what `generate --json` prints. Call it on every rank."""
    ranks = Ranks.from_environment()
    with ranks.connected(), ExitStack() as held:
        plan = GenerationPlan(settings)
        file = held.enter_context(claimed(settings.output)) if ranks.is_main else None
        if settings.prompts_only:
            return ranks.from_main(plan.write_prompts)
        folder = Path(plan.model.name)  # a hub name is at a commit by now
        weights = model_digest(folder, settings.cache_dir) if folder.is_absolute() else plan.model.name
        ranks.check_same("prompts", job := _digest(plan, weights))
        keeper = ScoreKeeper(plan.settings, plan.used, weights, plan.files, plan.history, plan.pictures)
        journal = Journal(file, job) if file else None
        stop_ids = _make_replies(plan, journal, ranks)
        result = {}
        if journal:
            keeper.keep(result := _conclude(plan, journal.replies, stop_ids))
            journal.clear()
        return ranks.from_main(lambda: result)


def requests_of(plan: GenerationPlan) -> list[Request]:
    prompts = [question.ids for question in plan.questions]
    return requests_for(prompts, plan.settings, plan.model.positions, pictures=plan.pictures)


def _digest(plan: GenerationPlan, weights: str) -> str:
    """Of all that decides the replies."""
    sampling = plan.settings.model_dump(include=SamplingSettings.model_fields.keys() - {"batch_size", "verbose"})
    sampling |= plan.settings.four_bit
    sampling |= {"processor": processor.digest} if (processor := plan.template.processor) else {}
    own = file.read_bytes() if (file := Path(plan.model.name, "generation_config.json")).is_file() else b""
    digest = Checksum(json.dumps([weights, sampling, plan.template.stop_ids]).encode() + own)
    for question in plan.questions:
        digest.update(by_content(question.ids, plan.pictures) + b"\xff" * 4)
    return digest.hexdigest()


def _make_replies(plan: GenerationPlan, journal: Journal | None, ranks: Ranks) -> list[int]:
    """Returns the stop tokens."""
    requests, done = requests_of(plan), ranks.from_main(lambda: set(journal.replies if journal else ()))
    lm = plan.model.load(ranks.local_rank, ranks.local_size, plan.settings)
    processor, pictures = plan.template.processor, plan.pictures
    vision = Vision(lm, PictureInputs(lm, processor, pictures)) if processor and pictures else None
    sampler = Sampler(lm, plan.model.tokenizer, plan.template.stop_ids, ranks, vision)
    with progress("generating", " replies", len(requests), len(done), keep=True) as bar, torch.inference_mode():
        for replies in sampler.rounds(requests, plan.settings, done):
            if journal:
                journal.add(replies)
            bar.update(len(replies))
    return sampler.stop_ids


def _conclude(plan: GenerationPlan, tokens: Replies, stop_ids: Sequence[int]) -> dict[str, Any]:
    """Of greedy replies to a prompt, one was made for all."""
    count, copies = plan.settings.num_samples, plan.settings.num_samples * len(plan.questions) // len(tokens)
    replies = [tokens[number] for number in range(len(tokens)) for _ in range(copies)]
    completions = read_completions(plan.questions, replies, plan.template, stop_ids)
    plan.write_replies([[each.reply for each in completions[at : at + count]] for at in range(0, len(replies), count)])

    scores = usual_scores([(each.turn, each.question.reference) for each in completions])
    try:
        scores |= plan.rewards.scores(
            completions, plan.used.step or 0, plan.used.state.total_steps if plan.used.state else 0
        )
    except RewardFailed as error:
        advice = f"The replies are in {plan.settings.output}. Fix the function, and the same command scores them."
        raise RewardFailed(f"{error}\n{advice}") from error
    result = plan.facts() | {"replies": len(replies), "cut": sum(each.is_cut for each in completions)}
    return result | {"references": sum(not each.reference.is_blank for each in plan.questions), "scores": scores}
