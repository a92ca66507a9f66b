"""A language model's memory and arithmetic, from an empty one that has its shapes."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from shardtune.configs.train import TrainSettings
from shardtune.trainers.distributed.experts import expert_stacks
from shardtune.trainers.distributed.weights import count_parameters, decoder_layers, expert_blocks, towers
from shardtune.trainers.estimate.memory import (
    Activations,
    Experts,
    Footprint,
    FourBits,
    PictureLoad,
    VisionCost,
    bytes_of,
)
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm import loss, tiles
from shardtune.trainers.lm.four_bit import quantised_bytes
from shardtune.trainers.lm.trees.branches import MOST_REPEATS
from shardtune.trainers.lm.trees.mixers import mixers_of
from shardtune.trainers.lm.trees.stretch import heads_of_rank
from shardtune.trainers.lm.vision_sizes import vision_cost
from shardtune.trainers.lm.vocabulary import tables
from shardtune.trainers.optim import check_optimizer

_BYTES_PER_LOGIT = 12
"""A logit and its gradient in 16 bits, and the logit and its log-softmax in fp32."""
_TENSORS_PER_CHANNEL = {"convolution": 7, "recurrence": 10}
"""What a mixer keeps for the backward pass, for each channel of its convolution."""


class _Heads(NamedTuple):
    queries: int = 0
    keys: int = 0
    size: int = 0


class _Layer(NamedTuple):
    kept_bytes: int
    """What it keeps of a token for the backward pass, when it is not compiled. The next three are parts of that."""
    score_bytes: int
    mlp_bytes: int
    expert_bytes: int
    routed_bytes: int
    """The token's copies for its experts."""
    heads: _Heads


def footprint_of(
    lm: PreTrainedModel, settings: TrainSettings, paths: FastPaths, pictures: PictureLoad | None = None
) -> Footprint:
    text, modules = lm.config.get_text_config(), decoder_layers(lm)
    hidden, size = getattr(text, "hidden_size", 0), bytes_of(settings.precision)
    head = text.vocab_size * hidden
    depth = len(modules) or getattr(text, "num_hidden_layers", 1)
    configs = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text] * depth
    layers = [_layer(*each, settings, paths) for each in zip(modules or [lm] * depth, configs, strict=False)]
    passes = 2 if settings.use_lora else 3  # forward; backward to the inputs; backward to the weights
    trains_head = any(weight.requires_grad for weight in lm.get_output_embeddings().parameters())
    on_paths = [mixer for layer in modules for mixer in mixers_of(layer)] if paths.mixers == "paths" else []
    # peft makes a copy of a table with its trained rows in it, and so the copy's gradient too.
    copied = sum(count_parameters(part) for name, part in lm.named_modules() if name.endswith(".token_adapter"))
    sums_head_apart = trains_head and (settings.precision != "fp32" or settings.use_lora)
    whole = [*modules, *expert_blocks(lm).values()]
    by_autograd = loss.BY_AUTOGRAD if settings.is_taught else 1
    return Footprint(
        count_parameters(lm),
        sum(weight.numel() for weight in lm.parameters() if weight.requires_grad),
        largest_module=max(*map(count_parameters, whole), 0, *(each.numel() for each in lm.parameters())),
        row_activation_bytes=settings.max_length * sum(layer.kept_bytes for layer in layers),
        row_recomputed_bytes=settings.max_length * (depth * hidden * size + 2 * max(layers).kept_bytes),
        target_flops=2 * (3 if trains_head else 2) * head,
        token_flops=2 * passes * _active_parameters(lm, text),
        attention_flops=12 * sum(layer.heads.queries * layer.heads.size for layer in layers),
        row_logit_bytes=settings.max_length * text.vocab_size * _BYTES_PER_LOGIT * by_autograd,
        chunk_logit_bytes=loss.LOGITS_AT_ONCE * _BYTES_PER_LOGIT,
        head_gradient_bytes=(4 * head if sums_head_apart else 0) + 2 * copied * size,
        repeated_token_flops=2 * (passes + 1) * sum(map(count_parameters, on_paths)),
        example_rows=2 if settings.on_pairs else 1,
        state_bytes=check_optimizer(lm, settings) if settings.trains else 0,
        paths=paths,
        experts=_experts(lm, whole, sum(layer.routed_bytes for layer in layers)),
        four_bits=_four_bits(lm, settings),
        vision=vision_cost(lm, settings, pictures) if pictures else VisionCost(),
        shared=partial(_when_shared, layers, hidden),
    )


def _experts(lm: PreTrainedModel, modules: Sequence[nn.Module], routed_bytes: int) -> Experts:
    stacks = set(expert_stacks(lm))
    inside = [sum(weight.numel() for weight in module.parameters() if weight in stacks) for module in modules]
    beside = [count_parameters(module) - count for module, count in zip(modules, inside, strict=True)]
    return Experts(
        sum(stack.numel() for stack in stacks),
        sum(stack.numel() for stack in stacks if stack.requires_grad),
        in_layer=max(inside, default=0),
        largest_other=max([*beside, *(weight.numel() for weight in lm.parameters() if weight not in stacks)]),
        routed_bytes=routed_bytes,
    )


def _four_bits(lm: PreTrainedModel, settings: TrainSettings) -> FourBits:
    if not (quantised := quantised_bytes(lm, settings)):
        return FourBits()
    kinds = dict.fromkeys(expert_stacks(lm), "stacked experts")
    kinds |= {weight: "embeddings and head" for table in tables(lm).values() for weight in table.parameters()}
    unquantised = Counter[str]()
    for weight in lm.parameters():
        if weight not in quantised and not weight.requires_grad:
            unquantised[kinds.get(weight, "norms and the rest")] += weight.numel()
    sizes = [weight.numel() for weight in quantised]
    return FourBits(sum(sizes), sum(quantised.values()) - sum(sizes) // 2, max(sizes), dict(unquantised.most_common()))


def _when_shared(layers: Sequence[_Layer], hidden: int, settings: TrainSettings) -> Activations:
    """A rank has its share of the tokens, and in attention all tokens for its heads, of which some may be repeats."""
    ranks, size = settings.sequence_parallel, bytes_of(settings.precision)
    tokens = max(settings.batch_size, 2 if settings.on_pairs else 1) * settings.max_length // ranks
    kept, tiled, exchanged = [], [0], 0
    for layer in layers:
        heads = layer.heads
        own = sum(heads_of_rank(heads.queries, heads.keys, ranks)) if heads.queries else 0
        repeated = 2 * (own * ranks - heads.queries - heads.keys) * heads.size * size
        in_tiles = layer.mlp_bytes + (layer.expert_bytes if settings.expert_parallel == 1 else 0)
        tiled.append(in_tiles if tokens > tiles.TOKENS_AT_ONCE else 0)
        kept.append(layer.kept_bytes - layer.score_bytes - tiled[-1] + repeated)
        exchanged += 2 * own * heads.size * size * (ranks - 1) // ranks
    of_token = len(layers) * hidden * size + 2 * max(kept) if settings.activation_checkpointing else sum(kept)
    return Activations(settings.max_length * of_token // ranks, 2 * tiles.TOKENS_AT_ONCE * max(tiled), exchanged)


def _active_parameters(lm: PreTrainedModel, config: Any) -> float:
    """The parameters that a token is multiplied by, before the head."""
    unused = {weight for part in (*towers(lm), lm.get_output_embeddings()) for weight in part.parameters()}
    unused |= {part.weight for part in lm.modules() if isinstance(part, nn.Embedding)}
    active = float(sum(weight.numel() for weight in lm.parameters() if weight not in unused))
    for name, module in lm.named_modules():
        if name.endswith(".experts") and (experts := _count_experts(module)):
            active -= count_parameters(module) * (1 - (_chosen_experts(config) or experts) / experts)
    return active


def _layer(layer: nn.Module, config: Any, settings: TrainSettings, paths: FastPaths) -> _Layer:
    hidden, size, mixers = getattr(config, "hidden_size", 0), bytes_of(settings.precision), mixers_of(layer)
    names = {name.rpartition(".")[2] for name, _ in layer.named_modules()}
    heads = _Heads() if mixers and "q_proj" not in names else _heads(config)
    queries, keys = heads.queries * heads.size, heads.keys * heads.size
    is_rms = any("RMSNorm" in type(module).__name__ for module in layer.modules())
    normed = 2 * hidden + (queries + keys if "q_norm" in names else 0)
    norms = normed * (4 + size if is_rms else size) + 2 * hidden * size
    attention = (3 * queries + 2 * keys) * size
    keeps_scores = not paths.trees and config._attn_implementation == "eager"
    scores = heads.queries * settings.max_length * (4 + size) if keeps_scores else 0

    width = _whole_number(getattr(config, "intermediate_size", None)) or 4 * hidden
    if chosen := _chosen_experts(config) if "experts" in names else 0:
        width = chosen * ((_whole_number(getattr(config, "moe_intermediate_size", None)) or width) + hidden // 2)
    mlp = (5 if getattr(config, "activation_function", "") == "gelu_new" else 4) * width * size
    mixing = sum(_mixer_values(mixer, paths) for mixer in mixers) * size
    kept = int(norms + attention + scores + mlp + mixing)
    return _Layer(kept, scores, 0 if chosen else mlp, mlp if chosen else 0, chosen * hidden * size, heads)


def _mixer_values(mixer: nn.Module, paths: FastPaths) -> float:
    if paths.mixers == "paths":  # made again in the backward pass
        return 0
    channels = sum(part.out_channels for part in mixer.children() if isinstance(part, nn.Conv1d))
    if not any(name.endswith("A_log") for name, _ in mixer.named_parameters()):
        return channels * _TENSORS_PER_CHANNEL["convolution"]
    return channels * _TENSORS_PER_CHANNEL["recurrence"] * (MOST_REPEATS if paths.trees else 1)


def _heads(config: Any) -> _Heads:
    if not (heads := _whole_number(getattr(config, "num_attention_heads", 0))):
        return _Heads()
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    return _Heads(heads, getattr(config, "num_key_value_heads", None) or heads, size)


def _chosen_experts(config: Any) -> int:
    return _whole_number(getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None))


def _whole_number(stated: Any) -> int:
    """Some configs have a list, with a number for each layer."""
    return int(max(stated) if isinstance(stated, list) else stated or 0)


def _count_experts(experts: nn.Module) -> int:
    stacked = next((weight for weight in experts.parameters() if weight.ndim == 3), None)
    return len(list(experts.children())) if stacked is None else len(stacked)
