"""Whether a model can take prefix trees, judged by its kinds of layer. An empty model will do, so `plan` can tell.

This rules out what a short probe could miss, and the probe then checks the rest on the real weights.
"""

import inspect
from typing import Any

from transformers import PreTrainedModel

from shardtune.trainers.distributed.weights import decoder_layers
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.trees.mixers import Mixers

_PLAIN_KINDS = {"full_attention", "sliding_attention", "moe", "mlp"}
_MIXER_KINDS = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}


def expected_paths(lm: PreTrainedModel, max_length: int, packing: bool) -> FastPaths:
    mixers = Mixers(lm)
    reason = _obstacle(lm, mixers, max_length) if packing else "--packing is false"
    return FastPaths(trees=not reason, mixers=None if reason else mixers.methods()[0]).but({"trees": reason})


def _obstacle(lm: PreTrainedModel, mixers: Mixers, max_length: int) -> str | None:
    config: Any = lm.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - _PLAIN_KINDS - (_MIXER_KINDS if mixers.modules else set())
    if "indexed_attention" in kinds and (budget := getattr(config, "index_topk", None)):
        if max_length > budget:
            return f"the model attends to {budget:,} chosen tokens, which is less than --max_length"
        kinds.remove("indexed_attention")
    if kinds:
        return f"the model has {' and '.join(sorted(kinds))} layers, which a tree mask cannot describe"
    if getattr(lm, "_is_stateful", False) and not mixers.modules:
        return "the model has recurrent layers of an unknown kind"
    if not decoder_layers(lm) or not lm._can_set_attn_implementation():
        return "the model does not use transformers' attention interface"
    if "position_ids" not in inspect.signature(lm.get_decoder().forward).parameters:
        return "the model cannot be told its tokens' positions"
    return None
