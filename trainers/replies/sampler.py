"""Replies from a model as it is now, spread over the ranks: one that was loaded to answer, or one that is training."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers import StopStringCriteria

from shardtune.configs.commands import SamplingSettings
from shardtune.configs.errors import RunError, first_line
from shardtune.data.tokenizer import Tokenizer
from shardtune.trainers.distributed.deepspeed_private import is_partitioned
from shardtune.trainers.distributed.hardware import varying_shapes
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.replies.batching import Budget, batches_of
from shardtune.trainers.replies.decoding import Decoder, Request
from shardtune.trainers.replies.pictures import Viewer

Replies = dict[int, list[int]]
"""The tokens of replies, by the numbers of their requests."""


class Sampler:
    """All ranks call each method together, with the same requests, and all get every reply.

    This one is for a model of which each rank has all.
    """

    prepared: Callable[[], AbstractContextManager[object]] = nullcontext
    for_training = False
    """As in `Decoder`."""
    advice = "Lower --max_length or --max_new_tokens, or start fewer ranks, so that each has more GPUs."

    def __init__(
        self,
        lm: Any,
        tokenizer: "Tokenizer | None",
        stop_ids: Sequence[int],
        ranks: Ranks,
        vision: Vision | None = None,
    ) -> None:
        """The model's generation config adds its own stop tokens and strings to `stop_ids`."""
        self.lm, self.ranks, self.vision = lm, ranks, vision
        own, strings = lm.generation_config.eos_token_id, lm.generation_config.stop_strings
        stops = [*stop_ids, *(own if isinstance(own, list) else [own])]
        self.stop_ids = [token for token in dict.fromkeys(stops) if token is not None]
        self.stop_strings = StopStringCriteria(tokenizer, strings) if strings and tokenizer else None

    def replies(
        self, requests: Sequence[Request], settings: SamplingSettings, on_round: Callable[[int], object] = int
    ) -> list[list[int]]:
        """Each ends in one of `stop_ids`, unless it was cut. `on_round` is told how many are made so far."""
        made = Replies()
        for replies in self.rounds(requests, settings):
            made |= replies
            on_round(len(made))
        return [made[number] for number in range(len(requests))]

    def rounds(
        self, requests: Sequence[Request], settings: SamplingSettings, done: Container[int] = ()
    ) -> Iterator[Replies]:
        """In a round, each rank makes a batch. The requests whose numbers are in `done` are left out."""
        ranks, viewer = self.ranks, Viewer(self.vision) if self.vision else None
        decoder = Decoder(self.lm, settings, self.stop_ids, self.stop_strings, self.for_training, viewer)
        with self.prepared(), varying_shapes():
            budget = self._budget(decoder, requests)
        batches = batches_of(requests, budget.rows_with)
        waiting = [left for batch in batches if (left := [number for number in batch if number not in done])]
        for at in range(0, len(waiting), ranks.world_size):
            own = next(iter(waiting[at + ranks.rank : at + ranks.world_size]), [])
            with self.prepared(), varying_shapes():
                made = self._batch(decoder, [requests[number] for number in own])
            yield {n: ids for part in ranks.gather(dict(zip(own, made, strict=True))) for n, ids in part.items()}

    def _budget(self, decoder: Decoder, requests: Sequence[Request]) -> Budget:
        """Ranks take whole batches, so with ample memory not even rounding depends on them."""
        return Budget.of(decoder, max(request.max_new_tokens for request in requests), self.ranks)

    def _batch(self, decoder: Decoder, requests: Sequence[Request]) -> list[list[int]]:
        """The budget is an estimate, and another job may take memory meanwhile."""
        try:
            if decoder.viewer:
                decoder.viewer.look_at([request.prompt for request in requests])
            return decoder.replies(requests) if requests else []
        except torch.OutOfMemoryError as error:
            if len(requests) == 1:
                raise RunError(
                    f"The device has no memory for one reply to a prompt of {len(requests[0].prompt):,} tokens. "
                    f"{self.advice} ({first_line(error)})"
                ) from error
        half = len(requests) // 2  # only here has the error let go of the batch's tensors
        return self._batch(decoder, requests[:half]) + self._batch(decoder, requests[half:])


class EngineSampler(Sampler):
    """For the module of an engine. Use it under `engine.inference()`."""

    advice = "Lower --max_length or --max_new_tokens."

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: "Tokenizer | None",
        stop_ids: Sequence[int],
        ranks: Ranks,
        for_training: bool = False,
    ) -> None:
        super().__init__(model.lm, tokenizer, stop_ids, ranks, model.vision)
        self.for_training = for_training
        self.prepared, self.is_shared = model.own_attention, ranks.world_size > 1 and is_partitioned(model)

    def _budget(self, decoder: Decoder, requests: Sequence[Request]) -> Budget:
        """Training waits, so every rank gets a share."""
        budget = super()._budget(decoder, requests)
        return replace(budget, most_rows=min(budget.most_rows, math.ceil(len(requests) / self.ranks.world_size)))

    def _batch(self, decoder: Decoder, requests: Sequence[Request]) -> list[list[int]]:
        if not self.is_shared:
            return super()._batch(decoder, requests)
        try:
            if decoder.viewer:
                decoder.viewer.look_at([request.prompt for request in requests], self.ranks.highest)
            with self._in_step(decoder):
                return decoder.replies(requests) if requests else []
        except torch.OutOfMemoryError as error:  # the others are in the middle of that pass, so it cannot begin again
            raise RunError(
                f"The device has no memory for {len(requests)} replies at once. Lower --eval_generation_batch_size "
                f"or --max_new_tokens. ({first_line(error)})"
            ) from error

    @contextmanager
    def _in_step(self, decoder: Decoder) -> Iterator[None]:
        """Where ranks share weights or experts, a forward pass needs them all.

        So a rank announces each pass, and one that has finished joins in with a token for as long as any does.
        """

        def announce(*_: object) -> None:
            self.ranks.highest(True)

        with self.lm.register_forward_pre_hook(announce, prepend=True):
            yield
        while self.ranks.highest(False):
            decoder.idle()
