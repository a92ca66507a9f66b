"""The FlexAttention kernel as Inductor writes it for each card, on a machine with none: `make test-cuda`."""

import os

import pytest
import torch

from shardtune.trainers.lm.trees import flex
from shardtune.trainers.lm.trees.attention import BothWays, Rules
from tests.support import cards
from tests.support.forests import by_definition, depth_and_end, forest_with_a_long_trunk, with_pictures

is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"


def compile_for(monkeypatch, card, backend):
    cards.pretend(monkeypatch, card)
    torch.compiler.reset()
    compiled = torch.compile(flex.kernel, fullgraph=True, dynamic=False, backend=backend)
    monkeypatch.setattr(flex, "compiled_kernel", lambda: compiled)


@pytest.mark.skipif(is_interpreted, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("size", [64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("card", cards.SHARED_BYTES)
def test_it_compiles_and_fits_in_shared_memory(monkeypatch, card, size):
    """With a window, a cap and pictures, which take the most."""
    compile_for(monkeypatch, card, cards.collecting(kernels := []))
    depth, end, begin = with_pictures([498], [[0]], {0})
    tree = flex.FlexTree(depth, end, (), cards.SHARED_BYTES[card], BothWays(begin, True, True))
    heads = [torch.zeros(1, count, 500, size, dtype=torch.bfloat16, requires_grad=True) for count in (4, 2, 2)]
    tree.attend(*heads, Rules(size**-0.5, window=300, softcap=50.0)).sum().backward()

    templates = [kernel for kernel in kernels if kernel.kind == "template"]
    assert all("IS_DIVISIBLE : tl.constexpr = True" in kernel.function.src for kernel in templates)
    forward, backward = (kernel.build(card).metadata.shared for kernel in templates)
    assert max(forward, backward) <= cards.SHARED_BYTES[card]


@pytest.mark.skipif(not is_interpreted, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize(("card", "size", "rules"), [(90, 16, Rules(0.25)), (89, 64, Rules(0.25, window=280))], ids=str)
def test_interpreted_it_gives_the_output_and_gradients_of_a_whole_mask(monkeypatch, card, size, rules):
    """With the window come sinks, as in gpt-oss. The code that was made for the first forest runs the others."""
    compile_for(monkeypatch, card, cards.interpreting())
    assert assert_attends_by_definition(*forest_with_a_long_trunk(), card, size, rules).full_kv_num_blocks.any()
    with torch.compiler.set_stance("fail_on_recompile"):
        for parts in ([1, 1, 1], [300, 150, 100]):
            assert_attends_by_definition(*depth_and_end(parts, [[0, 1], [0, 2]]), card, size, rules)


@pytest.mark.skipif(not is_interpreted, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("rules", [Rules(0.25), Rules(0.25, window=200)], ids=str)
def test_interpreted_it_lets_a_picture_see_both_ways(monkeypatch, rules):
    """The first picture fills a block, and the same code runs a forest that has none."""
    compile_for(monkeypatch, 90, cards.interpreting())
    depth, end, begin = with_pictures([270, 30, 100], [[0, 1], [0, 2]], {0, 2})
    assert assert_attends_by_definition(depth, end, 90, 16, rules, begin).full_kv_num_blocks.any()
    with torch.compiler.set_stance("fail_on_recompile"):
        depth, end, begin = with_pictures([20, 30, 100], [[0, 1], [0, 2]], ())
        assert_attends_by_definition(depth, end, 90, 16, rules, begin)


def assert_attends_by_definition(depth, end, card, size, rules, begin=None):
    both_ways = None if begin is None else BothWays(begin, True, True)
    tree = flex.FlexTree(depth, end, [rules.window], cards.SHARED_BYTES[card], both_ways)
    torch.manual_seed(0)
    heads = [torch.randn(1, len(end), count, size).transpose(1, 2).requires_grad_() for count in (2, 1, 1)]
    sinks = [torch.tensor([1.0, 5.0], requires_grad=True)] * bool(rules.window)

    def results(output):
        return output, *torch.autograd.grad(output.square().sum(), heads + sinks)

    expected = results(by_definition(depth, end, *heads, rules, *sinks, begin=begin))
    torch.testing.assert_close(results(tree.attend(*heads, rules, *sinks)), expected, atol=1e-4, rtol=1e-4)
    return tree.masks[rules.window]
