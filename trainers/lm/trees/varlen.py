"""Tree attention as one call of FlashAttention on sequences of many lengths, for CUDA. It needs no compiler.

Each stretch of nodes without a branch is a sequence of queries. Its keys are gathered along the path from the root to
its last node, and causal attention, which aligns the last query with the last key, does the rest.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from shardtune.trainers.lm.checks import Mismatch
from shardtune.trainers.lm.trees.attention import BothWays, DenseTree, Rules, Tree
from shardtune.trainers.lm.trees.branches import Branches

_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)

MOST_COPIES = 2**21
"""The keys that may be gathered along paths. A long dialogue that branches at each turn has its length squared."""


def varlen_or_dense(depth: Tensor, end: Tensor, max_length: int, both_ways: BothWays | None = None) -> Tree:
    if both_ways and (both_ways.windowed or both_ways.full):
        raise Mismatch("it cannot let a picture's tokens see each other both ways")
    is_leaf = F.pad(depth.diff() != 1, (0, 1), value=True)
    return VarlenTree(depth, end, max_length) if ((depth + 1) * is_leaf).sum() <= MOST_COPIES else DenseTree(depth, end)


class VarlenTree:
    def __init__(self, depth: Tensor, end: Tensor, max_length: int) -> None:
        branches = Branches(depth, reach=0, band_depths=())
        leaves = branches.nodes[branches.is_leaf]
        lengths = depth[leaves] + 1
        self.query_offsets, self.key_offsets = (F.pad(each, (1, 0)).int() for each in (leaves + 1, lengths.cumsum(0)))
        path = torch.repeat_interleave(lengths)
        self.keys = branches.ancestors(
            leaves[path], torch.arange(len(path), device=end.device) - self.key_offsets[path]
        )
        self.max_length = max(max_length, int(depth.max()) + 1)  # the same for a whole run, so that one graph fits

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None = None) -> Tensor:
        """The gathered keys and values are many times the nodes' own, so they are made again in the backward pass."""
        if rules.softcap or sinks is not None:
            raise Mismatch("it cannot cap the scores" if rules.softcap else "it has no sinks")
        output: Tensor = checkpoint(
            self._attend, query, key, value, rules, use_reentrant=False, preserve_rng_state=False
        )
        return output

    def varying(self) -> list[Tensor]:
        return [self.keys, self.query_offsets, self.key_offsets]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        def gathered(heads: Tensor) -> Tensor:
            """The gathering goes by way of fp32, in which the gradients of a trunk's many copies are then summed."""
            along_paths = heads[0].transpose(0, 1).float()[self.keys].to(heads.dtype)
            return along_paths if _GROUPED_HEADS else along_paths.repeat_interleave(query.shape[1] // key.shape[1], 1)

        queries, window = query[0].transpose(0, 1).contiguous(), (rules.window - 1 if rules.window else -1, 0)
        sequences = self.query_offsets, self.key_offsets, self.max_length, self.max_length
        options: dict[str, Any] = {"scale": rules.scale, "window_size": window} | _GROUPED_HEADS
        output = varlen_attn(queries, gathered(key), gathered(value), *sequences, **options)
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]
