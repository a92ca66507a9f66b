import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardtune.trainers.lm.trees import flex
from shardtune.trainers.lm.trees.attention import DenseTree, Rules
from shardtune.trainers.lm.trees.varlen import VarlenTree
from tests.support.forests import (
    by_definition,
    depth_and_end,
    flash_attention_on_cpu,
    visible,
)

RULES = [Rules(), Rules(scale=0.3, window=50), Rules(softcap=2.0)]
SINKS = torch.tensor([-2.0, 0.0, 1.0, 5.0])


def forest_and_heads(seed):
    """Trees whose branches cross the blocks of either kernel, and random queries, keys and values for them."""
    rng = np.random.default_rng(seed)
    depth, end = depth_and_end(rng.integers(1, 90, size=3), rng.integers(3, size=(6, 3)))
    torch.manual_seed(seed)
    return depth, end, [torch.randn(1, heads, len(end), 16) for heads in (4, 2, 2)]


def assert_attends_by_definition(make_tree, seed, rules, sinks=(), value_size=16):
    depth, end, heads = forest_and_heads(seed)
    heads = [each.clone().requires_grad_() for each in (*heads[:2], heads[2][..., :value_size], *sinks)]
    direction, arguments = torch.randn(*heads[0].shape[:3], value_size), (*heads[:3], rules, *heads[3:])
    found, expected = make_tree(depth, end).attend(*arguments), by_definition(depth, end, *arguments)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(output, heads, direction) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("seed", range(3))
def test_the_dense_mask_attends_to_ancestors_alone(seed, rules):
    assert_attends_by_definition(DenseTree, seed, rules)


@pytest.mark.parametrize("rules", RULES)
def test_sinks_take_their_share_and_values_may_be_narrower(rules):
    assert_attends_by_definition(DenseTree, 0, rules, [SINKS], value_size=8)


@pytest.mark.parametrize("rules", RULES[:2])
@pytest.mark.parametrize("seed", range(3))
def test_sequences_of_many_lengths_attend_to_ancestors_alone(seed, rules):
    flash_attention_on_cpu()
    assert_attends_by_definition(lambda depth, end: VarlenTree(depth, end, max_length=8), seed, rules)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rules", RULES)
def test_flex_attention_is_given_the_same_rule(monkeypatch, rules):
    """Uncompiled, it applies the rule and ignores the blocks, so they are checked apart."""
    monkeypatch.setattr(flex, "compiled_kernel", lambda: torch.compiler.set_stance("force_eager")(flex.kernel))
    depth, end, heads = forest_and_heads(0)
    tree = flex.FlexTree(depth, end)
    for sinks in (None, SINKS):
        torch.testing.assert_close(tree.attend(*heads, rules, sinks), by_definition(depth, end, *heads, rules, sinks))


def blocks_of(tree, window, begin=None):
    """Those that the kernel computes with the rule, those that it takes for full, and what the definition says."""
    mask = tree.masks[window]
    listed = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    with_rule, full = (flex.BlockMask.from_kv_blocks(*each).to_dense()[0, 0].bool() for each in listed)
    pairs = visible(tree.depth, tree.end, window, begin).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    return with_rule, full, pairs.any(3).any(1), pairs.all(3).all(1)


@given(
    st.lists(st.sampled_from([1, 40, 127, 128, 129, 300]), min_size=3, max_size=3),
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from([None, 1, 128, 255, 256, 400]),
)
def test_flex_attention_is_given_every_block_that_it_needs_and_told_which_are_full(parts, paths, window):
    depth, end = depth_and_end(parts, paths)
    with_rule, full, needed, whole = blocks_of(flex.FlexTree(depth, end, [window]), window)
    assert torch.equal(full, whole)
    assert not (with_rule & full).any()
    assert (with_rule | full | ~needed).all()
    assert window or torch.equal(with_rule | full, needed)


def test_a_window_leaves_out_the_blocks_behind_it():
    depth, end = depth_and_end([2046], [[0]])
    with_rule, full, *_ = blocks_of(flex.FlexTree(depth, end, [256]), 256)
    assert (with_rule | full)[:-1].sum() == 1 + 2 + 3 * 13  # of 120 without a window


@pytest.mark.parametrize(("nodes", "padded"), [(2, 256), (440, 512), (511, 640), (9000, 9088)])
def test_flex_attention_is_padded_by_its_own_forest_and_not_to_the_largest(nodes, padded):
    assert flex.FlexTree(*depth_and_end([nodes], [[0]]), [None]).masks[None].seq_lengths == (padded, padded)
