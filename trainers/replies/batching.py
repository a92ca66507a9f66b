"""Which replies are made together: as many as fit in the memory that is free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from shardtune.data.storage.free_memory import free_on_device, free_on_host
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.replies.decoding import Decoder, Request

_SHARE_OF_DEVICE, _SHARE_OF_HOST = 0.9, 0.5
_BYTES_PER_LOGIT = 48
"""`draw` holds several copies in fp64."""


@dataclass(frozen=True)
class Budget:
    memory: int
    most_rows: int
    longest_in_company: float
    row_bytes: int
    """A row's recurrent states and logits."""
    cache_bytes: int
    """Of each token."""
    prefill_bytes: int
    """What a layer makes of each token of a prompt."""
    pair_bytes: int
    """The mask, and under eager attention the scores, of two tokens of a prompt."""
    max_new_tokens: int
    """Of any reply."""

    @classmethod
    def of(cls, decoder: Decoder, max_new_tokens: int, ranks: Ranks) -> Self:
        """All ranks call it, once their weights are loaded, and get the same."""
        lm, config = decoder.lm, decoder.lm.config.get_text_config()
        state_bytes, cache_bytes = decoder.cache_bytes()
        hidden, size = _largest(config, "hidden_size"), lm.dtype.itemsize
        mlp = _largest(config, "intermediate_size") or 4 * hidden
        experts = _largest(config, "num_experts_per_tok") * (
            hidden + (_largest(config, "moe_intermediate_size") or mlp)
        )
        scores = _largest(config, "num_attention_heads") if config._attn_implementation == "eager" else 0
        ranks.wait_for_all()
        # As a power of two, so that a little more or less free memory seldom changes the batches.
        memory = 1 << max(min(ranks.gather(free_for_rank(lm, ranks))).bit_length() - 1, 0)
        return cls(
            memory,
            most_rows=decoder.settings.batch_size or (64 if ranks.device.type == "cpu" else 256),
            longest_in_company=decoder.longest_in_company(),
            row_bytes=state_bytes + config.vocab_size * _BYTES_PER_LOGIT,
            cache_bytes=cache_bytes,
            prefill_bytes=(12 * hidden + 3 * max(mlp, experts)) * size,
            pair_bytes=1 + size + scores * (4 + 2 * size),
            max_new_tokens=max_new_tokens,
        )

    def rows_with(self, longest: Request) -> int:
        """The size of a batch whose prompts are padded to this one's."""
        width = len(longest.prompt)
        if width + self.max_new_tokens > self.longest_in_company:
            return 1
        prefill = width * (self.prefill_bytes + width * self.pair_bytes)
        row = self.row_bytes + (width + self.max_new_tokens) * self.cache_bytes + prefill
        return max(min(self.memory // row, self.most_rows), 1)


def batches_of(requests: Sequence[Request], rows_with: Callable[[Request], int]) -> list[list[int]]:
    """The requests' numbers, in batches of like lengths that part a prompt's replies only if they must.

    The longest come first, so that a job that cannot fit ends at once. Prompts that begin with the same picture follow
    their longest, so that the tower seldom sees it twice.
    """
    longest_first = sorted(range(len(requests)), key=lambda number: -len(requests[number].prompt))
    leaders, by_picture = dict[int, int](), dict[int, int]()
    for number in longest_first:
        shown = (ids := requests[number].prompt)[ids < 0]
        leaders[number] = by_picture.setdefault(shown[0], number) if len(shown) else number
    longest_first.sort(key=lambda number: (-len(requests[leaders[number]].prompt), leaders[number]))
    batches, start = [], 0
    while start < len(requests):
        end = start + rows_with(requests[leaders[longest_first[start]]])
        if end < len(requests) and (parted := requests[longest_first[end]].key[-1]) < end - start:
            end -= parted
        batches.append(longest_first[start:end])
        start = end
    return batches


def free_for_rank(lm: Any, ranks: Ranks) -> int:
    """Of a model on several GPUs, the fullest one counts."""
    on_gpus = [free for device in {each.device for each in lm.parameters()} if (free := free_on_device(device))]
    return int(min(on_gpus) * _SHARE_OF_DEVICE if on_gpus else free_on_host()[0] * _SHARE_OF_HOST / ranks.local_size)


def _largest(config: Any, name: str) -> int:
    """Some configs have a number for each layer."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return max(int(torch.tensor(getattr(layer, name, None) or 0).max()) for layer in layers)
