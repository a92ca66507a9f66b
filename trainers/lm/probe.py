"""Start-up checks of prefix trees, and of their kernels, against the model's own forward pass.

A path that fails or disagrees on any rank is left by all, and the record says why.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtune.configs.errors import UserError
from shardtune.data.packing import Forest, padded_rows
from shardtune.data.sample import Sample
from shardtune.trainers.distributed.deepspeed_private import is_partitioned
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.fast_paths import FastPaths, Kernel, MixerMethod
from shardtune.trainers.lm import tiles
from shardtune.trainers.lm.checks import Mismatch, compare, obstacle
from shardtune.trainers.lm.compiling import raised_recompile_limit
from shardtune.trainers.lm.head_probe import MODEL_PROBE_UNIT, own_losses, probe_forest, token_losses
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.trees.attention import BothWays, DenseTree, Rules, Tree
from shardtune.trainers.lm.trees.branches import Branches
from shardtune.trainers.lm.trees.flex import FlexTree, shared_memory
from shardtune.trainers.lm.trees.last_mlp import LastMlp
from shardtune.trainers.lm.trees.mixers import NOT_EVERY_LAYER, check_windows
from shardtune.trainers.lm.trees.recurrence import ScanCall, band_depths, recorded_scans
from shardtune.trainers.lm.trees.varlen import varlen_or_dense

log = logging.getLogger(__name__)

Layer = tuple[tuple[torch.Size, ...], torch.dtype, Rules]
"""A layer's call of attention: the shapes of query, key, value and any sinks, their type, and its rules."""
MakeTree = Callable[..., Tree]

_KERNEL_PROBE_UNITS = (140, 3)
"""In the first forest, branches cross the kernel's blocks and a trunk fills one. The second has another length."""
_PADDED = "Training on padded batches, without packing or shared prefixes: %s."
_KERNEL_NAMES = {"flex": "the compiled FlexAttention kernel", "varlen": "variable-length FlashAttention"}


def choose_trees(model: LanguageModel, paths: FastPaths, max_length: int, dropout: float, ranks: Ranks) -> FastPaths:
    """If the plan's `paths` have trees, switch the model to the fastest way on them that gives its own losses.

    Ranks that share micro-batches take even plain rows for trees, and have no other way.
    """
    if not (paths.trees or model.group):
        log.warning(_PADDED, paths.why_not["trees"])
        return paths
    forest = probe_forest(MODEL_PROBE_UNIT, model.text_config.vocab_size)
    expected = own_losses(model, padded_rows(forest.samples), ranks)
    layers: list[Layer] = []

    def check_dense(method: MixerMethod | None) -> None:
        layers.clear()
        model.mixers.method, model.make_tree = method, partial(_Recording, layers)
        model.use_trees(True)
        with recorded_scans() as scans:
            losses = token_losses(model, forest.batch(), ranks)
        _check_layers(model, layers, max_length)
        compare("the loss on a prefix tree", losses, expected, model.lm.dtype)
        for scan in scans:
            _check_scan(scan, model.lm.dtype, ranks.device)

    for method in model.mixers.methods():
        if not (reason := obstacle(partial(check_dense, method), ranks, _waits_for_others(model))):
            break
        paths = paths.but({"nodes": reason} if method == "nodes" else {})
    if reason and model.group:
        raise UserError(f"Ranks cannot share this model's micro-batches: {reason}. Leave out --sequence_parallel.")
    if reason:
        log.warning(_PADDED, reason)
        model.use_trees(False)
        return paths.but({"trees": reason}, trees=False, mixers=None)
    if "nodes" in paths.why_not:
        log.warning("Convolutions and recurrences run on whole paths, which is slower: %s.", paths.why_not["nodes"])

    model.make_tree = DenseTree
    if paths.trees:
        reason = _shorten_last_mlp(model, forest, ranks)
        paths = paths.but({"short_last_mlp": reason}, short_last_mlp=not reason)

    def check(kernel: Kernel) -> None:
        if dropout:
            raise Mismatch("it has no dropout")
        for layer in dict.fromkeys(layers):
            check_kernel(_with_pictures(trees[kernel], model), layer, ranks.device, _with_pictures(DenseTree, model))

    windows = {rules.window for *_, rules in layers}
    trees = tree_makers(max_length, windows, ranks.device, is_shared=bool(model.group))
    for kernel in trees:
        if kernel == "dense" or not (reason := obstacle(partial(check, kernel), ranks)):
            break
        log.warning("Going on without %s: %s.", _KERNEL_NAMES[kernel], reason)
        paths = paths.but({kernel: reason})
    model.make_tree = trees[kernel]
    left = {name: "it needs a GPU" for name in _KERNEL_NAMES if name not in trees}
    return paths.but(left, kernel=kernel, mixers=method)


def choose_tiles(
    model: LanguageModel, paths: FastPaths, mlps: list[nn.Module], most_tokens: int, ranks: Ranks
) -> FastPaths:
    """Run the MLPs in tiles if a rank's `most_tokens` fill several, and the model's losses stay as they are."""
    if most_tokens <= tiles.TOKENS_AT_ONCE:
        return paths.but({"tiled_mlp": "a rank's tokens fit in one"}, tiled_mlp=False)
    rows = padded_rows(probe_forest(MODEL_PROBE_UNIT, model.text_config.vocab_size).samples)
    expected, tiled = token_losses(model, rows, ranks), tiles.Tiles(mlps, MODEL_PROBE_UNIT)
    tiled.install()

    def check() -> None:
        if not mlps:
            raise Mismatch("the model's layers have no MLP that can be cut")
        compare("the loss", token_losses(model, rows, ranks), expected, model.lm.dtype)

    if reason := obstacle(check, ranks, gathers=is_partitioned(model)):
        log.warning("Running MLPs on all of a rank's tokens at once, which takes more memory: %s.", reason)
        tiled.remove()
    tiled.tokens = tiles.TOKENS_AT_ONCE
    return paths.but({"tiled_mlp": reason}, tiled_mlp=not reason)


def _with_pictures(make_tree: MakeTree, model: LanguageModel) -> MakeTree:
    """In a run on pictures, the trunk of the probe's first tree is taken for one."""

    def make(depth: Tensor, end: Tensor) -> Tree:
        is_picture = (depth > 0) & (depth == torch.arange(len(end), device=end.device)) & (end == end[0])
        return make_tree(depth, end, **(model.vision.both_ways(is_picture) if model.vision else {}))

    return make


def _waits_for_others(model: LanguageModel) -> bool:
    """Whether a forward pass on trees does."""
    return bool(model.group) or is_partitioned(model)


def _shorten_last_mlp(model: LanguageModel, forest: Forest, ranks: Ranks) -> str | None:
    if (last_mlp := LastMlp.of(model.lm)) is None:
        return "the last layer has no plain MLP"
    replies = Forest.of([Sample(sample.ids, len(sample.ids) - 2) for sample in forest.samples]).batch()
    expected = token_losses(model, replies, ranks)
    model.last_mlp = last_mlp
    last_mlp.install()

    def check() -> None:
        compare("the loss", token_losses(model, replies, ranks), expected, model.lm.dtype)

    if reason := obstacle(check, ranks, _waits_for_others(model)):
        model.last_mlp = None
        last_mlp.remove()
    return reason


def tree_makers(
    max_length: int, windows: set[int | None], device: torch.device, is_shared: bool = False
) -> dict[Kernel, MakeTree]:
    """The kernels that the device may have, fastest first."""
    dense = partial(DenseTree, windows=windows, room=1 if is_shared else 8)  # each rank has all of a shared mask
    if not wants_kernel(device):
        return {"dense": dense}
    return {
        "flex": partial(FlexTree, windows=windows, shared_bytes=shared_memory(device)),
        "varlen": partial(varlen_or_dense, max_length=max_length),
        "dense": dense,
    }


def wants_kernel(device: torch.device) -> bool:
    """FlexAttention has a backward pass on CUDA only."""
    return device.type == "cuda"


def _check_layers(model: LanguageModel, layers: list[Layer], max_length: int) -> None:
    if len(layers) < model.text_config.num_hidden_layers and not model.mixers.modules:
        raise Mismatch(NOT_EVERY_LAYER)
    check_windows(model.text_config, [rules for *_, rules in layers], max_length)


@raised_recompile_limit()
def check_kernel(make_tree: MakeTree, layer: Layer, device: torch.device, dense: MakeTree = DenseTree) -> None:
    """Compare outputs and gradients with the dense mask's, with no model around: a failure here harms nothing."""
    for unit in _KERNEL_PROBE_UNITS:
        batch = probe_forest(unit).batch()
        depth, end = (torch.as_tensor(batch[name], device=device) for name in ("depth", "end"))
        found, expected = (_attended(make(depth, end), layer, len(end), device) for make in (make_tree, dense))
        for ours, plain in zip(found, expected, strict=True):
            compare("its result", ours, plain, layer[1], "the dense mask's")


def _attended(tree: Tree, layer: Layer, nodes: int, device: torch.device) -> list[Tensor]:
    """For random heads, the output in evaluation, which has a kernel of its own, and in training, with gradients."""
    (shapes, dtype, rules), generator = layer, torch.Generator(device).manual_seed(0)
    query, key, value, *sinks = (
        torch.randn(shape, dtype=dtype, device=device, generator=generator).requires_grad_()
        for shape in [*((1, heads, nodes, size) for _, heads, _, size in shapes[:3]), *shapes[3:]]
    )
    with torch.no_grad():
        evaluated = tree.attend(query, key, value, rules, *sinks)
    with torch.enable_grad():
        output = tree.attend(query, key, value, rules, *sinks)
        gradients = torch.autograd.grad(output.float().square().sum(), (query, key, value, *sinks))
    return [evaluated, output.detach(), *gradients]


@torch.enable_grad()
def _check_scan(call: ScanCall, dtype: torch.dtype, device: torch.device) -> None:
    """Compare a recurrence in bands with one on whole paths, which hands on no state. Its inputs repeat the call's."""
    shallowest = band_depths(device)[-1]
    depth = torch.as_tensor(probe_forest(shallowest // 2 + 1).batch()["depth"], device=device)
    drawn = torch.arange(len(depth), device=device) % call.nodes
    inputs: list[Tensor] = []

    def spread(each: Tensor) -> Tensor:
        each = each / 100 if (each < 0).all() else each  # a log of decay: slowed, so that a lost state would show
        if each.shape[:2] == (1, call.nodes):
            inputs.append(each := each[:, drawn].detach().requires_grad_())
        return each

    arguments, keywords = tree_map_only(Tensor, spread, (call.arguments, call.keywords))

    def results(size: int) -> list[Tensor]:
        output = tree_leaves(call.run(*arguments, **keywords, branches=Branches(depth, 0, [size])))[0]
        return [output.detach(), *torch.autograd.grad(output.float().square().sum(), inputs, materialize_grads=True)]

    for found, expected in zip(results(shallowest), results(4 * shallowest), strict=True):
        if expected.any():
            compare("a recurrence in bands", found, expected, dtype, "that on whole paths")


class _Recording(DenseTree):
    def __init__(self, layers: list[Layer], depth: Tensor, end: Tensor, both_ways: BothWays | None = None) -> None:
        super().__init__(depth, end, both_ways=both_ways)
        self.layers = layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules, sinks: Tensor | None = None) -> Tensor:
        shapes = tuple(each.shape for each in (query, key, value, sinks) if each is not None)
        self.layers.append((shapes, query.dtype, rules))
        return super().attend(query, key, value, rules, sinks)
