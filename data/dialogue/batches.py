"""A step's samples -> each rank's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardtune.data.dialogue.samples import Sample, Samples
from shardtune.data.dialogue.trees import Forest
from shardtune.data.examples import Batch, Layout, RankBatches
from shardtune.data.order import shuffled

_FILLER = [Sample(np.zeros(2, np.int32), prompt_length=2)]


@dataclass
class DialogueExamples:
    samples: Samples
    max_length: int
    share_prefixes: bool
    shuffle_unit: Literal["conversation", "sample"] | None
    seed: int
    _orders: dict[int, NDArray[np.int64]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.samples)

    def order(self, epoch: int) -> NDArray[np.int64]:
        """The samples' indices. Those of a conversation stay together, so that they meet in a step and share."""
        if (order := self._orders.get(epoch)) is None:
            units = np.arange(len(self)) if self.shuffle_unit == "sample" else self.samples.table["conversation"]
            places = shuffled(units, int(units.max()) + 1, self.seed, epoch) if self.shuffle_unit else units
            order = np.argsort(places, kind="stable")
            self._orders = {epoch: order}
        return order

    def chosen(self, epoch: int, positions: range) -> list[Sample]:
        return [self.samples[index] for index in self.order(epoch)[positions.start : positions.stop]]

    def pack(self, samples: Sequence[Sample], layout: Layout) -> list[Forest]:
        """The micro-batches of all ranks, equally many for each."""
        if layout.trees:
            return Forest.of(samples, self.share_prefixes).split(layout.batch_size * self.max_length, layout.world_size)
        count = -(-len(samples) // (layout.batch_size * layout.world_size)) * layout.world_size
        by_length = sorted(samples, key=lambda sample: len(sample.ids))  # so that little is padding
        groups = np.array_split(np.arange(len(samples)), count)
        return [Forest.of([by_length[index] for index in group], share_prefixes=False) for group in groups]

    def rank_batches(self, epoch: int, positions: range, layout: Layout) -> RankBatches:
        samples = self.chosen(epoch, positions)
        parts = self.pack(samples, layout)
        tokens, alone = sum(part.tokens for part in parts), sum(len(sample.ids) for sample in samples)
        supervised = alone - sum(sample.prompt_length for sample in samples)

        def batch(part: Forest) -> Batch:
            """A token weighs as much as the samples that have it. All the step's together weigh `supervised`."""
            forest, scale = (part, supervised / alone) if part.samples else (Forest.of(_FILLER), 0)
            arrays = forest.batch() if layout.trees else padded_rows(forest.samples)
            counts = forest.counts() if layout.trees else np.arange(arrays["ids"].shape[1]) < forest.lengths[:, None]
            return arrays | {"token_weights": (counts * scale).astype(np.float32)}

        return RankBatches(
            micro_batches=[batch(part) for part in parts[layout.rank :: layout.world_size]],
            supervised=supervised,
            samples=len(samples),
            tokens=tokens,
            attended=sum(part.attended for part in parts),
            shared_tokens=alone - tokens,
        )


def padded_rows(samples: Sequence[Sample]) -> Batch:
    """A row per sample. Padding follows the sample, where causal attention cannot see it, so it needs no mask."""
    ids = np.zeros((len(samples), max(len(sample.ids) for sample in samples)), np.int64)
    predicts_target = np.zeros(ids.shape, bool)
    for row, sample in enumerate(samples):
        ids[row, : len(sample.ids)] = sample.ids
        predicts_target[row, sample.prompt_length - 1 : len(sample.ids) - 1] = True
    loss_at = np.flatnonzero(predicts_target)
    return {"ids": ids, "loss_at": loss_at, "labels": ids.ravel()[loss_at + 1]}
