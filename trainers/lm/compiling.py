"""torch.compile for the training passes. Evaluation and generation, with their many shapes, run as they are.

Each layer is compiled on its own, and all share their graphs, so the wait does not grow with the depth. ZeRO-3's hooks
and activation checkpointing stay outside, around the layer. Graphs are made only while the probe runs, which checks
each. A call that fits none of them later runs as plain code.
"""

import logging
from collections import Counter, UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd import graph_compile
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from shardtune.data.examples import Batch
from shardtune.trainers.distributed.deepspeed_private import full_shape, is_partitioned
from shardtune.trainers.distributed.experts import own_experts_only
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.distributed.weights import decoder_layers, expert_blocks, first_of_each_kind
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.checks import Mismatch, compare, obstacle, reason_of
from shardtune.trainers.lm.loss import loss_and_gradient
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.trees.attention import mark_varying

log = logging.getLogger(__name__)

_MOST_GRAPHS_OF_A_FUNCTION = 64
_MOST_SHAPES_WITH_OWN_GRAPHS = 5
_SAMPLES_OF_A_WEIGHT = 2**16


def compile_model(
    model: LanguageModel, varying_shapes: bool, batches: Sequence[Batch], paths: FastPaths, ranks: Ranks
) -> FastPaths:
    """Compile for micro-batches like these, the usual shape first. If that fails on any rank, all go on without."""
    log.info("Compiling. --compile false starts sooner.")
    compiler, graphs, breaks = Compiler(model, varying_shapes), graphs_so_far(), set(counters["graph_break"])
    probe = _Probe(compiler, ranks.device)
    checks = [(partial(probe.check_layers, batch), is_partitioned(model)) for batch in batches]
    checks.append((partial(probe.check_loss, batches[0]["ids"].size), False))
    compiler.install()
    # A rank runs a layer once more for each new graph, and stops if one fails. So it must not wait for its group.
    alone = model.group.rehearsing() if model.group else nullcontext()
    with compiler.probing(probe.layer), alone, own_experts_only(model):
        model.train()
        for check, gathers in checks:
            if reason := obstacle(check, ranks, gathers):
                log.warning("Going on without torch.compile: %s.", reason)
                compiler.remove()
                break
        model.eval()
    if reason or not compiler.layers:
        reason = reason or "the model's layers are not transformers' own, so only its loss is"
        return paths.but({"compiled": reason}, compiled=False)
    new_breaks = counters["graph_break"].keys() - breaks
    return paths.but(compiled=True, graphs=graphs_so_far() - graphs, graph_breaks=len(new_breaks))


def descending(largest: int) -> list[int]:
    """Sizes from `largest` to 2. The compiler may write other code for small sizes than for large ones."""
    return [largest, *descending(max(largest // 2, 2))] if largest > 2 else [2]


def graphs_so_far() -> int:
    return int(counters["stats"]["unique_graphs"])


def late_work_so_far() -> Counter[str]:
    """This process's counts, named as in `FastPaths`, which records how they grow after the probe."""
    return Counter(late_graphs=graphs_so_far(), uncompiled_calls=counters["shardtune"]["plain_calls"])


@contextmanager
def raised_recompile_limit() -> Iterator[None]:
    """torch's limit of 8 for a function counts all kinds of layer, and all runs in a process, together."""
    with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS_OF_A_FUNCTION):
        yield


@contextmanager
def _compiler_settings(varying_shapes: bool) -> Iterator[None]:
    with ExitStack() as patches:
        # A graph that kept a view of a weight for its backward pass would keep all that ZeRO-3 had gathered.
        patches.enter_context(torch._functorch.config.patch(recompute_views=True))
        patches.enter_context(torch._inductor.config.patch({"cpp.use_decompose_tanh": True}))  # GELU, on CPU
        if varying_shapes:  # with symbols for sizes, an operation's cache entry takes longer than the operation
            patches.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))
        # Inductor would choose how to sum over tokens by their count, and so tie each graph to a range of lengths.
        if varying_shapes and torch.cuda.is_available():
            patches.enter_context(torch._inductor.config.patch({"triton.mix_order_reduction": False}))
        elif varying_shapes:
            shapes: Any = torch.fx.experimental._config
            patches.enter_context(shapes.patch(backed_size_oblivious=True))
            # Under that setting torch would take each stride that depends on the length for a constant in the
            # backward graph, as it cannot prove it equal to the example's. This compares them as it otherwise does.
            patches.enter_context(mock.patch.object(graph_compile, "guard_or_true", bool, create=True))
        yield


class Compiler:
    """Puts compiled code into a model, and can take it out again."""

    def __init__(self, model: LanguageModel, varying_shapes: bool) -> None:
        self.model, self.layers, self.varying_shapes = model, decoder_layers(model.lm), varying_shapes
        self.recomputed = {layer for layer in self.layers if layer.gradient_checkpointing}
        self.check: Callable[..., Any] | None = None
        """While the probe runs, this function is handed each layer's call."""
        self.experts = {block: partial(_call, block.forward) for block in self._experts()}
        self.has_warned = False
        self.compiled_layer = torch.compile(self._layer, dynamic=None if varying_shapes else False)
        self.compiled_loss = torch.compile(self._loss)

    def install(self) -> None:
        self.model.head_loss.in_training = partial(self._without_compiling, self.compiled_loss)
        for layer in self.layers:
            vars(layer).update(forward=partial(self._forward, layer), gradient_checkpointing=False)
        for block, forward in self.experts.items():
            block.forward = torch.compiler.disable(forward)

    def remove(self) -> None:
        self.model.head_loss.in_training = loss_and_gradient
        for layer in self.layers:
            vars(layer).update(gradient_checkpointing=layer in self.recomputed)
            del layer.forward
        for block, forward in self.experts.items():
            block.forward = forward

    @contextmanager
    def probing(self, check: Callable[..., Any]) -> Iterator[None]:
        self.check = check
        try:
            with raised_recompile_limit(), _compiler_settings(self.varying_shapes):
                yield
        finally:
            self.check = None

    def _forward(self, layer: nn.Module, hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not layer.training:
            return type(layer).forward(layer, hidden, *arguments, **keywords)
        arguments = tuple(_tracked(each) if _is_for_each_token(each, hidden) else each for each in arguments)
        # Gemma 4's layers share keys and values in a dict. Run again, a layer must find it as it was, or fit no graph.
        shared = {name: dict(value) for name, value in keywords.items() if isinstance(value, UserDict)}

        def run(hidden: Tensor, *arguments: Any) -> Any:
            own = tree_map_only(Tensor, _tracked, shared)
            if self.check:
                output = self.check(layer, hidden, arguments, keywords | own)
            else:
                output = self._without_compiling(self.compiled_layer, layer, hidden, *arguments, **keywords | own)
            for name in shared:
                keywords[name].update({key: value for key, value in own[name].items() if key not in shared[name]})
            return output

        if self.check:
            return run(hidden, *arguments)
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        hidden = _HoldGradients.apply(hidden, *weights)  # type: ignore[no-untyped-call]
        if layer in self.recomputed:
            return checkpoint(run, hidden, *arguments, use_reentrant=False)
        return run(hidden, *arguments)

    def _without_compiling(self, compiled: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with torch.compiler.set_stance("eager_on_recompile"):
            return compiled(*arguments, **keywords)

    def _layer(self, layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._count_plain_call()
        return type(layer).forward(layer, *arguments, **keywords)

    def _loss(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_compiling():
            self._count_plain_call()
        return loss_and_gradient(*arguments)

    def _count_plain_call(self) -> None:
        counters["shardtune"]["plain_calls"] += 1
        if self.varying_shapes and not self.has_warned and not self.check:
            log.warning("A micro-batch fits none of the compiled graphs, and runs as plain code. See paths.json.")
            self.has_warned = True

    def _experts(self) -> list[nn.Module]:
        """The experts' shapes depend on the routing, so a layer's graphs end before them and begin again after."""
        blocks = expert_blocks(self.model).values()
        return [block.get_submodule("experts") if block in self.layers else block for block in blocks]


class _HoldGradients(torch.autograd.Function):
    """Keeps a layer's weights from getting their gradients until its backward pass has ended.

    ZeRO-2 lays gradients in its bucket as they come, and sums the ranks' buckets by place. Without this, a rank that
    ran the layer as plain code would have them in another order than one that ran its graph.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, *of_hidden: Tensor) -> tuple[Tensor | None, ...]:
        return of_hidden[0], *[None] * (len(ctx.needs_input_grad) - 1)


def _call(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return forward(*arguments, **keywords)


def _is_for_each_token(argument: Any, hidden: Tensor) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point() and argument.shape[:-1] == hidden.shape[:-1]


def _tracked(computed: Tensor) -> Tensor:
    """What the model computes for a layer, besides its hidden states, is to look alike in the probe and in training."""
    return computed.clone(memory_format=torch.contiguous_format).requires_grad_()


class _Probe:
    """Makes every graph that training will use, and compares each with the plain code that it stands for.

    A backward pass through partitioned weights is DeepSpeed's alone to make. So the model makes a forward pass, and
    each layer is compared where it stands, while its weights are gathered.
    """

    def __init__(self, compiler: Compiler, device: torch.device) -> None:
        self.compiler, self.model, self.device = compiler, compiler.model, device
        self.failure: str | None = None
        self.shapes_with_own_graphs = 0
        self.examples = set(first_of_each_kind(self.model.lm))

    def check_layers(self, batch: Batch) -> None:
        graphs = graphs_so_far()
        tensors = {
            name: torch.as_tensor(array, device=self.device) for name, array in batch.items() if name != "labels"
        }
        self.model.hidden_states(**tensors)
        if self.failure:
            raise Mismatch(self.failure)
        if self.compiler.varying_shapes and graphs_so_far() > graphs:
            self.shapes_with_own_graphs += 1
        if self.shapes_with_own_graphs > _MOST_SHAPES_WITH_OWN_GRAPHS:
            raise Mismatch("the model's layers would be compiled anew for each length")

    def layer(self, layer: nn.Module, hidden: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A failure is kept for later: this rank must go on gathering with the others."""
        if not self.failure:
            try:
                return self._compared(layer, hidden.detach().requires_grad_(), arguments, keywords)
            except Exception as error:
                self.failure = reason_of(error)
        return type(layer).forward(layer, hidden, *arguments, **keywords)

    @torch.enable_grad()
    def _compared(self, layer: nn.Module, hidden: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if any(weight.is_cuda and weight.data_ptr() % 16 for weight in layer.parameters()):  # a kernel would crash
            raise Mismatch("a layer's weights are not aligned in ZeRO's buffer")
        if self.compiler.varying_shapes and not self.shapes_with_own_graphs:
            _mark_sizes_that_vary(hidden, arguments, keywords)
            if self.model.last_mlp:
                torch._dynamo.maybe_mark_dynamic(self.model.last_mlp.tokens, 0)
        graphs, seed = graphs_so_far(), partial(torch.manual_seed, 0)  # a router may add noise
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            seed()
            output = self.compiler.compiled_layer(layer, hidden, *arguments, **keywords)
            is_new = graphs_so_far() > graphs
            found = _results(layer, hidden, output) if is_new or layer in self.examples else None
            # Among a few tokens, one that rounding sends to another expert would look like a fault.
            if found and (is_new or not expert_blocks(layer)):
                seed()
                expected = _results(layer, hidden, type(layer).forward(layer, hidden, *arguments, **keywords))
                for name in expected:
                    compare(f"a compiled layer's {name}", found[name], expected[name], self.model.lm.dtype)
        return tree_map_only(Tensor, Tensor.detach, output)

    def check_loss(self, terms: int) -> None:
        if not self.model.chunks_logits:
            return
        head, dtype = self.model.head_loss, self.model.lm.dtype
        vocabulary = full_shape(self.model.lm.get_output_embeddings().weight)[0]
        generator = torch.Generator(self.device).manual_seed(0)
        for rows in descending(min(terms, head.most_terms(vocabulary))):
            logits = torch.randn(rows, head.width(vocabulary), dtype=dtype, device=self.device, generator=generator)
            logits[:, vocabulary:] = -torch.inf
            labels = torch.randint(vocabulary, (rows,), device=self.device, generator=generator)
            for each in (logits, labels):
                torch._dynamo.maybe_mark_dynamic(each, 0)
            (loss, gradient), (own_loss, own_gradient) = (
                terms_of(logits, labels, head.scale, head.cap)
                for terms_of in (self.compiler.compiled_loss, loss_and_gradient)
            )
            compare("the compiled loss's gradient", gradient, own_gradient, dtype)
            if not torch.isclose(loss := loss.sum(), own_loss := own_loss.sum(), rtol=1e-3):
                raise Mismatch(f"the compiled loss is {loss:.4g}, and the model's own {own_loss:.4g}")


def _results(layer: nn.Module, hidden: Tensor, output: Any) -> dict[str, Tensor]:
    """The output and its gradients. `autograd.grad` leaves the weights' own gradients, and ZeRO's hooks, alone."""
    states = output if isinstance(output, Tensor) else output[0]
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    direction = torch.randn(states.shape, generator=torch.Generator(states.device).manual_seed(0), device=states.device)
    of_hidden, *of_weights = torch.autograd.grad(
        states, [hidden, *weights], direction.to(states.dtype), materialize_grads=True
    )
    results = {"output": states.detach(), "gradient": of_hidden}
    if weights:
        samples = [each.flatten()[:: each.numel() // _SAMPLES_OF_A_WEIGHT | 1] for each in of_weights]
        results["gradient of its weights"] = torch.cat(samples)
    return results


def _mark_sizes_that_vary(hidden: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    rows, tokens = hidden.shape[:2]
    mark_varying(each for name in ("tree", "branches") if name in keywords for each in keywords[name].varying())
    for tensor in filter(torch.is_tensor, tree_leaves([hidden, arguments, keywords])):
        for axis, size in enumerate(tensor.shape):
            if size == tokens or (axis == 0 and size == rows > 1):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
