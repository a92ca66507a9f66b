"""Prefix trees for the tests of attention, and attention on them by its definition."""

from functools import cache

import numpy as np
import torch

from shardtune.data.packing import Forest
from shardtune.data.sample import Sample


def depth_and_end(parts, paths):
    """Of samples that are each a path of `parts`, which are lengths."""
    samples = [Sample(np.concatenate([np.full(parts[each], each, np.int32) for each in path]), 1) for path in paths]
    batch = Forest.of(samples).batch()
    return torch.as_tensor(batch["depth"]), torch.as_tensor(batch["end"])


def forest_with_a_long_trunk():
    return depth_and_end([270, 30, 40, 20], [[0, 1], [0, 2], [3]])


def with_pictures(parts, paths, pictures):
    """`depth`, `end` and `begin`, where the parts that `pictures` numbers are pictures, each between two words."""

    def tokens(part):
        return [part, *[-1 - part] * parts[part], part] if part in pictures else [part] * parts[part]

    samples = [Sample(np.array([each for part in path for each in tokens(part)], np.int32), 1) for path in paths]
    batch = Forest.of(samples).batch()
    ids, begin = batch["ids"][0], list(range(len(batch["end"])))
    for node in begin[1:]:
        if ids[node] < 0 and ids[node - 1] < 0:
            begin[node] = begin[node - 1]
    return torch.as_tensor(batch["depth"]), torch.as_tensor(batch["end"]), torch.tensor(begin)


def visible(depth, end, window, begin=None):
    """A node sees its ancestors, and with `begin` all of its own picture."""
    nodes = torch.arange(len(end))
    same_picture = False if begin is None else begin[:, None] == begin
    return ((nodes <= nodes[:, None]) & (nodes[:, None] < end) | same_picture) & (
        depth[:, None] - depth < (window or 10**6)
    )


def by_definition(depth, end, query, key, value, rules, sinks=None, begin=None):
    scores = query @ key.repeat_interleave(2, 1).mT * (rules.scale or 0.25)
    if rules.softcap:
        scores = rules.softcap * (scores / rules.softcap).tanh()
    scores = scores.masked_fill(~visible(depth, end, rules.window, begin), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(1, -1, len(end), 1)], -1)
    return scores.softmax(-1)[..., : len(end)] @ value.repeat_interleave(2, 1)


@cache
def flash_attention_on_cpu():
    """FlashAttention's two operators as its documentation defines them, so that torch's `varlen_attn` runs here."""

    def attend(query, key, value, query_offsets, key_offsets, most_queries, most_keys, is_causal, options):
        outputs, left, groups = [], options.get("window_size_left", -1), query.shape[1] // key.shape[1]
        keys, values = (each.repeat_interleave(groups, 1).split(key_offsets.diff().tolist()) for each in (key, value))
        for heads in zip(query.split(query_offsets.diff().tolist()), keys, values, strict=True):
            queries, seen = len(heads[0]), len(heads[1])
            assert (is_causal or options["window_size_right"] == 0) and queries <= most_queries and seen <= most_keys
            behind = torch.arange(seen - queries, seen)[:, None] - torch.arange(seen)
            mask = (behind >= 0) & (behind <= (seen if left < 0 else left))
            scores = torch.einsum("qhd,khd->hqk", *heads[:2]) * (options.get("scale") or query.shape[-1] ** -0.5)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), heads[2]))
        return torch.cat(outputs)

    def forward(query, key, value, *rest, **options):
        nothing = torch.empty(0)
        output = attend(query, key, value, *rest[:4], rest[5], options)
        return output, torch.zeros(query.shape[1], len(query)), nothing, nothing, nothing

    def backward(of_output, query, key, value, output, log_sum, *rest, **options):
        _, gradients = torch.func.vjp(lambda *heads: attend(*heads, *rest[:4], rest[5], options), query, key, value)
        return tuple(each.contiguous() for each in gradients(of_output))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library
