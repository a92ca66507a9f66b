"""What the loop needs of any kind of data."""

from dataclasses import dataclass
from typing import Any, Protocol

Batch = dict[str, Any]
"""A micro-batch: arrays, named as the arguments of the task's module."""


@dataclass(frozen=True)
class RankBatches:
    """One rank's part of a step. The counts are those of the whole step, and so the same on every rank."""

    micro_batches: list[Batch]
    """As many on every rank, because ZeRO communicates in each: a rank with too little gets filler of zero weight."""
    supervised: int
    """The items, such as target tokens, that the step's loss is the mean of."""
    samples: int
    tokens: int
    """The tokens that are computed, so shared ones count once."""
    attended: int = 0
    """The pairs of a query and a key that attention computes."""


class Examples(Protocol):
    """A split of a task's data, in an order that depends on the epoch and on nothing about the ranks."""

    batch_size: int

    def __len__(self) -> int: ...

    def rank_batches(self, epoch: int, positions: range, rank: int, world_size: int) -> RankBatches:
        """The part that `rank` takes of the examples at `positions` in this epoch's order. Threads may overlap."""
