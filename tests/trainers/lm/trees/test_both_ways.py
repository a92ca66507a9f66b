"""Attention both ways within a picture."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardtune.trainers.lm.checks import Mismatch
from shardtune.trainers.lm.compiling import _compiler_settings
from shardtune.trainers.lm.trees import blockwise, flex
from shardtune.trainers.lm.trees.attention import BothWays, DenseTree, Rules, mark_varying
from shardtune.trainers.lm.trees.varlen import varlen_or_dense
from tests.support.forests import by_definition, visible, with_pictures
from tests.trainers.lm.trees.test_attention import SINKS, blocks_of

FORESTS = st.tuples(
    st.lists(st.sampled_from([2, 40, 126, 127, 128, 270]), min_size=3, max_size=3),
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=2), min_size=1, max_size=3),
    st.sets(st.integers(0, 2)),
)
SHARED_PICTURE = ([270, 30, 100], [[0, 1], [0, 2], [1, 2]], {0, 2})


def assert_attends_by_definition(attend, depth, end, begin, rules):
    torch.manual_seed(0)
    heads = [*(torch.randn(1, count, len(end), 16) for count in (4, 2, 2)), SINKS.clone()]
    *inputs, sinks = (each.requires_grad_() for each in heads)
    found, expected = attend(*inputs, rules, sinks), by_definition(depth, end, *inputs, rules, sinks, begin)
    direction = torch.randn_like(expected)
    results = ((output, *torch.autograd.grad(output, heads, direction)) for output in (found, expected))
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


@settings(max_examples=30)
@given(FORESTS, st.sampled_from([None, 20, 200]), st.sampled_from([None, 2.0]), st.booleans(), st.booleans())
@example(SHARED_PICTURE, None, None, True, False)
@example(SHARED_PICTURE, 20, None, False, False)
@example(SHARED_PICTURE, None, None, False, True)
def test_the_dense_mask_lets_a_picture_see_both_ways(forest, window, softcap, full, keeps_masks):
    depth, end, begin = with_pictures(*forest)
    with mock.patch.object(blockwise, "KEYS_KEPT", 2**17 if keeps_masks else 1):
        tree = DenseTree(depth, end, both_ways=BothWays(begin, windowed=True, full=full))
        rules = Rules(window=window, softcap=softcap)
        assert_attends_by_definition(tree.attend, depth, end, begin if window or full else None, rules)


@given(FORESTS, st.sampled_from([None, 1, 128, 256, 400]), st.booleans())
@example(SHARED_PICTURE, None, True)
def test_flex_attention_is_given_the_rule_and_the_blocks_of_pictures(forest, window, full):
    depth, end, begin = with_pictures(*forest)
    tree = flex.FlexTree(depth, end, [window], both_ways=BothWays(begin, windowed=True, full=full))
    nodes = torch.arange(len(tree.end))
    begin = torch.cat([begin, nodes[len(end) :]]) if window or full else None
    with_rule, taken_for_full, needed, whole = blocks_of(tree, window, begin)
    assert torch.equal(taken_for_full, whole)
    assert not (with_rule & whole).any()
    assert (with_rule | whole | ~needed).all()
    assert window or torch.equal(with_rule | whole, needed)
    rule = tree.masks[window].mask_mod(0, 0, nodes[:, None], nodes)
    assert torch.equal(rule, visible(tree.depth, tree.end, window, begin))


@pytest.mark.parametrize("make_tree", [DenseTree, flex.FlexTree])
def test_one_graph_serves_forests_of_any_size_with_pictures_and_without(monkeypatch, make_tree):
    """With the two kinds of layer that Gemma 4 has."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *heads: None)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layers(tree, heads):
        return [tree.attend(*heads, Rules(window=window)) for window in (50, None)]

    for number, forest in enumerate([SHARED_PICTURE, ([9, 5, 3], [[0, 1], [0, 2]], ()), ([140, 5], [[1, 0]], {0})]):
        depth, end, begin = with_pictures(*forest)
        tree = make_tree(depth, end, [50, None], both_ways=BothWays(begin, windowed=True, full=False))
        heads = [torch.randn(1, count, len(end), 16) for count in (4, 2, 2)]
        mark_varying(tree.varying())
        for each in heads:
            torch._dynamo.maybe_mark_dynamic(each, 2)
        with _compiler_settings(True), torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = layers(tree, heads)
        windowed = by_definition(depth, end, *heads, Rules(window=50), begin=begin)
        torch.testing.assert_close(found, [windowed, by_definition(depth, end, *heads, Rules())])


def test_sequences_of_many_lengths_cannot():
    depth, end, begin = with_pictures(*SHARED_PICTURE)
    with pytest.raises(Mismatch, match="both ways"):
        varlen_or_dense(depth, end, 512, both_ways=BothWays(begin, windowed=True, full=False))
