"""Start-up checks of each fast path against the model's own forward pass.

A path that fails or disagrees on any rank is left by all, and the reason is returned or logged.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.configs.errors import first_line
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.batches import padded_rows
from shardtune.data.dialogue.samples import Sample
from shardtune.data.dialogue.trees import Forest
from shardtune.data.examples import Batch
from shardtune.trainers.lm.attention import DenseTree, Rules, Tree
from shardtune.trainers.lm.compiling import compile_model, undo_compiling
from shardtune.trainers.lm.flex import FlexTree
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.ranks import Ranks
from shardtune.trainers.weights import full_shape, is_partitioned

log = logging.getLogger(__name__)

Layer = tuple[tuple[torch.Size, ...], torch.dtype, Rules]
"""A layer's call of attention: the shapes of query, key and value, their type, and its rules."""

_MODEL_PROBE_UNIT = 4
_KERNEL_PROBE_UNIT = 70  # so that branches cross the kernel's blocks


class Mismatch(Exception):
    """A fast path would not compute what the model does."""


def choose_head(model: LanguageModel, ranks: Ranks) -> str | None:
    """Compute logits in chunks if that gives the model's own, else say why not."""

    def check() -> None:
        if not model.chunks_logits:
            raise Mismatch("the model's head is not a linear layer")
        rows = padded_rows(_forest(model, _MODEL_PROBE_UNIT).samples)
        _compare("the chunked loss", _losses(model, rows, ranks), _own_losses(model, rows, ranks), model.lm.dtype)

    obstacle = _obstacle(check, ranks)
    model.chunks_logits = obstacle is None
    return obstacle


def choose_tree_attention(model: LanguageModel, settings: TrainSettings, ranks: Ranks) -> str | None:
    """Switch the model to the best tree attention that gives its own losses. If there is none, say why."""
    forest = _forest(model, _MODEL_PROBE_UNIT)
    expected = _own_losses(model, padded_rows(forest.samples), ranks)
    layers: list[Layer] = []

    def check_dense() -> None:
        _check_layer_kinds(model)
        model.use_trees(True)
        model.make_tree = partial(_Recording, layers)
        losses = _losses(model, forest.batch(), ranks)
        _check_layers(model, layers, settings.max_length)
        _compare("the loss on a prefix tree", losses, expected, model.lm.dtype)

    if obstacle := _obstacle(check_dense, ranks):
        model.use_trees(False)
        return obstacle
    model.make_tree = DenseTree
    if not wants_kernel(ranks.device):
        return None

    kernel_forest = _forest(model, _KERNEL_PROBE_UNIT)
    flex = partial(FlexTree, capacity=max(settings.batch_size * settings.max_length, kernel_forest.tokens))

    def check_kernel() -> None:
        if settings.dropout:
            raise Mismatch("it has no dropout")
        for layer in dict.fromkeys(layers):
            _check_kernel(flex, layer, kernel_forest, ranks.device)

    if obstacle := _obstacle(check_kernel, ranks):
        log.warning("Going on with a dense attention mask, without the compiled FlexAttention kernel: %s.", obstacle)
    else:
        model.make_tree = flex
    return None


def try_compiling(model: LanguageModel, batch: Batch, ranks: Ranks) -> str | None:
    """Compile the training passes, and keep that if a real micro-batch gives the same gradient. If not,
    say why. The gradient is that of the embedded tokens, which leaves ZeRO's own untouched."""
    tensors = {name: torch.as_tensor(array, device=ranks.device) for name, array in batch.items()}

    def gradient() -> Tensor:
        torch.manual_seed(0)
        return _head_gradient(model, ranks) if is_partitioned(model) else _input_gradient(model, tensors)

    def check() -> None:
        expected = gradient()
        compile_model(model, varying_shapes="loss_at" in batch)
        _compare("the compiled gradient", gradient(), expected, model.lm.dtype)

    with torch.enable_grad(), torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        if obstacle := _obstacle(check, ranks):
            undo_compiling(model)
    return obstacle


def _input_gradient(model: LanguageModel, tensors: Batch) -> Tensor:
    embedded: list[Tensor] = []

    def note(module: nn.Module, inputs: object, output: Tensor) -> None:
        embedded.append(output.requires_grad_())

    with model.lm.get_input_embeddings().register_forward_hook(note):
        try:
            return torch.autograd.grad(model.train()(**tensors)["loss"], embedded)[0]
        finally:
            model.eval()


def _head_gradient(model: LanguageModel, ranks: Ranks) -> Tensor:
    """On random weights, since a backward pass through partitioned ones is DeepSpeed's alone to make."""
    head: nn.Linear = model.lm.get_output_embeddings()
    vocabulary, width = full_shape(head.weight)
    hidden, weight = (
        torch.randn(rows, width, dtype=model.lm.dtype, device=ranks.device) * width**-0.25 for rows in (77, vocabulary)
    )
    bias = None if head.bias is None else weight.new_zeros(vocabulary).requires_grad_(head.bias.requires_grad)
    labels = torch.randint(vocabulary, (len(hidden),), device=ranks.device)
    loss = model.head_loss(hidden.requires_grad_(), labels, weight.requires_grad_(head.weight.requires_grad), bias)
    gradient: Tensor = torch.autograd.grad(loss, hidden)[0]
    return gradient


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


def _check_kernel(
    make_tree: Callable[[Tensor, Tensor], Tree], layer: Layer, forest: Forest, device: torch.device
) -> None:
    """Compare outputs and gradients with the dense mask's, with no model around: a failure here harms nothing."""
    shapes, dtype, rules = layer
    depth, end = (torch.as_tensor(forest.batch()[name], device=device) for name in ("depth", "end"))
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = (
        torch.randn(1, heads, len(end), size, dtype=dtype, device=device, generator=generator).requires_grad_()
        for _, heads, _, size in shapes
    )

    def results(tree: Tree) -> Iterator[Tensor]:
        yield tree.attend(query, key, value, rules)  # evaluation compiles a kernel of its own
        with torch.enable_grad():
            output = tree.attend(query, key, value, rules)
            gradients = torch.autograd.grad(output.float().square().sum(), (query, key, value))
        yield from (output.detach(), *gradients)

    for found, expected in zip(results(make_tree(depth, end)), results(DenseTree(depth, end)), strict=True):
        _compare("its result", found, expected, dtype, "the dense mask's")


class _Recording(DenseTree):
    def __init__(self, layers: list[Layer], depth: Tensor, end: Tensor) -> None:
        super().__init__(depth, end)
        self.layers = layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        self.layers.append(((query.shape, key.shape, value.shape), query.dtype, rules))
        return super().attend(query, key, value, rules)


def _forest(model: LanguageModel, unit: int) -> Forest:
    """Two trees of arbitrary tokens, one of which branches twice."""
    parts = np.random.default_rng(0).integers(min(model.text_config.vocab_size, 1000), size=(7, unit), dtype=np.int32)
    paths = ([0, 1, 2], [0, 1, 3], [0, 4], [5, 6])
    return Forest.of([Sample(parts[path].ravel(), prompt_length=1) for path in paths])


def _losses(model: LanguageModel, batch: Batch, ranks: Ranks) -> Tensor:
    tensors = {name: torch.as_tensor(array, device=ranks.device) for name, array in batch.items()}
    losses: Tensor = model(**tensors, each=True)["loss"]
    return losses


def _own_losses(model: LanguageModel, rows: Batch, ranks: Ranks) -> Tensor:
    chunks_logits, model.chunks_logits = model.chunks_logits, False
    try:
        return _losses(model, rows, ranks)
    finally:
        model.chunks_logits = chunks_logits


def _compare(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype, whose: str = "the model's own") -> None:
    """Measured against the spread of the values, because an untrained model's losses are all much the same."""
    error = ((found.float() - expected.float()).square().mean().sqrt() / expected.float().std()).item()
    if not error < (2e-3 if dtype == torch.float32 else 0.15):
        raise Mismatch(f"{what} differs from {whose} by {error:.1%}")


def _obstacle(check: Callable[[], None], ranks: Ranks) -> str | None:
    """Why `check` failed on the first rank where it did."""
    reason = None
    try:
        check()
    except Mismatch as mismatch:
        reason = str(mismatch)
    except Exception as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
    return next(filter(None, ranks.gather(reason)), None)
