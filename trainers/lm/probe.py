"""Start-up checks of the chunked loss and of tree attention against the model's own forward pass.

A path that fails or disagrees on any rank is left by all, and the record says why.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.data.dialogue.batches import padded_rows
from shardtune.data.dialogue.samples import Sample
from shardtune.data.dialogue.trees import Forest
from shardtune.data.examples import Batch
from shardtune.trainers.distributed.deepspeed_private import is_partitioned
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.fast_paths import FastPaths, Kernel
from shardtune.trainers.lm.checks import Mismatch, compare, obstacle
from shardtune.trainers.lm.compiling import room_for_graphs
from shardtune.trainers.lm.loss import scores_of
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.trees.attention import DenseTree, Rules, Tree
from shardtune.trainers.lm.trees.flex import FlexTree, shared_memory
from shardtune.trainers.lm.trees.last_mlp import LastMlp
from shardtune.trainers.lm.trees.varlen import VarlenTree

log = logging.getLogger(__name__)

Layer = tuple[tuple[torch.Size, ...], torch.dtype, Rules]
"""A layer's call of attention: the shapes of query, key and value, their type, and its rules."""
MakeTree = Callable[[Tensor, Tensor], Tree]

_MODEL_PROBE_UNIT = 4
_KERNEL_PROBE_UNIT = 140  # so that branches cross the kernel's blocks, and a trunk fills one
_KERNEL_NAMES = {"flex": "the compiled FlexAttention kernel", "varlen": "variable-length FlashAttention"}


def choose_head(model: LanguageModel, ranks: Ranks) -> FastPaths:
    """Compute logits in chunks if that gives the model's own."""

    def check() -> None:
        if not model.chunks_logits:
            raise Mismatch("the model's head is not a linear layer")
        rows = padded_rows(_forest(_MODEL_PROBE_UNIT, model.text_config.vocab_size).samples)
        compare("the chunked loss", _losses(model, rows, ranks), _own_losses(model, rows, ranks), model.lm.dtype)
        _check_head_gradients(model, ranks.device)

    if reason := obstacle(check, ranks, gathers=is_partitioned(model)):
        log.warning("Computing logits for all tokens, which takes more memory: %s.", reason)
    model.chunks_logits = reason is None
    return FastPaths(chunked_logits=model.chunks_logits).but({"chunked_logits": reason})


def choose_tree_attention(
    model: LanguageModel, batch_size: int, max_length: int, dropout: float, ranks: Ranks
) -> FastPaths:
    """Switch the model to the fastest head and tree attention that give its own losses, if there are any."""
    paths, forest = choose_head(model, ranks), _forest(_MODEL_PROBE_UNIT, model.text_config.vocab_size)
    expected = _own_losses(model, padded_rows(forest.samples), ranks)
    layers: list[Layer] = []

    def check_dense() -> None:
        _check_layer_kinds(model)
        model.use_trees(True)
        model.make_tree = partial(_Recording, layers)
        losses = _losses(model, forest.batch(), ranks)
        _check_layers(model, layers, max_length)
        compare("the loss on a prefix tree", losses, expected, model.lm.dtype)

    if reason := obstacle(check_dense, ranks, gathers=is_partitioned(model)):
        log.warning("Training on padded batches, without packing or shared prefixes: %s.", reason)
        model.use_trees(False)
        return paths.but({"trees": reason}, trees=False)

    model.make_tree = DenseTree
    reason = _shorten_last_mlp(model, forest, ranks)
    paths = paths.but({"short_last_mlp": reason}, short_last_mlp=not reason)

    def check(kernel: Kernel) -> None:
        if dropout:
            raise Mismatch("it has no dropout")
        for layer in dict.fromkeys(layers):
            check_kernel(kernel, trees[kernel], layer, ranks.device)

    windows = {rules.window for *_, rules in layers}
    trees = tree_makers(batch_size * max_length, max_length, windows, ranks.device)
    for kernel in trees:
        if kernel == "dense" or not (reason := obstacle(partial(check, kernel), ranks)):
            break
        log.warning("Going on without %s: %s.", _KERNEL_NAMES[kernel], reason)
        paths = paths.but({kernel: reason})
    model.make_tree = trees[kernel]
    left = {name: "it needs a GPU" for name in _KERNEL_NAMES if name not in trees}
    return paths.but(left, trees=True, kernel=kernel)


def _shorten_last_mlp(model: LanguageModel, forest: Forest, ranks: Ranks) -> str | None:
    if (last_mlp := LastMlp.of(model.lm)) is None:
        return "the last layer has no plain MLP"
    replies = Forest.of([Sample(sample.ids, len(sample.ids) - 2) for sample in forest.samples]).batch()
    expected = _losses(model, replies, ranks)
    model.last_mlp = last_mlp
    last_mlp.install()

    def check() -> None:
        compare("the loss", _losses(model, replies, ranks), expected, model.lm.dtype)

    if reason := obstacle(check, ranks, gathers=is_partitioned(model)):
        model.last_mlp = None
        last_mlp.remove()
    return reason


def tree_makers(
    capacity: int, max_length: int, windows: set[int | None], device: torch.device
) -> dict[Kernel, MakeTree]:
    """The kernels that the device may have, fastest first."""
    dense = partial(DenseTree, windows=windows)
    if not wants_kernel(device):
        return {"dense": dense}
    probed = _forest(_KERNEL_PROBE_UNIT)
    return {
        "flex": partial(
            FlexTree, capacity=max(capacity, probed.tokens), windows=windows, shared_bytes=shared_memory(device)
        ),
        "varlen": partial(VarlenTree, max_length=max(max_length, int(probed.lengths.max()))),
        "dense": dense,
    }


def wants_kernel(device: torch.device) -> bool:
    """FlexAttention has a backward pass on CUDA only."""
    return device.type == "cuda"


def _check_layer_kinds(model: LanguageModel) -> None:
    """Rule out what a short probe could miss."""
    kinds = set(getattr(model.text_config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise Mismatch(f"the model has {' and '.join(sorted(kinds))} layers, which a tree mask cannot describe")
    if getattr(model.lm, "_is_stateful", False):
        raise Mismatch("the model has recurrent layers, which a tree mask cannot describe")


def _check_layers(model: LanguageModel, layers: list[Layer], max_length: int) -> None:
    config, rules = model.text_config, [rules for *_, rules in layers]
    if len(layers) < config.num_hidden_layers:
        raise Mismatch("not every layer of the model uses transformers' attention interface")
    if unknown := {name for each in rules for name in each.unknown}:
        raise Mismatch(f"the model's attention takes {' and '.join(sorted(unknown))}")
    may_slide = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) or max_length
    if may_slide and window < max_length and not any(each.window for each in rules):
        raise Mismatch("the model does not tell its attention about its sliding window")


@room_for_graphs()
def check_kernel(
    kernel: Kernel, make_tree: MakeTree, layer: Layer, device: torch.device, dense: MakeTree = DenseTree
) -> None:
    """Compare outputs and gradients with the dense mask's, with no model around: a failure here harms nothing."""
    (shapes, dtype, rules), batch = layer, _forest(_KERNEL_PROBE_UNIT).batch()
    if kernel == "varlen" and rules.softcap:
        raise Mismatch("it cannot cap the scores")
    depth, end = (torch.as_tensor(batch[name], device=device) for name in ("depth", "end"))
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = (
        torch.randn(1, heads, len(end), size, dtype=dtype, device=device, generator=generator).requires_grad_()
        for _, heads, _, size in shapes
    )

    def results(tree: Tree) -> Iterator[Tensor]:
        with torch.no_grad():  # evaluation compiles a kernel of its own
            evaluated = tree.attend(query, key, value, rules)
        with torch.enable_grad():
            output = tree.attend(query, key, value, rules)
            gradients = torch.autograd.grad(output.float().square().sum(), (query, key, value))
        yield from (evaluated, output.detach(), *gradients)

    for found, expected in zip(results(make_tree(depth, end)), results(dense(depth, end)), strict=True):
        compare("its result", found, expected, dtype, "the dense mask's")


@torch.enable_grad()
def _check_head_gradients(model: LanguageModel, device: torch.device) -> None:
    """The check uses random weights, since a backward pass through partitioned ones is DeepSpeed's alone to make."""
    head, generator = model.head_loss, torch.Generator(device).manual_seed(0)
    hidden, weight = (
        (torch.randn(rows, 32, device=device, generator=generator) / 2).to(model.lm.dtype).requires_grad_()
        for rows in (77, 201)
    )
    labels = torch.randint(len(weight), (len(hidden),), device=device, generator=generator)
    plainly = F.cross_entropy(scores_of(hidden @ weight.T, head.scale, head.cap), labels, reduction="sum")
    found, expected = (
        torch.autograd.grad(loss, (hidden, weight)) for loss in (head(hidden, labels, weight, None), plainly)
    )
    for ours, own in zip(found, expected, strict=True):
        compare("the chunked loss's gradient", ours, own, model.lm.dtype)


class _Recording(DenseTree):
    def __init__(self, layers: list[Layer], depth: Tensor, end: Tensor) -> None:
        super().__init__(depth, end)
        self.layers = layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        self.layers.append(((query.shape, key.shape, value.shape), query.dtype, rules))
        return super().attend(query, key, value, rules)


def _forest(unit: int, vocabulary: int = 1000) -> Forest:
    """Two trees of arbitrary tokens, one of which branches twice."""
    parts = np.random.default_rng(0).integers(min(vocabulary, 1000), size=(7, unit), dtype=np.int32)
    paths = ([0, 1, 2], [0, 1, 3], [0, 4], [5, 6])
    return Forest.of([Sample(parts[path].ravel(), prompt_length=1) for path in paths])


def _losses(model: LanguageModel, batch: Batch, ranks: Ranks) -> Tensor:
    tensors = {name: torch.as_tensor(array, device=ranks.device) for name, array in batch.items()}
    losses: Tensor = model(**tensors, objective=lambda losses: {"each": losses()})["each"]
    return losses


def _own_losses(model: LanguageModel, rows: Batch, ranks: Ranks) -> Tensor:
    chunks_logits, model.chunks_logits = model.chunks_logits, False
    try:
        return _losses(model, rows, ranks)
    finally:
        model.chunks_logits = chunks_logits
