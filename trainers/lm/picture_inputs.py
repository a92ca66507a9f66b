"""The host's part in a micro-batch with pictures: its real ids, the model's own positions, and the pictures."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.data.examples import Batch
from shardtune.data.pictures.marks import id_of, numbers_of
from shardtune.data.pictures.processor import Processed, Processor
from shardtune.data.pictures.store import Pictures
from shardtune.trainers.lm.missing import refuse_missing_vision

if TYPE_CHECKING:
    from PIL.Image import Image

_MADE_UP_SIZES = ((64, 64), (128, 96))


class Stretch(NamedTuple):
    """A picture's part of a sample, from the first token that stands for it to the last. Others may lie between."""

    tokens: int
    """Those that stand for it."""
    shifts: Tensor
    """For each place in it, and last for all that follows, how far the model's position lies from that of text. It has
    a column for each dimension, and none if the model counts pictures as it does text."""


class Encoded(NamedTuple):
    """Pictures, as pixels or as what a frozen tower has made of them."""

    arrays: dict[str, Tensor]
    stretches: list[Stretch]

    @classmethod
    def joined(cls, parts: Sequence["Encoded"]) -> "Encoded":
        arrays = {name: torch.cat([part.arrays[name] for part in parts]) for name in parts[0].arrays}
        return cls(arrays, [stretch for part in parts for stretch in part.stretches])


class PictureInputs:
    """Several threads may call it."""

    def __init__(self, lm: PreTrainedModel, processor: Processor, pictures: Pictures) -> None:
        """`lm` may be empty."""
        refuse_missing_vision(lm)
        self.processor, self.pictures = processor, pictures
        self.own_positions = getattr(lm.base_model, "get_rope_index", None)
        self.made_up = range(len(pictures), len(pictures) + len(_MADE_UP_SIZES))
        """The numbers of pictures that are not the data's: for the probe, and for a micro-batch that has none."""
        self.stored: Callable[[int], Encoded] | None = None
        """The tower's output for a picture, once that is kept."""

    def of(self, batch: Batch) -> Batch:
        """For rows of ids, or a forest. A picture is in it once, however often it stands there."""
        ids = batch["ids"]
        numbers = numbers_of(ids) or [self.made_up[0]]  # ZeRO needs every rank to run the same modules
        encoded = Encoded.joined([*map(self.stored, numbers)]) if self.stored else self.pixels(numbers)
        firsts = np.cumsum([0, *(stretch.tokens for stretch in encoded.stretches)])
        places, width = np.flatnonzero(ids < 0), ids.shape[1]
        rows, shifts = np.empty(len(places), np.int64), np.zeros((ids.size, encoded.stretches[0].shifts.shape[1]), int)
        done = 0
        while done < len(places):
            start = places[done]
            index = numbers.index(id_of(ids.flat[start]))
            tokens, own = encoded.stretches[index]
            rows[done : done + tokens] = np.arange(firsts[index], firsts[index + 1])
            done += tokens
            after, stop = start + len(own) - 1, batch["end"][start] if "end" in batch else start - start % width + width
            shifts[start:after] += own[:-1].numpy()
            shifts[after:stop] += own[-1].numpy()
        found = {"ids": np.where(ids < 0, self.processor.token_id, ids), "picture_rows": rows, **encoded.arrays}
        if self.own_positions:  # the first row is that of text, by which masks are made
            as_text = batch.get("depth", np.arange(width)) + np.zeros_like(ids)
            found["picture_positions"] = np.stack([as_text, *(as_text + shifts.T.reshape(-1, *ids.shape))])
        return batch | found

    def of_text(self, batch: Batch) -> Batch:
        """For a probe's arbitrary ids."""
        return self.of(batch | {"ids": np.where(batch["ids"] == self.processor.token_id, 0, batch["ids"])})

    def image(self, number: int) -> "Image":
        from PIL import Image

        if number not in self.made_up:
            return self.pictures.image(number)
        width, height = _MADE_UP_SIZES[self.made_up.index(number)]
        return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))

    def processed(self, numbers: Sequence[int]) -> Processed:
        return self.processor.process([*map(self.image, numbers)])

    def pixels(self, numbers: Sequence[int]) -> Encoded:
        processed = self.processed(numbers)
        inputs = processed.inputs
        counted = torch.arange(inputs["input_ids"].shape[1])[:, None]
        shifts = self.own_positions(**inputs)[0][:, 0].T - counted if self.own_positions else counted[:, :0]
        stretches = [Stretch(len(at), shifts[at[0] : at[-1] + 2] - shifts[at[0] - 1]) for at in self.places(processed)]
        return Encoded({f"picture_pixels.{name}": array for name, array in inputs.items()}, stretches)

    def places(self, processed: Processed) -> list[NDArray[np.int64]]:
        """Of the tokens that stand for each picture."""
        counts = [expansion.count(self.processor.token) for expansion in processed.expansions]
        return np.split(
            np.flatnonzero(processed.inputs["input_ids"] == self.processor.token_id), np.cumsum(counts)[:-1]
        )
