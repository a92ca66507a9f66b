"""What a run measures at an evaluation besides its loss: a few texts to read, and the rewards of its replies."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from shardtune.configs.commands import SamplingSettings
from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.scores import CUT, SCORE_NAMES, TOTAL
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.questions import Question, StoredQuestions
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.models.base import ModelSpec
from shardtune.trainers.replies.decoding import Request, requests_for
from shardtune.trainers.replies.rewards import Rewards, on_main
from shardtune.trainers.replies.sampler import EngineSampler
from shardtune.trainers.replies.tools import Tools
from shardtune.trainers.replies.turns import Answerer
from shardtune.trainers.sources.base import Line, Source, counted
from shardtune.trainers.sources.dialogue import DialogueSource
from shardtune.trainers.sources.drawing import DrawingSource
from shardtune.trainers.sources.text import TextSource

_PROMPT_CHARS_SHOWN = 200
_UNSHARED_PROMPT_TOKENS = 4096
"""A rank draws alone, and a prompt that ranks must share in training may be too long for that."""


class Generation(NamedTuple):
    prompt: str
    """Its end."""
    reference: str
    text: str
    """What the model wrote."""


class Validation:
    """Making one loads no weights, and refuses what the run could never measure.

    All ranks call the methods that take the engine's `module` together, under `engine.inference()`.
    """

    def __init__(self, settings: TrainSettings, source: Source, model: ModelSpec) -> None:
        self.settings, self.source = settings, source
        only_trains = not source.has_val_loss and source.val is None and settings.trains
        self.questions = self._questions() if settings.reward_funcs and not only_trains else []
        self.answerer = source.answerer if isinstance(source, DrawingSource) else None
        if self.questions:
            self.rewards = Rewards(settings, self.questions, has_turns=bool(self.answerer and settings.tools))
        if (
            source.has_val_loss
            and settings.reward_funcs
            and (taken := {*settings.reward_names} & {*model.metric_names()})
        ):
            raise UserError(f"--reward_funcs and --objective both give a metric named {min(taken)}. Rename one.")
        is_by_loss = source.has_val_loss and settings.judged_by == "val/loss"
        if settings.trains and (settings.best_metric != TOTAL if only_trains else not is_by_loss):
            self._check_best_metric(model)

    def lines(self) -> list[Line]:
        settings, answered, examples = self.settings, len(self.questions), len(self.source.val or ())
        prompts = counted(examples, "validation prompts")
        prompts = prompts if answered == examples else f"{answered:,} of {prompts} (--eval_prompts)"
        rewards = f"{', '.join(settings.reward_names)}, on replies to {prompts}"
        best = f"the {'highest' if settings.best_is_highest else 'lowest'} {settings.judged_by}"
        is_usual = not examples or (settings.judged_by == "val/loss" and not settings.best_is_highest)
        return [("scores", rewards if answered else ""), ("best model", "" if is_usual else best)]

    def scores(
        self, module: Any, ranks: Ranks, step: int, steps: int, on_round: Callable[[float], object]
    ) -> dict[str, float]:
        """The main rank calls the reward functions, on all replies at once. `on_round` is told the share drawn."""
        settings, source = self.settings, self.source
        if not (self.questions and isinstance(source, DialogueSource) and source.template):
            return {}
        sampling = self._sampling(settings.eval_temperature, settings.eval_num_samples, settings.max_new_tokens)
        prompts = [question.ids for question in self.questions]
        requests = requests_for(prompts, sampling, source.pretrained.positions or 2**31, pictures=source.pictures)
        answerer = self.answerer or Answerer(Renderer(source.template, source.prompting), Tools([], 0))
        on_round(0)
        completions = answerer.completions(
            _sampler(source, module, ranks), self.questions, requests, sampling, on_round
        )
        scores = on_main(ranks, lambda: self.rewards.scores(completions, step, steps))
        if not source.has_val_loss and (name := settings.reward_names[0]) in scores:  # a curve beside train/reward
            scores.setdefault(TOTAL, scores[name])
        return scores | {CUT: fmean(each.is_cut for each in completions)}

    def generations(self, module: Any, ranks: Ranks) -> list[Generation]:
        """A few prompts, each with its most likely next tokens."""
        source = self.source
        if not isinstance(source, TextSource) or not (samples := source.prompts(self.settings.eval_generations)):
            return []
        positions = source.pretrained.positions or 2**31
        most = min(self.settings.eval_generation_tokens, positions // 2)
        kept = min(positions - most, _UNSHARED_PROMPT_TOKENS if self.settings.sequence_parallel > 1 else positions)
        whole = (np.array(ids[:length], np.int32) for ids, length in samples)
        prompts = (ids if ids.min() < 0 else ids[-kept:] for ids in whole)  # a picture is never cut
        requests = [Request(ids, (0,), min(most, positions - len(ids))) for ids in prompts]
        sampler = _sampler(source, module, ranks)
        replies = sampler.replies(requests, self._sampling(0, 1, most))

        def text(tokens: list[int]) -> str:
            return source.decode([token for token in tokens[:most] if token not in sampler.stop_ids])

        return [
            Generation(source.prompt_end(ids[:length])[-_PROMPT_CHARS_SHOWN:], text(ids[length:]), text(reply))
            for (ids, length), reply in zip(samples, replies, strict=True)
        ]

    def _sampling(self, temperature: float, count: int, length: int) -> SamplingSettings:
        """The same random numbers at every evaluation, so that only the model differs between two."""
        of_run = {"seed": self.settings.seed, "batch_size": self.settings.eval_generation_batch_size}
        asked = {"temperature": temperature, "num_samples": count, "max_new_tokens": length}
        return SamplingSettings.parse(of_run | asked)

    def _questions(self) -> list[Question]:
        source = self.source
        if not isinstance(source, DialogueSource):
            raise UserError(f"--reward_funcs scores replies to dialogues, and this is --task {self.settings.task}.")
        if not (examples := source.val if self.settings.trains else source.val or source.train):
            raise UserError("--reward_funcs needs validation data. Raise --val_ratio or give --val_data.")
        if source.template:
            split, renderer = "val" if source.val else "train", Renderer(source.template, source.prompting)
            stored = StoredQuestions(source.cache_entry.folder, split, examples, renderer)
            if questions := stored.spread(self.settings.eval_prompts):
                return questions
        raise UserError("--reward_funcs needs the text of the validation prompts, and these records hold token ids.")

    def _check_best_metric(self, model: ModelSpec) -> None:
        settings, name = self.settings, self.settings.judged_by.removeprefix("val/")
        if self.source.val is None:
            raise UserError("--best_metric needs validation data. Raise --val_ratio or give --val_data.")
        known = [*model.metric_names()] if self.source.has_val_loss else []
        known += [f"loss/{entry}" for entry in self.source.val_spans] if known else []
        known += settings.reward_names
        known += [TOTAL] if settings.sums_rewards else []
        known += [CUT] if settings.reward_funcs else []
        if name not in known:
            can_be_added = name in SCORE_NAMES and isinstance(self.source, DialogueSource)
            advice = f" Add {name} to --reward_funcs." if can_be_added else suggestion(name, known)
            raise UserError(
                f"--best_metric {settings.best_metric} is none of this run's validation metrics: "
                f"{', '.join(known)}.{advice}"
            )


def _sampler(source: TextSource, module: Any, ranks: Ranks) -> EngineSampler:
    return EngineSampler(module, source.pretrained.tokenizer if source.has_tokenizer else None, source.stop_ids, ranks)
