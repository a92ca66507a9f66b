"""A batch of replies, by transformers' own `generate`. Each prompt is computed once, and finished rows leave."""

import hashlib
import inspect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache, StopStringCriteria
from transformers.cache_utils import DynamicLayer

from shardtune.configs.commands import SamplingSettings
from shardtune.data.pictures.store import Pictures
from shardtune.data.sample import Ids
from shardtune.trainers.replies.key_values import grow_in_place, reading_prompts_once
from shardtune.trainers.replies.pictures import Viewer, by_content

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the others are for code that comes with a model
_OF_ONE_ROW = (
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    "exponential_decay_length_penalty",
)
"""Of a model's generation config, what would count padding, or begin again whenever other rows leave."""
_PENALTIES = (*_OF_ONE_ROW, "repetition_penalty", "sequence_bias")
_TURNED_OFF = dict.fromkeys(["stop_strings", "max_time", "prompt_lookup_num_tokens", "prefill_chunk_size"])
"""`Decoder` looks for stop strings itself, to know which rows may leave. A picture must be read in one pass."""
_FINISHED_SHARE = 0.125
"""So many of a batch's rows are carried along finished, before the cache is copied without them."""


class Request(NamedTuple):
    prompt: Ids
    key: tuple[int, ...]
    """What its random numbers follow from."""
    max_new_tokens: int
    trunk: int = 0
    """So many of the prompt's first tokens may be those of other prompts too. Not for a prompt with pictures."""


class Tokens(list[int]):
    """Those of a reply."""

    entropy = 0.0
    """Summed over them, if they were sampled for training."""


@dataclass
class Decoder:
    lm: Any
    settings: SamplingSettings
    stop_ids: list[int]
    stop_strings: StopStringCriteria | None = None
    for_training: bool = False
    """Then tokens follow from the logits alone, without the generation config's penalties, and entropy is measured."""
    viewer: Viewer | None = None
    """For prompts with pictures, which it must have looked at."""

    @torch.no_grad()
    @reading_prompts_once()
    def replies(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each one's tokens. They end in a stop token, which also follows a stop string, unless the reply was cut."""
        ids, mask, cache = self._prefill(requests)
        start, stops = ids.shape[1], ids.new_tensor(self.stop_ids)
        rows, limits = torch.arange(len(requests)), torch.tensor([request.max_new_tokens for request in requests])
        numbers = torch.stack([uniforms(int(limits.max()), self.settings.seed, *request.key) for request in requests])
        replies: list[list[int]] = [[] for _ in requests]
        entropies = torch.zeros(numbers.shape, device=self.lm.device)

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = draw(logits, numbers[rows, ids.shape[1] - start].to(logits.device), self.settings)
            if self.for_training:
                entropy = torch.special.entr((logits.float() / self.settings.temperature).softmax(1)).sum(1)
                entropies[rows, ids.shape[1] - start] = entropy.to(entropies.device)
            return torch.full_like(logits, -math.inf).scatter_(1, tokens[:, None], 0)

        def has_stopped(ids: Tensor) -> Tensor:
            at_token = torch.isin(ids[:, -1], stops)
            return at_token | self.stop_strings(ids.clamp(min=0), None) if self.stop_strings else at_token

        def is_done(ids: Tensor, *_: object, **__: object) -> Tensor:
            """For all rows once many have stopped, so that those can leave."""
            return (stopped := has_stopped(ids)) | (stopped.float().mean() >= _FINISHED_SHARE)

        while len(rows):
            ids, cache = self._generate(
                ids,
                mask,
                cache,
                max_new_tokens=int(limits[rows].min()) - (ids.shape[1] - start),
                logits_processor=[choose] if self.settings.temperature else [],
                stopping_criteria=[is_done],
            )
            stopped = has_stopped(ids).cpu()
            has_finished = stopped | (limits[rows] == ids.shape[1] - start)
            for at in has_finished.nonzero()[:, 0].tolist():
                tokens = ids[at, start:].tolist() + (self.stop_ids[:1] if stopped[at] else [])
                length = next((n + 1 for n, token in enumerate(tokens) if token in self.stop_ids), len(tokens))
                replies[rows[at]] = reply = Tokens(tokens[:length])
                reply.entropy = float(entropies[rows[at], :length].sum())
            kept = (~has_finished).nonzero()[:, 0]
            rows, mask = rows[kept], F.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            ids, mask, cache = _select(ids, mask, cache, kept)
        return replies

    @torch.no_grad()
    def cache_bytes(self) -> tuple[int, int]:
        """What the cache holds for a row, and for each of its tokens. Measured, as models keep so many kinds of it."""
        sizes = []
        for length in 2, 3:
            ids = torch.ones((1, length), dtype=torch.long, device=self.lm.device)
            sizes.append(_bytes_in(self._generate(ids, ids, None, max_new_tokens=1)[1]))
        return sizes[0], sizes[1] - sizes[0]

    def idle(self) -> None:
        """One forward pass, as small as can be."""
        ids = torch.ones((1, 1), dtype=torch.long, device=self.lm.device)
        self._generate(ids, ids, None, max_new_tokens=1)

    def longest_in_company(self) -> float:
        """A row of more tokens than this is a batch of its own, or the batch would change its replies."""
        if not self.for_training and any(getattr(self.lm.generation_config, name, None) for name in _OF_ONE_ROW):
            return 0
        rope = getattr(self.lm.config.get_text_config(), "rope_parameters", None) or {}
        kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
        # LongRoPE takes its frequencies for all rows from the longest.
        limits = [each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"]
        return min(limits, default=math.inf)

    def _prefill(self, requests: Sequence[Request]) -> tuple[Tensor, Tensor, Cache | None]:
        """A row for each prompt, and a cache of all but their last tokens, in which equal ones were computed once."""
        ids, mask, rows = self._padded([request.prompt for request in requests])
        if any(len(request.prompt) == 1 or request.prompt[-1] < 0 for request in requests):
            return _select(ids, mask, None, rows)
        cache = self._of_trunks(list(dict(zip(rows.tolist(), requests, strict=True)).values()))
        cache = self._generate(ids[:, :-1], mask[:, :-1], cache, max_new_tokens=1)[1]
        if cache is not None:
            grow_in_place(cache)
        return _select(ids, mask, cache, rows)

    def _of_trunks(self, requests: Sequence[Request]) -> Cache | None:
        """The cache of the padded prompts up to where the first leaves its trunk, with each trunk computed once.

        Only keys and values can be moved to another place in a row, so a window or a recurrent state gets none.
        """
        trunks = [request.prompt[: request.trunk] for request in requests]
        lengths = torch.tensor([len(request.prompt) for request in requests])
        width = int(lengths.max())
        cached = width - max(2, *(len(request.prompt) - request.trunk for request in requests))
        if not all(map(len, trunks)) or cached < 1 or width > self.longest_in_company() or not self._caches_all:
            return None
        ids, mask, rows = self._padded(trunks)
        cache = self._generate(ids, mask, None, max_new_tokens=1)[1]
        shifts = (mask == 0).sum(1).cpu()[rows] - (width - lengths)
        places = (torch.arange(cached) + shifts[:, None]).clamp(min=0)
        for layer in cast(Any, cache).layers:
            layer.keys, layer.values = (
                each[rows[:, None], :, places].transpose(1, 2) for each in (layer.keys, layer.values)
            )
        return cache

    @cached_property
    def _caches_all(self) -> bool:
        ids = torch.ones((1, 2), dtype=torch.long, device=self.lm.device)
        cache = self._generate(ids, ids, None, max_new_tokens=1)[1]
        layers = cache.layers if type(cache) is DynamicCache else [None]
        return all(type(layer) is DynamicLayer and layer.get_seq_length() for layer in layers)

    def _padded(self, prompts: Sequence[Ids]) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each distinct one, padded on the left, their mask, and each prompt's row."""
        distinct = {prompt.tobytes(): prompt for prompt in prompts}
        rows = [torch.tensor(prompt).long() for prompt in distinct.values()]
        ids, mask = (pad_sequence(each, True, 0, "left") for each in (rows, [*map(torch.ones_like, rows)]))
        # Padding repeats a token of its own row, so that a penalty on repeats sees none that the prompt lacks.
        ids, mask = ids.where(mask.bool(), ids[:, -1:].clamp(min=0)).to(self.lm.device), mask.to(self.lm.device)
        numbers = {key: number for number, key in enumerate(distinct)}
        return ids, mask, torch.tensor([numbers[prompt.tobytes()] for prompt in prompts])

    def _generate(self, ids: Tensor, mask: Tensor, cache: Cache | None, **options: Any) -> tuple[Tensor, Cache | None]:
        """A finished row is padded with a stop token. A state of a model's own kind is computed anew in each call."""
        takes, real = inspect.signature(self.lm.forward).parameters, ids
        if cache is not None:
            options[next(filter(takes.__contains__, _CACHE_NAMES), "past_key_values")] = cache
        if "position_ids" in takes:  # a multimodal model would take them from its last call, which had other rows
            options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        if self.viewer and (ids < 0).any():
            real, of_pictures = self.viewer.inputs(ids, options["position_ids"], is_cached=cache is not None)
            options |= of_pictures
        output = self.lm.generate(
            real,
            attention_mask=mask,
            eos_token_id=self.stop_ids or None,
            pad_token_id=next(iter(self.stop_ids), 0),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            cache_implementation=None,
            return_dict_in_generate=True,
            synced_gpus=False,
            **_TURNED_OFF,
            **(dict.fromkeys(_PENALTIES) if self.for_training else {}),
            **options,
        )
        output.sequences[:, : ids.shape[1]] = ids
        return output.sequences, next(filter(_bytes_in, output.values()), None)


def _bytes_in(cache: object) -> int:
    """A model that keeps none gives back an empty one."""
    held = tree_leaves([vars(layer) for layer in cache.layers] if isinstance(cache, Cache) else [])
    return sum(each.nbytes for each in held if isinstance(each, Tensor))


def _select(ids: Tensor, mask: Tensor, cache: Cache | None, rows: Tensor) -> tuple[Tensor, Tensor, Cache | None]:
    if cache is not None and len(rows):
        cache.reorder_cache(rows)  # type: ignore[arg-type]
    return ids[rows], mask[rows], cache


def requests_for(
    prompts: Sequence[Ids], settings: SamplingSettings, positions: int, *key: int, pictures: Pictures | None = None
) -> list[Request]:
    """A prompt's replies follow each other. Greedy ones are all the same, so only one is made.

    Their random numbers follow from the seed, `key`, the prompt and the reply's number, so other prompts change
    nothing. Equal prompts differ by their order.
    """
    requests, seen = list[Request](), Counter[int]()
    for ids in prompts:
        seen[digest := int.from_bytes(hashlib.blake2b(by_content(ids, pictures), digest_size=8).digest())] += 1
        most, count = min(settings.max_new_tokens, positions - len(ids)), settings.num_samples
        numbers = range(count if settings.temperature else 1)
        requests += (Request(ids, (*key, digest, seen[digest], number), most) for number in numbers)
    return requests


def uniforms(count: int, *key: int) -> Tensor:
    """Numbers in [0, 1) that belong to a reply, in any batch or rank. numpy promises never to change PCG64's bits."""
    return torch.from_numpy((np.random.PCG64(list(key)).random_raw(count) >> np.uint64(11)) / 2**53)


def draw(logits: Tensor, numbers: Tensor, settings: SamplingSettings) -> Tensor:
    """For each row, the token in whose stretch of the cumulative probability its number falls."""
    vocabulary, tokens = logits.shape[1], None
    if settings.top_k or settings.top_p < 1:
        logits, tokens = logits.topk(min(settings.top_k or vocabulary, vocabulary))
    probabilities = ((logits.double() - logits.amax(1, keepdim=True)) / settings.temperature).softmax(1)
    if settings.top_p < 1:
        probabilities *= probabilities.cumsum(1) - probabilities < settings.top_p
    bounds = probabilities.cumsum(1)
    places = torch.searchsorted(bounds, numbers[:, None] * bounds[:, -1:], right=True).clamp(max=bounds.shape[1] - 1)
    return (places if tokens is None else tokens.gather(1, places))[:, 0]
