import numpy as np
import pytest
import torch

from shardtune.data.dialogue.samples import Sample
from shardtune.data.dialogue.trees import Forest
from shardtune.trainers.lm import flex
from shardtune.trainers.lm.attention import DenseTree, Rules
from tests.support.jobs import train
from tests.support.tasks import flags_of

RULES = [Rules(), Rules(scale=0.3, window=50), Rules(softcap=2.0)]


def forest_and_heads(seed):
    """Trees whose branches cross the blocks of either kernel, and random queries, keys and values for them."""
    rng = np.random.default_rng(seed)
    parts = [np.full(rng.integers(1, 90), token, np.int32) for token in range(3)]
    samples = [Sample(np.concatenate([parts[each] for each in rng.integers(3, size=3)]), 1) for _ in range(6)]
    batch = Forest.of(samples).batch()
    depth, end = torch.as_tensor(batch["depth"]), torch.as_tensor(batch["end"])
    torch.manual_seed(seed)
    return depth, end, [torch.randn(1, heads, len(end), 16) for heads in (4, 2, 2)]


def by_definition(depth, end, query, key, value, rules):
    nodes = torch.arange(len(end))
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < end) & (depth[:, None] - depth < (rules.window or 10**6))
    scores = query @ key.repeat_interleave(2, 1).mT * (rules.scale or 0.25)
    if rules.softcap:
        scores = rules.softcap * (scores / rules.softcap).tanh()
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("seed", range(3))
def test_the_dense_mask_attends_to_ancestors_alone(seed, rules):
    depth, end, heads = forest_and_heads(seed)
    torch.testing.assert_close(DenseTree(depth, end).attend(*heads, rules), by_definition(depth, end, *heads, rules))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rules", RULES)
def test_flex_attention_is_given_the_same_rule_and_every_block_that_it_needs(monkeypatch, rules):
    """Uncompiled, it applies the rule and ignores the blocks, so they are checked apart."""
    monkeypatch.setattr(flex, "compiled_kernel", lambda: torch.compiler.set_stance("force_eager")(flex.kernel))
    depth, end, heads = forest_and_heads(0)
    tree = flex.FlexTree(depth, end, capacity=len(end) + 200)
    torch.testing.assert_close(tree.attend(*heads, rules), by_definition(depth, end, *heads, rules))

    mask, nodes = tree.masks[rules.window], torch.arange(tree.length)
    needed = mask.mask_mod(0, 0, nodes[:, None], nodes).unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).any(3).any(1)
    assert (mask.to_dense()[0, 0].bool() | ~needed).all()
    assert rules.window or (mask.to_dense()[0, 0].bool() == needed).all()


def ask_for_a_kernel_that_cannot_compile():
    from shardtune.trainers.lm import probe

    def no_compiler():
        raise RuntimeError("no working C++ compiler")

    probe.wants_kernel, flex.compiled_kernel = lambda device: True, no_compiler


@pytest.mark.multiprocess
def test_a_kernel_that_fails_leaves_the_dense_mask_and_one_line(models):
    flags = flags_of("dialogue", models) | {"max_steps": 2, "deepspeed": "zero3"}
    run = train(2, ask_for_a_kernel_that_cannot_compile, **flags)
    assert run.output.count("without the compiled FlexAttention kernel: RuntimeError: no working C++ compiler") == 1
    assert (run.paths["kernel"], sorted(run.paths["why_not"])) == ("dense", ["compiled", "flex", "varlen"])
    assert run.column("train/loss") == train(2, **flags).column("train/loss")
