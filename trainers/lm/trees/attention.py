"""Attention over a forest of prefix trees, in which a node sees itself and its ancestors.

Queries, keys and values are [1, heads, nodes, head size], and the result has the queries' shape. A head's sink is the
score of one more key, whose value is zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from shardtune.trainers.lm.checks import Mismatch
from shardtune.trainers.lm.trees import blockwise
from shardtune.trainers.lm.trees.blockwise import Kept, Nodes, keys_and_mask

TREE_ATTENTION = "shardtune_tree"


@dataclass(frozen=True)
class Rules:
    """What a layer asks of its attention."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class BothWays(NamedTuple):
    """In some models a picture's tokens also see those after them: query q sees key k if `begin[k] <= q < end[k]`.

    A window limits only how far a query looks back.
    """

    begin: Tensor
    """For text the node itself, and else the first of its run of picture tokens. A run's nodes have one `end`."""
    windowed: bool
    """Whether layers with a window attend so."""
    full: bool
    """Whether those without do."""

    def applies(self, window: int | None) -> bool:
        return self.windowed if window else self.full


class Tree(Protocol):
    """A tree is made once per micro-batch from its `depth` and `end`, and used by every layer.

    A compiled layer traces `attend`. So what the layers' windows need is built beforehand, as tensors.
    """

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None = None
    ) -> Tensor: ...

    def varying(self) -> list[Tensor]:
        """The tensors that `attend` reads whose sizes differ between micro-batches."""


def mark_varying(tensors: Iterable[Tensor]) -> None:
    """Left unmarked, a size would be compiled for once as it is, and again when it changes."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape) if size > 1])


class DenseTree:
    """A dense mask, which runs anywhere.

    Each block of queries is given only the keys that one of them can see: the block itself, the ancestors of its
    first node, and the rest of a picture that is seen both ways. So the time grows with the depth of the trees, and not
    with the square of the micro-batch.
    """

    def __init__(
        self,
        depth: Tensor,
        end: Tensor,
        windows: Iterable[int | None] = (),
        room: int = 1,
        both_ways: BothWays | None = None,
    ) -> None:
        """With more `room`, more masks are kept and fewer are made again."""
        self.depth, self.end, self.room, self.both_ways = depth, end, room, both_ways
        self.block = 128 if end.is_cpu else 1024  # a GPU gains more from few calls than from small ones
        self.kept = {window: Kept.of(self._nodes(window), self.block, window, room) for window in windows}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None = None) -> Tensor:
        nodes = self._nodes(rules.window)
        if rules.window not in self.kept:
            self.kept[rules.window] = Kept.of(nodes, self.block, rules.window, self.room)
        if query.is_cpu and not rules.softcap and not rules.dropout and query.shape[-1] >= (size := value.shape[-1]):
            blocks = (*nodes, *self.kept[rules.window], self.block, rules.window)
            value = F.pad(value, (0, query.shape[-1] - size)) if size < query.shape[-1] else value
            output: Tensor = blockwise.attention(query, key, value, sinks, *blocks, rules.scale)[0]
            output = output[..., :size]
        else:
            output = self._block_by_block(query, key, value, rules, sinks)
        return output

    def varying(self) -> list[Tensor]:
        begin = [self.both_ways.begin] if self.both_ways else []
        return [self.depth, self.end, *begin, *(each for kept in self.kept.values() for each in kept)]

    def _nodes(self, window: int | None) -> Nodes:
        begin = self.both_ways.begin if self.both_ways and self.both_ways.applies(window) else None
        return Nodes(begin, self.depth, self.end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the count of blocks is data
    def _block_by_block(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None) -> Tensor:
        """A block whose mask is not kept keeps no keys and no scores either: the backward pass runs it again."""

        def anew(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            seen, mask = keys_and_mask(self._nodes(rules.window), start, self.block, rules.window)
            keys, values = (each.index_select(2, seen) for each in (key, value))
            return _masked(query, keys, values, mask[: query.shape[2]].to(query.dtype), rules, sinks)

        kept = self.kept[rules.window]
        kept = self.kept[rules.window] = kept._replace(masks=kept.masks.to(query.dtype))  # or each layer keeps a copy
        counts, queries = kept.offsets.diff().tolist(), query.split(self.block, 2)
        keys, values = (each.index_select(2, kept.keys).split(counts, 2) for each in (key, value))
        blocks = zip(queries, keys, values, kept.each_mask(self.block), strict=False)
        outputs = [_masked(q, k, v, mask[: q.shape[2]], rules, sinks) for q, k, v, mask in blocks]
        for number in range(len(counts), len(queries)):
            outputs.append(checkpoint(anew, number * self.block, queries[number], key, value, use_reentrant=False))
        return torch.cat(outputs, dim=2)


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rules: Rules, sinks: Tensor | None) -> Tensor:
    needs_scores = bool(rules.softcap) or sinks is not None
    if needs_scores or not query.is_cpu:  # on CUDA, the kernel that takes a mask does not take grouped heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    if not needs_scores:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, rules.dropout, scale=rules.scale, enable_gqa=grouped
        )
    scores = query @ key.mT * (rules.scale or query.shape[-1] ** -0.5)
    scores = (rules.softcap * torch.tanh(scores / rules.softcap) if rules.softcap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]]
    return F.dropout(weights.to(value.dtype), rules.dropout) @ value


def _tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **asked: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer. The model hands `tree` down from its own arguments."""
    if asked.get("indices") is None:  # else the mask is of an indexer's choice, which is every key: see mixers.py
        asked["attention_mask"] = attention_mask
    if unknown := [name for name in ("attention_mask", "position_bias") if asked.get(name) is not None]:
        raise Mismatch(f"the model's attention takes {' and '.join(unknown)}")
    if "tree" not in asked:
        raise Mismatch("the model's layers hand no arguments on to their attention")
    rules = Rules(asked.get("scaling"), asked.get("sliding_window"), asked.get("softcap"), asked.get("dropout", 0))
    return asked["tree"].attend(query, key, value, rules, asked.get("s_aux")).transpose(1, 2).contiguous(), None


def set_text_attention(lm: PreTrainedModel, name: str) -> None:
    """Towers keep their own."""
    text = [key for key in lm.config.sub_configs if getattr(lm.config, key) is lm.config.get_text_config()]
    lm.set_attn_implementation(dict.fromkeys(text, name) or name)


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
