"""Prompts, to which the model draws the replies that it is then trained on."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardtune.configs.commands import SamplingSettings
from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.questions import Question, StoredQuestions
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.examples import Examples, Layout, RankBatches
from shardtune.data.sample import Sample
from shardtune.trainers.estimate.memory import DataBounds
from shardtune.trainers.feed import as_tensors
from shardtune.trainers.lm.pretrained import Pretrained
from shardtune.trainers.objectives.base import Targets
from shardtune.trainers.replies.completions import Completion
from shardtune.trainers.replies.decoding import requests_for
from shardtune.trainers.replies.sampler import EngineSampler
from shardtune.trainers.replies.tools import Tools
from shardtune.trainers.replies.turns import Answerer
from shardtune.trainers.schedule import Step
from shardtune.trainers.sources.base import DataSummary, Fed, Live, LiveModel, counted
from shardtune.trainers.sources.dialogue import DialogueSource

_REPLY_TOKENS = 512


class DrawingSource(DialogueSource):
    """An example is a prompt. Its replies follow from the seed, the step and the weights, and not from the ranks."""

    unit = "replies"

    def __init__(self, settings: TrainSettings) -> None:
        tools = Tools(settings.tools, settings.tool_timeout)
        super().__init__(settings)
        assert self.template
        renderer = Renderer(self.template, self.prompting)
        self.answerer = Answerer(renderer, tools, settings.max_tool_calling_iterations)
        folder = self.cache_entry.folder
        self.asked = {name: StoredQuestions(folder, name, examples, renderer) for name, examples in self.splits.items()}
        self.annotated: Callable[[RankBatches], RankBatches] = lambda batches: batches
        """It may add fields to the micro-batches. All ranks call it together."""

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        """--max_length holds a prompt and its longest reply. Thinking is as the template has it."""
        given, defaults = settings.given(), super().defaults(settings)
        reply = given.get("max_new_tokens", _REPLY_TOKENS)
        wanted = defaults["max_length"] + reply
        length = given.get("max_length") or min(wanted, Pretrained(settings).positions or wanted)
        if "max_new_tokens" not in given:
            reply = min(reply, length // 2)
        elif reply >= length:
            raise UserError(
                f"Replies of {reply:,} tokens leave no space for a prompt in --max_length {length}. "
                "Lower --max_new_tokens, or raise --max_length."
            )
        if settings.tools and settings.prompt_style != "chat":
            raise UserError("--tools needs --prompt_style chat, in which a result follows its call as a turn.")
        return defaults | {"max_length": length, "max_new_tokens": reply, "auto_thinking": False, "num_generations": 1}

    def steps(self, steps: Iterable[Step], live: Live) -> Iterator[Fed]:
        for step in steps:
            completions, metrics = self.draw(step, live)
            samples = self.samples_of(completions, self.train.rows["weight"][self.indices_of(step)])
            yield Fed(self.batches_of(samples, live), metrics, self.rollouts(samples))

    def val_steps(self, examples: Examples, span: range, size: int, live: Live) -> Iterator[RankBatches]:
        """With the same random numbers at every evaluation."""
        name = "val" if examples is self.val else "train"
        for start in range(0, len(span), size):
            indices = self.splits[name].indices(1, span[start : start + size])
            completions = self._completions(self.asked[name].at(indices), live, 0)
            yield self.batches_of(self.samples_of(completions, self.splits[name].rows["weight"][indices]), live)

    def indices_of(self, step: Step) -> NDArray[np.int64]:
        return self.train.indices(step.epoch, step.positions)

    def draw(self, step: Step, live: Live) -> tuple[list[Completion], dict[str, float]]:
        """A prompt's replies follow each other."""
        started, questions = time.perf_counter(), self.asked["train"].at(self.indices_of(step))
        with live.engine.drawing():
            completions = self._completions(questions, live, step.number)
        lengths = [int(each.mask.sum()) for each in completions]
        metrics = {
            "completions/mean_length": fmean(lengths),
            "completions/max_length": max(lengths),
            "cut": fmean(each.is_cut for each in completions),
            "entropy": sum(each.entropy for each in completions) / sum(lengths),
            "draw_seconds": time.perf_counter() - started,
        }
        if self.settings.tools:
            failed = [has_failed for each in completions for has_failed in each.calls]
            metrics["tools/call_frequency"] = len(failed) / len(completions)
            metrics["tools/failure_frequency"] = fmean(failed or [0])
        return completions, metrics

    def _completions(self, questions: Sequence[Question], live: Live, step: int) -> list[Completion]:
        settings = self.settings
        sampling = SamplingSettings(
            **settings.model_dump(include={"temperature", "top_p", "top_k", "max_new_tokens", "seed"}),
            num_samples=settings.num_generations,
            batch_size=settings.eval_generation_batch_size,
        )
        requests = requests_for([each.ids for each in questions], sampling, settings.max_length, step)
        sampler = EngineSampler(live.engine.module, None, self.stop_ids, live.engine.ranks, for_training=True)
        return self.answerer.completions(
            sampler, questions, requests, sampling, lambda share: live.report("drawing", share)
        )

    def samples_of(self, completions: Sequence[Completion], weights: NDArray[np.float64]) -> list[Sample]:
        """`weights` are the prompts'."""
        return [
            Sample(np.append(each.question.ids, each.ids).astype(np.int32), len(each.question.ids), weight, each.mask)
            for each, weight in zip(completions, weights.repeat(self.settings.num_generations).tolist(), strict=True)
        ]

    def batches_of(self, samples: Sequence[Sample], live: Live) -> RankBatches:
        batches = self.train.packing.rank_batches(samples, live.layout, self.is_weighted)
        return as_tensors(self.annotated(batches), live.engine.ranks.device)

    def rollouts(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        return [
            {
                "group": number // self.settings.num_generations,
                "input_ids": each.ids.tolist(),
                "loss_mask": [0] * each.prompt_length + np.asarray(each.mask, int).tolist(),
            }
            for number, each in enumerate(samples)
        ]

    def usual_step(self, positions: range, layout: Layout) -> RankBatches:
        """With replies of full length that share nothing."""
        count, length = self.settings.num_generations, self.settings.max_new_tokens
        samples = [
            replace(prompt, ids=np.append(prompt.ids, np.full(length, number, np.int32)))
            for prompt in self.train.samples_of(self.train.indices(1, positions))
            for number in range(count)
        ]
        return self.train.packing.rank_batches(samples, layout)

    def tokens_in_replies(self) -> set[int]:
        return set(self.stop_ids[:1])

    @property
    def longest_sample(self) -> int:
        longest_prompt = max(int(each.rows["length"].max()) for each in self.splits.values())
        return longest_prompt + self.settings.max_new_tokens

    def bounds(self, examples_per_step: int, world_size: int, trees: bool) -> DataBounds:
        settings, longest, row = self.settings, self.longest_sample, self.settings.max_length
        replies = examples_per_step * settings.num_generations
        targets = replies * settings.max_new_tokens
        if not trees:
            return DataBounds(-(-replies // world_size), targets / row, longest / row)
        prompts = examples_per_step if settings.share_prefixes else replies
        step = prompts * (longest - settings.max_new_tokens) + targets
        return DataBounds(min(step, step / world_size + longest) / row, targets / row)

    def summary(self, layout: Layout) -> DataSummary:
        settings, tokens = self.settings, self.train.samples.tokens
        facts = {name: fact for name, fact in super().summary(layout).facts.items() if name != "train_tokens_computed"}
        facts |= settings.model_dump(include={"num_generations", "max_new_tokens"})
        replies = (
            f"{settings.num_generations:,} to each prompt, of up to {counted(settings.max_new_tokens, 'tokens')}, "
            f"at temperature {settings.temperature:g}. Estimates of time leave out drawing them"
        )
        described = [
            ("data", f"{len(self.train.rows):,} train and {len(self.val or ()):,} validation prompts"),
            ("tokens in prompts", f"{tokens:,}"),
            ("replies", replies),
            ("tools", ", ".join(self.answerer.tools.functions)),
        ]
        return DataSummary(facts, described, self.caveats())


def rows_by_sample(
    engine: LiveModel,
    samples: Sequence[Sample],
    batches_of: Callable[[list[Sample]], RankBatches],
    of_targets: Callable[[Targets], Tensor],
) -> dict[int, Tensor]:
    """A pass that gives a row for each target, in host memory, by the number of each sample that this rank has run."""

    def note(targets: Targets) -> dict[str, Tensor]:
        rows = of_targets(targets).cpu().split(targets.lengths.tolist())
        found.update(zip(targets.fields["number"].tolist(), rows, strict=True))
        return {}

    found = dict[int, Tensor]()
    batches = batches_of([replace(each, fields={"number": np.array([number])}) for number, each in enumerate(samples)])
    with engine.inference():
        engine.run(batches, objective=note)
    return found
