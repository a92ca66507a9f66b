"""Tree attention as one block-sparse FlexAttention kernel, for CUDA."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from shardtune.trainers.lm.attention import Rules

_BLOCK = 128


class FlexTree:
    """Pads every micro-batch to `capacity`, so the kernel has one shape: that which the start-up probe checked.

    A padding node sees only itself, and so costs one block of the kernel's work per 128 of them.
    """

    def __init__(self, depth: Tensor, end: Tensor, capacity: int) -> None:
        self.nodes, self.length = len(end), -(-capacity // _BLOCK) * _BLOCK
        self.depth = F.pad(depth, (0, self.length - self.nodes)).int()
        self.end = torch.cat([end, torch.arange(self.nodes, self.length, device=end.device) + 1]).int()
        self.masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        if rules.window not in self.masks:
            self.masks[rules.window] = self._block_mask(rules.window or self.length)
        padded = [F.pad(each, (0, 0, 0, self.length - self.nodes)).contiguous() for each in (query, key, value)]
        return compiled_kernel()(*padded, self.masks[rules.window], rules.scale, rules.softcap)[:, :, : self.nodes]

    def _block_mask(self, window: int) -> BlockMask:
        """Worked out from the trees' ends directly: `create_block_mask` would test every pair of nodes."""
        depth, end, out_of_window = self.depth, self.end, self.depth + window

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (depth[query] < out_of_window[key])

        starts = torch.arange(0, self.length, _BLOCK, device=end.device)
        needed = (starts <= starts[:, None]) & (end.view(-1, _BLOCK).amax(1) > starts[:, None])
        needed = needed[None, None].int()
        return BlockMask.from_kv_blocks(
            needed.sum(-1).int(),
            needed.argsort(dim=-1, descending=True, stable=True).int(),
            BLOCK_SIZE=_BLOCK,
            mask_mod=sees,
        )


def kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None, softcap: float | None
) -> Tensor:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap
        return softcap * torch.tanh(score / softcap)

    output = flex_attention(query, key, value, capped if softcap else None, mask, scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


@cache
def compiled_kernel() -> Callable[..., Tensor]:
    """Only the kernel is compiled, which keeps ZeRO-3's hooks out of the trace. A graph break is an error."""
    return torch.compile(kernel, fullgraph=True, dynamic=False)
