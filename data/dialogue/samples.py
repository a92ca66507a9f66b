"""Tokenised samples on disk: written, read, and put in the order of an epoch.

They form a tree, as each stores only what it does not have in common with the one before.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from shardtune.data.examples import Batch, Layout, RankBatches
from shardtune.data.order import Mixture, shuffled
from shardtune.data.packing import Packing
from shardtune.data.sample import Ids, Sample, common_length
from shardtune.data.storage.rows import Rows, on_host
from shardtune.data.storage.stored_array import StoredArray

_ID = np.dtype("<i4")
ROW = np.dtype(
    [
        ("start", "<i8"),  # where its own ids lie
        ("shared", "<i4"),  # how many ids come before those
        ("parent", "<i8"),  # the sample whose own ids hold the last of the shared ones
        ("length", "<i4"),
        ("prompt_length", "<i4"),
        ("conversation", "<i8"),
        ("source", "<i4"),  # its entry of --data, under --data_weights
        ("weight", "<f8"),
        ("runs_start", "<i8"),  # where the lengths of its mask's runs lie, if it has a mask
        ("runs", "<i4"),
    ]
)


@dataclass(frozen=True)
class Samples:
    """The table is mapped from disk, and the ids are where --load_mode says: one copy for the ranks of a node."""

    ids: Rows
    table: NDArray[np.void]
    runs: Ids

    @classmethod
    def open(cls, folder: Path, split: str) -> Self:
        def stored(path: Path, dtype: np.dtype[Any]) -> StoredArray:
            return StoredArray(path, dtype, (path.stat().st_size // dtype.itemsize,))

        ids, runs = (stored(folder / f"{split}.{name}", _ID) for name in ("ids", "runs"))
        return cls(Rows([ids]), stored(folder / f"{split}.table", ROW).map(), runs.map())

    @property
    def tokens(self) -> int:
        """The tokens of the samples one by one."""
        return int(self.table["length"].sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        start, shared, parent, length, prompt_length, _, _, weight, runs_start, runs = self.table[index].item()
        mask = np.repeat(np.arange(runs) % 2 == 0, self.runs[runs_start : runs_start + runs]) if runs else None
        if not shared:
            return Sample(self.ids.read(start, start + length), prompt_length, weight, mask)
        offsets, counts = [start - shared], [length - shared]
        while stop := shared:
            start, shared, parent, *_ = self.table[parent].item()
            offsets.append(start - shared)
            counts.append(stop - shared)
        ids = on_host(self.ids.take(np.repeat(offsets[::-1], counts[::-1]) + np.arange(length)))
        return Sample(ids, prompt_length, weight, mask)


class SampleWriter:
    def __init__(self, folder: Path, split: str, files: ExitStack) -> None:
        self.ids = files.enter_context((folder / f"{split}.ids").open("wb"))
        self.table = files.enter_context((folder / f"{split}.table").open("wb"))
        self.runs = files.enter_context((folder / f"{split}.runs").open("wb"))
        self.samples = self.stored = self.stored_runs = self.highest_id = 0
        self.latest: Ids = np.empty(0, _ID)
        self.path: list[tuple[int, int]] = []
        """The samples whose own ids make up the latest, each after its count of shared ones."""

    def add(self, sample: Sample, conversation: int, source: int) -> None:
        shared = common_length(self.latest, sample.ids)
        while self.path and self.path[-1][0] >= shared:
            self.path.pop()
        parent, own = self.path[-1][1] if self.path else -1, sample.ids[shared:].astype(_ID)
        self.ids.write(own.tobytes())
        row = (self.stored, shared, parent, len(sample.ids), sample.prompt_length, conversation, source, sample.weight)
        runs = 0 if sample.mask is None else self.runs.write(sample.runs().astype(_ID).tobytes()) // _ID.itemsize
        self.table.write(np.array([(*row, self.stored_runs, runs)], ROW).tobytes())
        self.stored_runs += runs
        self.path.append((shared, self.samples))
        self.latest, self.samples, self.stored = sample.ids, self.samples + 1, self.stored + len(own)
        self.highest_id = int(own.max(initial=self.highest_id))


@dataclass
class DialogueExamples:
    """An example is a sample, or a pair of neighbouring ones."""

    samples: Samples
    packing: Packing
    shuffle_unit: Literal["conversation", "sample"] | None
    """None keeps the order of the files, source after source."""
    seed: int
    mixture: Mixture | None = None
    fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Each has a row for every sample."""
    with_pictures: Callable[[Batch], Batch] | None = None
    """Gives a micro-batch the pictures that its ids stand for."""

    def __post_init__(self) -> None:
        self.group_size = self.packing.group_size
        self.rows = self.samples.table[:: self.group_size]
        self.is_weighted = bool((self.rows["weight"] != 1).any())
        self.order = lru_cache(maxsize=2 * len(self.mixture.sizes) if self.mixture else 1)(self._order)

    def __len__(self) -> int:
        return len(self.mixture or self.rows)

    def _order(self, epoch: int, source: int | None = None) -> NDArray[np.int64]:
        """The examples' indices. Those of a conversation stay together, so that they meet in a step and share."""
        indices = np.arange(len(self.rows)) if source is None else np.flatnonzero(self.rows["source"] == source)
        units = indices if self.shuffle_unit == "sample" else self.rows["conversation"][indices]
        if self.shuffle_unit is None:
            return indices[np.lexsort((units, self.rows["source"][indices]))]
        return indices[np.argsort(shuffled(units, int(units.max()) + 1, self.seed, epoch), kind="stable")]

    def indices(self, epoch: int, positions: range) -> NDArray[np.int64]:
        if self.mixture is None:
            return self.order(epoch)[positions.start : positions.stop]
        spans = self.mixture.spans(epoch, positions)
        return np.concatenate([self.order(turn, source)[span.start : span.stop] for source, turn, span in spans])

    def samples_of(self, indices: NDArray[np.int64]) -> list[Sample]:
        numbers = (index * self.group_size + side for index in indices for side in range(self.group_size))
        return list(map(self._with_fields if self.fields else self.samples.__getitem__, numbers))

    def _with_fields(self, number: int) -> Sample:
        fields = {name: rows[number : number + 1] for name, rows in self.fields.items()}
        return replace(self.samples[number], fields=fields)

    def rank_batches(self, epoch: int, positions: range, layout: Layout) -> RankBatches:
        return self.batches_of(self.indices(epoch, positions), layout)

    def batches_of(self, indices: NDArray[np.int64], layout: Layout) -> RankBatches:
        batches = self.packing.rank_batches(self.samples_of(indices), layout, self.is_weighted)
        if self.with_pictures:
            return replace(batches, micro_batches=[*map(self.with_pictures, batches.micro_batches)])
        return batches
