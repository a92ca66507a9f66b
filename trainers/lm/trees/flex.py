"""Tree attention as one block-sparse FlexAttention kernel, for CUDA."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from shardtune.trainers.lm.trees.attention import BothWays, Rules, mark_varying

_BLOCK = 128
_A100_SHARED_BYTES = 166_912
_TILE_BYTES = 16_384


class FlexTree:
    """Pads a micro-batch to whole blocks, with nodes that see only themselves. One kernel serves any length."""

    def __init__(
        self,
        depth: Tensor,
        end: Tensor,
        windows: Iterable[int | None] = (),
        shared_bytes: int = _A100_SHARED_BYTES,
        both_ways: BothWays | None = None,
    ) -> None:
        nodes, self.shared_bytes = len(end), shared_bytes
        length = max(-(-(nodes + 2) // _BLOCK), 2) * _BLOCK  # 0 or 1, of blocks or of padding, would need another graph
        self.depth = F.pad(depth, (0, length - nodes)).int()
        padding = torch.arange(nodes, length, device=end.device)
        self.end = torch.cat([end, padding + 1]).int()
        self.both_ways = both_ways._replace(begin=torch.cat([both_ways.begin, padding]).int()) if both_ways else None
        self.read_by_rules = [self.depth, self.end, *([self.both_ways.begin] if self.both_ways else [])]
        self.masks = {window: self._block_mask(window) for window in windows}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None = None) -> Tensor:
        if rules.window not in self.masks:
            self.masks[rules.window] = self._block_mask(rules.window)
        mask, nodes = self.masks[rules.window], query.shape[2]
        padding = 0, 0, 0, _length(mask) - nodes
        query, key, value = (F.pad(each, padding).contiguous() for each in (query, key, value))
        is_in_graph = torch.compiler.is_compiling()  # as a part of its layer's
        if not is_in_graph:
            mark_varying(self.varying())
            is_trained = any(each.requires_grad for each in (query, key, value))
            for each in (query, key, value):
                torch._dynamo.maybe_mark_dynamic(each.requires_grad_(is_trained), 2)  # one graph, also under LoRA
        arguments = mask, rules, sinks is not None, tiling(query, self.shared_bytes)
        output, log_sum = (kernel if is_in_graph else compiled_kernel())(query, key, value, *arguments)
        if sinks is None or log_sum is None:
            return output[:, :, :nodes]
        return output[:, :, :nodes] * (log_sum[:, :, :nodes] - sinks[:, None]).sigmoid()[..., None].to(output.dtype)

    def varying(self) -> list[Tensor]:
        return [*self.read_by_rules, *(each for mask in self.masks.values() for each in _block_lists(mask))]

    def _block_mask(self, window: int | None) -> BlockMask:
        """The mask is worked out from the trees' ends: `create_block_mask` would test every pair of nodes.

        In the matrices below, a row is a block of queries and a column one of keys. A block that is full, in that
        each of its queries sees each of its keys, is computed without the rule.
        """
        depth, end = self.depth, self.end
        begin = self.both_ways.begin if self.both_ways and self.both_ways.applies(window) else None

        def descends(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return ((key if begin is None else begin[key]) <= query) & (query < end[key])

        def descends_closely(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return descends(row, head, query, key) & (depth[query] < out_of_window[key])

        starts = torch.arange(0, len(end), _BLOCK, device=end.device)
        ends, depths = end.view(-1, _BLOCK), depth.view(-1, _BLOCK)
        earliest, latest = (starts, starts + _BLOCK - 1) if begin is None else begin.view(-1, _BLOCK).aminmax(dim=1)
        needed = (earliest < starts[:, None] + _BLOCK) & (ends.amax(1) > starts[:, None])
        full = (latest <= starts[:, None]) & (ends.amin(1) >= starts[:, None] + _BLOCK)
        if window:
            self.read_by_rules.append(out_of_window := depth + window)
            needed &= depths.amin(1)[:, None] - depths.amax(1) < window
            full &= depths.amax(1)[:, None] - depths.amin(1) < window
        rule = descends_closely if window else descends
        return BlockMask.from_kv_blocks(*_listed(needed & ~full), *_listed(full), BLOCK_SIZE=_BLOCK, mask_mod=rule)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the count of its blocks, and their columns first."""
    blocks = blocks[None, None].int()
    return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()


def _block_lists(mask: BlockMask) -> list[Any]:
    """In the order in which a BlockMask takes them."""
    by_query = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    return [*by_query, mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices]


def _length(mask: BlockMask) -> int:
    """Taken from a tensor's size, it can vary within one graph, and the compiler knows it to be whole blocks."""
    return _BLOCK * mask.kv_num_blocks.shape[-1]


def tiling(query: Tensor, shared_bytes: int) -> dict[str, int]:
    """Smaller tiles where torch's own would not fit in shared memory.

    It chooses them for an A100 or a newer data-centre card, and for a head size that is a power of two up to 256.
    """
    size = query.shape[-1]
    padded = next(power for power in (16, 32, 64, 128, 256, 512, 1024) if power >= size)
    row_bytes = padded * query.element_size()
    is_tight = (
        row_bytes >= 256 if shared_bytes < _A100_SHARED_BYTES else size > 256 or (row_bytes >= 512 and size != padded)
    )
    if not is_tight:
        return {}
    rows = max(16, _TILE_BYTES // row_bytes)
    forward = {"fwd_BLOCK_M": 2 * rows, "fwd_BLOCK_N": rows, "fwd_num_stages": 2}
    backward = {f"bwd_BLOCK_{side}": rows for side in ("M1", "N1", "M2", "N2")} | {"bwd_num_stages": 2}
    return forward if query.dtype == torch.float32 else forward | backward  # in fp32 its own are the smallest


def shared_memory(device: torch.device) -> int:
    """The bytes that one of a kernel's thread blocks can have."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(card, "shared_memory_per_block_optin", _A100_SHARED_BYTES)


def kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, rules: Rules, wants_log_sum: bool, options: Any
) -> tuple[Tensor, Tensor | None]:
    """The output, and if wanted the log-sum-exp of each query's scores."""
    softcap, aux = rules.softcap, AuxRequest(lse=wants_log_sum)

    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap
        return softcap * torch.tanh(score / softcap)

    score_mod = capped if softcap else None
    layout: dict[str, Any] = {"BLOCK_SIZE": (_BLOCK, _BLOCK), "mask_mod": mask.mask_mod}
    mask = BlockMask((_length(mask), _length(mask)), *_block_lists(mask), **layout)
    output, others = flex_attention(
        query, key, value, score_mod, mask, rules.scale, enable_gqa=True, kernel_options=options, return_aux=aux
    )
    return output, others.lse


@cache
def compiled_kernel() -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The kernel for evaluation, and for layers that are not compiled. Only the marked sizes vary."""
    return torch.compile(kernel, fullgraph=True, dynamic=False)
