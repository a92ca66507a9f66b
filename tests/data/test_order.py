import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardtune.data.order import shuffled


@given(st.integers(1, 3000), st.integers(0, 2**32), st.data())
def test_an_order_is_a_permutation_and_any_stretch_of_it_can_be_had_alone(size, seed, data):
    order = shuffled(range(size), size, seed, 1)
    start = data.draw(st.integers(0, size))
    assert sorted(order) == list(range(size))
    assert shuffled(range(start, size), size, seed, 1).tolist() == order[start:].tolist()


def test_seeds_and_epochs_give_different_orders():
    assert len({tuple(shuffled(range(30), 30, seed, epoch)) for seed in range(12) for epoch in range(12)}) == 144


def test_each_example_is_as_likely_at_each_position():
    orders = np.array([shuffled(range(5), 5, seed) for seed in range(1000)])
    counts = np.array([(orders == example).sum(0) for example in range(5)])
    assert abs(counts - 200).max() < 50  # four standard deviations


def test_a_vast_order_costs_only_the_stretch_that_is_asked_for():
    assert len(set(shuffled(range(10**14, 10**14 + 100), 10**15, 0))) == 100
