"""Attention over a forest of prefix trees, in which a node sees itself and its ancestors.

Queries, keys and values are [1, heads, nodes, head size], and the result has the queries' shape.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

TREE_ATTENTION = "shardtune_tree"


@dataclass(frozen=True)
class Rules:
    """What a layer asks of its attention."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    unknown: tuple[str, ...] = ()
    """Whatever else it asked for, which the probe looks at."""


class Tree(Protocol):
    """Made once per micro-batch from its `depth` and `end`, and used by every layer."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor: ...


class DenseTree:
    """A dense mask, which runs anywhere.

    Each block of queries is given only the keys that one of them can see: the block itself and the ancestors of its
    first node. So the cost grows with the depth of the trees, and not with the square of the micro-batch.
    """

    def __init__(self, depth: Tensor, end: Tensor) -> None:
        self.depth, self.end = depth, end
        self.block = 128 if end.is_cpu else 1024  # a GPU gains more from few calls than from small ones
        nodes = torch.arange(len(end), device=end.device)
        starts = nodes[:: self.block, None]
        seen = (nodes < starts + self.block) & (end > starts)
        self.queries = nodes.split(self.block)
        self.keys, self.key_counts = seen.nonzero()[:, 1], seen.sum(1).tolist()
        self.masks: dict[int | None, list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        keys, values = (each.index_select(2, self.keys).split(self.key_counts, 2) for each in (key, value))
        blocks = zip(query.split(self.block, 2), keys, values, self._masks(rules.window, query.dtype), strict=True)
        return torch.cat([_masked_attention(*block, rules) for block in blocks], dim=2)

    def _masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """To be added to the scores. Given booleans, SDPA would make and keep such a copy in every layer."""
        if window not in self.masks:
            self.masks[window] = []
            for queries, keys in zip(self.queries, self.keys.split(self.key_counts), strict=True):
                visible = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
                if window:
                    visible &= self.depth[queries, None] - self.depth[keys] < window
                self.masks[window].append(torch.where(visible, 0.0, -torch.inf).to(dtype))
        return self.masks[window]


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rules: Rules) -> Tensor:
    if rules.softcap or not query.is_cpu:  # on CUDA, the kernel that takes a mask does not take grouped heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    if not rules.softcap:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, rules.dropout, scale=rules.scale, enable_gqa=grouped
        )
    scores = query @ key.mT * (rules.scale or query.shape[-1] ** -0.5)
    weights = (rules.softcap * torch.tanh(scores / rules.softcap) + mask).softmax(-1, dtype=torch.float32)
    return F.dropout(weights.to(value.dtype), rules.dropout) @ value


@torch.compiler.disable  # type: ignore[untyped-decorator]  # trees are data, which a compiled layer must not trace
def _tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **asked: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer. The model hands `tree` down from its own arguments."""
    asked["attention_mask"] = attention_mask
    unknown = tuple(name for name in ("attention_mask", "position_bias", "s_aux") if asked.get(name) is not None)
    rules = Rules(
        asked.get("scaling"), asked.get("sliding_window"), asked.get("softcap"), asked.get("dropout", 0), unknown
    )
    return asked["tree"].attend(query, key, value, rules).transpose(1, 2).contiguous(), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
