"""Masked attention on CPU, a block of queries at a time, as one operator.

A compiled layer takes it whole, whatever the count of blocks. Each block's keys are gathered again in the backward
pass, and not kept. The masks of a long forest would fill memory with the square of its length, so only those of its
first blocks are kept, and the others are made each time that they are needed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

KEYS_KEPT = 2**17
"""A block's mask is kept while the blocks before it have fewer keys than a multiple of this: 64 MiB of masks on CPU."""


class Nodes(NamedTuple):
    """Key k is seen by the queries from `begin[k]`, or with no `begin` from k, up to `end[k]`."""

    begin: Tensor | None
    depth: Tensor
    end: Tensor


class Kept(NamedTuple):
    """The first blocks. Block b has the keys `keys[offsets[b]:offsets[b + 1]]`."""

    keys: Tensor
    offsets: Tensor
    masks: Tensor
    """Each block's [queries, keys], flattened, one after another."""

    @classmethod
    def of(cls, nodes: Nodes, block: int, window: int | None, room: int) -> "Kept":
        keys, masks, offsets = [], [], [0]
        for start in range(0, len(nodes.end), block):
            if offsets[-1] >= room * KEYS_KEPT:
                break
            seen, mask = keys_and_mask(nodes, start, block, window)
            keys.append(seen)
            masks.append(mask.flatten())
            offsets.append(offsets[-1] + len(seen))
        return cls(torch.cat(keys), torch.tensor(offsets), torch.cat(masks))

    def each_mask(self, block: int) -> list[Tensor]:
        return [mask.view(block, -1) for mask in self.masks.split((block * self.offsets.diff()).tolist())]


def keys_and_mask(nodes: Nodes, start: int, block: int, window: int | None) -> tuple[Tensor, Tensor]:
    """The keys that a block can see, and the mask to add to its scores. A short block's last row is repeated."""
    begin, depth, end = nodes
    stop = min(start + block, len(end))
    reach = stop if begin is None else int((begin < stop).sum())
    is_seen = end[:reach] > start
    if window:
        is_seen &= depth[:reach] > depth[start:stop].min() - window
    keys = is_seen.nonzero()[:, 0]
    trunk = 0 if window else int((end[:start] >= stop).sum())  # these come first, and every query sees them
    queries, others = torch.arange(start, start + block, device=end.device).clamp(max=stop - 1)[:, None], keys[trunk:]
    visible = ((others if begin is None else begin[others]) <= queries) & (queries < end[others])
    if window:
        visible &= depth[queries] - depth[others] < window
    return keys, F.pad(torch.where(visible, 0.0, -torch.inf), (trunk, 0))


def _blocks(nodes: Nodes, kept: Kept, block: int, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    at_hand = zip(kept.keys.split(kept.offsets.diff().tolist()), kept.each_mask(block), strict=True)
    for start in range(0, len(nodes.end), block):
        seen, mask = next(at_hand, None) or keys_and_mask(nodes, start, block, window)
        yield slice(start, start + block), seen, mask[: len(nodes.end) - start]


def _by_node(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty [1, heads, nodes, ...] with the nodes outermost in memory, as the layer's projections have them."""
    return torch.empty(like.transpose(1, 2).shape, dtype=dtype, device=like.device).transpose(1, 2)


def _take(heads: Tensor, nodes: Tensor) -> Tensor:
    return heads[0].transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


@torch.library.custom_op("shardtune::blockwise_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    begin: Tensor | None,
    depth: Tensor,
    end: Tensor,
    keys: Tensor,
    offsets: Tensor,
    masks: Tensor,
    block: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores. With the sink in it, the backward kernel is right."""
    output, log_sum = _outputs(query)
    for at, seen, mask in _blocks(Nodes(begin, depth, end), Kept(keys, offsets, masks), block, window):
        heads = query[:, :, at], _take(key, seen), _take(value, seen)
        output[:, :, at], log_sum[:, :, at] = _forward(*heads, attn_mask=mask, scale=scale)
    if sinks is not None:
        output *= (log_sum - sinks[:, None]).sigmoid()[..., None]
        log_sum.copy_(torch.logaddexp(log_sum, sinks[:, None].float()))
    return output, log_sum


@torch.library.custom_op("shardtune::blockwise_attention_backward", mutates_args=())
def _gradients(
    of_output: Tensor, saved: list[Tensor], begin: Tensor | None, block: int, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, depth, end, *kept, output, log_sum = saved
    of_query = _by_node(query, query.dtype)
    of_key, of_value = (_by_node(each, torch.float32).zero_() for each in (key, value))
    for at, seen, mask in _blocks(Nodes(begin, depth, end), Kept(*kept), block, window):
        heads = query[:, :, at], _take(key, seen), _take(value, seen)
        of_query[:, :, at], *of_seen = _backward(
            of_output[:, :, at], *heads, output[:, :, at], log_sum[:, :, at], 0.0, False, attn_mask=mask, scale=scale
        )
        for total, part in zip((of_key, of_value), of_seen, strict=True):
            total[0].transpose(0, 1).index_add_(0, seen, part[0].transpose(0, 1).float())
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _outputs(query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return _by_node(query, query.dtype), _by_node(query[..., 0], torch.float32)


def _gradient_shapes(of_output: Tensor, saved: list[Tensor], *others: object) -> tuple[Tensor, ...]:
    return tuple(_by_node(each, each.dtype) for each in saved[:3])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, begin, *blocks, ctx.block, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(sinks, begin, query, key, value, *blocks, *output)


def _differentiate(ctx: Any, of_output: Tensor, of_log_sum: Tensor) -> tuple[Tensor | None, ...]:
    sinks, begin, *saved = ctx.saved_tensors
    of_sinks, (output, log_sum) = None, saved[-2:]
    if sinks is not None:
        of_sinks = -((sinks[:, None] - log_sum).exp() * (of_output * output).sum(-1)).sum((0, 2)).to(sinks.dtype)
    return *_gradients(of_output, saved, begin, ctx.block, ctx.window, ctx.scale), of_sinks, *[None] * 9


attention.register_fake(_outputs)
attention.register_autograd(_differentiate, setup_context=_keep)
_gradients.register_fake(_gradient_shapes)
