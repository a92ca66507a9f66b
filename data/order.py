"""The order of examples: a pure function of seed, epoch and position.

No upgrade of a library can change these orders. Stored runs resume by them, so neither may ever change.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 8


def shuffled(positions: ArrayLike, size: int, *key: int | str) -> NDArray[np.int64]:
    """The entries at `positions` of the permutation of range(size) that `key`, such as seed and epoch, picks.

    It is a small cipher and not a stored permutation, so any stretch of any epoch costs only its own length.
    """
    digest = hashlib.shake_128("/".join(map(str, key)).encode()).digest(8 * _ROUNDS)
    round_keys = np.frombuffer(digest, "<u8")
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)

    values = np.array(positions, dtype=np.uint64)
    assert (values < size).all()
    # The cipher permutes a range that is a power of four; whatever lands beyond `size` goes through it again.
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], half_bits, round_keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def permutation(size: int, *key: int) -> NDArray[np.int64]:
    """A whole permutation, faster than `shuffled` gives one. numpy promises never to change PCG64's raw bits."""
    low_bits = np.uint64((1 << size.bit_length()) - 1)
    keys = np.random.PCG64(list(key)).random_raw(size) & ~low_bits | np.arange(size, dtype=np.uint64)
    keys.sort()
    return (keys & low_bits).view(np.int64)


def _feistel(values: NDArray[np.uint64], half_bits: int, round_keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_key in round_keys:
        left, right = right, left ^ (_scramble(right + round_key) & mask)
    return np.asarray((left << shift) | right)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
