"""GRPO's groups: the replies to a prompt, each with how much better its reward is than the others'."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from statistics import fmean, mean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import UserError
from shardtune.configs.scores import ERRORS, TOTAL
from shardtune.configs.train import TrainSettings
from shardtune.data.packing import FILLER
from shardtune.data.sample import Sample
from shardtune.trainers.objectives.grpo import logprobs_at
from shardtune.trainers.replies.rewards import Rewards, Values, on_main
from shardtune.trainers.replies.scores import mean_of
from shardtune.trainers.schedule import Step
from shardtune.trainers.sources.base import Fed, Live
from shardtune.trainers.sources.drawing import DrawingSource, rows_by_sample

_LEAST_DEVIATION = 1e-4


class GroupSource(DrawingSource):
    has_val_loss = False

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.rewards = Rewards(settings, self.asked["train"].typical(), has_turns=bool(settings.tools))

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        """Dropout would set the model apart from the one that it is compared with, before it has learnt anything."""
        if not settings.reward_funcs and settings.purpose != "preview":
            raise UserError("--objective grpo needs --reward_funcs, which say how good a reply is.")
        if settings.num_generations < 2:
            raise UserError("GRPO compares the replies to a prompt, so --num_generations must be at least 2.")
        for name, weight in zip(settings.reward_funcs, settings.reward_weights or repeat(1.0), strict=False):
            if name in ERRORS and weight > 0:
                raise UserError(
                    f"GRPO raises its rewards, and {name} is an error. Make it negative in --reward_weights."
                )
        defaults = super().defaults(settings)
        return defaults | {
            "learning_rate": 1e-5 if "learning_rate" in defaults else 1e-6,
            "num_generations": settings.num_generations,
            "disable_dropout": settings.grpo_beta > 0 or settings.num_iterations > 1,
            "best_metric": TOTAL,
        }

    def steps(self, steps: Iterable[Step], live: Live) -> Iterator[Fed]:
        """Between two steps on the same replies, those are kept where a checkpoint finds them."""
        for step in steps:
            if step.repeat:
                samples, count = list(map(_from_json, live.kept["samples"])), live.kept["count"]
                metrics, rollouts = dict[str, float](), list[dict[str, Any]]()
            else:
                everything, metrics, rollouts = self._scored(step, live)
                samples, count = self._needed(everything, rollouts, live)
                samples = self._with_logprobs(samples, live)
            live.kept.clear()
            if step.repeat + 1 < self.settings.num_iterations:
                live.kept.update(samples=list(map(_as_json, samples)), count=count)
            replies = len(step.positions) * self.settings.num_generations
            batches = self.batches_of(samples or [FILLER], live)  # the optimiser also steps on a gradient of zero
            yield Fed(replace(batches, supervised=count, samples=replies), metrics, rollouts)

    def _scored(self, step: Step, live: Live) -> tuple[list[Sample], dict[str, float], list[dict[str, Any]]]:
        settings, (completions, metrics) = self.settings, self.draw(step, live)
        started, score = time.perf_counter(), partial(self.rewards, completions, step.number - 1, live.total_steps)
        rewarded = on_main(live.engine.ranks, score)
        totals = rewarded.totals
        advantages = advantages_of(totals, settings.num_generations, settings.scale_rewards)
        scores = {
            TOTAL: mean_of(totals),
            "reward_std": _deviation(totals),
            "frac_reward_zero_std": fmean(not each.any() for each in advantages.reshape(-1, settings.num_generations)),
            **{f"rewards/{name}": mean_of(values) for name, values in rewarded.by_name.items()},
            "reward_seconds": time.perf_counter() - started,
        }
        metrics = rewarded.logged | metrics | {name: score for name, score in scores.items() if score is not None}
        samples = self.samples_of(completions, self.train.rows["weight"][self.indices_of(step)])
        rollouts = [
            row | {"reward": total, "advantage": advantage, "cut": each.is_cut}
            for row, total, advantage, each in zip(
                self.rollouts(samples), totals, advantages.tolist(), completions, strict=True
            )
        ]
        by_sample = zip(samples, advantages.astype(np.float32)[:, None], strict=True)
        return [replace(sample, fields={"advantage": row}) for sample, row in by_sample], metrics, rollouts

    def _needed(
        self, samples: Sequence[Sample], rollouts: Sequence[dict[str, Any]], live: Live
    ) -> tuple[list[Sample], float]:
        """Those that have a gradient, and what the step is divided by. Routers are balanced on all tokens."""
        settings, masks = self.settings, self.settings.mask_truncated_completions
        counted = [each for each, row in zip(samples, rollouts, strict=True) if not (masks and row["cut"])]
        per_target = sum(each.weight * each.targets for each in counted)
        count = per_target if settings.grpo_loss == "dapo" else sum(each.weight for each in samples)
        needs_all = settings.grpo_beta or live.engine.module.balance
        needed = [each for each in counted if needs_all or each.fields["advantage"].any()]
        return needed, count or 1

    def _with_logprobs(self, samples: list[Sample], live: Live) -> list[Sample]:
        found = {}
        if samples and self.settings.num_iterations > 1:
            found["drawn"] = self._logprobs(samples, live)
        if samples and self.settings.grpo_beta:
            with live.engine.as_at_start():
                found["start"] = self._logprobs(samples, live)
        return [
            replace(sample, fields={**sample.fields, **{name: rows[number] for name, rows in found.items()}})
            for number, sample in enumerate(samples)
        ]

    def _logprobs(self, samples: Sequence[Sample], live: Live) -> list[NDArray[np.float32]]:
        """Those of each sample's targets, on all ranks."""
        at_temperature = partial(logprobs_at, self.settings.temperature)
        batches_of = partial(self.train.packing.rank_batches, layout=live.layout)
        own = rows_by_sample(live.engine, samples, batches_of, lambda each: each.from_logits(at_temperature, each.ids))
        arrays = {number: rows.numpy() for number, rows in own.items()}
        found = {number: rows for part in live.engine.ranks.gather(arrays) for number, rows in part.items()}
        return [found[number] for number in range(len(samples))]


def advantages_of(rewards: Values, group_size: int, scale: str) -> NDArray[np.float64]:
    """A reply with no reward has none, and is left out of its group's mean. Equal rewards give exactly 0."""
    advantages = list[float]()
    for start in range(0, len(rewards), group_size):
        group = rewards[start : start + group_size]
        middle = mean([each for each in group if each is not None] or [0])
        unit = 1 if scale == "none" else _deviation(group if scale == "group" else rewards) + _LEAST_DEVIATION
        advantages += (0 if each is None else (each - middle) / unit for each in group)
    return np.array(advantages, np.float64)


def _deviation(rewards: Values) -> float:
    known = [each for each in rewards if each is not None]
    return stdev(known) if len(known) > 1 else 0


def _as_json(sample: Sample) -> list[Any]:
    fields = {name: rows.tolist() for name, rows in sample.fields.items()}
    return [sample.ids.tolist(), sample.prompt_length, sample.weight, np.asarray(sample.mask, int).tolist(), fields]


def _from_json(stored: list[Any]) -> Sample:
    ids, prompt_length, weight, mask, fields = stored
    arrays = {name: np.array(rows, np.float32) for name, rows in fields.items()}
    return Sample(np.array(ids, np.int32), prompt_length, weight, np.array(mask, bool), arrays)
